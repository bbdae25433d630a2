"""A type for each matrix, such that the file fits a size with the least damage.

Each matrix is quantized alone, to one type, and the change in the model's answers is measured. Small errors add up,
and each is in proportion to the error in its matrix's outputs. So that one measurement, scaled by each type's error
on a few rows, gives the damage of every choice. Picking the best is a knapsack problem.
"""

from collections import Counter, defaultdict
from dataclasses import replace

import gguf
import numpy as np

from rushlight.core.quant.calibrate import Encoder
from rushlight.core.quant.calibration_ops import Named, WatchingOps
from rushlight.core.quant.encode import checked_floats
from rushlight.core.quant.gptq import Feedback, damped
from rushlight.core.quant.layerwise import Layerwise, Tensors
from rushlight.core.quant.presets import HEAD, TABLE, fits, head_name, matrices
from rushlight.core.tensors import views
from rushlight.core.tensors.tensor import Floats, Tensor
from rushlight.core.tensors.tensor import TensorType as T

PROBE = T.IQ4_NL
# Q4_0 is not among them because IQ4_NL has its size and less error.
CHOICES = (T.Q2_K, T.Q3_K, T.IQ4_XS, T.IQ4_NL, T.Q4_K, T.Q4_1, T.Q5_0, T.Q5_K, T.Q5_1, T.Q6_K, T.Q8_0, T.F16)
TRIAL_ROWS = 32
CELLS = 1 << 16  # the knapsack's steps between the smallest file and the budget

Damages = dict[str, dict[T, float]]


def choices(tensor: Tensor) -> dict[T, int]:
    """The bytes that each possible type takes, with the padding that follows a tensor."""
    return {kind: -(-replace(tensor, type=kind).nbytes // 32) * 32 for kind in CHOICES if fits(kind, tensor)}


class _Trials(WatchingOps):
    """Spools each matrix as the probe type, and notes the error that each type would leave in its outputs."""

    def __init__(self, model: Layerwise, encoder: Encoder) -> None:
        super().__init__(model, encoder.tensors)
        self.encoder, self.wanted = encoder, set(matrices(encoder.tensors))
        self.errors: dict[str, Counter[T]] = defaultdict(Counter)

    def product(self, x: Floats, matrices: Named) -> Floats:
        feedback = Feedback(damped(self.encoder.covariance(x), len(x), 0.01))
        for name in self.wanted.intersection(matrices.tensors):
            self.try_types(name, matrices.tensors[name], feedback)
        return super().product(x, matrices)

    def try_types(self, name: str, matrix: Tensor, feedback: Feedback | None) -> None:
        if not fits(PROBE, matrix):
            return
        self.encoder.encode(name, matrix, PROBE, feedback, expert=self.expert)
        picked = np.linspace(0, matrix.rows - 1, min(TRIAL_ROWS, matrix.rows), dtype=int).tolist()
        rows = checked_floats(name, matrix, np.concatenate([matrix.read(row, row + 1) for row in picked]), PROBE)
        feedback = feedback or Feedback(np.eye(matrix.columns, dtype=np.float32))
        for kind in choices(matrix):
            self.errors[name][kind] += feedback.cost(rows - gguf.dequantize(feedback.encode(rows, kind), kind))  # type: ignore[assignment]


def measured_damages(model: Layerwise, probing: Layerwise, encoder: Encoder) -> Damages:
    """`model` brings the text for the matrices' statistics, and `probing` other text on which to measure."""
    tensors, layers, trials = encoder.tensors, model.config.layers, _Trials(model, encoder)
    x = model.embedded(tensors)
    for index in range(layers):
        encoder.progress("trying types", index, layers)
        x = model.block(tensors, index, trials)(x)
    head = head_name(tensors, model.config)
    for name in trials.wanted & {TABLE, HEAD}:
        feedback = encoder.head_feedback(model.head_inputs(tensors, x), name) if name == head else None
        trials.try_types(name, tensors[name], feedback)
    # As halves, since the rounding of a block type's inputs is the same for every type.
    probes = {name: views.mapped(tensor, half=True) for name, tensor in encoder.spool.tensors.items()}
    damages: Damages = {name: {T.F16: 0.0} for name in matrices(tensors)}
    for name, damage in _damage_of_each(probing, encoder, probes).items():
        errors = trials.errors[name]
        damages[name] = {kind: damage * error / (errors[PROBE] or 1) for kind, error in errors.items()}
    return damages


def _damage_of_each(model: Layerwise, encoder: Encoder, probes: Tensors) -> dict[str, float]:
    """Every probe's stream branches off the original's where its matrix is, and all go through each block together."""
    tensors, layers = encoder.tensors, model.config.layers
    original = model.embedded(tensors)
    streams = {TABLE: model.embedded({**tensors, TABLE: probes[TABLE]})} if TABLE in probes else {}
    for index in range(layers):
        encoder.progress("measuring sensitivity", index**2, layers**2)
        block = model.block(tensors, index)
        for name, x in streams.items():
            streams[name] = block(x)
        for name in probes:
            if name.startswith(f"blk.{index}."):
                streams[name] = model.block({**tensors, name: probes[name]}, index)(original)
        original = block(original)
    answer, damages = model.answers(tensors), {}
    expected = list(answer(original))
    for done, name in enumerate(probes):
        encoder.progress("comparing answers", done, len(probes))
        own = model.answers({**tensors, name: probes[name]}) if name in (TABLE, HEAD) else answer
        damages[name] = float(np.mean(list(map(model.distance, expected, own(streams.get(name, original))))))
    return damages


def least_bytes(tensors: Tensors) -> int:
    return sum(min(choices(tensors[name]).values()) for name in matrices(tensors))


def best_types(tensors: Tensors, damages: Damages, budget: int) -> dict[str, T]:
    """The types with the least total damage whose matrices take at most `budget` bytes."""
    spare = budget - least_bytes(tensors)
    cell = max(32, -(-spare // CELLS))
    least = np.zeros(spare // cell + 1)  # the damage so far, for each number of spare cells allowed
    picks = []
    for name, by_type in damages.items():
        sizes = choices(tensors[name])
        options = [(kind, -(-(sizes[kind] - min(sizes.values())) // cell)) for kind in by_type]
        totals = np.full((len(options), len(least)), np.inf)
        for row, (kind, cells) in zip(totals, options, strict=True):
            row[cells:] = least[: max(0, len(least) - cells)] + by_type[kind]
        least = totals.min(axis=0)
        picks.append((name, options, totals.argmin(axis=0).astype(np.uint8)))
    types, allowed = {}, len(least) - 1
    for name, options, best in reversed(picks):
        types[name], cells = options[best[allowed]]
        allowed -= cells
    return types
