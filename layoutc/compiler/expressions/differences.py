"""Whole numbers of the form f(i) - g(j), and the bands that say where one has certain values."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layoutc.compiler.expressions.features import feature_of, period_of, runs_of
from layoutc.compiler.predicate import ALWAYS, NEVER, UNBOUNDED, Band, Feature, Predicate, conjoin, disjoin

_MOST_BANDS = 16
_FEWEST_IN_A_TRAIN = 3


@dataclass(frozen=True, eq=False)
class Vector:
    """A value for each position of one side. It is `formula` + `shift`, with @ for the position, if that is short."""

    values: np.ndarray
    formula: str = ""
    shift: int = 0

    @property
    def label(self) -> str:
        has_shift = self.formula and self.shift
        return f"({self.formula} {'-+'[self.shift > 0]} {abs(self.shift)})" if has_shift else self.formula

    def moved(self, amount: int) -> Vector:
        return Vector(self.values + amount, self.formula, self.shift + amount) if amount else self


@dataclass(frozen=True, eq=False)
class Difference:
    """query[i] - key[j]. Both begin near 0, and have no common factor."""

    query: Vector
    key: Vector
    block: int

    @classmethod
    def within(cls, query: Vector, key: Vector, block: int) -> tuple[Difference, int, int]:
        """And the scale and the offset that make it the difference of these. All its multiples give the same one."""
        first_change = key.values[np.argmax(key.values != key.values[0])] - key.values[0]
        scale = math.gcd(*(int(np.gcd.reduce(each.values - each.values[0])) for each in (query, key)))
        if (scale := scale if first_change > 0 else -scale) != 1:
            offset = int(query.values[0] - key.values[0])
            query, key = (Vector((each.values - each.values[0]) // scale) for each in (query, key))
        else:
            offset = 0
        least_query, least_key = (int(each.values.min()) for each in (query, key))
        # A clamped centre stays beside its query's own coordinate, as the planner's boxes expect.
        shared = min(len(query.values), len(key.values))
        lift = int(np.median(key.values[:shared] - query.values[:shared])) - least_key + least_query
        lift *= 0 < lift <= int(np.ptp(key.values)) - int(np.ptp(query.values)) and len(query.values) == len(key.values)
        found = cls(query.moved(lift - least_query), key.moved(-least_key), block)
        return found, scale, offset + scale * (least_query - lift - least_key)

    @cached_property
    def least(self) -> int:
        return int(self.query.values.min() - self.key.values.max())

    @cached_property
    def most(self) -> int:
        return int(self.query.values.max())

    @property
    def fits_features(self) -> bool:
        return max(self.most, int(self.key.values.max())) < UNBOUNDED

    @cached_property
    def features(self) -> tuple[Feature, Feature]:
        query = feature_of(self.query.values, self.block, self.query.label or "f(@)")
        return query, feature_of(self.key.values, self.block, self.key.label or "g(@)")

    def between(self, low: float, high: float) -> Predicate:
        """Both are included, and either may be infinite."""
        if max(low, self.least) > min(high, self.most):
            return NEVER
        if low <= self.least and high >= self.most:
            return ALWAYS
        if self.fits_features:
            return Band(*self.features, int(max(low, -UNBOUNDED)), int(min(high, UNBOUNDED)))
        bounds = (
            [(low, "eq")] if low == high else [(low, "ge")] * (low > self.least) + [(high, "le")] * (high < self.most)
        )
        return conjoin(by_rank(how, self.query, self.key.moved(int(bound)), self.block) for bound, how in bounds)

    def among(self, flags: np.ndarray) -> Predicate | None:
        """Where it has a value whose flag is set, counting from `least`. None if that takes many bands."""
        runs = runs_of(flags)
        if len(runs) >= _FEWEST_IN_A_TRAIN and (period := period_of(flags)):
            # One period from the start of a run on holds whole runs.
            start = int(runs[1, 0])
            runs = runs_of(np.roll(flags[:period], -start)) + start + self.least
            return disjoin(self._repeated(run, period) for run in runs.tolist()) if len(runs) <= _MOST_BANDS else None
        parts, runs = list[Predicate](), runs + self.least
        while len(runs) and len(parts) < _MOST_BANDS:
            steps = np.diff(runs, axis=0)
            count = 1 + int(np.argmax(np.append((steps != steps[:1, :1]).any(1), True)))
            count = count if count >= _FEWEST_IN_A_TRAIN else 1
            low, high = int(runs[0, 0]), int(runs[count - 1, 1]) - 1
            reach = self.between(-math.inf if low == self.least else low, math.inf if high == self.most else high)
            parts.append(reach if count == 1 else conjoin([reach, self._repeated(runs[0].tolist(), int(steps[0, 0]))]))
            runs = runs[count:]
        return None if len(runs) else disjoin(parts)

    def _repeated(self, run: list[int], period: int) -> Predicate:
        """Where it lies in that half-open range, give or take whole periods."""
        begin, end = run
        query = self.query.moved(-begin % period)
        residues = replace(self, query=_modulo(query, period), key=_modulo(self.key, period))
        return disjoin(residues.between(-laps * period, end - begin - 1 - laps * period) for laps in (0, 1))


def _modulo(vector: Vector, period: int) -> Vector:
    return Vector(vector.values % period, vector.label and f"{vector.label} % {period}")


def by_rank(comparison: str, query: Vector, key: Vector, block: int) -> Predicate:
    """query[i] == key[j], >= or <=, for values of any size or kind but NaN."""
    ranks = np.unique(np.concatenate([query.values, key.values]), return_inverse=True)[1]
    sides = np.split(ranks, [len(query.values)])
    if ranks.max() >= UNBOUNDED:
        # The keys' own values are few enough. A query between two of them takes the one that compares alike.
        distinct, sides[1] = np.unique(key.values, return_inverse=True)
        bounds = [(distinct.searchsorted(query.values, "right"), 1, UNBOUNDED)] * (comparison != "le")
        bounds += [(distinct.searchsorted(query.values), -UNBOUNDED, 0)] * (comparison != "ge")
    else:
        bounds = [(sides[0], -UNBOUNDED * (comparison == "le"), UNBOUNDED * (comparison == "ge"))]
    labels = [f"rank({each.label or '@'})" for each in (query, key)]
    of_key = feature_of(sides[1], block, labels[1])
    return conjoin(
        itertools.starmap(lambda own, low, high: Band(feature_of(own, block, labels[0]), of_key, low, high), bounds)
    )
