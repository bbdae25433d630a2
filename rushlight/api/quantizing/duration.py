"""How long a run with calibration will take: its multiply-adds, at this machine's measured rates.

The model's own products run on the native backend, and the statistics of their inputs in NumPy.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rushlight.api.quantizing import calibration_text as text
from rushlight.api.quantizing.generated_text import SHARES
from rushlight.core.backends import open_backend
from rushlight.core.backends.ops import Span
from rushlight.core.backends.state import StateLayout
from rushlight.core.models.spec import ModelSpec
from rushlight.core.quant.calibrate import TABLE_WINDOWS
from rushlight.core.quant.layerwise import Tensors
from rushlight.core.quant.presets import matrices
from rushlight.core.quant.sensitivity import LAYERS_APART
from rushlight.core.quant.speeds import weights_read
from rushlight.core.quant.workers import STRIP_ROWS, Workers
from rushlight.core.tensors import views
from rushlight.core.tensors.tensor import Tensor

# These are rough guesses. For SmolLM2-1.7B they give 43 minutes, where a run takes 35.
OVERHEAD = 1.3  # for attention, norms and copies
WRITING_SLOWNESS = 1.3  # of a token that is generated, beside one that is prefilled
SEARCH_COST = 6000  # of rounding a weight, in NumPy's multiply-adds

MIN_TIMED_WORK = 1e12  # less takes seconds on any machine
TIMED_WIDTH = 1024
TIMING_SECONDS = 0.5


class Work(NamedTuple):
    """What a run has to do."""

    windows: int
    writes_text: bool
    probes: bool
    calibrations: int
    judged_files: int


def expected_seconds(work: Work, tensors: Tensors, spec: ModelSpec, workers: Workers) -> float:
    """Return about how long the work takes, or 0 if that is next to nothing."""
    weights_per_token = sum(weights_read(tensors, spec).values())
    native = weights_per_token * _tokens_through_the_model(work, tensors, spec)
    in_numpy = _multiply_adds_in_numpy(work, tensors, spec, weights_per_token)
    if native + in_numpy < MIN_TIMED_WORK:
        return 0
    return OVERHEAD * (native / _native_rate(workers) + in_numpy / _numpy_rate(workers))


def _tokens_through_the_model(work: Work, tensors: Tensors, spec: ModelSpec) -> float:
    learning = work.windows * text.WINDOW
    held_out = len(SHARES) * text.HELD_OUT_WINDOWS * text.HELD_OUT_WINDOW
    tokens = work.calibrations * (2.0 * learning + TABLE_WINDOWS * text.WINDOW)
    if work.judged_files:
        tokens += (1 + work.judged_files) * held_out
    if work.writes_text:
        tokens += WRITING_SLOWNESS * (learning + held_out)
    if work.probes:
        layers = len(spec.layers)
        streams = LAYERS_APART * len(matrices(tensors)) / layers + layers / 2
        tokens += text.TRIAL_WINDOWS * text.WINDOW
        tokens += streams * text.PROBE_WINDOWS * text.PROBE_WINDOW
    return tokens


def _multiply_adds_in_numpy(
    work: Work, tensors: Tensors, spec: ModelSpec, weights_per_token: float
) -> float:
    # An MLP's width makes the largest Hessians, to sum and to factor.
    widest_hessians = len(spec.layers) * max(1, spec.experts_used) * spec.ffn**2 / 2
    weights = sum(tensors[name].rows * tensors[name].columns for name in matrices(tensors))
    rounding = weights * (SEARCH_COST + spec.ffn)
    learning = work.windows * text.WINDOW * (widest_hessians + weights_per_token)
    total = work.calibrations * (learning + rounding)
    if work.probes:
        total += text.TRIAL_WINDOWS * text.WINDOW * widest_hessians + rounding / 2
    return total


def _native_rate(workers: Workers) -> float:
    """Return the multiply-adds a second of a product with F16 weights."""
    ops = open_backend("native", workers.threads)
    weights = Tensor.from_floats(np.ones((TIMED_WIDTH, TIMED_WIDTH), np.float32))
    matrix = ops.matrix({"weights": views.mapped(weights, half=True)}, None)
    program = ops.compile(lambda rows: ops.linear(rows, matrix))
    x = np.ones((text.WINDOW, TIMED_WIDTH), np.float32)
    span = Span(ops.new_state(StateLayout()), len(x))
    return x.size * TIMED_WIDTH / _least_seconds(lambda: program([span], x))


def _numpy_rate(workers: Workers) -> float:
    """Return the multiply-adds a second of NumPy on all the workers."""
    weights = np.ones((TIMED_WIDTH, TIMED_WIDTH), np.float32)
    x = np.ones((2 * workers.threads * STRIP_ROWS, TIMED_WIDTH), np.float32)
    return x.size * TIMED_WIDTH / _least_seconds(lambda: workers.product(x, weights))


def _least_seconds(function: Callable[[], object]) -> float:
    """Return the best of many runs, so that a moment's other work does not count."""
    seconds: list[float] = []
    while sum(seconds) < TIMING_SECONDS:
        started = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
