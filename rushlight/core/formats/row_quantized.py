"""ChatGLM's official int8 and int4 weights, which have one scale a row, as Q8_0 and Q4_0 with no further loss."""

from collections.abc import Mapping

import numpy as np

from rushlight.core.fields import quoted
from rushlight.core.tensor import Bytes, Tensor, TensorType
from rushlight.core.views import PLAIN_TYPES
from rushlight.errors import RushlightError


def merge_row_scales(tensors: Mapping[str, Tensor], bits: int) -> dict[str, Tensor]:
    merged = dict(tensors)
    for name, codes in tensors.items():
        if bits and f"{name}_scale" in merged:
            merged[name] = _as_blocks(name, codes, merged.pop(f"{name}_scale"), bits)
    return merged


def _as_blocks(name: str, codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    columns = codes.columns * 8 // bits
    sound = codes.type == TensorType.I8 and scales.type in PLAIN_TYPES and scales.shape == codes.shape[:-1]
    if bits not in (4, 8) or not sound or columns % 32:
        raise RushlightError(f"tensor {quoted(name)} is not a matrix of {bits}-bit integers with a scale for each row")

    def read(start: int, stop: int) -> Bytes:
        blocks: Bytes = codes.read(start, stop).reshape(-1, columns // 32, 4 * bits)
        if bits == 4:  # signed nibbles, the high one first; Q4_0 adds 8 and pairs value j with value j + 16
            values: Bytes = np.stack([blocks >> 4, blocks & 15], axis=-1).reshape(len(blocks), -1, 32) ^ np.uint8(8)
            blocks = values[..., :16] | values[..., 16:] << np.uint8(4)
        halves = scales.floats()[start:stop].astype(np.float16).view(np.uint8).reshape(-1, 1, 2)
        return np.concatenate([halves.repeat(columns // 32, axis=1), blocks], axis=-1).reshape(len(blocks), -1)

    return Tensor(TensorType.Q4_0 if bits == 4 else TensorType.Q8_0, (codes.rows, columns), read, codes.release)
