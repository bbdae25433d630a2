"""Reads the codes of types in which four or eight weights are one entry of a codebook.

The unit is an octet: eight weights of a row, as the eight 4-bit codes in a word. Byte i has the
code of weight i in its low half, and that of weight 4 + i in its high half. A codebook's entry
gives the low three bits of its codes, and a field of signs gives the fourth.
"""

from collections.abc import Callable, Sequence

from rushlight.core.backends.native.kernels.bit_fields import (
    in_consecutive_bytes,
    merge_bits,
    places,
    with_offsets,
)
from rushlight.core.jit.vector import I64, U8, U16, Pointer, Value, join, loop, scratch, target
from rushlight.core.tensors.blocks import Bits, Grid, width

SIGN_TABLE_WORDS = 256  # that come before the codebook in `decoding.grid_words`
INDICES_PER_LOAD = 4  # of 16 bits each


class CodebookReader:
    """Reads one block of a register's worth of rows."""

    def __init__(
        self,
        blocks: Sequence[Pointer],
        grid: Grid,
        block_size: int,
        grid_words: Pointer,
        read_bits: Callable[[int, int, int], Value],
    ) -> None:
        """Emit the decoding of the block's indices. `read_bits` is `BlockReader.bits`."""
        self.grid = grid
        self.read_bits = read_bits
        self.codebook = grid_words + SIGN_TABLE_WORDS  # [entry's place in its octet, index]
        self.indices_per_row = block_size // grid.size
        self.octets: dict[int, Value] = {}

        self.indices = scratch(U16, target().lanes * self.indices_per_row)  # [row, entry]
        addresses = scratch(I64, len(blocks))  # so that the rows can be a loop, and not unrolled
        for lane, start in enumerate(blocks):
            addresses[lane] = start.address
        for row in loop(0, len(blocks)):
            block = Pointer.at(addresses[row], U8)
            for entry in range(0, self.indices_per_row, 16):
                indices = _unpack_indices(block, grid.index, entry, 16)
                self.indices[row * self.indices_per_row + entry, 16] = indices

    def octet(self, number: int) -> Value:
        """Return one octet of each row."""
        if number not in self.octets:
            self._load_octets_around(number)
        return self.octets[number]

    def _load_octets_around(self, number: int) -> None:
        """Make an octet, and those whose indices come with its own in one load."""
        entries_per_octet = 8 // self.grid.size
        first_entry = number * entries_per_octet // INDICES_PER_LOAD * INDICES_PER_LOAD

        # Loading lane by lane is quicker than a gather.
        entries: list[list[Value]] = [[] for _ in range(INDICES_PER_LOAD)]  # [entry][row]
        for row in range(target().lanes):
            packed = (self.indices + (row * self.indices_per_row + first_entry)).of(I64)[0]
            for entry in range(INDICES_PER_LOAD):
                place_in_octet = entry % entries_per_octet
                codebook = self.codebook + (place_in_octet << width(self.grid.index))
                index = (packed >> 16 * entry) & 0xFFFF
                entries[entry].append(codebook[index])

        for entry in range(0, INDICES_PER_LOAD, entries_per_octet):
            octet = (first_entry + entry) // entries_per_octet
            signs = self._signs(octet)
            sizes = [join(rows) for rows in entries[entry : entry + entries_per_octet]]
            self.octets[octet] = merge_bits([signs, *sizes])

    def _signs(self, octet: int) -> Value:
        """Return the top bits of an octet's eight codes."""
        signs = self.grid.signs
        byte, shift = signs.place(octet)
        field = self.read_bits(byte, shift, signs.width)
        if signs.width == 1:  # one bit serves all eight
            return (field & 1) * 0x88888888

        # This product copies each of seven bits to its place, with no carry.
        first_seven = ((field & 0x7F) * 0x01020408) & 0x08888888
        if signs.width == 8:
            return first_seven | ((field << 24) & 0x80000000)
        # The eighth makes the number of ones even, and this product adds up the seven at the top.
        return first_seven | ((first_seven * 0x11111111) & 0x80000000)


def _unpack_indices(block: Pointer, parts: tuple[Bits, ...], first: int, count: int) -> Value:
    """Return `count` consecutive indices of one row's block, as 16-bit lanes."""
    fields = [
        _unpack_part(block, part, offset, first, count) for part, offset in with_offsets(parts)
    ]
    return merge_bits(fields)


def _unpack_part(block: Pointer, part: Bits, offset: int, first: int, count: int) -> Value:
    """Return one part of several indices as 16-bit lanes, `offset` bits from the bottom."""
    first_bytes, shifts = places(part, range(first, first + count))
    byte_pairs = []  # each field's first and last byte
    for byte, shift in zip(first_bytes, shifts, strict=True):
        straddles = shift + part.width > 8
        byte_pairs += [byte, byte + straddles]
    start = min(byte_pairs)
    loaded = block[start, max(byte_pairs) + 1 - start]
    if part.width == 8 and in_consecutive_bytes(part, first, count):
        return loaded.to(U16) << offset

    # AVX2 cannot shift 16-bit lanes each by its own amount, but it can multiply them.
    shorts = loaded.shuffle([byte - start for byte in byte_pairs]).view(U16)
    spare_bits = 16 - part.width
    at_top = shorts * shorts.type([1 << (spare_bits - shift) for shift in shifts])
    return (at_top >> (spare_bits - offset)) & (part.mask << offset)
