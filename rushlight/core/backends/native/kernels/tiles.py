"""What the quantized and the float product share: their operands, and the walk over the tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rushlight.core.jit.compiler import Table
from rushlight.core.jit.instructions import prefetch
from rushlight.core.jit.memory import LINE_BYTES
from rushlight.core.jit.target import Prefetch
from rushlight.core.jit.vector import U8, Pointer, Value, Variable, repeat_while, target

TILE_TOKENS = {32: (6, 4, 3, 2, 1), 16: (4, 3, 2, 1)}  # by the number of registers


@dataclass(frozen=True)
class Operands:
    """All that some rows of weights meet. `bias` and `out` start at the first of those rows."""

    first_token: Value
    stop_token: Value
    x: Table  # [token, run, word], as `encode.py` writes it
    bias: Pointer
    out: Table

    def from_row(self, row: Value) -> "Operands":
        """Return the operands of the rows from one on."""
        out = Table(self.out.start + 4 * row, self.out.stride)
        return replace(self, bias=self.bias + row, out=out)

    def token_tiles(self) -> Iterator[list[Value]]:
        """Loop over the tokens, as many at a time as there are registers for.

        The body is emitted once for each size of tile, from the largest down.
        """
        token = Variable(self.first_token)
        for size in TILE_TOKENS[target().registers]:
            with repeat_while(lambda: token.value + size <= self.stop_token):
                yield [token.value + index for index in range(size)]
                token.value += size


def prefetch_ahead(start: Pointer, size: int, ahead: Prefetch) -> None:
    """Ask for `size` bytes that lie some way beyond `start`."""
    for line in range(0, size, LINE_BYTES):
        prefetch(start.of(U8) + (line + ahead.bytes_ahead), ahead.level)
