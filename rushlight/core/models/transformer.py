"""The one forward pass. It takes the next rows of any number of sequences, and adds them to their states as pending."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from rushlight.core.backends.ops import Handle, Ops, Program, Rows, Span
from rushlight.core.backends.state import CacheType, State
from rushlight.core.layers.inputs import Input, Pass, SequenceInput
from rushlight.core.layers.weights import RowFunction, Weights, optional
from rushlight.core.machine import require_memory
from rushlight.core.models.prefix import with_prefix
from rushlight.core.models.spec import ModelSpec
from rushlight.core.tensors.tensor import Floats, Tensor
from rushlight.errors import RushlightError

BATCH_ROWS = 256  # rows in one pass: enough to hide the reading of the weights, few enough to stay in cache


class Transformer:
    """Not for two threads at once. A result is valid until the backend's next pass."""

    def __init__(self, ops: Ops, spec: ModelSpec, tensors: Mapping[str, Tensor], cache_type: CacheType = "f16") -> None:
        self.ops, self.spec = ops, spec
        require_memory(ops.plan_memory(list(spec.inventory(tensors).matrices.values())), "this model")
        w = self.weights = Weights(ops, tensors, spec.new_inventory(cache_type))
        embed, last = spec.embed.build(w), len(spec.layers) - 1
        layers = [layer.build(w.of_layer(index, last=index == last)) for index, layer in enumerate(spec.layers)]
        norm, inputs = optional(spec.norm, w), list(w.inventory.inputs.values())
        # Loaded on first use, since a model that only embeds has no need of it.
        head = self.load_head = cache(partial(_build_head, spec, w))

        # Closures, not methods: a program that held `self` would keep the weights until a garbage collection.
        def hidden(*rows: Rows) -> Rows:
            p = Pass(dict(zip(inputs, rows, strict=True)))
            x = embed(p)
            for layer in layers:
                x = layer(x, p)
            return norm(x)

        self._hidden = {precise: ops.compile(hidden, high_precision=precise) for precise in (False, True)}
        self._logits = ops.compile(lambda *rows: head()(hidden(*rows)))
        self._checks = {check for tensor in tensors.values() for check in tensor.checks}
        self._inputs, self.layout = inputs, w.inventory.layout
        self.check, self.look_up = embed.tables.check, embed.tables.look_up
        self._start = with_prefix(ops.new_state(self.layout), w)

    def new_state(self) -> State:
        return self._start.fork(0)

    def logits(self, batch: Sequence[SequenceInput]) -> Handle:
        """[outputs of all the sequences, vocabulary]."""
        return self._run(self._logits, batch)

    def hidden(self, batch: Sequence[SequenceInput], *, high_precision: bool = False) -> Handle:
        """[outputs of all the sequences, hidden], after the final norm. `Ops.compile` explains `high_precision`."""
        return self._run(self._hidden[high_precision], batch)

    def _run(self, program: Program, batch: Sequence[SequenceInput]) -> Handle:
        spans = [span_of(self.spec, sequence) for sequence in batch]
        result = program(spans, *input_rows(self.spec, self._inputs, batch))
        for check in self._checks:  # afterwards, since weights are read from their files all through the pass
            check()
        return result


def _build_head(spec: ModelSpec, w: Weights) -> RowFunction:
    if spec.head is None:
        raise RushlightError("this model was saved without its output head, so it can only embed")
    return spec.head.build(w)


def span_of(spec: ModelSpec, sequence: SequenceInput) -> Span:
    rows = sequence.rows
    if rows.stop > spec.context:
        raise RushlightError(f"{rows.stop} tokens do not fit the context of {spec.context}")
    runs = [run for run in sequence.bidirectional if run.start < rows.stop and rows.start < run.stop]
    own = [range(run.start - rows.start, run.stop - rows.start) for run in runs]
    if not rows or rows.stop > len(sequence.ids) or not 0 <= sequence.outputs <= len(rows):
        raise ValueError("a sequence needs rows, an id for each, and no more outputs than rows")
    if any(run.start < 0 or run.stop > len(rows) for run in own):
        raise ValueError("a pass cannot split rows that see one another")
    return Span(sequence.state, len(rows), sequence.outputs, sequence.drafts, own)


def input_rows(spec: ModelSpec, inputs: Sequence[Input], batch: Sequence[SequenceInput]) -> list[Floats]:
    if spec.positions:
        batch = [replace(sequence, positions=spec.positions(sequence)) for sequence in batch]
    return [make(batch[0]) if len(batch) == 1 else np.concatenate([make(each) for each in batch]) for make in inputs]
