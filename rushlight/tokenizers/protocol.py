"""What the rest of Rushlight knows about a tokenizer."""

from collections.abc import Sequence
from typing import Protocol


class TextStream(Protocol):
    """Turns ids into text as they arrive. The pieces join to exactly what `Tokenizer.decode` gives."""

    def push(self, token: int) -> str:
        """The text that is now certain, which may be none."""

    def flush(self) -> str:
        """The rest. An unfinished character becomes U+FFFD."""


class Tokenizer(Protocol):
    size: int  # ids from here up are padding in the model, and decode to nothing
    prefix_ids: tuple[int, ...]  # what the model expects before a raw text, such as BOS or [CLS]
    suffix_ids: tuple[int, ...]  # and after it
    end_ids: frozenset[int]  # every id that ends a reply

    def encode(self, text: str, *, controls: bool = False) -> list[int]:
        """The text's own ids. Control tokens that are spelled out in it stay text unless `controls` is set."""

    def encode_pair(self, first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
        """Two encoded texts framed as a cross-encoder expects: the ids, and each one's segment."""

    def decode(self, ids: Sequence[int]) -> str:
        """Control tokens vanish."""

    def stream(self, before: Sequence[int] = ()) -> TextStream:
        """A stream that continues the text of `before`, so that a leading space is kept."""

    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it."""

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text: nothing for a control token."""

    def control_id(self, name: str) -> int | None:
        """The control token that is spelled `name`."""
