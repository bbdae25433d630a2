"""Kernels whose item is one row."""

import math
from collections.abc import Callable

from rushlight.core.backends.native.arithmetic import normal_cdf, sigmoid, sqrt, tanh, total
from rushlight.core.backends.native.compiler import FloatsAt, Real, Table, WordsAt
from rushlight.core.backends.native.instructions import fma
from rushlight.core.backends.native.vector import F32, Operand, Value, Variable, loop, runs
from rushlight.core.config import Activation

LANES = 32  # several registers, so that a sum is several independent chains

ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_tanh": lambda x: x * sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)),
}


def add(row: Value, x: Table, y: Table, out: Table, scale: Real, *, width: int) -> None:
    for at in runs(width, LANES):
        out[row][at] = fma(x[row][at], scale.to(F32), y[row][at])


def norm(
    row: Value,
    x: Table,
    out: Table,
    weight: FloatsAt,
    bias: FloatsAt,
    eps: Real,
    width: Value,
    *,
    run: int,
    centred: bool,
) -> None:
    def mean(term: Callable[[tuple[Operand, int]], Value]) -> Value:
        sums = Variable((F32 * LANES)(0))
        for at in runs(run, LANES):
            sums.value += term(at).padded(LANES)
        return total(sums.value) * (1 / run)

    for start in loop(0, width, run):
        values = x[row] + start
        centre = mean(values.__getitem__) if centred else F32(0)
        scale = 1 / sqrt(mean(lambda at: (values[at] - centre) * (values[at] - centre)) + eps.to(F32))
        for at in runs(run, LANES):
            (out[row] + start)[at] = fma((values[at] - centre) * scale, weight[at], bias[at])


def rotate(row: Value, x: Table, turns: Table, out: Table, width: Value, *, partners: tuple[int, ...]) -> None:
    size = len(partners)
    for start in loop(0, width, size):
        head = x[row][start, size]
        out[row][start, size] = fma(head, turns[row][0, size], head.shuffle(partners) * turns[row][size, size])


def activate(row: Value, x: Table, out: Table, *, width: int, activation: Activation, gated: bool) -> None:
    for at in runs(width, LANES):
        result = ACTIVATIONS[activation](x[row][at])
        out[row][at] = result * (x[row] + width)[at] if gated else result


def cap(row: Value, x: Table, out: Table, limit: Real, *, width: int) -> None:
    for at in runs(width, LANES):
        out[row][at] = tanh(x[row][at] * (1 / limit).to(F32)) * limit.to(F32)


def gather(row: Value, x: Table, sources: WordsAt, out: Table, *, width: int) -> None:
    for at in runs(width, LANES):
        out[row][at] = x[sources[row]][at]
