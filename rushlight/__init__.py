"""Run language models on your own machine.

    import rushlight

    model = rushlight.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(model.generate("Name three rivers.").text)

Each name is imported on first use, so that the command line starts without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rushlight.api.cluster import Cluster
    from rushlight.api.conversation import Conversation
    from rushlight.api.loading import load
    from rushlight.api.model import Model
    from rushlight.api.quantizing import quantize
    from rushlight.api.results import Completion
    from rushlight.api.stream import Stream
    from rushlight.errors import RushlightError
    from rushlight.prompts.messages import Message, ToolCall

__all__ = [
    "Cluster",
    "Completion",
    "Conversation",
    "Message",
    "Model",
    "RushlightError",
    "Stream",
    "ToolCall",
    "load",
    "quantize",
]

_HOMES = {
    "Cluster": "api.cluster",
    "Completion": "api.results",
    "Conversation": "api.conversation",
    "Message": "prompts.messages",
    "Model": "api.model",
    "RushlightError": "errors",
    "Stream": "api.stream",
    "ToolCall": "prompts.messages",
    "load": "api.loading",
    "quantize": "api.quantizing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rushlight' has no attribute {name!r}")
    return getattr(import_module(f"rushlight.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
