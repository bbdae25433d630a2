"""Rotary positions, in the form that `Ops.rotate` takes: head * cos + head[partners] * sin."""

import numpy as np

from rushlight.core.config import Rotary
from rushlight.core.tensor import Floats, Ints


def partners(rotary: Rotary, head_dim: int) -> tuple[int, ...]:
    """For each dimension of a head, the other one of its pair, or itself where it does not turn."""
    other = dict(rotary.pairs) | {second: first for first, second in rotary.pairs}
    return tuple(other.get(dimension, dimension) for dimension in range(head_dim))


class Turns:
    """Computes [cos | sin] for a batch's positions. There is no table, so a long context costs no memory."""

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

    def __call__(self, positions: Ints, prompt_lengths: Ints) -> Floats:
        counts = positions[:, None]
        if self.counts_reply is not None:
            in_prompt = np.minimum(counts, prompt_lengths[:, None] - 2)  # stops at the mask token before <sop>
            counts = np.where(self.counts_reply, counts - in_prompt, in_prompt)
        angles = counts * self.frequencies
        return (np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self.magnitudes).astype(np.float32)
