"""Keeps a file that fills a size as quick to decode as a usual mix, here and in llama.cpp.

Time gets a price, in divergence, and the least price is found at which the best types are quick
enough. Each of the two programs has its own.
"""

import numpy as np
from numpy.typing import NDArray

from rushlight.core.models.spec import ModelSpec
from rushlight.core.quant.budget import Divergences, best_types, choices
from rushlight.core.quant.layerwise import Tensors
from rushlight.core.quant.presets import matrices, plan_for
from rushlight.core.tensors.tensor import TensorType

Types = dict[str, TensorType]

# What decode takes for a weight, beside Q4_K's: here, and in llama.cpp. benchmarks/type_speeds.py
# measured them on two cores with AVX2.
DECODE_TIMES = {
    TensorType.IQ2_XXS: (0.95, 1.76),
    TensorType.IQ2_XS: (1.03, 1.91),
    TensorType.IQ2_S: (1.03, 1.67),
    TensorType.Q2_K: (0.85, 0.79),
    TensorType.IQ3_XXS: (0.95, 2.37),
    TensorType.IQ3_S: (0.95, 2.84),
    TensorType.Q3_K: (1.21, 1.16),
    TensorType.MXFP4: (0.92, 1.01),
    TensorType.IQ4_XS: (1.09, 1.20),
    TensorType.IQ4_NL: (0.98, 0.99),
    TensorType.Q4_K: (1.00, 1.00),
    TensorType.Q4_1: (0.94, 1.34),
    TensorType.Q5_0: (1.21, 1.57),
    TensorType.Q5_K: (1.20, 1.36),
    TensorType.Q5_1: (1.33, 1.56),
    TensorType.Q6_K: (1.50, 1.73),
    TensorType.Q8_0: (1.42, 1.67),
    TensorType.F16: (3.76, 2.66),
}
USUAL_MIXES = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16")

# Less of a small model's step is in its weights. A mix of SmolLM2-135M that the times above make
# a few hundredths slower than its Q4_K_M was measured to be as quick in llama.cpp.
SMALL_MODEL_WEIGHTS = 200_000_000
SMALL_MODEL_LEEWAY = 1.06

FIRST_PRICE = 0.02  # of all the time that is allowed, as a share of the least divergence
PRICE_STEP = 2.0
MAX_PRICE_STEPS = 10
BISECTIONS = 6
# The smallest sizes are reached only by slow types, or by quick ones that do far more damage.
MAX_EXTRA_DIVERGENCE = 0.25


def quick_types(tensors: Tensors, spec: ModelSpec, divergences: Divergences, budget: int) -> Types:
    """Return the best types that fit in `budget` bytes and are quick enough, or nearly so."""
    best = best_types(tensors, divergences, budget)
    if not spec.predicts:
        return best
    clock = DecodeClock(tensors, spec, budget)
    least = _total(divergences, best)

    def types_at(prices: NDArray[np.float64]) -> Types:
        return best_types(tensors, _with_time(divergences, clock, prices), budget)

    def is_quick(types: Types) -> bool:
        return bool((clock.total(types) <= 1).all())

    def costs_too_much(types: Types) -> bool:
        return _total(divergences, types) > (1 + MAX_EXTRA_DIVERGENCE) * least

    if is_quick(best):
        return best

    # Raise the price for whichever program is too slow, until it is high enough. Then bisect.
    high = np.zeros(2)
    at_high = best
    for _ in range(MAX_PRICE_STEPS):
        low = high
        at_low = at_high
        raised = np.maximum(PRICE_STEP * low, FIRST_PRICE * least)
        high = np.where(clock.total(at_low) > 1, raised, low)
        at_high = types_at(high)
        if is_quick(at_high) or costs_too_much(at_high):
            break

    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        types = types_at(middle)
        if is_quick(types) or costs_too_much(types):
            high = middle
            at_high = types
        else:
            low = middle
            at_low = types
    if costs_too_much(at_high):
        return at_low
    return at_high


class DecodeClock:
    """Tells the time of a decode step, here and in llama.cpp, as shares of what is allowed.

    That is the time of the model's Q4_K_M, or for a larger file that of the mixes around its size.
    """

    def __init__(self, tensors: Tensors, spec: ModelSpec, budget: int) -> None:
        self._weights_read = weights_read(tensors, spec)
        names = matrices(tensors)
        sizes = []
        times = []  # [mixes, the two programs]
        for preset in USUAL_MIXES:
            types = plan_for(tensors, spec, preset).types
            sizes.append(sum(choices(tensors[name])[types[name]] for name in names))
            times.append(sum((self._time(name, types[name]) for name in names), np.zeros(2)))
        is_small = sum(self._weights_read.values()) < SMALL_MODEL_WEIGHTS
        leeway = SMALL_MODEL_LEEWAY if is_small else 1.0
        self._allowed = [leeway * np.interp(budget, sizes, each) for each in np.transpose(times)]

    def share(self, name: str, kind: TensorType) -> NDArray[np.float64]:
        """Return the time of one matrix."""
        return np.divide(self._time(name, kind), self._allowed)

    def total(self, types: Types) -> NDArray[np.float64]:
        """Return the time of all the matrices."""
        return sum((self.share(name, kind) for name, kind in types.items()), np.zeros(2))

    def _time(self, name: str, kind: TensorType) -> NDArray[np.float64]:
        return np.multiply(self._weights_read.get(name, 0.0), DECODE_TIMES[kind], dtype=np.float64)


def weights_read(tensors: Tensors, spec: ModelSpec) -> dict[str, float]:
    """Return how many of each matrix's weights a token is multiplied by."""
    inventory = spec.inventory(tensors)
    counts = {}
    for name, tensor in inventory.matrices.items():
        counts[name] = float(tensor.rows * tensor.columns)
        if name in inventory.expert_matrices:
            counts[name] *= spec.experts_used / spec.experts
    return counts


def _with_time(
    divergences: Divergences, clock: DecodeClock, prices: NDArray[np.float64]
) -> Divergences:
    """Return the divergences, each with the price of its type's time added."""
    costs = {}
    for name, by_type in divergences.items():
        costs[name] = {
            kind: divergence + float(prices @ clock.share(name, kind))
            for kind, divergence in by_type.items()
        }
    return costs


def _total(divergences: Divergences, types: Types) -> float:
    return sum(divergences[name][kind] for name, kind in types.items())
