"""Copies quantized rows so that the matrix product need not transpose them. No weight changes."""

from rushlight.core.backends.native.kernels.bit_fields import merge_bits
from rushlight.core.backends.native.kernels.blocks import StoredReader, first_word_byte, loose_type
from rushlight.core.backends.native.layout import expanded_format
from rushlight.core.jit.compiler import BytesAt, IdsAt
from rushlight.core.jit.vector import U32, Value, loop, target
from rushlight.core.tensors.blocks import FORMATS
from rushlight.core.tensors.tensor import TensorType


def interleave(
    item: Value, source: BytesAt, panels: BytesAt, blocks: Value, *, kind: TensorType
) -> None:
    """Copy a register's worth of rows from [row, block, byte] to [block, word, row].

    Where a block is no whole number of words, the rows' loose bytes follow its last word.
    """
    form = FORMATS[kind]
    lanes = target().lanes
    row_bytes = blocks * form.nbytes
    words = form.nbytes // 4
    item_bytes = lanes * row_bytes

    for block in loop(0, blocks):
        first = source + item * item_bytes + block * form.nbytes
        reader = StoredReader([first + row * row_bytes for row in range(lanes)], form)
        out = panels + item * item_bytes + block * (lanes * form.nbytes)
        for word in range(words):
            out.of(U32)[word * lanes, lanes] = reader.bits(first_word_byte(form) + 4 * word, 0, 32)
        if form.loose_bytes:
            element = loose_type(form)
            loose = reader.bits(form.loose_bytes[0], 0, element.bits).to(element)
            (out + 4 * words * lanes).of(element)[0, lanes] = loose


def expand(
    item: Value,
    source: BytesAt,
    panels: BytesAt,
    blocks: Value,
    grid_words: IdsAt,
    *,
    kind: TensorType,
) -> None:
    """Do as `interleave` for a type with a codebook, whose blocks become an `ExpandedFormat`."""
    stored = FORMATS[kind]
    expanded = expanded_format(kind)
    lanes = target().lanes
    row_bytes = blocks * stored.nbytes

    for block in loop(0, blocks):
        first = source + item * lanes * row_bytes + block * stored.nbytes
        starts = [first + row * row_bytes for row in range(lanes)]
        reader = StoredReader(starts, stored, grid_words.of(U32))
        out = (panels + (item * blocks + block) * (lanes * expanded.nbytes)).of(U32)
        out[0, lanes] = reader.integer(stored.d, 0)
        for word in range(expanded.scale_words):
            scales = [reader.integer(stored.scales, 8 * word + n) << 4 * n for n in range(8)]
            out[(1 + word) * lanes, lanes] = merge_bits(scales)
        octets = out + (1 + expanded.scale_words) * lanes
        for octet in range(stored.size // 8):
            octets[octet * lanes, lanes] = reader.codebook.octet(octet)
