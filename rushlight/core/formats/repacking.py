"""Integer weights in layouts that the rest of the program does not know, as Q8_0 and Q4_0. No value changes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rushlight.core.tensors.fields import quoted
from rushlight.core.tensors.tensor import Bytes, Tensor, TensorType
from rushlight.core.tensors.views import PLAIN_TYPES
from rushlight.errors import RushlightError


def _blocks(scales: Bytes, values: Bytes, kind: TensorType) -> Bytes:
    """Stored rows, from half-precision scales [rows, runs, 2] and a byte for each weight [rows, columns]."""
    groups = values.reshape(len(values), -1, 32)
    if kind == TensorType.Q4_0:  # pairs value j with value j + 16
        groups = groups[..., :16] | groups[..., 16:] << np.uint8(4)
    halves = scales.repeat(groups.shape[1] // scales.shape[1], axis=1)
    return np.concatenate([halves, groups], axis=-1).reshape(len(values), -1)


def merge_row_scales(tensors: Mapping[str, Tensor], bits: int) -> dict[str, Tensor]:
    """ChatGLM's official int8 and int4 weights, each of which has a scale for every row in NAME_scale."""
    merged = dict(tensors)
    for name, codes in tensors.items():
        if bits and f"{name}_scale" in merged:
            merged[name] = _row_scaled(name, codes, merged.pop(f"{name}_scale"), bits)
    return merged


def _row_scaled(name: str, codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    columns, kind = codes.columns * 8 // bits, TensorType.Q4_0 if bits == 4 else TensorType.Q8_0
    sound = codes.type == TensorType.I8 and scales.type in PLAIN_TYPES and scales.shape == (codes.rows,)
    if bits not in (4, 8) or not sound or columns % 32:
        raise RushlightError(f"tensor {quoted(name)} is not a matrix of {bits}-bit integers with a scale for each row")

    def read(start: int, stop: int) -> Bytes:
        values = codes.read(start, stop)
        if bits == 4:  # signed nibbles, the high one first; Q4_0 stores each plus 8
            values = np.stack([values >> 4, values & 15], axis=-1) ^ np.uint8(8)
        return _blocks(scales.floats()[start:stop].astype(np.float16).view(np.uint8).reshape(-1, 1, 2), values, kind)

    return Tensor(kind, (codes.rows, columns), read, codes.release)


@dataclass(frozen=True)
class LowBitType:
    """A GGUF type that the gguf package cannot decode. A block is a half-precision scale, then 16 bytes of codes."""

    name: str
    bits: int
    levels: tuple[int, ...]  # weight = scale * levels[code], lowest bits first

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        blocks, rest = divmod(shape[-1] * self.bits, 128)
        return (*shape[:-1], 0 if rest else 18 * blocks)

    def widened(self, stored: Tensor, shape: tuple[int, ...]) -> Tensor:
        nibbles, shifts = (np.array(self.levels) + 8).astype(np.uint8), np.arange(0, 8, self.bits, dtype=np.uint8)

        def read(start: int, stop: int) -> Bytes:
            rows = stored.read(start, stop)
            blocks = rows.reshape(len(rows), -1, 18)
            codes = blocks[..., 2:, None] >> shifts & (len(nibbles) - 1)
            return _blocks(blocks[..., :2], nibbles[codes], TensorType.Q4_0)

        return Tensor(TensorType.Q4_0, shape, read, stored.release)


LOW_BIT_TYPES = {41: LowBitType("Q1_0", 1, (-1, 1)), 42: LowBitType("Q2_0", 2, (-1, 0, 1, 2))}
