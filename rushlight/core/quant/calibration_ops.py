"""Ops that take a whole stream at each step, so that every matrix can be shown all of its inputs before it is used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rushlight.core.backends.ops import Attention, Rows
from rushlight.core.backends.reference import ReferenceOps, softmax
from rushlight.core.config import Activation
from rushlight.core.quant.layerwise import Layerwise, Tensors
from rushlight.core.tensors.tensor import Floats, Tensor


@dataclass(frozen=True)
class Named:
    """The matrices of one product, not yet loaded."""

    tensors: dict[str, Tensor]
    bias: Floats | None

    @property
    def outputs(self) -> int:
        return sum(tensor.rows for tensor in self.tensors.values())


class WatchingOps(ReferenceOps):
    """Subclasses override `product`. The heavy steps go to the model's own backend, a window at a time.

    A stream may hold several copies of the text, one after the other. All take the experts that the first one chooses.
    """

    copies = 1

    def __init__(self, model: Layerwise, tensors: Tensors) -> None:
        super().__init__()
        self.model = model
        self.names = {id(tensor): name for name, tensor in tensors.items()}

    def product(self, x: Floats, matrices: Named) -> Floats:
        return self.multiply(x, matrices, np.empty((len(x), matrices.outputs), np.float32))

    def multiply(self, x: Floats, matrices: Named, out: Floats) -> Floats:
        matrix = self.model.ops.matrix(list(matrices.tensors.values()), matrices.bias)
        return self.model.by_window(lambda rows: self.model.ops.linear(rows, matrix))(x, out=out)

    def matrix(self, tensors: Sequence[Tensor], bias: Floats | None = None) -> Any:
        return Named({self.names[id(tensor)]: tensor for tensor in tensors}, bias)

    def linear(self, x: Floats, matrix: Any) -> Floats:
        if self.expert is not None:
            matrix = replace(matrix, tensors={name: _one(each, self.expert) for name, each in matrix.tensors.items()})
        return self.product(x, matrix)

    def _by_window(self, operation: Callable[..., Rows], streams: list[Floats], *settings: object) -> Floats:
        return self.model.by_window(lambda *rows: operation(*rows, *settings))(*streams)

    def norm(self, x: Floats, weight: Floats, bias: Floats | None, eps: float, centred: bool) -> Floats:
        ops = self.model.ops
        return self._by_window(
            ops.norm, [x], ops.vector(weight), bias if bias is None else ops.vector(bias), eps, centred
        )

    def rotate(self, x: Floats, turns: Floats, partners: tuple[int, ...]) -> Floats:
        return self._by_window(self.model.ops.rotate, [x, turns], partners)

    def attend(self, q: Floats, k: Floats, v: Floats, attention: Attention) -> Floats:
        return self._by_window(self.model.ops.attend, [q, k, v], attention)

    def activate(self, x: Floats, activation: Activation, gated: bool) -> Floats:
        if not len(x):
            return super().activate(x, activation, gated)
        return self._by_window(self.model.ops.activate, [x], activation, gated)

    def mixture(
        self, x: Floats, scores: Floats, used: int, normalize: bool, expert: Callable[[Floats], Floats]
    ) -> Floats:
        """Every expert is visited, in order, even if no row chose it."""
        chosen = np.tile(np.argsort(-scores[: len(x) // self.copies], axis=1)[:, :used], (self.copies, 1))
        shares = np.take_along_axis(softmax(scores), chosen, axis=1)
        if normalize:
            shares /= shares.sum(1, keepdims=True)
        y = np.zeros_like(x)
        for self.expert in range(scores.shape[1]):
            rows, ranks = np.nonzero(chosen == self.expert)
            y[rows] += shares[rows, ranks, None] * expert(x[rows])
        self.expert = None
        return y


def _one(experts: Tensor, index: int) -> Tensor:
    first = index * experts.shape[1]
    return replace(experts, shape=experts.shape[1:], read=lambda start, stop: experts.read(first + start, first + stop))
