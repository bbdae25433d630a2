"""Turns rows as a file stores them into panels. See `layout` for the result."""

import functools
import operator
from collections.abc import Iterable

from rushlight.core.backends.native.arithmetic import maximum, nearest, sqrt
from rushlight.core.backends.native.compiler import BytesAt
from rushlight.core.backends.native.instructions import fma, from_bfloat, from_half
from rushlight.core.backends.native.layout import RUN, SHORT_WEIGHT_LENGTH, Layout
from rushlight.core.backends.native.vector import F32, U16, U32, Operand, Pointer, Value, Variable, loop, scratch, where
from rushlight.core.tensors.blocks import Bits, width
from rushlight.core.tensors.tensor import TensorType, row_bytes

EACH_BYTE = 0x01010101


def repack(panel: Value, source: BytesAt, panels: BytesAt, blocks: Value, *, layout: Layout) -> None:
    stored_bytes = row_bytes(layout.type, layout.block)
    for block in loop(0, blocks):
        first = source + (panel * layout.panel * blocks + block) * stored_bytes
        stored = _Stored(first, blocks * stored_bytes, stored_bytes, layout.panel)
        header = (panels + (panel * blocks + block) * layout.block_bytes).of(U16)
        body = (header + layout.header_words * layout.panel).of(U32)
        fill = {"bytes": _fill_codes, "shorts": _fill_shorts, "floats": _fill_floats}[layout.inputs.word]
        fill(stored, header, body, layout)


class _Stored:
    """One block of each of a panel's rows, transposed so that each lane reads its own row."""

    def __init__(self, first: Pointer, stride: Value, size: int, rows: int) -> None:
        self.rows = rows
        self.words = scratch(U32, (size // 4 + 1) * rows)
        for row in loop(0, rows):
            block = first + row * stride
            for index in range(size // 4):
                self.words[index * rows + row] = block.of(U32)[index]
            self.words[size // 4 * rows + row] = (block + (size - 2)).of(U16)[0].to(U32)  # a half word may be left

    def word(self, index: Operand) -> Value:
        return self.words[index * self.rows, self.rows]

    def at(self, byte: int) -> Value:
        """The four bytes from there."""
        low = self.word(byte // 4)
        return low >> 8 * (byte % 4) | self.word(byte // 4 + 1) << 32 - 8 * (byte % 4) if byte % 4 else low

    def field(self, part: Bits, index: int) -> Value:
        byte, shift = part.place(index)
        return self.word(byte // 4) >> (8 * (byte % 4) + shift) & part.mask

    def quad(self, part: Bits, first: int) -> Value:
        """The fields of four consecutive codes, one in each byte."""
        byte, shift = part.place(first)
        if all(part.place(first + i) == (byte + i, shift) for i in range(4)):
            return self.at(byte) >> shift & part.mask * EACH_BYTE
        return _merge(self.field(part, first + i) << 8 * i for i in range(4))

    def integer(self, parts: tuple[Bits, ...], index: int) -> Value:
        return _merge(self.field(part, index) << width(parts[:n]) for n, part in enumerate(parts))


def _merge(parts: Iterable[Value]) -> Value:
    return functools.reduce(operator.or_, parts)


def _fill_codes(stored: _Stored, header: Pointer, body: Pointer, layout: Layout) -> None:
    form, rows = layout.stored, layout.panel
    words = [stored.field(Bits(16, lambda at: (at, 0)), at) for at in (form.d_at, form.m_at) if at is not None]
    if form.m_sign < 0:
        words[1] ^= 0x8000
    position = 16 * len(words)
    words += [(U32 * rows)(0)] * (layout.header_words + 1 - len(words))
    for parts, flip in ((form.scales, form.scale_zero * form.signed_scales), (form.minima, 0)):
        for group in range(form.size // form.group if parts else 0):
            value = (stored.integer(parts, group) ^ flip) << position % 16
            words[position // 16] |= value
            words[position // 16 + 1] |= value >> 16
            position += width(parts)
    for index in range(layout.header_words):
        header[index * rows, rows] = words[index].to(U16)

    flip = layout.inputs.zero * EACH_BYTE if form.signed_codes else 0
    for start in range(0, form.size, RUN):
        for part in form.codes:
            per_word = 8 // part.width  # consecutive quads share a word, each above the one before
            for first in range(start, start + RUN, 4 * per_word):
                quads = (stored.quad(part, first + 4 * n) << n * part.width for n in range(per_word))
                body[0, rows] = _merge(quads) ^ flip
                body += rows


def _fill_shorts(stored: _Stored, header: Pointer, body: Pointer, layout: Layout) -> None:
    rows = layout.panel

    def pair(index: Value) -> list[Value]:
        halves = stored.word(index) & 0xFFFF, stored.word(index) >> 16
        return [(from_half if layout.type == TensorType.F16 else from_bfloat)(x.to(U16)) for x in halves]

    squares = Variable((F32 * rows)(0))
    for index in loop(0, layout.run_words):
        for x in pair(index):
            squares.value = fma(x, x, squares.value)
    # A power of two, so that all but the smallest weights stay exact. It is kept as a bfloat16.
    least = maximum(sqrt(squares.value) * (1 / SHORT_WEIGHT_LENGTH), 2.0**-80)
    scale = where(least < 2.0**100, ((least.view(U32) + 0x7FFFFF) & 0x7F800000).view(F32), float("nan"))
    header[0, rows] = (scale.view(U32) >> 16).to(U16)
    inverse = 1 / scale
    for index in loop(0, layout.run_words):
        low, high = (nearest(x * inverse).view(U32) for x in pair(index))
        body[index * rows, rows] = low & 0xFFFF | high << 16


def _fill_floats(stored: _Stored, header: Pointer, body: Pointer, layout: Layout) -> None:
    for index in range(layout.run_words):
        body[index * layout.panel, layout.panel] = stored.word(index)
