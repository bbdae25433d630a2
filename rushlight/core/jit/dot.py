"""Integer dot products, in the best instructions that the target has.

Each 32-bit lane multiplies a word of weights by a word of inputs, and adds up the products. A word
is four bytes or two 16-bit integers. The sums are exact, so every instruction set gives the same.
"""

from collections.abc import Sequence

from rushlight.core.jit.instructions import BY_PAIRS, BY_WORDS, by_register, instruction, zip_words
from rushlight.core.jit.target import Target
from rushlight.core.jit.vector import (
    BOOL,
    I8,
    I16,
    I32,
    Pointer,
    Type,
    Value,
    intrinsic,
    join,
    pinned,
    target,
    where,
)

_VNNI_SETS = ("avx512", "avxvnni")
_VNNI_INSTRUCTIONS = {8: "vpdpbusd", 16: "vpdpwssd"}  # by the bits of a factor

# Without VNNI, x86 multiplies and adds in pairs.
_PAIRWISE_INSTRUCTIONS = {
    "avx2": {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx2.pmadd.wd"},
    "avx512bw": {8: "llvm.x86.avx512.pmaddubs.w.512", 16: "llvm.x86.avx512.pmaddw.d.512"},
}


def full_bytes_are_unsigned(target: Target) -> bool:
    """Return whether `Dot` takes 8-bit weights as 0..255 rather than -128..127."""
    return target.isa in _VNNI_SETS


class Dot:
    """A running dot product in each 32-bit lane, of factors with 8 or 16 bits.

    Bytes of weights lie in 0..`max_weight`, or in -128..127 where that is None. Bytes of inputs
    lie in -127..127.

    The pairwise sums are pinned. Left alone, LLVM computes all the products first, and runs out
    of registers.
    """

    def __init__(self, start: Value, bits: int, max_weight: int | None = None) -> None:
        self.sums = start
        self.element = Type("i", bits)
        self.max_weight = max_weight
        # Pairs of bytes are summed in 16 bits, and widened only when one more could overflow.
        self.narrow_sums: Value | None = None
        self.narrow_count = 0
        self.max_narrow_count = 32767 // (2 * 127 * (max_weight or 128))

    def add(self, weight_words: Value, input_words: Value) -> None:
        """Add the products of one word of weights and one of inputs, in each lane."""
        isa = target().isa
        weights = weight_words.view(self.element)
        inputs = input_words.view(self.element)
        if isa in _VNNI_SETS:
            name = f"llvm.x86.avx512.{_VNNI_INSTRUCTIONS[self.element.bits]}.{32 * target().lanes}"
            self.sums = instruction(name, I32, self.sums, weights, inputs)
        elif isa in _PAIRWISE_INSTRUCTIONS and self.element == I16:
            self.sums = by_register(pinned, self.sums + _pair_products(weights, inputs))
        elif isa in _PAIRWISE_INSTRUCTIONS:
            self._add_byte_pairs(weights, inputs)
        elif "neon" in target().needs and self.element == I8:
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            self.sums = instruction(name, I32, self.sums, weights, inputs)
        else:
            for shift in range(0, 32, self.element.bits):
                self.sums += self._field(weight_words, shift) * self._field(input_words, shift)

    def total(self) -> Value:
        """Return the 32-bit sums."""
        self._widen()
        return self.sums

    def _add_byte_pairs(self, weights: Value, inputs: Value) -> None:
        if self.max_weight is None:
            # The weights must be unsigned, and 255 * 127 * 2 would overflow. So their signs move
            # to the inputs.
            if target().isa == "avx2":
                inputs = instruction("llvm.x86.avx2.psign.b", I8, inputs, weights)
            else:
                inputs = where(weights < 0, -inputs, inputs)
            weights = intrinsic(f"llvm.abs.{weights.type.suffix}", weights.type, weights, BOOL(0))

        sums = _pair_products(weights, inputs)
        if self.narrow_sums is not None:
            sums += self.narrow_sums
        self.narrow_sums = by_register(pinned, sums)
        self.narrow_count += 1
        if self.narrow_count == self.max_narrow_count:
            self._widen()

    def _widen(self) -> None:
        """Move the 16-bit sums, if there are any, into the 32-bit ones."""
        if self.narrow_sums is not None:
            self.sums = by_register(pinned, self.sums + _pair_sums(self.narrow_sums))
        self.narrow_sums = None
        self.narrow_count = 0

    def _field(self, words: Value, shift: int) -> Value:
        """Return the factor that lies `shift` bits up in each word, with its sign extended."""
        spare_bits = 32 - self.element.bits
        at_top = words.view(I32) << (spare_bits - shift)
        return at_top >> spare_bits


def transposed_totals(dots: Sequence[Dot]) -> Value:
    """Return the totals of four dots of one or two steps, whose lanes belong together in fours.

    Lane 4 i + k of the result is the sum of lanes 4 i to 4 i + 3 of dot k. Two rounds of additions
    make it, each in 16 bits while those hold the sums.
    """
    narrow_sums = [dot.narrow_sums for dot in dots if dot.narrow_sums is not None]
    count = dots[0].narrow_count  # which each round doubles
    max_count = dots[0].max_narrow_count
    if narrow_sums and 4 * count <= max_count:
        return _pair_sums(_second_round(_first_round(narrow_sums)))
    if narrow_sums and 2 * count <= max_count:
        return _second_round([_pair_sums(sums) for sums in _first_round(narrow_sums)])
    return _second_round(_first_round([dot.total() for dot in dots]))


def dots_of_two_tokens(words: Sequence[Value], first: Pointer, second: Pointer) -> list[Value]:
    """Return what two `Dot`s of bytes would sum for two tokens, in half as many instructions.

    It needs Arm's i8mm, whose `smmla` multiplies eight columns of two tokens by those of two rows,
    and gives [token, row].
    """
    rows = len(words[0])
    sums = [(I32 * 4)(0)] * (rows // 2)  # for each pair of rows
    for word in range(0, len(words), 2):
        inputs = join([first[word, 2], second[word, 2]]).view(I8)
        for pair, row in enumerate(range(0, rows, 2)):
            picks = [row, rows + row, row + 1, rows + row + 1]
            weights = words[word].shuffle(picks, words[word + 1]).view(I8)
            name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
            sums[pair] = intrinsic(name, I32 * 4, sums[pair], inputs, weights)
    of_first = join([square[:2] for square in sums])
    of_second = join([square[2:] for square in sums])
    return [of_first, of_second]


def _pair_products(a: Value, b: Value) -> Value:
    """Return a[0] b[0] + a[1] b[1] and so on, in lanes twice as wide. Bytes of `a` are unsigned."""
    name = _PAIRWISE_INSTRUCTIONS[target().isa][a.type.bits]
    return instruction(name, Type("i", 2 * a.type.bits), a, b)


def _pair_sums(shorts: Value) -> Value:
    """Return the sum of the two 16-bit integers in each word."""
    return _pair_products(shorts, shorts.type(1))


def _first_round(vectors: Sequence[Value]) -> list[Value]:
    """Return two vectors for four. In each, every four words are half-sums of two of them."""
    a, b, c, d = vectors
    return [_zip_and_add(a, b, BY_WORDS), _zip_and_add(c, d, BY_WORDS)]


def _second_round(vectors: Sequence[Value]) -> Value:
    """Return one vector for the two of `_first_round`, with the whole sums."""
    a_and_b, c_and_d = vectors
    return _zip_and_add(a_and_b, c_and_d, BY_PAIRS)


def _zip_and_add(x: Value, y: Value, patterns: Sequence[Sequence[int]]) -> Value:
    low, high = (zip_words(x.view(I32), y.view(I32), picks).view(x.type) for picks in patterns)
    return low + high
