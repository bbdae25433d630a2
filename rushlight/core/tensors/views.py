"""Tensors made from other tensors. Nothing is read or computed until rows of the result are asked for."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rushlight.core.tensors.tensor import Bytes, Floats, Ints, Tensor, TensorType

PLAIN_TYPES = (TensorType.F32, TensorType.F16, TensorType.BF16)


def mapped(tensor: Tensor, function: Callable[[Floats], Floats] = lambda rows: rows, *, half: bool = False) -> Tensor:
    """`function` of each row, stored as F32 or F16."""
    kind, dtype = (TensorType.F16, np.float16) if half else (TensorType.F32, np.float32)

    def read(start: int, stop: int) -> Bytes:
        return np.ascontiguousarray(function(tensor.decode(tensor.read(start, stop))), dtype).view(np.uint8)

    return replace(tensor, type=kind, read=read)


def selected(tensor: Tensor, order: Ints) -> Tensor:
    """The given rows of a matrix, or the given values of a vector."""
    if len(tensor.shape) == 1:
        return replace(mapped(tensor, lambda rows: rows[:, order]), shape=(len(order),))

    def read(start: int, stop: int) -> Bytes:
        wanted = order[start:stop]
        first = int(wanted.min())
        return tensor.read(first, int(wanted.max()) + 1)[wanted - first]

    return replace(tensor, shape=(len(order), tensor.columns), read=read)


def row_range(tensor: Tensor, first: int, stop: int) -> Tensor:
    """Those rows of a matrix, or of each of its experts."""
    whole, rows = tensor.shape[-2], stop - first

    def read(start: int, stop: int) -> Bytes:
        pieces = [
            tensor.read(i * whole + first + max(start - i * rows, 0), i * whole + first + min(stop - i * rows, rows))
            for i in range(start // rows, -(-stop // rows))
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return replace(tensor, shape=(*tensor.shape[:-2], rows, tensor.columns), read=read)


def selected_columns(matrix: Tensor, order: Ints) -> Tensor:
    """For the plain types only: blocks cannot be taken apart."""

    def read(start: int, stop: int) -> Bytes:
        return np.ascontiguousarray(_values(matrix, start, stop)[:, order]).view(np.uint8)

    return replace(matrix, shape=(*matrix.shape[:-1], len(order)), read=read)


def _values(matrix: Tensor, start: int, stop: int) -> NDArray[np.unsignedinteger]:
    return matrix.read(start, stop).view(np.uint32 if matrix.type == TensorType.F32 else np.uint16)


def transposed(matrix: Tensor) -> Tensor:
    """For the plain types only: blocks cannot be taken apart."""

    def read(start: int, stop: int) -> Bytes:
        return np.ascontiguousarray(_values(matrix, 0, matrix.rows)[:, start:stop].T).view(np.uint8)

    return replace(matrix, shape=matrix.shape[::-1], read=read)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Tensors of one type and shape, along a new first axis."""
    rows = parts[0].rows

    def read(start: int, stop: int) -> Bytes:
        touched = range(start // rows, -(-stop // rows))
        return np.concatenate([parts[i].read(max(start - i * rows, 0), min(stop - i * rows, rows)) for i in touched])

    def release() -> None:
        for part in parts:
            part.release()

    return Tensor(parts[0].type, (len(parts), *parts[0].shape), read, release)
