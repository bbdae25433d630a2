"""Reads quantized blocks, with one row of the matrix in each lane.

`core/tensors/blocks.py` says where each bit of a block lies, and that

    weight = d * scale * level(code) + m * minimum

All the choices here are made at compile time, so a kernel is only its own type's loads and shifts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from rushlight.core.backends.native.kernels.bit_fields import (
    in_consecutive_bytes,
    merge_bits,
    places,
    with_offsets,
)
from rushlight.core.backends.native.kernels.codebooks import CodebookReader
from rushlight.core.jit.arithmetic import maximum
from rushlight.core.jit.instructions import from_half, load_transposed, look_up
from rushlight.core.jit.memory import ceil_div
from rushlight.core.jit.vector import (
    F32,
    I32,
    U8,
    U16,
    U32,
    Pointer,
    Type,
    Value,
    join,
    target,
    where,
)
from rushlight.core.tensors.blocks import Bits, BlockFormat, Grid, Part, Trits

EACH_BYTE = 0x01010101  # times a byte, it is a word of four such bytes
LOAD_BYTES = 16  # that are loaded from a row at once


class Factors(NamedTuple):
    """What turns a group's levels into weights, for each row: `scale * level + minimum`."""

    scale: Value
    minimum: Value | None = None


def first_word_byte(form: BlockFormat) -> int:
    """Return where a block's whole words start: after its loose bytes, if those come first."""
    return len(form.loose_bytes) if 0 in form.loose_bytes else 0


def loose_type(form: BlockFormat) -> Type:
    """Return the type that holds a block's loose bytes."""
    return Type("u", 8 * len(form.loose_bytes))


