"""Runs a sampler chain: kernels for the stages that sweep the whole vocabulary, Python for any other."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rushlight.core.backends.native.compiler import Compiler, Source
from rushlight.core.backends.native.kernels import sampling as kernels
from rushlight.core.backends.native.memory import address
from rushlight.core.sampling import (
    NOT_FINITE,
    NOTHING_LEFT,
    Candidates,
    Draw,
    Greedy,
    MinP,
    Stage,
    Temperature,
    TopK,
    TopP,
)
from rushlight.core.tensor import Floats
from rushlight.errors import RushlightError

# Each stage's kernel, and that kernel's argument given the stage and the token's position.
KERNELS: dict[type, tuple[Source, Callable[[Any, int], float]]] = {
    Temperature: (kernels.temperature, lambda stage, _: float(stage.value)),
    TopK: (kernels.top_k, lambda stage, _: max(1, min(int(stage.k), 1 << 28))),
    TopP: (kernels.top_p, lambda stage, _: float(stage.p)),
    MinP: (kernels.min_p, lambda stage, _: math.log(stage.p) if stage.p > 0 else -math.inf),
    Greedy: (kernels.greedy, lambda stage, _: 0),
    Draw: (kernels.draw, lambda stage, position: stage.luck(position)),
}


class Sampler:
    def __init__(self, compiler: Compiler, vocab_size: int) -> None:
        self.compiler = compiler
        room = vocab_size + kernels.LANES
        self.logits, self.ids, self.weights = np.zeros(room, np.float32), np.zeros(room, np.int32), np.zeros(room)
        self.buffers = address(self.logits), address(self.ids), address(self.weights)

    def __call__(self, logits: Floats, chain: Sequence[Stage], history: Sequence[int]) -> Candidates:
        logits = np.ascontiguousarray(logits, np.float32)
        count = self.compiler.kernel(kernels.start)(len(logits), *self.buffers, address(logits))
        if count == 0:
            raise RushlightError(NOT_FINITE)
        for stage in chain:
            if type(stage) in KERNELS:
                source, argument = KERNELS[type(stage)]
                count = self.compiler.kernel(source)(count, *self.buffers, argument(stage, len(history)))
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
