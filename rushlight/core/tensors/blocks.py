"""Where every bit lies in GGUF's quantized blocks. One formula covers them all:

    weight = d * scale * level(code) + m * minimum

`d` and `m` are half-precision floats, one of each per block. `scale` and `minimum` are small integers, one per group
of 16 or 32 weights, and 1 where a type has none. `level` is `code - zero`, or a table's entry.
"""

from collections.abc import Callable
from dataclasses import dataclass

import gguf

from rushlight.core.tensors.tensor import TensorType


@dataclass(frozen=True)
class Bits:
    """Part of each integer in a series: `width` bits at (byte, shift) = `place(index)` in the block."""

    width: int
    place: Callable[[int], tuple[int, int]]

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1


@dataclass(frozen=True)
class BlockFormat:
    type: TensorType
    d_at: int
    codes: tuple[Bits, ...]  # lowest bits first
    zero: int = 0
    table: tuple[int, ...] = ()
    signed_codes: bool = False  # stored in two's complement: flip the top bit to get the code
    m_at: int | None = None
    m_sign: int = 1  # K-quants store -m
    group: int = 32
    scales: tuple[Bits, ...] = ()
    scale_zero: int = 0
    signed_scales: bool = False
    minima: tuple[Bits, ...] = ()

    @property
    def size(self) -> int:
        """Weights in a block."""
        return gguf.GGML_QUANT_SIZES[self.type][0]

    @property
    def nbytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.type][1]


def width(parts: tuple[Bits, ...]) -> int:
    return sum(part.width for part in parts)


def _plane(bits: int, at: int, run: int) -> Bits:
    """The usual packing: `run` bytes take `run` values in their lowest bits, then as many in the next, and so on."""
    per_byte = 8 // bits
    return Bits(bits, lambda i: (at + i // (run * per_byte) * run + i % run, i // run % per_byte * bits))


def _six_bit_scales(which: int) -> tuple[Bits, ...]:
    """Q4_K's and Q5_K's twelve bytes: 0 picks the scales and 1 the minima."""
    own = 4 + 4 * which
    return (
        Bits(4, lambda i: (own + i, 0) if i < 4 else (8 + i, 4 * which)),
        Bits(2, lambda i: (own + i % 4, 4 if i < 4 else 6)),
    )


IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

FORMATS = {
    block.type: block
    for block in (
        BlockFormat(TensorType.Q4_0, 0, (_plane(4, 2, 16),), zero=8),
        BlockFormat(TensorType.Q4_1, 0, (_plane(4, 4, 16),), m_at=2),
        BlockFormat(TensorType.Q5_0, 0, (_plane(4, 6, 16), _plane(1, 2, 1)), zero=16),
        BlockFormat(TensorType.Q5_1, 0, (_plane(4, 8, 16), _plane(1, 4, 1)), m_at=2),
        BlockFormat(TensorType.Q8_0, 0, (_plane(8, 2, 32),), zero=128, signed_codes=True),
        BlockFormat(TensorType.IQ4_NL, 0, (_plane(4, 2, 16),), table=IQ4_LEVELS),
        BlockFormat(
            TensorType.Q2_K,
            80,
            (_plane(2, 16, 32),),
            m_at=82,
            m_sign=-1,
            group=16,
            scales=(Bits(4, lambda i: (i, 0)),),
            minima=(Bits(4, lambda i: (i, 4)),),
        ),
        BlockFormat(
            TensorType.Q3_K,
            108,
            (_plane(2, 32, 32), _plane(1, 0, 32)),
            zero=4,
            group=16,
            scales=(_plane(4, 96, 8), _plane(2, 104, 4)),
            scale_zero=32,
        ),
        BlockFormat(
            TensorType.Q4_K,
            0,
            (_plane(4, 16, 32),),
            m_at=2,
            m_sign=-1,
            scales=_six_bit_scales(0),
            minima=_six_bit_scales(1),
        ),
        BlockFormat(
            TensorType.Q5_K,
            0,
            (_plane(4, 48, 32), _plane(1, 16, 32)),
            m_at=2,
            m_sign=-1,
            scales=_six_bit_scales(0),
            minima=_six_bit_scales(1),
        ),
        BlockFormat(
            TensorType.Q6_K,
            208,
            (_plane(4, 0, 64), _plane(2, 128, 32)),
            zero=32,
            group=16,
            scales=(_plane(8, 192, 16),),
            scale_zero=128,
            signed_scales=True,
        ),
        BlockFormat(
            TensorType.IQ4_XS,
            0,
            (_plane(4, 8, 16),),
            table=IQ4_LEVELS,
            scales=(_plane(4, 4, 1), _plane(2, 2, 1)),
            scale_zero=32,
        ),
    )
}
