"""Rounding with error feedback, as in GPTQ, into ordinary blocks.

A row's cost is `e @ H @ e` for its error e, where the Hessian H is x.T @ x of the matrix's inputs.
Factored as H = (I + F) diag(D) (I + F).T with F strictly upper triangular, that cost is the sum
over columns j of `D[j] * (e[j] + e[:j] @ F[:j, j])**2`. So columns are rounded in turn, each aiming
to cancel the errors before it.

A group's scale is chosen when its turn comes, by running the feedback through the group with many
scales. Groups go in order of importance, and so do the columns within each. A codebook rounds a
group's columns together, so there the feedback runs only from group to group.
"""

import math
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from rushlight.core.quant import search
from rushlight.core.quant.cholesky import Cholesky
from rushlight.core.quant.encode import encode
from rushlight.core.quant.packing import packed
from rushlight.core.quant.workers import STRIP_ROWS, Workers
from rushlight.core.tensors.blocks import FORMATS, BlockFormat
from rushlight.core.tensors.tensor import Bytes, Floats, Ints, TensorType

TRIES = 36  # scales for each group
USUAL_GROUP_SIZE = 32


def damped(hessian: Floats, tokens: int, damping: float) -> Floats:
    """Add to a Hessian's diagonal in place, and return it.

    With few tokens for each column, its correlations are mostly chance, and feedback that trusts
    them does worse on other text than none. So each column's own weight grows with that ratio, and
    so does an even share, for the columns that the text happened to leave quiet.
    """
    diagonal = hessian.diagonal()
    # A few huge inputs do not count towards the typical size.
    typical = float(np.minimum(diagonal, np.percentile(diagonal, 99)).mean())
    if typical == 0:
        typical = float(diagonal.mean()) or 1.0
    columns_per_token = len(hessian) / max(1, tokens)
    even_share = damping + 1.5 * columns_per_token
    np.fill_diagonal(hessian, diagonal * (1 + columns_per_token) + even_share * typical)
    return hessian


@dataclass(frozen=True)
class _Factors:
    """A factored Hessian. Its arrays have an item for each group, in the order of rounding."""

    backwards: Cholesky  # of the Hessian with its columns in the reverse of that order
    columns: Ints  # [groups, size]: a group's columns, also in the order of rounding
    costs: Floats  # [groups, size]: D
    within: Floats  # [groups, size, size]: the blocks of I + F on its diagonal
    carried: list[Floats]  # [earlier columns, size]: how their errors move a group's best values


def _factor(hessian: Floats, workers: Workers, group_size: int, together: bool) -> _Factors:
    """Return the factors for groups of a size, whose columns are rounded in turn or `together`."""
    columns = _rounding_order(hessian, group_size, together)

    # Cholesky's factor is lower triangular. Reversing the order before and after makes it upper.
    backwards = Cholesky(_reordered(hessian, columns.ravel()[::-1], workers), workers)
    upper = backwards.lower[::-1, ::-1]
    roots = upper.diagonal().copy()  # of D
    costs = (roots**2).reshape(columns.shape)

    groups = [slice(start, start + group_size) for start in range(0, len(upper), group_size)]
    within = np.array([upper[group, group] / roots[group] for group in groups])
    carried = []
    for group, diagonal_block in zip(groups, within, strict=True):
        above = upper[: group.start, group] / roots[group]
        carried.append(above @ np.linalg.inv(diagonal_block))
    if together:  # no later column of the group makes up for an error, so it bears on them all
        costs = np.vecdot(within**2, costs[:, None])
    return _Factors(backwards, columns, costs, within, carried)


def _reordered(hessian: Floats, order: Ints, workers: Workers) -> Floats:
    """Return a copy with both its rows and its columns in an order."""
    result = np.empty_like(hessian)

    def fill_strip(rows: slice) -> None:
        result[rows] = hessian[order[rows]].take(order, axis=1)

    workers.for_each_slice(fill_strip, len(order), STRIP_ROWS)
    return result


