"""The matrix product, for every weight layout: out[token] = weights . x[token] + bias.

An item is one panel of the matrix against one group of tokens, taken a register tile at a time. Every output is
summed block by block from the left, whatever the tile, so the number of tokens cannot change a single bit.
"""

from rushlight.core.backends.native.arithmetic import largest_magnitude, maximum, nearest, sqrt, total
from rushlight.core.backends.native.compiler import BytesAt, FloatsAt, Table, WordsAt
from rushlight.core.backends.native.instructions import Dot, fma, from_bfloat, from_half, look_up, prefetch
from rushlight.core.backends.native.layout import RUN, SHORT_INPUT_LENGTH, InputFormat, Layout
from rushlight.core.backends.native.target import Prefetch
from rushlight.core.backends.native.vector import (
    F32,
    I8,
    I16,
    I32,
    U8,
    U16,
    U32,
    Pointer,
    Value,
    Variable,
    loop,
    repeat_while,
    runs,
    scratch,
    target,
)
from rushlight.core.tensors.blocks import width

BATCH_PREFETCH = Prefetch(bytes_ahead=8192, level=2)  # several tokens' inputs need the first level for themselves
TILES = {32: (6, 4, 2, 1), 16: (4, 2, 1)}  # tokens at a time, by the number of registers


def encode_inputs(row: Value, x: Table, out: Table, *, columns: int, form: InputFormat) -> None:
    """One row of floats in the form that a layout multiplies by, padded with zeros to whole runs."""
    _encode(x[row], out[row], columns, form)


