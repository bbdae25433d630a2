"""A model file mapped into memory. Every read is checked against the file's size."""

import math
import mmap
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from rushlight.core.tensors.fields import quoted
from rushlight.core.tensors.tensor import StoredRows, Tensor, TensorType, row_bytes
from rushlight.errors import RushlightError

MAX_TENSORS = 100_000
MAX_RANK = 5
MAX_TEXT_BYTES = 64 << 20

# A read fault maps its neighbours too, up to a huge page, so that much around a tensor is released with it.
RELEASE_MARGIN = 2 << 20


class MappedFile:
    """Headers are read in order from `position`. Tensors are only placed, and `check_tensors` must follow."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.size = len(self.data)
        self.position = 0
        self._needed = 0

    def damaged(self, reason: str) -> RushlightError:
        return RushlightError(f"{self.path} is damaged: {reason}")

    def require(self, size: int) -> None:
        if size > self.size:
            raise RushlightError(
                f"{self.path} is cut short or damaged: it has {self.size:,} bytes, "
                f"and at least {size - self.size:,} more are missing; download it again"
            )

    def take(self, count: int) -> bytes:
        self.require(self.position + count)
        if not 0 <= count <= MAX_TEXT_BYTES:
            raise self.damaged(f"its header has a field of {count:,} bytes")
        self.position += count
        return self.data[self.position - count : self.position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def integer(self, code: str) -> int:
        return int(self.unpack(code)[0])

    def dimensions(self, rank: int, code: str) -> tuple[int, ...]:
        if not 1 <= rank <= MAX_RANK:
            raise self.damaged(f"it has a tensor of {rank} dimensions")
        return self.unpack(code * rank)

    def tensor_type(self, name: str, number: int) -> TensorType:
        if number not in gguf.GGML_QUANT_SIZES:
            raise RushlightError(f"{self.path}: tensor {quoted(name)} has type {number}, which is unknown or retired")
        return TensorType(number)

    def tensor(self, name: str, kind: TensorType, dimensions: Sequence[int], offset: int) -> Tensor:
        shape = tuple(dimensions) or (1,)
        plausible = len(shape) <= MAX_RANK and all(type(size) is int and 0 < size < 2**40 for size in shape)
        if not plausible or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise self.damaged(f"tensor {quoted(name)} of type {kind.name} cannot have shape {quoted(list(shape))}")
        width = row_bytes(kind, shape[-1])
        end = offset + math.prod(shape[:-1]) * width
        self._needed = max(self._needed, end)
        contents = np.frombuffer(self.data, np.uint8)[offset:end]
        return Tensor(kind, shape, StoredRows(contents, width), lambda: self.release(offset, end))

    def check_tensors(self, tensors: Iterable[Tensor], *, sharing: int = 1) -> None:
        """`sharing` is how many times over the tensors may cover the file, which bounds the memory that they take."""
        self.require(self._needed)
        if sum(tensor.nbytes for tensor in tensors) > sharing * self.size:
            raise self.damaged("its tensors overlap")
        self.release(0, self.size)

    def release(self, start: int, stop: int) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):  # Windows has no such call, and trims mapped pages by itself
            start = start // RELEASE_MARGIN * RELEASE_MARGIN
            self.data.madvise(mmap.MADV_DONTNEED, start, stop + RELEASE_MARGIN - start)
