"""From the ids of whole texts to vectors, and from a cross-encoder's vector to a score.

Texts share a pass with no padding. Each has a cache of its own and is pooled from its own rows alone, so its vector
does not depend on its neighbours.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from rushlight.core.cache import PAGE_SLOTS, Cache
from rushlight.core.machine import require_memory
from rushlight.core.models.transformer import Feed, Transformer
from rushlight.core.models.weights import Weights
from rushlight.core.tensors.blocks import FORMATS
from rushlight.core.tensors.tensor import Floats

Pooling = Literal["mean", "cls", "last", "none"]
Normalization = Literal["l2", "l1", "max", "none"]

PASS_ROWS = 512
MOST_TEXTS = 64  # in a pass
CACHE_BYTES = 256 << 20  # for the pages of one pass: even the shortest text takes a whole one
# An encoder's special tokens have a few huge values, which 8-bit inputs round badly. The errors average out over many
# different tokens. A text with no more than this many gets finer inputs instead, at half the speed.
FINE_TOKENS = 10
NORM_ORDERS = {"l2": 2, "l1": 1, "max": np.inf}


class Text(NamedTuple):
    ids: list[int]
    segments: list[int] | None = None  # which half of a pair each id belongs to


class Pooler:
    """Needs the transformer to itself during a call."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.most_texts = max(1, min(MOST_TEXTS, CACHE_BYTES // (PAGE_SLOTS * model.cache_shape.slot_bytes)))
        quantized = any(tensor.type in FORMATS for tensor in model.weights.tensors.values())
        self._rounds_inputs = quantized and model.config.mask == "full"
        self._caches: list[Cache] = []  # kept from pass to pass, since fresh pages cost more than a short text

    def fits(self, texts: int, rows: int) -> bool:
        """Whether these make one pass. A text that is longer than a pass goes alone."""
        return texts == 1 or (texts <= self.most_texts and rows <= PASS_ROWS)

    def __call__(self, texts: Sequence[Text], pooling: Pooling) -> list[Floats]:
        """[hidden] for each text of one pass, or [tokens, hidden] where the pooling is "none"."""
        pooled: dict[int, Floats] = {}
        needs_fine = [self._rounds_inputs and len(set(text.ids)) <= FINE_TOKENS for text in texts]
        for fine in set(needs_fine):
            chosen = [index for index, needed in enumerate(needs_fine) if needed == fine]
            pooled.update(zip(chosen, self._pass([texts[index] for index in chosen], pooling, fine), strict=True))
        return [pooled[index] for index in range(len(texts))]

    def _pass(self, texts: Sequence[Text], pooling: Pooling, fine: bool) -> list[Floats]:
        model, feeds = self.model, []
        require_memory(sum(len(text.ids) for text in texts) * model.cache_shape.slot_bytes, "the cache for this text")
        self._caches += [model.new_cache() for _ in texts[len(self._caches) :]]
        for (ids, segments), cache in zip(texts, self._caches, strict=False):
            cache.truncate(model.prefix_slots)
            feeds.append(Feed(cache, ids, 1 if pooling == "last" else len(ids), len(ids), segments))
        if len(texts[0].ids) > PASS_ROWS and model.config.mask == "causal":
            states = self._in_pieces(*feeds)
        else:
            states = model.hidden(feeds, fine=fine)
        ends = np.cumsum([feed.outputs for feed in feeds])
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            return [_pool(states[end - feed.outputs : end], pooling) for feed, end in zip(feeds, ends, strict=True)]

    def _in_pieces(self, feed: Feed) -> Floats:
        """A decoder need not see a long text at once, which keeps the scratch memory small."""
        pieces, first_output = [], len(feed.tokens) - feed.outputs
        for start in range(0, len(feed.tokens), PASS_ROWS):
            tokens = feed.tokens[start : start + PASS_ROWS]
            outputs = max(0, start + len(tokens) - max(start, first_output))
            pieces.append(self.model.hidden([Feed(feed.cache, tokens, outputs)]).copy())
        return np.concatenate(pieces)


def _pool(rows: Floats, pooling: Pooling) -> Floats:
    """A copy, since `rows` is the backend's scratch memory."""
    pooled: Floats = rows.mean(axis=0) if pooling == "mean" else rows[{"cls": 0, "last": -1}.get(pooling, slice(None))]
    return pooled.copy()


def normalized(vectors: Floats, kind: Normalization) -> Floats:
    if kind == "none":
        return vectors
    lengths = np.linalg.norm(vectors.astype(np.float64), NORM_ORDERS[kind], axis=-1, keepdims=True)
    scaled: Floats = (vectors / np.maximum(lengths, 1e-30)).astype(np.float32)
    return scaled


class RankHead:
    """A cross-encoder's score, from the state of its first token."""

    def __init__(self, weights: Weights, sigmoid: bool) -> None:
        hidden = weights.config.hidden
        self.dense = weights.tensor("cls.weight", hidden, hidden).floats()
        self.dense_bias = weights.tensor("cls.bias", hidden).floats()
        self.output = weights.tensor("cls.output.weight", 1, hidden).floats()[0]
        self.output_bias = weights.tensor("cls.output.bias", 1).floats()[0]
        self.sigmoid = sigmoid

    def __call__(self, state: Floats) -> float:
        # NumPy's own sums have a fixed order, while a BLAS product's depends on its threads.
        inner = np.tanh((self.dense * state).sum(axis=1) + self.dense_bias)
        score = float((self.output * inner).sum() + self.output_bias)
        return float(np.exp(-np.logaddexp(0, -score))) if self.sigmoid else score