def _rounding_order(hessian: Floats, group_size: int, together: bool) -> Ints:
    """Return [groups, size]: the matrix's columns, with the most important first."""
    importance = hessian.diagonal().reshape(-1, group_size)
    columns = np.arange(len(hessian)).reshape(-1, group_size)
    if not together:
        ranking = np.argsort(-importance, kind="stable")
        columns = np.take_along_axis(columns, ranking, axis=1)
    return columns[np.argsort(-importance.sum(axis=1), kind="stable")]


class GPTQ:
    """An encoder for the rows of all the matrices that read one input."""

    def __init__(self, hessian: Floats, workers: Workers) -> None:
        self.hessian = hessian
        self._cached_factors = cache(partial(_factor, hessian, workers))

    def prepare(self, kind: TensorType) -> None:
        """Factor the Hessian for a type now, so that threads do not each do it."""
        if kind in FORMATS:
            self._factors_for(kind)

    def solve(self, rows: Floats, kind: TensorType) -> Floats:
        """Return `rows @ inverse(hessian)`, by the factors that this type will need anyway."""
        factors = self._factors_for(kind)
        order = factors.columns.ravel()[::-1]
        solution = factors.backwards.solve(rows.take(order, axis=1))
        return solution.take(np.argsort(order), axis=1)

    def importance(self) -> Floats:
        """Return what an error in each column costs, once the feedback has done what it can."""
        factors = self._usual_factors()
        costs = np.empty(len(self.hessian), np.float32)
        costs[factors.columns] = factors.costs
        return costs

    def cost(self, errors: Floats) -> float:
        """Return the squared error that some rows' errors leave in the matrix's outputs."""
        return float(np.vdot(errors @ self.hessian, errors))

    def encode(self, rows: Floats, kind: TensorType, tries: int = TRIES) -> Bytes:
        """Return the rows as they are stored: [rows, bytes of a row]."""
        if kind not in FORMATS:
            return encode(rows, kind)
        block = FORMATS[kind]
        factors = self._factors_for(kind)
        units = self._settle_units(block, rows)

        groups_per_row = len(factors.columns)
        codes = np.empty(rows.shape, np.uint8)
        scales = np.empty((len(rows), groups_per_row), np.float32)
        offsets = np.empty((len(rows), groups_per_row), np.float32)
        errors = np.empty(rows.shape, np.float32)  # in the order of rounding

        for turn, columns in enumerate(factors.columns):
            group = columns[0] // block.group
            done = turn * block.group
            weights = rows[:, columns]
            aims = np.ascontiguousarray(weights + errors[:, :done] @ factors.carried[turn])

            costs = factors.costs[turn]
            guesses = search.guess(block, aims, costs, tries)
            candidates = search.storable(block, guesses, _units_of(units, group, groups_per_row))
            rounded = search.round_groups(
                block, aims, costs, candidates, feedback=factors.within[turn]
            )

            codes[:, columns] = rounded.codes
            scales[:, group] = rounded.scales
            offsets[:, group] = rounded.offsets
            errors[:, done : done + block.group] = weights - rounded.values(block)

        all_groups = search.Rounded(codes.reshape(-1, block.group), scales.ravel(), offsets.ravel())
        return packed(block, all_groups, units).reshape(len(rows), -1)

    def _factors_for(self, kind: TensorType) -> _Factors:
        if kind not in FORMATS:
            return self._usual_factors()
        block = FORMATS[kind]
        return self._cached_factors(block.group, block.grid is not None)

    def _usual_factors(self) -> _Factors:
        group_size = math.gcd(len(self.hessian), USUAL_GROUP_SIZE)
        return self._cached_factors(group_size, False)

    def _settle_units(self, block: BlockFormat, rows: Floats) -> search.Units | None:
        """Return any super-blocks' units. Groups whose turns are far apart have to share them."""
        if block.size == block.group:
            return None
        if block.grid:
            importance = self.hessian.diagonal().copy()
        else:
            importance = np.ones(block.group, np.float32)
        groups = np.ascontiguousarray(rows).reshape(-1, block.group)
        return search.units_for(block, search.fit(block, groups, importance))


def _units_of(units: search.Units | None, group: int, groups_per_row: int) -> search.Units | None:
    """Return the units of one group in every row."""
    if units is None:
        return None
    return search.Units(units.scale[group::groups_per_row], units.offset[group::groups_per_row])