class BlockReader(ABC):
    """Reads one block of each of some rows. A subclass knows how they lie.

    Bytes are loaded when they are first asked for, and never from outside the block.
    """

    codebook: CodebookReader  # for a type that has one, as it is stored

    def __init__(self, form: BlockFormat) -> None:
        self.form = form
        self._small_quads: dict[tuple[tuple[Bits, ...], int], Value] = {}

    def levels(self, group: int, word: int, zero: int) -> Value:
        """Return one word of a group: four columns' levels plus `zero`, with one in each byte."""
        codes = self._quad(self.form.codes, group * self.form.group + 4 * word)
        if self.form.table:
            return look_up([level + zero for level in self.form.table], codes)
        if self.form.signed_codes:
            return codes ^ (zero * EACH_BYTE)
        return codes

    def factors(self, group: int) -> Factors:
        """Return a group's scale, and its minimum if it has one."""
        scale = self._scale(group)
        if self._m is None:
            return Factors(scale)
        if not self.form.minima:
            return Factors(scale, self._m)
        minimum = self._small_integer(self.form.minima, group).view(I32).to(F32)
        return Factors(scale, self._m * minimum)

    # Scales and minima. `_d` and `_m` are kept, as LLVM would load and convert them again after
    # each pinned sum.

    @cached_property
    def _d(self) -> Value:
        return from_half(self.integer(self.form.d, 0).to(U16)) * self.form.unit

    @cached_property
    def _m(self) -> Value | None:
        if self.form.m_at is None:
            return None
        return from_half(self.bits(self.form.m_at, 0, 16).to(U16)) * self.form.m_sign

    def _scale(self, group: int) -> Value:
        """Return `d * scale` for a group."""
        form = self.form
        if form.scale_format == "e8m0":
            # It is a float's exponent. The two smallest, being subnormal and slow, count as 0.
            exponent = self.integer(form.scales, group).view(I32) + round(math.log2(form.unit))
            return (maximum(exponent, 0) << 23).view(F32)
        if form.scale_format == "e4m3":
            # As a half's bits it is 256 times too small. Its NaN, 0x7F, counts as 0.
            code = self.integer(form.scales, group)
            half_bits = where(code.equals(0x7F), 0, code) << 7
            return from_half(half_bits.to(U16)) * (256 * form.unit)

        d = self._d
        if not form.scales:
            return d
        code = self._small_integer(form.scales, group)
        if form.signed_scales:
            code ^= form.scale_zero
        if form.scale_format == "odd":
            return d * (2 * code.view(I32) + 1).to(F32)
        return d * (code.view(I32) - form.scale_zero).to(F32)

    # Integers

    def integer(self, parts: tuple[Bits, ...], index: int) -> Value:
        """Return one integer of a series, put together from its parts."""
        return merge_bits(
            self._field(part, index) << offset for part, offset in with_offsets(parts)
        )

    def _field(self, part: Bits, index: int) -> Value:
        byte, shift = part.place(index)
        return self.bits(byte, shift, part.width) & part.mask

    def _small_integer(self, parts: tuple[Bits, ...], index: int) -> Value:
        """Return a scale or a minimum. Four in neighbouring bytes are put together at once."""
        first = index // 4 * 4
        are_neighbours = all(in_consecutive_bytes(part, first, 4) for part in parts)
        if len(parts) == 1 or not are_neighbours:
            return self.integer(parts, index)
        if (parts, first) not in self._small_quads:
            self._small_quads[parts, first] = self._quad(parts, first)
        return (self._small_quads[parts, first] >> 8 * (index % 4)) & 0xFF

    def _quad(self, parts: tuple[Part, ...], first: int) -> Value:
        """Return four consecutive integers of a series, with one in each byte of a word."""
        return merge_bits(
            self._quad_part(part, first, offset) for part, offset in with_offsets(parts)
        )

    def _quad_part(self, part: Part, first: int, offset: int) -> Value:
        """Return one part of four integers, each in its byte and `offset` bits from the bottom."""
        mask = (((1 << part.width) - 1) << offset) * EACH_BYTE
        if isinstance(part, Grid):
            octet, column = divmod(first, 8)
            return (self.codebook.octet(octet) >> column) & mask

        part_bytes, shifts = places(part, range(first, first + 4))
        if isinstance(part, Trits):
            return self._trit_quad(part_bytes, digits=shifts)
        if in_consecutive_bytes(part, first, 4):
            return _shift_left(self.bits(part_bytes[0], 0, 32), offset - shifts[0]) & mask
        if part.width == 1 and len(set(part_bytes)) == 1:
            words, byte = self._words_holding(part_bytes[0], 1)
            return _bits_to_bytes(words[byte // 4], byte % 4, shifts) & mask
        return merge_bits(self._field(part, first + n) << (8 * n + offset) for n in range(4))

    def _trit_quad(self, part_bytes: list[int], digits: list[int]) -> Value:
        """Return four codes in base 3: one digit of four bytes, or two digits of two."""
        first_byte = part_bytes[0]
        words = self.bits(first_byte, 0, 8 * len(set(part_bytes)))
        stored = words.view(U8)
        if len(set(part_bytes)) < 4:
            starts = range(-first_byte, len(stored) - first_byte, 4)
            stored = stored.shuffle([start + byte for start in starts for byte in part_bytes])
        # Each product brings the wanted digit to the front of a fraction of 256.
        fractions = stored * stored.type([3**digit for digit in digits] * len(words))
        return ((fractions > 85).to(U8) + (fractions > 170).to(U8)).view(U32)

    # Loads

    def bits(self, byte: int, shift: int, count: int) -> Value:
        """Return words that start with `count` bits of the block. Those above are not cleared."""
        words, byte_in_words = self._words_holding(byte, ceil_div(shift + count, 8))
        word, shift = divmod(8 * byte_in_words + shift, 32)
        result = words[word] >> shift
        if shift + count > 32:
            result |= words[word + 1] << (32 - shift)
        return result

    @abstractmethod
    def _words_holding(self, byte: int, size: int) -> tuple[list[Value], int]:
        """Return consecutive words that hold some bytes, and where those start in them."""


class StoredReader(BlockReader):
    """Reads blocks as a file stores them, and transposes them in registers."""

    def __init__(
        self, blocks: Sequence[Pointer], form: BlockFormat, grid_words: Pointer | None = None
    ) -> None:
        """`blocks` has an address for each lane. Without `grid_words`, no codebook is read."""
        super().__init__(form)
        self.blocks = blocks
        self._loaded: dict[int, list[Value]] = {}  # by their first byte
        if form.grid and grid_words:
            self.codebook = CodebookReader(blocks, form.grid, form.size, grid_words, self.bits)

    def bits(self, byte: int, shift: int, count: int) -> Value:
        if count <= 16 and self.form.size == self.form.group:
            # A block's lone scale is not worth a transpose.
            return join([(block + byte).of(U16)[0] for block in self.blocks]).to(U32) >> shift
        return super().bits(byte, shift, count)

    def _words_holding(self, byte: int, size: int) -> tuple[list[Value], int]:
        for start, words in self._loaded.items():
            if start <= byte <= start + LOAD_BYTES - size:
                return words, byte - start
        start = min(byte, self.form.nbytes - LOAD_BYTES)
        self._loaded[start] = load_transposed([block + start for block in self.blocks])
        return self._loaded[start], byte - start


class InterleavedReader(BlockReader):
    """Reads blocks that lie together as [word, row], and then [row, loose byte]."""

    def __init__(self, blocks: Sequence[Pointer], form: BlockFormat) -> None:
        """`blocks` has an address for each register's worth of rows."""
        super().__init__(form)
        self.blocks = blocks

    def _words_holding(self, byte: int, size: int) -> tuple[list[Value], int]:
        form = self.form
        if byte in form.loose_bytes:
            loose = self._load(form.nbytes // 4, loose_type(form))
            return [loose.to(U32)], byte - form.loose_bytes[0]
        first_word, byte_in_word = divmod(byte - first_word_byte(form), 4)
        words = range(first_word, first_word + ceil_div(byte_in_word + size, 4))
        return [self._load(word, U32) for word in words], byte_in_word

    def _load(self, word: int, element: Type) -> Value:
        """Return an element for each row, from where a word's place is."""
        lanes = target().lanes
        starts = [block + 4 * word * lanes for block in self.blocks]
        return join([start.of(element)[0, lanes] for start in starts])


def _shift_left(words: Value, bits: int) -> Value:
    """Return words shifted to the left, or to the right if `bits` is negative."""
    return words << bits if bits >= 0 else words >> -bits


def _bits_to_bytes(words: Value, byte: int, shifts: list[int]) -> Value:
    """Return four bits of one byte of each word, each as a byte of all zeros or all ones."""
    picks = [4 * (index // 4) + byte for index in range(4 * len(words))]
    copies = words.view(U8).shuffle(picks)
    wanted = copies.type([1 << shift for shift in shifts] * len(words))
    return where((copies & wanted).equals(wanted), copies.type(255), 0).view(U32)
