"""The messages of a conversation."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["system", "user", "assistant", "tool"]  # ChatGLM's "observation" is "tool"


@dataclass(frozen=True)
class ToolCall:
    """A model's request that something be run. Rushlight never runs it."""

    name: str  # "interpreter" for a code call
    arguments: str  # as the model wrote them: JSON, ChatGLM3's Python call, or the code
    kind: Literal["function", "code"] = "function"


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    thinking: str = ""  # a reasoning model's thoughts before its reply
