"""The one forward pass. It takes the next tokens of any number of sequences and extends their caches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rushlight.core.backends.ops import Ops, Program, Rows, Span
from rushlight.core.cache import Cache, CacheShape, CacheType
from rushlight.core.config import Config
from rushlight.core.machine import require_memory
from rushlight.core.models.block import Block
from rushlight.core.models.rotary import Turns
from rushlight.core.models.weights import Linear, Weights
from rushlight.core.tensors.tensor import Floats, Tensor
from rushlight.errors import RushlightError

BATCH_ROWS = 256  # rows in one pass: enough to hide the reading of the weights, few enough to stay in cache


@dataclass(frozen=True)
class Feed:
    """The next stretch of one sequence. What sees itself in both directions must come in one piece."""

    cache: Cache
    tokens: list[int] | Floats  # ids, or rows [n, hidden] like those of `Transformer.embed`
    outputs: int = 1  # results are wanted for this many of its last tokens
    prompt_length: int = 0  # of the whole sequence; matters only where the mask is "prompt"
    segments: list[int] | None = None  # BERT's token types, 0 where not given


class Transformer:
    """Not for two threads at once. A result is the backend's scratch memory, valid until the next pass."""

    def __init__(self, ops: Ops, config: Config, tensors: Mapping[str, Tensor], cache_type: CacheType = "f16") -> None:
        self.ops, self.config = ops, config
        require_memory(
            sum(ops.matrix_bytes(tensor) for name, tensor in tensors.items() if _is_loaded(name, tensors)), "this model"
        )
        weights = self.weights = Weights(ops, config, tensors)
        self.token_table = weights.tensor("token_embd.weight", config.vocab_size, config.hidden)
        self.position_table, self.segment_table = (
            weights.tensor(name, None, config.hidden).floats() if name in weights else None
            for name in ("position_embd.weight", "token_types.weight")
        )
        self._look_up = ops.table(self.token_table)
        # An encoder never returns to a layer's keys, so all of its layers share one layer of cache.
        cached_layers = 1 if config.mask == "full" else config.layers
        self.cache_shape = CacheShape(cached_layers, config.kv_heads, config.head_dim, cache_type)
        self.input_norm = weights.norm("token_embd_norm", config.hidden)
        self.blocks = [
            Block(Weights(ops, config, tensors, f"blk.{index}."), index, self.cache_shape)
            for index in range(config.layers)
        ]
        self.output_norm = weights.norm("output_norm", config.hidden, required=config.residual != "post")
        self.turns = {rotary: Turns(rotary, config.head_dim) for rotary in config.rotaries if rotary}
        self._hidden_program, self._logits_program = ops.compile(self._hidden), ops.compile(self._logits)
        self._fine_program = ops.compile(self._hidden, fine=True)
        self._start = self._cache_with_prefix()

    def _hidden(self, x: Rows, *turns: Rows) -> Rows:
        turns_of = dict(zip(self.turns, turns, strict=True))
        x = self.input_norm(x)
        for block in self.blocks:
            rotary = block.attention.rotary
            x = block(x, turns_of[rotary] if rotary else None, last=block is self.blocks[-1])
        return self.output_norm(x)

    def _logits(self, x: Rows, *turns: Rows) -> Rows:
        logits = self.head(self._hidden(x, *turns))
        return self.ops.cap(logits, self.config.logit_cap) if self.config.logit_cap else logits

    @cached_property
    def head(self) -> Linear:
        """Loaded on first use, since a model that only embeds has no need of it."""
        if self.config.headless:
            raise RushlightError("this model was saved without its output head, so it can only embed")
        name = "output" if "output.weight" in self.weights else "token_embd"
        return self.weights.linear(self.config.hidden, {name: self.config.vocab_size})

    def logits(self, feeds: Sequence[Feed]) -> Floats:
        """[outputs of all feeds, vocabulary]."""
        return self._run(self._logits_program, feeds)

    def hidden(self, feeds: Sequence[Feed], *, fine: bool = False) -> Floats:
        """[outputs of all feeds, hidden], after the final norm. `Ops.compile` explains `fine`."""
        return self._run(self._fine_program if fine else self._hidden_program, feeds)

    def new_cache(self) -> Cache:
        return self._start.fork(self.prefix_slots)

    @property
    def prefix_slots(self) -> int:
        """A P-Tuning prefix fills the first slots of every cache. Positions count from the slot after it."""
        return self._start.length

    def check(self, tokens: list[int] | Floats) -> None:
        vocab_size, hidden = self.config.vocab_size, self.config.hidden
        if isinstance(tokens, list):
            for token in (min(tokens), max(tokens)) if tokens else ():
                if not 0 <= token < vocab_size:
                    raise RushlightError(f"token id {token} is outside the vocabulary of {vocab_size}")
        elif tokens.shape[1:] != (hidden,):
            raise RushlightError(f"embedding rows must have shape [n, {hidden}], not {list(tokens.shape)}")

    def embed(self, ids: list[int]) -> Floats:
        """The rows that stand for these ids, before any position is added."""
        self.check(ids)
        rows = self._look_up(ids)
        return rows if self.config.embedding_scale == 1 else rows * self.config.embedding_scale

    def inputs(self, feeds: Sequence[Feed]) -> tuple[list[Span], list[Floats]]:
        """What a program takes: the spans, then the input rows and the turns of each rotary in `self.turns`."""
        spans, rows = [], []
        turns: list[list[Floats]] = [[] for _ in self.turns]
        for feed in feeds:
            count, first = len(feed.tokens), feed.cache.length - self.prefix_slots
            if first + count > self.config.context:
                raise RushlightError(f"{first + count} tokens do not fit the context of {self.config.context}")
            mutual = {"causal": 0, "prompt": feed.prompt_length - 1, "full": first + count}[self.config.mask]
            if not 0 <= feed.outputs <= count or count == 0 or mutual > first + count:
                raise ValueError("a feed needs tokens, no more outputs than tokens, and all of a two-way prompt")
            feed.cache.reserve(feed.cache.length + count)
            spans.append(Span(feed.cache, count, feed.outputs, self.prefix_slots + mutual))
            rows.append(self._input_rows(feed, first))
            for pieces, turns_at in zip(turns, self.turns.values(), strict=True):
                pieces += turns_at(first, count, feed.prompt_length)
        return spans, [pieces[0] if len(pieces) == 1 else np.concatenate(pieces) for pieces in (rows, *turns)]

    def _input_rows(self, feed: Feed, first: int) -> Floats:
        x = self.embed(feed.tokens) if isinstance(feed.tokens, list) else feed.tokens
        self.check(x)
        if (table := self.position_table) is not None:
            if first + len(x) > len(table):
                raise RushlightError(f"{first + len(x)} tokens do not fit the model's {len(table)} positions")
            x = x + table[first : first + len(x)]
        if (table := self.segment_table) is not None:
            x = x + table.take(feed.segments or 0, axis=0, mode="clip")
        return x

    def _run(self, program: Program, feeds: Sequence[Feed]) -> Floats:
        spans, inputs = self.inputs(feeds)
        result = program(spans, *inputs)
        for span in spans:  # only now, so that an interrupted pass leaves every cache as it was
            span.cache.length += span.count
        return result

    def _cache_with_prefix(self) -> Cache:
        cache, config = self.ops.new_cache(self.cache_shape), self.config
        if "prefix_kv.weight" not in self.weights:
            return cache
        # [layer's keys, layer's values, next layer's keys ..., kv heads, slots, head_dim], already turned
        prefix = self.weights.tensor("prefix_kv.weight", 2 * config.layers, config.kv_heads, None, config.head_dim)
        slots = prefix.shape[2]

        def store(queries: Rows, *kv: Rows) -> Rows:
            for block, k, v in zip(self.blocks, kv[::2], kv[1::2], strict=True):
                mixed = self.ops.attend(queries, k, v, block.attention.attention)
            return mixed

        cache.reserve(slots)
        queries = np.zeros((slots, config.heads * config.head_dim), np.float32)
        kv = prefix.floats().swapaxes(1, 2).reshape(2 * config.layers, slots, -1)
        self.ops.compile(store)([Span(cache, slots, 0)], queries, *kv)
        cache.length = slots
        return cache


def _is_loaded(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """The token table stays in its file, unless it is the output head too."""
    return name != "token_embd.weight" or "output.weight" not in tensors
