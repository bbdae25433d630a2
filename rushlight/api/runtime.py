"""What a loaded model is made of. The modules below `Model` take this, and so need not know of it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from rushlight.core.engine.engine import Engine
from rushlight.core.models.spec import ModelSpec
from rushlight.core.tasks.embedding import Pooler
from rushlight.core.tensors.checkpoint import Checkpoint
from rushlight.prompts import Template, load_template
from rushlight.tokenizers.protocol import Tokenizer

Stamp = tuple[str, int, int]  # a file's path, size and time of change


@with_config(ConfigDict(extra="forbid"))
class Origin(TypedDict, total=False):
    """The arguments of `load` that bear on what a model says."""

    model: str
    context: int
    lora: str
    quantize: str
    template: str


def stamps(files: Iterable[Path]) -> list[Stamp]:
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


@dataclass(eq=False)
class Runtime:
    name: str
    checkpoint: Checkpoint
    spec: ModelSpec
    tokenizer: Tokenizer
    engine: Engine
    origin: Origin
    file_stamps: list[Stamp]  # as they were at loading, since a file may be replaced while its model is in use

    @property
    def context(self) -> int:
        return self.spec.context

    @cached_property
    def template(self) -> Template | None:
        """Loaded on first use, so that a broken one does not stand in the way of raw text."""
        return load_template(self.checkpoint.metadata, self.tokenizer, self.origin.get("template"))

    @cached_property
    def pooler(self) -> Pooler:
        return Pooler(self.engine.model)
