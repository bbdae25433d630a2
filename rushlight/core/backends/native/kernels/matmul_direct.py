"""The product of quantized weights with a few tokens, as in decoding and in checking drafts.

The weights pass through the registers once, so the memory sets the pace. A core reads several long
streams a fifth faster than one. So rows that are multiplied together are not neighbours: a section
of the matrix is cut into strips, and each item takes the next rows of every strip.
"""

from collections.abc import Sequence
from functools import partial

from rushlight.core.backends.native.kernels.matmul_quantized import (
    InputGroup,
    QuantizedMatrix,
    add_scaled,
    group_dots,
)
from rushlight.core.backends.native.kernels.tiles import Operands
from rushlight.core.backends.native.kernels.untransposed import untransposed_dots
from rushlight.core.backends.native.layout import BYTE_RUN
from rushlight.core.jit.arithmetic import minimum
from rushlight.core.jit.instructions import prefetch
from rushlight.core.jit.memory import LINE_BYTES
from rushlight.core.jit.vector import I64, Pointer, Value, Variable, join, loop, target

MAX_DIRECT_TOKENS = 3  # for so few, unpacking the weights beforehand does not pay

STRIP_BYTES = 100_000  # both much shorter and much longer ones were measured to be slower
# A block's scales may be at its end, so it is asked for at least this long before it is reached.
MIN_LEAD_BYTES = 256


def multiply_directly(
    matrix: QuantizedMatrix, item: Value, operands: Operands, token_count: int
) -> None:
    """Multiply a panel's worth of rows. The matrix has as many items as panels."""
    panel_rows = matrix.layout.panel
    # Two bands of interleaved rows share each load of the inputs. Stored ones fill one register.
    strips = 2 if matrix.layout.interleaved else target().lanes
    item_rows = panel_rows // strips  # in each strip

    section_panels = _section_panels(matrix, item_rows)
    item_in_section = item % section_panels
    first_panel = item - item_in_section
    strip_rows = minimum(matrix.panels - first_panel, section_panels) * item_rows
    item_start = first_panel * panel_rows + item_in_section * item_rows

    for row in loop(item_start, item_start + item_rows, matrix.band_rows):
        first_rows = [row + strip * strip_rows for strip in range(strips)]
        _multiply_bands(matrix, first_rows, operands, token_count)


def _section_panels(matrix: QuantizedMatrix, item_rows: int) -> Value:
    """Return the panels in every section but the last, which may have fewer.

    It is an odd number, so that the strips start in different sets of the cache.
    """
    wanted = I64(STRIP_BYTES) // (item_rows * matrix.row_bytes) + 1
    return (minimum(wanted, matrix.panels) - 1) | 1


def _multiply_bands(
    matrix: QuantizedMatrix, first_rows: Sequence[Value], operands: Operands, token_count: int
) -> None:
    """Multiply the bands that start at these rows, side by side."""
    band_rows = matrix.band_rows
    bands = [matrix.band_start(row) for row in first_rows]
    tokens = [operands.first_token + index for index in range(token_count)]
    inputs = [operands.x[token] for token in tokens]
    bias = join([operands.bias[row, band_rows] for row in first_rows])
    sums = [Variable(bias) for _ in tokens]

    for block in loop(0, matrix.blocks):
        _add_block(sums, matrix, bands, block, inputs)

    for token, token_sums in zip(tokens, sums, strict=True):
        for band, row in enumerate(first_rows):
            lanes = slice(band * band_rows, (band + 1) * band_rows)
            operands.out[token][row, band_rows] = token_sums.value[lanes]


def _add_block(
    sums: list[Variable],
    matrix: QuantizedMatrix,
    bands: Sequence[Pointer],
    block: Value,
    inputs: list[Pointer],
) -> None:
    """Add one block of some bands to each token's sums."""
    layout = matrix.layout
    form = layout.inputs
    rows = len(bands) * matrix.band_rows
    runs = layout.block // BYTE_RUN
    reader = matrix.reader(bands, block)
    untransposed = None
    if len(inputs) == 1 and not layout.interleaved:
        untransposed = untransposed_dots(reader.blocks, layout)

    for run in range(runs):
        _prefetch_share(reader.blocks, matrix.band_block_bytes, run, runs)
        input_runs = [x + (block * runs + run) * form.run_words for x in inputs]
        if untransposed:
            dots_by_group = untransposed.of_run(run, input_runs[0])
        for group_in_run in range(form.groups):
            group = run * form.groups + group_in_run
            input_groups = [InputGroup(x, group_in_run, form) for x in input_runs]
            if untransposed:
                dots = [dots_by_group[group_in_run] + input_groups[0].zero_correction()]
            else:
                levels = partial(reader.levels, group, zero=form.zero)
                dots = group_dots(levels, input_groups, rows, layout)
            add_scaled(sums, dots, reader.factors(group), input_groups)


def _prefetch_share(blocks: Sequence[Pointer], block_bytes: int, share: int, shares: int) -> None:
    """Ask for one share of a block's worth of each stream, some way beyond these blocks."""
    ahead = target().prefetch
    lead = max(ahead.bytes_ahead // len(blocks), block_bytes + MIN_LEAD_BYTES)
    lines = [(block, line) for line in range(0, block_bytes, LINE_BYTES) for block in blocks]
    first = share * len(lines) // shares
    stop = (share + 1) * len(lines) // shares
    for block, line in lines[first:stop]:
        prefetch(block + (lead + line), ahead.level)
