"""One token's integer sums, from rows that stay as they are stored.

A register holds a piece of one row, or pieces of a few. The sums are transposed in place of the
weights, which is less work for a single token.
"""

from collections.abc import Sequence

from rushlight.core.backends.native.kernels.bit_fields import in_consecutive_bytes
from rushlight.core.backends.native.kernels.blocks import BlockReader
from rushlight.core.backends.native.layout import BYTE_RUN, Layout
from rushlight.core.jit.dot import Dot, transposed_totals
from rushlight.core.jit.instructions import load_side_by_side
from rushlight.core.jit.vector import I32, U32, Pointer, Value, join, target
from rushlight.core.tensors.blocks import Bits, BlockFormat

HALF_RUN = BYTE_RUN // 2


class _PieceReader(BlockReader):
    """Reads the codes of so many columns, which lie in as many bytes, from a few blocks."""

    def __init__(self, blocks: Sequence[Pointer], form: BlockFormat, columns: int) -> None:
        super().__init__(form)
        self.blocks = blocks
        self.columns = columns
        self._loaded: dict[int, Value] = {}  # by their first byte

    def _words_holding(self, byte: int, size: int) -> tuple[list[Value], int]:
        starts = [block + byte for block in self.blocks]
        if self.columns == BYTE_RUN:  # to load these again is cheaper than to keep them
            return [join([start.of(U32)[0, BYTE_RUN // 4] for start in starts])], 0
        if byte not in self._loaded:
            self._loaded[byte] = load_side_by_side(starts)
        return [self._loaded[byte]], 0


class UntransposedDots:
    """The dot products of one block of a register's worth of rows, in pieces of so many columns."""

    def __init__(self, blocks: Sequence[Pointer], layout: Layout, columns: int) -> None:
        self.layout = layout
        self.columns = columns
        self.register_rows = 4 * target().lanes // columns

        # Four readers' sums are transposed together, and so each has every fourth row.
        self.fours: list[list[_PieceReader]] = []
        rows_in_four = 4 * self.register_rows
        for first in range(0, len(blocks), rows_in_four):
            rows = blocks[first : first + rows_in_four]
            self.fours.append([_PieceReader(rows[n::4], layout.form, columns) for n in range(4)])

    def of_run(self, run: int, inputs: Pointer) -> list[Value]:
        """Return the sums of each group in one of the block's runs, with a lane for each row."""
        is_one_group = self.layout.inputs.groups == 1
        if self.columns == HALF_RUN:
            (four,) = self.fours
            if is_one_group:
                return [self._totals(four, run, inputs, [0, HALF_RUN])]
            return [self._totals(four, run, inputs, [column]) for column in (0, HALF_RUN)]

        # These lanes are [four rows, half of the run, row].
        totals = join([self._totals(four, run, inputs, [0]) for four in self.fours])
        first_half = [lane for lane in range(len(totals)) if lane % 8 < 4]
        second_half = [lane + 4 for lane in first_half]
        halves = [totals.shuffle(first_half), totals.shuffle(second_half)]
        if is_one_group:
            return [halves[0] + halves[1]]
        return halves

    def _totals(
        self, four: list[_PieceReader], run: int, inputs: Pointer, first_columns: list[int]
    ) -> Value:
        """Return the transposed sums over some pieces of a run."""
        layout = self.layout
        pieces = {}
        for column in first_columns:
            input_words = inputs.of(I32)[column // 4, self.columns // 4]
            pieces[column] = join([input_words] * self.register_rows)

        dots = []
        for reader in four:
            dot = Dot((I32 * target().lanes)(0), bits=8, max_weight=layout.max_level)
            for column, input_words in pieces.items():
                group, column_in_group = divmod(run * BYTE_RUN + column, layout.form.group)
                dot.add(reader.levels(group, column_in_group // 4, layout.inputs.zero), input_words)
            dots.append(dot)
        return transposed_totals(dots)


def untransposed_dots(blocks: Sequence[Pointer], layout: Layout) -> UntransposedDots | None:
    """Return the dots in the widest pieces that the codes come in, or None if they are in none."""
    for columns in BYTE_RUN, HALF_RUN:
        fits_a_register = columns <= 4 * target().lanes
        if fits_a_register and _codes_lie_in_pieces(layout.form, columns):
            return UntransposedDots(blocks, layout, columns)
    return None


def _codes_lie_in_pieces(form: BlockFormat, columns: int) -> bool:
    """Return whether each part of the codes of so many columns is in as many bytes, in order."""
    return all(type(part) is Bits and in_consecutive_bytes(part, 0, columns) for part in form.codes)
