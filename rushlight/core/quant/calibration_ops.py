"""Runs a model's own layers on whole streams, so that every matrix can be shown all of its inputs before it is used.

Rows here are streams in the host's memory. The arithmetic goes to the model's backend, a window at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from rushlight.core.backends.formula import Formula
from rushlight.core.backends.ops import Ops, Recurrence, Routing, Rows, Scoring, Vector
from rushlight.core.backends.reference import ReferenceOps, Routes
from rushlight.core.backends.state import KVRef, RecurrentRef
from rushlight.core.layers.weights import Weights
from rushlight.core.quant.layerwise import Layerwise, Tensors, pass_of
from rushlight.core.tensors.tensor import Floats, Tensor


@dataclass
class Product:
    """A call of `linear`, put off until its result is needed: only then is it known whether it joins a residual."""

    x: Floats
    tensors: Tensors
    bias: Floats | None
    expert: int | None = None  # whose matrices `tensors` are
    result: Floats | None = None

    @property
    def outputs(self) -> int:
        return sum(tensor.rows for tensor in self.tensors.values())


@dataclass(frozen=True)
class _Vector:
    loaded: Vector


Stream = Floats | Product


class CalibrationOps:
    """The part of `Ops` that layers use. Subclasses override `multiplied`.

    A stream may hold several copies of the text, one after the other. All take the experts that the first one chooses.
    """

    copies = 1

    def __init__(self, model: Layerwise) -> None:
        self.model, self.backend, self.host = model, model.ops, ReferenceOps()
        self.stored: dict[KVRef, tuple[Floats, Floats]] = {}

    def layer(self, tensors: Tensors, index: int) -> Callable[[Floats], Floats]:
        layer = self.model.spec.layers[index].build(w := Weights(cast(Ops, self), tensors).of_layer(index))
        p = pass_of(w, [np.tile(rows, (self.copies, 1)) for rows in self.model.inputs(w)])
        return lambda x: self._rows(layer(x, p))

    def multiplied(self, product: Product, residual: Floats | None) -> Floats:
        return self.multiply(product, np.empty((len(product.x), product.outputs), np.float32))

    def multiply(self, product: Product, out: Floats) -> Floats:
        matrix = self.backend.matrix(product.tensors, product.bias)
        return self.model.by_window(lambda rows: self.backend.linear(rows, matrix))(product.x, out=out)

    def _rows(self, x: Stream, residual: Floats | None = None) -> Floats:
        if not isinstance(x, Product):
            return x
        if x.result is None:
            x.x = x.result = self.multiplied(x, residual)  # which lets go of the input
        return x.result

    def _on_backend(self, operation: Callable[..., Rows], *arguments: Any) -> Floats:
        """Streams among the arguments go a window at a time, and the rest as they are."""
        given = [self._rows(x) if isinstance(x, Product) else x for x in arguments]
        layouts = [x.layout for x in given if isinstance(x, KVRef | RecurrentRef)]

        def call(*windows: Rows) -> Rows:
            rows = iter(windows)
            loaded = (x.loaded if isinstance(x, _Vector) else x for x in given)
            return operation(
                *(next(rows) if isinstance(x, np.ndarray) else y for x, y in zip(given, loaded, strict=True))
            )

        return self.model.by_window(call, *layouts)(*(x for x in given if isinstance(x, np.ndarray)))

    def matrix(self, tensors: Tensors, bias: Floats | None = None) -> tuple[Tensors, Floats | None]:
        return tensors, bias

    def vector(self, values: Floats) -> _Vector:
        return _Vector(self.backend.vector(values))

    def linear(self, x: Stream, matrix: tuple[Tensors, Floats | None], routes: Routes | None = None) -> Stream:
        whole = Product(self._rows(x), *matrix)
        if routes is None:
            return whole
        result = np.empty((len(whole.x), whole.outputs // len(routes.by_expert)), np.float32)
        for expert, own in enumerate(routes.by_expert):  # every one, even if no row chose it
            tensors = {name: _one(tensor, expert) for name, tensor in whole.tensors.items()}
            result[own] = self._rows(Product(whole.x[own], tensors, whole.bias, expert))
        return result

    def add(self, x: Stream, y: Stream, scale: float = 1.0) -> Floats:
        residual = self._rows(x)
        return self.host.add(residual, self._rows(y, residual if scale == 1 else None), scale)

    def map(self, formula: Formula, *operands: Stream | _Vector) -> Floats:
        return self._on_backend(self.backend.map, formula, *operands)

    def norm(self, *arguments: Any) -> Floats:
        return self._on_backend(self.backend.norm, *arguments)

    def rotate(self, *arguments: Any) -> Floats:
        return self._on_backend(self.backend.rotate, *arguments)

    def conv1d(self, *arguments: Any) -> Floats:
        return self._on_backend(self.backend.conv1d, *arguments)

    def scan(self, *arguments: Stream | Recurrence | RecurrentRef) -> Floats:
        return self._on_backend(self.backend.scan, *arguments)

    def store_kv(self, k: Stream, v: Stream, cache: KVRef) -> None:
        self.stored[cache] = self._rows(k), self._rows(v)

    def attend(self, q: Stream, cache: KVRef, scoring: Scoring) -> Floats:
        def store_and_attend(q: Rows, k: Rows, v: Rows, cache: KVRef) -> Rows:
            self.backend.store_kv(k, v, cache)
            return self.backend.attend(q, cache, scoring)

        return self._on_backend(store_and_attend, q, *self.stored.pop(cache), cache)

    def split(self, x: Stream, widths: Sequence[int]) -> list[Floats]:
        return self.host.split(self._rows(x), widths)

    def concat(self, parts: Sequence[Stream]) -> Floats:
        return self.host.concat([self._rows(part) for part in parts])

    def pick(self, x: Stream, run: int, numbers: Sequence[int]) -> Floats:
        return self.host.pick(self._rows(x), run, numbers)

    def route(self, logits: Stream, routing: Routing) -> Routes:
        logits = self._rows(logits)
        first = Routes(logits[: len(logits) // self.copies], routing)
        return Routes(logits, routing, np.tile(first.chosen, (self.copies, 1)))

    def dispatch(self, x: Stream, routes: Routes) -> Floats:
        return self.host.dispatch(self._rows(x), routes)

    def combine(self, y: Stream, routes: Routes) -> Floats:
        return self.host.combine(self._rows(y), routes)


def _one(experts: Tensor, index: int) -> Tensor:
    first = index * experts.shape[1]
    return replace(experts, shape=experts.shape[1:], read=lambda start, stop: experts.read(first + start, first + stop))
