"""How weights and their inputs lie in memory for the matrix product.

A matrix is cut into panels of two registers' worth of rows. Within a panel the rows are interleaved word by word, so
one load gives every row's next 32 bits and each lane sums one output, with no reduction across lanes. A word holds:

  "bytes"   codes for four columns (or for more, where codes are narrower than a byte), for every quantized type
  "shorts"  two 16-bit integers, for F16 and BF16
  "floats"  one float, for F32

A panel is a series of blocks of columns. A block is a header of 16-bit words (d, m, then the groups' scales and minima
packed end to end) and then the codes, in runs of 32 columns. Quantized types keep their stored bits per weight.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal

from rushlight.core.backends.native.instructions import full_bytes_are_unsigned
from rushlight.core.backends.native.target import Target
from rushlight.core.tensors.blocks import FORMATS, BlockFormat, width
from rushlight.core.tensors.tensor import TensorType

RUN = 32  # columns whose inputs share one 8-bit scale
SHORT_RUN = 64  # the same for 16 bits
FLOAT_RUN = 16

# 16-bit runs are scaled by their length as vectors, since |w . x| <= |w| |x| < 2**31 rules out any overflow.
SHORT_WEIGHT_LENGTH = 32767
SHORT_INPUT_LENGTH = 65400


@dataclass(frozen=True)
class InputFormat:
    """A run of inputs is its integers, their float scale, and for bytes one word for each group of columns.

    That word is what the weights' offsets need: the group's sum as a float where they have minima, else the integer
    `-zero * sum` with which a dot product of raw codes has to start.
    """

    word: Literal["bytes", "shorts", "floats"]
    group: int = RUN
    zero: int = 0
    minima: bool = False

    @property
    def run(self) -> int:
        return {"bytes": RUN, "shorts": SHORT_RUN, "floats": FLOAT_RUN}[self.word]

    @property
    def value_words(self) -> int:
        return {"bytes": RUN // 4, "shorts": SHORT_RUN // 2, "floats": FLOAT_RUN}[self.word]

    @property
    def run_words(self) -> int:
        return self.value_words + {"bytes": 1 + RUN // self.group, "shorts": 1, "floats": 0}[self.word]


@dataclass(frozen=True)
class Layout:
    type: TensorType
    panel: int  # rows
    inputs: InputFormat

    @property
    def stored(self) -> BlockFormat:
        return FORMATS[self.type]

    @property
    def quantized(self) -> bool:
        return self.inputs.word == "bytes"

    @property
    def block(self) -> int:
        """Columns in a block."""
        return self.stored.size if self.quantized else self.inputs.run

    @property
    def planes(self) -> tuple[int, ...]:
        """A code's bits, lowest first, are split into planes. A plane of n bits takes n words for 32 columns."""
        return tuple(part.width for part in self.stored.codes)

    @property
    def level_bits(self) -> int:
        """The width of what is multiplied, after any table."""
        return 16 if not self.quantized else 8 if self.stored.table else sum(self.planes)

    @property
    def factors(self) -> int:
        """The header's words before the packed scales."""
        return {"bytes": 1 + self.inputs.minima, "shorts": 1, "floats": 0}[self.inputs.word]

    @property
    def header_words(self) -> int:
        if not self.quantized:
            return self.factors
        group_bits = width(self.stored.scales) + width(self.stored.minima)
        return self.factors + self.block // self.stored.group * group_bits // 16

    @property
    def run_words(self) -> int:
        return sum(self.planes) if self.quantized else self.inputs.value_words

    @property
    def block_bytes(self) -> int:
        return self.panel * (2 * self.header_words + 4 * self.run_words * (self.block // self.inputs.run))


def runs_natively(kind: TensorType) -> bool:
    return kind in FORMATS or kind in (TensorType.F32, TensorType.F16, TensorType.BF16)


@cache
def layout_for(kind: TensorType, target: Target) -> Layout:
    if kind in FORMATS:
        stored = FORMATS[kind]
        full = bool(stored.table) or width(stored.codes) == 8
        zero = 128 * full_bytes_are_unsigned(target) if full else stored.zero
        inputs = InputFormat("bytes", stored.group, zero, stored.m_at is not None)
    else:
        inputs = InputFormat("floats" if kind == TensorType.F32 else "shorts")
    return Layout(kind, 2 * target.lanes, inputs)
