"""Runs many windows of text through a model one block at a time, so that only one block's weights are in memory.

A stream is the rows of all windows, end to end, between two blocks: [windows * length, hidden].
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rushlight.core.backends.ops import Ops, Rows, Span
from rushlight.core.cache import CacheShape
from rushlight.core.config import Config
from rushlight.core.models.block import Block
from rushlight.core.models.transformer import Feed, Transformer
from rushlight.core.models.weights import Weights
from rushlight.core.tasks.perplexity import divergence, log_softmax
from rushlight.core.tensors.tensor import Floats, Tensor

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Sample:
    windows: Sequence[list[int]]  # all of one length
    prompt_length: int = 0

    def thinned(self, most: int) -> "Sample":
        return replace(self, windows=self.windows[:: -(-len(self.windows) // most)])


class Layerwise:
    def __init__(self, ops: Ops, config: Config, tensors: Tensors, sample: Sample) -> None:
        self.ops, self.config, self.sample = ops, config, sample
        self.length = len(sample.windows[0])
        self.cache_shape = CacheShape(1, config.kv_heads, config.head_dim)
        self.cache = ops.new_cache(self.cache_shape)
        self.cache.reserve(self.length)
        ends = self.ends(tensors)
        (span,), (_, *turns) = ends.inputs([self._feed(ends, sample.windows[0])])
        self.horizon, self.turns = span.horizon, dict(zip(ends.turns, turns, strict=True))

    def ends(self, tensors: Tensors) -> Transformer:
        """The model without its blocks."""
        own = {name: tensor for name, tensor in tensors.items() if not name.startswith(("blk.", "prefix_kv."))}
        return Transformer(self.ops, replace(self.config, layers=0), own)

    def _feed(self, ends: Transformer, ids: list[int]) -> Feed:
        return Feed(ends.new_cache(), ids, 0, self.sample.prompt_length)

    def by_window(self, function: Callable[..., Rows]) -> Callable[..., Floats]:
        """`function` of whole streams. A later argument that has one window's rows serves every window."""
        program = self.ops.compile(function)

        def run(x: Floats, *others: Floats, out: Floats | None = None) -> Floats:
            for start in range(0, len(x), self.length):
                count = min(self.length, len(x) - start)
                inputs = [each[start % len(each) :][:count] for each in (x, *others)]
                rows = program([Span(self.cache, count, count, self.horizon)], *inputs)
                out = np.empty((len(x), rows.shape[1]), np.float32) if out is None else out
                out[start : start + count] = rows
            return x if out is None else out

        return run

    def embedded(self, tensors: Tensors) -> Floats:
        ends = self.ends(tensors)
        rows = [ends.inputs([self._feed(ends, ids)])[1][0] for ids in self.sample.windows]
        return self.by_window(ends.input_norm)(np.concatenate(rows))

    def block(self, tensors: Tensors, index: int, ops: Ops | None = None) -> Callable[[Floats], Floats]:
        """From the stream before a block to the stream after it. Other `ops` must take whole streams."""
        block = Block(Weights(ops or self.ops, self.config, tensors, f"blk.{index}."), index, self.cache_shape)
        turns = [self.turns[block.attention.rotary]] if block.attention.rotary else []

        def apply(x: Rows, turns: Rows | None = None) -> Rows:
            return block(x, turns)

        run = apply if ops else self.by_window(apply)
        return lambda x: run(x, *turns)

    def final_stream(self, tensors: Tensors) -> Floats:
        x = self.embedded(tensors)
        for index in range(self.config.layers):
            x = self.block(tensors, index)(x)
        return x

    def head_inputs(self, tensors: Tensors, x: Floats) -> Floats:
        return self.by_window(self.ends(tensors).output_norm)(x)

    def answers(self, tensors: Tensors) -> Callable[[Floats], Iterator[Floats]]:
        """From the last stream to each window's log-probabilities, or unit vectors where a model only embeds.

        Only a window's second half is answered, since the first has little to go on.
        """
        ends, limit = self.ends(tensors), self.config.logit_cap

        def finish(x: Rows) -> Rows:
            if not self.predicts:
                return ends.output_norm(x)
            logits = ends.head(ends.output_norm(x))
            return self.ops.cap(logits, limit) if limit else logits

        run, first = self.by_window(finish), max(self.length // 2, self.sample.prompt_length)

        def answer(x: Floats) -> Iterator[Floats]:
            for window in x.reshape(-1, self.length, x.shape[1]):
                rows = run(window[first:])
                yield log_softmax(rows) if self.predicts else rows / np.linalg.norm(rows, axis=1, keepdims=True)

        return answer

    @property
    def predicts(self) -> bool:
        return self.config.mask != "full" and not self.config.headless

    def distance(self, reference: Floats, other: Floats) -> float:
        """Between two answers: the mean KL divergence, or for unit vectors the mean of 1 - cosine."""
        each = divergence(reference, other) if self.predicts else np.square(reference - other).sum(axis=1) / 2
        return float(each.mean())

    def damage(self, original: Tensors, changed: Tensors) -> float:
        answers = (self.answers(tensors)(self.final_stream(tensors)) for tensors in (original, changed))
        return float(np.mean(list(map(self.distance, *answers))))
