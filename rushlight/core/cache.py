"""The keys and values of one sequence, in pages that are allocated as it grows and shared between forks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rushlight.core.tensors.tensor import Bytes

PAGE_SLOTS = 256

CacheType = Literal["f16", "q8_0"]


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_dim: int
    type: CacheType = "f16"

    @property
    def head_bytes(self) -> int:
        """One key or one value: halves, or bytes with a half-precision scale for every 32."""
        return 2 * self.head_dim if self.type == "f16" else self.head_dim + 2 * -(-self.head_dim // 32)

    @property
    def slot_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * self.head_bytes


class Cache:
    """Slot `i` lies in page `i // PAGE_SLOTS`. How a page is laid out is the backend's business.

    A full page is never written again, so forks can share it. Only the last page is ever partly filled,
    and that one belongs to this cache alone.
    """

    def __init__(self, new_page: Callable[[], Bytes]) -> None:
        self.new_page = new_page
        self.pages: list[Bytes] = []
        self.length = 0

    def reserve(self, slots: int) -> None:
        while len(self.pages) * PAGE_SLOTS < slots:
            self.pages.append(self.new_page())

    def fork(self, length: int) -> "Cache":
        """An independent cache that holds this one's first `length` slots."""
        other = Cache(self.new_page)
        other.pages, other.length = self.pages[: length // PAGE_SLOTS], length
        if length % PAGE_SLOTS:
            other.reserve(length)
            other.pages[-1][...] = self.pages[length // PAGE_SLOTS]
        return other

    def truncate(self, length: int) -> None:
        """Forget every slot from `length` on."""
        if length // PAGE_SLOTS < self.length // PAGE_SLOTS:  # back into a full page, which others may hold
            self.pages = self.fork(length).pages
        self.length = length

    @property
    def nbytes(self) -> int:
        return sum(page.nbytes for page in self.pages)
