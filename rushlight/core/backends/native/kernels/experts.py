"""MoE. Each (row, chosen expert) is a pair; sorted by expert, they read each matrix once."""

from rushlight.core.backends.native.arithmetic import LOG2_E, exp2, maximum
from rushlight.core.backends.native.compiler import FloatsAt, Table, WordsAt
from rushlight.core.backends.native.instructions import fma
from rushlight.core.backends.native.kernels.rows import LANES
from rushlight.core.backends.native.vector import F32, I64, Value, Variable, loop, runs, scratch, when, where


def choose(
    row: Value, scores: Table, chosen: WordsAt, weights: FloatsAt, *, experts: int, used: int, renormalize: bool
) -> None:
    """A row's best experts, and each one's routing weight."""
    left, highest = scratch(F32, experts), Variable(scores[row][0])
    for expert in loop(0, experts):
        left[expert] = scores[row][expert]
        highest.value = maximum(highest.value, left[expert])
    for pair in loop(row * used, (row + 1) * used):
        best = Variable(0)
        for expert in loop(1, experts):
            best.value = where(left[expert] > left[best.value], expert, best.value)
        chosen[pair], left[best.value] = best.value, float("-inf")

    def weight(expert: Value) -> Value:
        return exp2((scores[row][expert] - highest.value) * LOG2_E)

    mass = Variable(F32(0))
    for index in loop(0, used if renormalize else experts):
        mass.value += weight(chosen[row * used + index] if renormalize else index)
    for pair in loop(row * used, (row + 1) * used):
        weights[pair] = weight(chosen[pair]) / mass.value


def sort_pairs(
    _: Value,
    rows: WordsAt,
    chosen: WordsAt,
    extent: WordsAt,
    places: WordsAt,
    sources: WordsAt,
    *,
    experts: int,
    used: int,
) -> None:
    """A counting sort. It fills in the pairs' `Extent`, each pair's place, and the row that belongs in each place."""
    pairs, next_place = rows[0] * used, scratch(I64, experts)
    for expert in loop(0, experts):
        next_place[expert] = 0
    for pair in loop(0, pairs):
        next_place[chosen[pair]] += 1
    start, groups = Variable(0), Variable(0)
    for expert in loop(0, experts):
        count = next_place[expert]
        next_place[expert] = start.value
        with when(count > 0):
            group = extent + 2 + 3 * groups.value
            group[0], group[1], group[2] = expert, start.value, start.value + count
            groups.value += 1
        start.value += count
    extent[0], extent[1] = pairs, groups.value
    for pair in loop(0, pairs):
        place = next_place[chosen[pair]]
        places[pair], sources[place], next_place[chosen[pair]] = place, pair // used, place + 1


def combine(
    row: Value, results: Table, places: WordsAt, weights: FloatsAt, out: Table, *, width: int, used: int
) -> None:
    for at in runs(width, LANES):
        mixed = Variable((F32 * at[1])(0))
        for pair in loop(row * used, (row + 1) * used):
            mixed.value = fma(results[places[pair]][at], weights[pair], mixed.value)
        out[row][at] = mixed.value
