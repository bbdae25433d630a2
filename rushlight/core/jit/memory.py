"""Memory for kernels: aligned to cache lines, and committed only as it is touched."""

import ctypes
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from rushlight.core.tensors.tensor import Bytes

LINE_BYTES = 64
HUGE_PAGE_BYTES = 2 << 20
MIN_MAPPING_BYTES = 256 << 10

# The blocks in which an arena takes its memory.
MIN_BLOCK_BYTES = 4 << 20
MAX_BLOCK_BYTES = 256 << 20

_EmptyArray = ctypes.c_char * 0


def address(memory: Any) -> int:
    """Return the address of an array or any other buffer."""
    try:
        # This is several times quicker than NumPy's way, which counts for every token.
        return ctypes.addressof(_EmptyArray.from_buffer(memory))
    except TypeError:  # it is read-only or strided
        return np.asarray(memoryview(memory)).ctypes.data


def ceil_div(count: int, size: int) -> int:
    """Return how many pieces of `size` it takes to cover `count`."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def allocate(size: int) -> Bytes:
    """Return zeroed bytes.

    NumPy asks the system for huge pages when an array is large, so a large one starts on one.
    """
    alignment = HUGE_PAGE_BYTES if size >= 2 * HUGE_PAGE_BYTES else LINE_BYTES
    memory = np.zeros(size + alignment, np.uint8)
    start = -address(memory) % alignment
    return memory[start : start + size]


def allocate_returnable(size: int) -> Bytes:
    """Return zeroed bytes that go back to the system as soon as they are dropped.

    They are for a sequence's state, since the C library would keep what a burst of requests frees.
    """
    if size < MIN_MAPPING_BYTES:
        return allocate(size)
    try:
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError:
        raise MemoryError from None
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)  # huge pages fill several times as fast
    return np.frombuffer(mapping, np.uint8)


class Arena:
    """Packs arrays end to end in huge pages, so that reading them is one long sweep."""

    def __init__(self) -> None:
        self._free = allocate(0)
        self._taken_bytes = 0

    def take(self, size: int) -> Bytes:
        """Return the next `size` bytes. Blocks grow with what was taken, so few are needed."""
        if size > len(self._free):
            block_bytes = min(MAX_BLOCK_BYTES, max(MIN_BLOCK_BYTES, 4 * self._taken_bytes))
            self._free = allocate(max(size, block_bytes))
        piece = self._free[:size]
        self._free = self._free[round_up(size, LINE_BYTES) :]
        self._taken_bytes += size
        return piece
