"""The product of a panel of quantized weights with many tokens, as in prefill."""

from functools import partial
from typing import NamedTuple

from rushlight.core.backends.native.kernels.blocks import BlockReader, Factors
from rushlight.core.backends.native.kernels.matmul_quantized import (
    InputGroup,
    QuantizedMatrix,
    add_scaled,
    group_dots,
)
from rushlight.core.backends.native.kernels.tiles import Operands, prefetch_ahead
from rushlight.core.backends.native.layout import BYTE_RUN, Layout
from rushlight.core.jit.arithmetic import minimum
from rushlight.core.jit.target import Prefetch
from rushlight.core.jit.vector import (
    F32,
    U32,
    Pointer,
    Value,
    Variable,
    loop,
    scratch,
    target,
    when,
)

STRETCH_COLUMNS = 512  # that are unpacked at once


class _Blocks(NamedTuple):
    """Consecutive blocks of a row."""

    first: Value
    length: Value


class _Stretch:
    """STRETCH_COLUMNS of a panel, unpacked on the stack, where they stay in the first-level cache.

    It is [group, field, row]. A group's fields are its words of levels, its scale, and its minimum
    if it has one.
    """

    def __init__(self, layout: Layout) -> None:
        self.rows = layout.panel
        self.has_minima = layout.inputs.minima
        self.level_words = layout.inputs.group // 4
        self.group_words = (self.level_words + 1 + self.has_minima) * self.rows
        self.memory = scratch(U32, STRETCH_COLUMNS // layout.inputs.group * self.group_words)

    def unpack(self, matrix: QuantizedMatrix, panel: Pointer, blocks: _Blocks) -> None:
        """Fill the stretch with some of a panel's blocks."""
        lanes = target().lanes
        for row in loop(0, self.rows, lanes):
            first_lanes = range(0, lanes, matrix.band_rows)
            bands = [panel + (row + lane) * matrix.row_bytes for lane in first_lanes]
            for block in loop(0, blocks.length):
                reader = matrix.reader(bands, blocks.first + block)
                for group in range(matrix.groups_per_block):
                    group_in_stretch = block * matrix.groups_per_block + group
                    fields = self.memory + (group_in_stretch * self.group_words + row)
                    self._write_group(fields, reader, group, matrix.layout.inputs.zero)

    def _write_group(self, fields: Pointer, reader: BlockReader, group: int, zero: int) -> None:
        lanes = target().lanes
        for word in range(self.level_words):
            fields[word * self.rows, lanes] = reader.levels(group, word, zero)
        factors = reader.factors(group)
        fields.of(F32)[self.level_words * self.rows, lanes] = factors.scale
        if factors.minimum is not None:
            fields.of(F32)[(self.level_words + 1) * self.rows, lanes] = factors.minimum

    def fields(self, group: Value) -> Pointer:
        """Return a pointer to a group's fields, for `levels` and `factors`."""
        return self.memory + group * self.group_words

    def levels(self, fields: Pointer, word: int) -> Value:
        return fields[word * self.rows, self.rows]

    def factors(self, fields: Pointer) -> Factors:
        scale = fields.of(F32)[self.level_words * self.rows, self.rows]
        if not self.has_minima:
            return Factors(scale)
        return Factors(scale, fields.of(F32)[(self.level_words + 1) * self.rows, self.rows])


def multiply_unpacked(matrix: QuantizedMatrix, panel: Value, operands: Operands) -> None:
    """Multiply many tokens. Each stretch of the panel is unpacked once, and meets all of them.

    Between stretches the sums wait in `out`.
    """
    layout = matrix.layout
    blocks_per_stretch = STRETCH_COLUMNS // layout.block
    start = matrix.panel_start(panel)
    stretch = _Stretch(layout)
    for token in loop(operands.first_token, operands.stop_token):
        operands.out[token][0, layout.panel] = operands.bias[0, layout.panel]

    for first_block in loop(0, matrix.blocks, blocks_per_stretch):
        blocks = _Blocks(first_block, minimum(matrix.blocks - first_block, blocks_per_stretch))
        stretch.unpack(matrix, start, blocks)
        for tokens in operands.token_tiles():
            _add_stretch(stretch, matrix, start, blocks, operands, tokens)


def _add_stretch(
    stretch: _Stretch,
    matrix: QuantizedMatrix,
    panel: Pointer,
    blocks: _Blocks,
    operands: Operands,
    tokens: list[Value],
) -> None:
    """Add an unpacked stretch to the outputs of one tile of tokens."""
    layout = matrix.layout
    form = layout.inputs
    runs_per_block = layout.block // BYTE_RUN
    sums = [Variable(operands.out[token][0, layout.panel]) for token in tokens]
    inputs = [operands.x[token] for token in tokens]

    for run_in_stretch in loop(0, blocks.length * runs_per_block):
        run = blocks.first * runs_per_block + run_in_stretch
        for group in range(form.groups):
            fields = stretch.fields(run_in_stretch * form.groups + group)
            # Asking again for every tile would cost a tenth of the time.
            with when(tokens[0].equals(operands.first_token)):
                _prefetch_next_panel(matrix, panel, run * form.groups + group)
            input_groups = [InputGroup(x + run * form.run_words, group, form) for x in inputs]
            dots = group_dots(partial(stretch.levels, fields), input_groups, layout.panel, layout)
            add_scaled(sums, dots, stretch.factors(fields), input_groups)

    for token, token_sums in zip(tokens, sums, strict=True):
        operands.out[token][0, layout.panel] = token_sums.value


def _prefetch_next_panel(matrix: QuantizedMatrix, panel: Pointer, group: Value) -> None:
    """Ask for one group's share of the panel that follows, so that all of it comes in order."""
    share = matrix.layout.block_bytes // matrix.groups_per_block
    next_panel = panel + matrix.layout.panel * matrix.row_bytes
    prefetch_ahead(next_panel + group * share, share, Prefetch(bytes_ahead=0))
