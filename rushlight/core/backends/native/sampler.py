"""Runs a sampler chain: kernels for the built-in stages, and Python for any other."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from rushlight.core.backends.native.compiler import Compiler
from rushlight.core.backends.native.kernels import sampling as kernels
from rushlight.core.backends.native.memory import address
from rushlight.core.sampling import (
    NOT_FINITE,
    NOTHING_LEFT,
    Candidates,
    Draw,
    Greedy,
    LogitBias,
    MinP,
    Penalties,
    Stage,
    Temperature,
    TopK,
    TopP,
)
from rushlight.core.tensor import Floats
from rushlight.errors import RushlightError


def _adjustment(amounts: Mapping[int, float], shrink: float) -> tuple[Any, ...]:
    return kernels.adjust, len(amounts), array("i", amounts), array("f", amounts.values()), float(shrink)


# For each kind of stage, given one and the history: its kernel and that kernel's own arguments.
CALLS: dict[type, Callable[[Any, Sequence[int]], tuple[Any, ...]]] = {
    LogitBias: lambda stage, _: _adjustment(stage.biases, 1),
    Penalties: lambda stage, history: _adjustment(stage.amounts(history), stage.repeat),
    Temperature: lambda stage, _: (kernels.temperature, float(stage.value)),
    TopK: lambda stage, _: (kernels.top_k, max(1, min(int(stage.k), 1 << 28))),
    TopP: lambda stage, _: (kernels.top_p, float(stage.p)),
    MinP: lambda stage, _: (kernels.min_p, math.log(stage.p) if stage.p > 0 else -math.inf),
    Greedy: lambda stage, _: (kernels.greedy,),
    Draw: lambda stage, history: (kernels.draw, stage.luck(len(history))),
}


class Sampler:
    def __init__(self, compiler: Compiler, vocab_size: int) -> None:
        self.kernel = cache(compiler.kernel)
        room = vocab_size + kernels.LANES
        self.logits, self.ids, self.weights = np.zeros(room, np.float32), np.zeros(room, np.int32), np.zeros(room)
        self.buffers = address(self.logits), address(self.ids), address(self.weights)

    def __call__(self, logits: Floats, chain: Sequence[Stage], history: Sequence[int]) -> Candidates:
        logits = np.ascontiguousarray(logits, np.float32)
        count = self.kernel(kernels.start)(len(logits), *self.buffers, logits)
        if count == 0:
            raise RushlightError(NOT_FINITE)
        for stage in chain:
            if call := CALLS.get(type(stage)):
                source, *arguments = call(stage, history)
                count = self.kernel(source)(count, *self.buffers, *arguments)
            else:
                count = self._run_in_python(stage, count, history)
            if count == 0:
                raise RushlightError(NOTHING_LEFT)
        return Candidates(self.ids[:count], self.logits[:count])

    def _run_in_python(self, stage: Stage, count: int, history: Sequence[int]) -> int:
        given = Candidates(self.ids[:count], self.logits[:count])
        left = stage(given, history)
        if left is not given:
            count = len(left.ids)
            given.ids[:count], given.logits[:count] = left
            self.logits[count : count + kernels.LANES] = -np.inf
        return count