def encode_heads(row: Value, x: Table, out: Table, heads: Value, *, columns: int, form: InputFormat) -> None:
    for head in loop(0, heads):
        _encode(x[row] + head * columns, out[row] + head * (-(-columns // form.run) * form.run_words), columns, form)


def _encode(x: Pointer, out: Pointer, columns: int, form: InputFormat) -> None:
    for start, count in runs(columns, form.run):
        values = x[start, count].padded(form.run)
        run = out + start // form.run * form.run_words
        if form.word == "floats":
            run[0, form.run] = values
            continue
        peak = largest_magnitude(values)
        if form.word == "bytes":
            scale, element = peak * (1 / 127), I8
        else:
            scale, element = maximum(peak * (1 / 32767), sqrt(total(values * values)) * (1 / SHORT_INPUT_LENGTH)), I16
        integers = nearest(values * (1 / maximum(scale, 1e-20)))
        run.of(element)[0, form.run] = integers.to(element)
        run[form.value_words] = scale
        for group in range(RUN // form.group if form.word == "bytes" else 0):
            summed = total(integers[group * form.group : (group + 1) * form.group])
            word = summed.to(F32) * scale if form.minima else (summed * -form.zero).view(F32)
            run[form.value_words + 1 + group] = word


def rounding_error(row: Value, x: Table, out: Table, *, columns: int) -> None:
    """What `encode_inputs` loses of a row when it makes bytes."""
    for at in runs(columns, RUN):
        values = x[row][at]
        scale = largest_magnitude(values.padded(RUN)) * (1 / 127)
        out[row][at] = values - nearest(values * (1 / maximum(scale, 1e-20))).to(F32) * scale


def matmul(
    item: Value,
    groups: WordsAt,  # for each group: its expert, its first token and the one after its last
    weights: BytesAt,
    bias: FloatsAt,
    panels: Value,
    blocks: Value,
    x: Table,
    out: Table,
    *,
    layout: Layout,
) -> None:
    group, panel = groups + item // panels * 3, item % panels
    _multiply(group, group[0] * panels + panel, panel, weights, bias, blocks, x, out, layout)


def matmul_by_head(
    item: Value,
    groups: WordsAt,
    weights: BytesAt,
    bias: FloatsAt,
    panels: Value,  # of all the heads, whose outputs are each padded to whole ones
    blocks: Value,
    x: Table,
    out: Table,
    heads: Value,
    *,
    layout: Layout,
) -> None:
    panel, head_bytes = item % panels, blocks * (layout.block // layout.inputs.run * layout.inputs.run_words * 4)
    own = Table(x.start + panel // (panels // heads) * head_bytes, x.stride)
    _multiply(groups + item // panels * 3, panel, panel, weights, bias, blocks, own, out, layout)


def _multiply(
    group: Pointer,
    stored: Value,  # the panel's number among those of all the experts
    panel: Value,
    weights: Pointer,
    bias: Pointer,
    blocks: Value,
    x: Table,
    out: Table,
    layout: Layout,
) -> None:
    first_block = weights + stored * blocks * layout.block_bytes
    token, stop = Variable(group[1]), group[2]
    for tile in TILES[target().registers]:
        with repeat_while(lambda: token.value + tile <= stop):
            sums = [Variable(bias[stored * layout.panel, layout.panel]) for _ in range(tile)]
            inputs = [x[token.value + t] for t in range(tile)]
            for block in loop(0, blocks):
                _add_block(sums, first_block + block * layout.block_bytes, inputs, block, layout)
            for t, summed in enumerate(sums):
                out[token.value + t][panel * layout.panel, layout.panel] = summed.value
            token.value += tile


def _add_block(sums: list[Variable], block: Pointer, inputs: list[Pointer], index: Value, layout: Layout) -> None:
    header, form, rows = block.of(U16), layout.inputs, layout.panel
    run_count, groups = layout.block // form.run, RUN // form.group
    ahead = target().prefetch if len(sums) == 1 else BATCH_PREFETCH
    _prefetch(header, 2 * rows * layout.header_words, ahead)
    factors = _group_factors(header, layout)
    for run in loop(0, run_count):
        words = (header + layout.header_words * rows).of(U32) + run * layout.run_words * rows
        _prefetch(words, 4 * rows * layout.run_words, ahead)
        xs = [x + (index * run_count + run) * form.run_words for x in inputs]
        if form.word == "floats":
            for column in range(form.run):
                weights = words.of(F32)[column * rows, rows]
                for summed, x in zip(sums, xs, strict=True):
                    summed.value = fma(weights, x[column], summed.value)
            continue
        for group in range(groups):
            offsets = [x + form.value_words + 1 + group for x in xs]
            dots = [Dot((I32 * rows)(offset.of(I32)[0] if form.zero else 0), layout.level_bits) for offset in offsets]
            for word in range(group * form.value_words // groups, (group + 1) * form.value_words // groups):
                levels = _levels(words, word, layout)
                for dot, x in zip(dots, xs, strict=True):
                    dot.add(levels, (I32 * rows)(x.of(I32)[word]))
            scale, *minimum = (factor[(run * groups + group) * rows, rows] for factor in factors)
            for summed, dot, x, offset in zip(sums, dots, xs, offsets, strict=True):
                summed.value = fma(dot.total().to(F32), scale * x[form.value_words], summed.value)
                if minimum:
                    summed.value = fma(minimum[0], offset[0], summed.value)


def _prefetch(start: Pointer, size: int, ahead: Prefetch) -> None:
    for line in range(0, size, 64):
        prefetch(start.of(U8) + (line + ahead.bytes_ahead), ahead.level)


def _levels(words: Pointer, quad: int, layout: Layout) -> Value:
    """Word `quad` of a run as `Dot` takes it: each byte gathers its code's bits from the planes."""
    rows = layout.panel
    if not layout.quantized:
        return words[quad * rows, rows]
    codes, low_bits = (U32 * rows)(0), 0
    for bits in layout.planes:
        word, shift = words[(low_bits + quad * bits // 8) * rows, rows], quad * bits % 8 - low_bits
        codes |= (word >> shift if shift >= 0 else word << -shift) & ((2**bits - 1) << low_bits) * 0x01010101
        low_bits += bits
    table = layout.stored.table
    return look_up([level + layout.inputs.zero for level in table], codes) if table else codes


def _group_factors(header: Pointer, layout: Layout) -> list[Pointer]:
    """A block's scales as floats [groups, panel], and likewise its minima if it has any."""
    rows, position = layout.panel, 16 * layout.factors
    groups = layout.block // layout.inputs.group if layout.quantized else 1
    factors = [scratch(F32, groups * rows) for _ in range(layout.factors)]
    for which, factor in enumerate(factors):
        word = header[which * rows, rows]
        shared = from_half(word) if layout.quantized else from_bfloat(word)
        if groups == 1:
            factor[0, rows] = shared
            continue
        form = layout.stored
        bits, zero = (width(form.minima), 0) if which else (width(form.scales), form.scale_zero)
        for group in range(groups):
            packed = header[position // 16 * rows, rows].to(I32)
            if position % 16 + bits > 16:
                packed |= header[(position // 16 + 1) * rows, rows].to(I32) << 16
            factor[group * rows, rows] = shared * ((packed >> position % 16 & 2**bits - 1) - zero).to(F32)
            position += bits
    return factors
