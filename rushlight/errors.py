"""How the library speaks up: one exception for bad input, and one logger for notices."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class RushlightError(Exception):
    """Bad input or a failure that the user can act on. The message is one line that names the cause."""


class ContextOverflowError(RushlightError):
    """A prompt is longer than the context. A server's protocols each have a code for this."""

    def __init__(self, tokens: int | str, context: int) -> None:
        super().__init__(f"the prompt has {tokens} tokens, but the context holds {context}")
        self.tokens, self.context = tokens, context

    def __reduce__(self) -> tuple[type, tuple[int | str, int]]:
        return type(self), (self.tokens, self.context)


# A warning is something the user must hear (Python prints it on stderr unless logging is configured).
# An info record is detail for `--verbose`.
log = logging.getLogger("rushlight")


@contextmanager
def silenced() -> Iterator[None]:
    """For a trial run, whose notices the real one will give. Other threads are still heard."""
    own = threading.get_ident()

    def from_others(record: logging.LogRecord) -> bool:
        return record.thread != own

    log.addFilter(from_others)
    try:
        yield
    finally:
        log.removeFilter(from_others)
