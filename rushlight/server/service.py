"""What a server offers: its models, each loaded before it starts, and its limits."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rushlight.api.model import Model
from rushlight.server.errors import Refusal
from rushlight.server.roles import Role


def public_name(model: Model) -> str:
    """A hub id as it is, and a file without the folders above it."""
    path = Path(model.name)
    return path.absolute().name if path.exists() else model.name


@dataclass
class Service:
    models: Mapping[Role, Model]  # the first one also answers where a role has none
    request_tokens: int  # the most that one request may have read, and the most that it may have written
    started: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        self.names = {model: public_name(model) for model in self.models.values()}

    def pick(self, role: Role | None, name: str | None) -> Model:
        """A name only selects among the loaded models. Clients often send a fixed one, so any other is no error."""
        candidates = [model for own, model in self.models.items() if own == role]
        candidates += self.models.values()
        return next((model for model in candidates if self.names[model] == name), candidates[0])

    def require_tokens(self, tokens: int, param: str) -> None:
        if tokens > self.request_tokens:
            message = (
                f"{param} comes to at least {tokens} tokens, and the limit for one request is {self.request_tokens}"
            )
            raise Refusal(413, message, param=param, code="too_many_tokens")
