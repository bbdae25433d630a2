"""What the products of quantized weights share: the rows that they read, and one group's sum.

Within a group of 16 or 32 columns, a weight is `scale * level + minimum`, and an input is
`input_scale * integer`. So each group adds this to an output:

    (levels . integers) * scale * input_scale + minimum * (the sum of the inputs)

A block of weights is one or more runs of 32 inputs, and a run is one or two groups.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rushlight.core.backends.native.kernels.blocks import Factors, InterleavedReader, StoredReader
from rushlight.core.backends.native.layout import InputFormat, Layout
from rushlight.core.jit.dot import Dot, dots_of_two_tokens
from rushlight.core.jit.instructions import fma
from rushlight.core.jit.vector import F32, I32, U8, Operand, Pointer, Value, Variable, target
from rushlight.core.tensors.blocks import BlockFormat


@dataclass(frozen=True)
class QuantizedMatrix:
    """The panels of one expert, or of one head.

    A band is the fewest rows that can be read on their own: one as it is stored, or a register's
    worth that are interleaved.
    """

    addresses: Pointer  # [panel]
    panels: Value
    blocks: Value  # in a row
    layout: Layout
    grid_words: Pointer

    @property
    def form(self) -> BlockFormat:
        return self.layout.form

    @property
    def row_bytes(self) -> Value:
        return self.blocks * self.form.nbytes

    @property
    def groups_per_block(self) -> int:
        return self.form.size // self.form.group

    @property
    def band_rows(self) -> int:
        return target().lanes if self.layout.interleaved else 1

    @property
    def band_block_bytes(self) -> int:
        """The bytes of one block of all a band's rows."""
        return self.band_rows * self.form.nbytes

    def panel_start(self, panel: Value) -> Pointer:
        return Pointer.at(self.addresses[panel], U8)

    def band_start(self, first_row: Value) -> Pointer:
        rows = self.layout.panel
        return self.panel_start(first_row // rows) + first_row % rows * self.row_bytes

    def reader(self, bands: Sequence[Pointer], block: Value) -> StoredReader | InterleavedReader:
        """Return a reader of one block of the bands that start at these addresses."""
        offset = block * self.band_block_bytes
        blocks = [band + offset for band in bands]
        if self.layout.interleaved:
            return InterleavedReader(blocks, self.form)
        return StoredReader(blocks, self.form, self.grid_words)


@dataclass(frozen=True)
class InputGroup:
    """One token's inputs for one group of columns."""

    run: Pointer
    group: int  # within the run
    form: InputFormat

    def words(self) -> Pointer:
        """Return a pointer to the integers, four to a word."""
        return self.run.of(I32) + self.group * self.form.group // 4

    def scale(self) -> Value:
        return self.run[self.form.value_words]

    def total(self) -> Value:
        """Return the sum of the inputs, which is kept only for weights that have minima."""
        return self.run[self.form.offset_place(self.group)]

    def zero_correction(self) -> Operand:
        """Return what cancels the `zero` that was added to each level of the weights."""
        if not self.form.zero:
            return 0
        return self.run.of(I32)[self.form.offset_place(self.group)]


def group_dots(
    levels: Callable[[int], Value], input_groups: list[InputGroup], rows: int, layout: Layout
) -> list[Value]:
    """Return each token's integer sums for one group. `levels` gives each word of the weights."""
    row_vector = I32 * rows
    starts = [row_vector(inputs.zero_correction()) for inputs in input_groups]
    dots = [Dot(start, bits=8, max_weight=layout.max_level) for start in starts]
    input_words = [inputs.words() for inputs in input_groups]

    # With i8mm, tokens go two at a time, and only an odd one out takes the usual way.
    paired = len(dots) // 2 * 2 if target().isa == "i8mm" else 0
    weight_words = []
    for word in range(layout.inputs.group // 4):
        weights = levels(word)
        weight_words.append(weights)
        for token in range(paired, len(dots)):
            dots[token].add(weights, row_vector(input_words[token][word]))
    for token in range(0, paired, 2):
        first, second = dots_of_two_tokens(weight_words, input_words[token], input_words[token + 1])
        dots[token].sums += first
        dots[token + 1].sums += second
    return [dot.total() for dot in dots]


def add_scaled(
    sums: list[Variable], dots: list[Value], factors: Factors, input_groups: list[InputGroup]
) -> None:
    """Add one group to each token's sums, by the formula at the top of this file."""
    for token_sums, dot, inputs in zip(sums, dots, input_groups, strict=True):
        token_sums.value = fma(dot.to(F32), factors.scale * inputs.scale(), token_sums.value)
        if factors.minimum is not None:
            token_sums.value = fma(factors.minimum, inputs.total(), token_sums.value)
