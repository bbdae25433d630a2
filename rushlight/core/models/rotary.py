"""Rotary positions, in the form that `Ops.rotate` takes: head * cos + head[partners] * sin."""

from functools import lru_cache

import numpy as np

from rushlight.core.config import Rotary
from rushlight.core.tensors.tensor import Floats

STRETCH = 64  # positions
STRETCHES_KEPT = 64


def partners(rotary: Rotary, head_dim: int) -> tuple[int, ...]:
    """For each dimension of a head, the other one of its pair, or itself where it does not turn."""
    other = dict(rotary.pairs) | {second: first for first, second in rotary.pairs}
    return tuple(other.get(dimension, dimension) for dimension in range(head_dim))


class Turns:
    """Computes [cos | sin] for positions as they come up. There is no full table, so a long context costs no memory."""

    def __init__(self, rotary: Rotary, head_dim: int) -> None:
        # Signed, so that the pair (a, b) becomes (a cos - b sin, b cos + a sin).
        self.frequencies = np.zeros(head_dim)
        self.magnitudes = np.ones(2 * head_dim)
        self.counts_reply = np.zeros(head_dim, bool) if rotary.reply_pairs else None
        for index, ((first, second), frequency) in enumerate(zip(rotary.pairs, rotary.frequencies, strict=True)):
            self.frequencies[[first, second]] = -frequency, frequency
            self.magnitudes[[first, second, head_dim + first, head_dim + second]] = rotary.magnitude
            if self.counts_reply is not None:
                self.counts_reply[[first, second]] = index >= len(rotary.pairs) - rotary.reply_pairs
        # Generation asks for one row at a time, and NumPy takes hardly longer over a whole stretch.
        self._stretch = lru_cache(STRETCHES_KEPT)(self._compute_stretch)

    def __call__(self, first: int, count: int, prompt_length: int) -> list[Floats]:
        """The rows for `count` positions from `first`, in one or more pieces."""
        prompt_length = 0 if self.counts_reply is None else prompt_length
        return [
            self._stretch(start, prompt_length)[max(0, first - start) : first + count - start]
            for start in range(first - first % STRETCH, first + count, STRETCH)
        ]

    def _compute_stretch(self, start: int, prompt_length: int) -> Floats:
        counts = np.arange(start, start + STRETCH)[:, None]
        if self.counts_reply is not None:
            in_prompt = np.minimum(counts, prompt_length - 2)  # stops at the mask token before <sop>
            counts = np.where(self.counts_reply, counts - in_prompt, in_prompt)
        angles = counts * self.frequencies
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * self.magnitudes, np.float32)
