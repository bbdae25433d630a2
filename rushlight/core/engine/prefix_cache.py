"""The caches of finished jobs, kept so that a prompt which starts the same way need not be read again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rushlight.core.cache import Cache
from rushlight.core.engine.job import NO_ID

SPARE_BYTES = 256 << 20  # for all but the newest, which is always kept
MOST_KEPT = 16


class Prefix(NamedTuple):
    """A cache and the ids that it holds."""

    ids: Sequence[int]
    cache: Cache


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two sequences share. Embedding rows match nothing."""
    length = min(len(first), len(second))
    left, right = np.array(first[:length]), np.array(second[:length])
    differences = np.flatnonzero((left != right) | (left == NO_ID))
    return int(differences[0]) if len(differences) else length


class IdleCaches:
    def __init__(self) -> None:
        self.prefixes: list[Prefix] = []  # oldest first

    def add(self, new: Prefix) -> None:
        kept = [old for old in self.prefixes if shared_length(old.ids, new.ids) < len(old.ids)]
        while len(kept) >= MOST_KEPT or sum(old.cache.nbytes for old in kept) > SPARE_BYTES:
            del kept[0]
        self.prefixes = [*kept, new]
