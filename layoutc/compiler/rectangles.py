"""Turns a union of rectangles along the diagonal, such as packed documents, into one comparison of labels."""

from __future__ import annotations

import itertools

import numpy as np

from layoutc.compiler.axis import Axis
from layoutc.compiler.predicate import And, Band, Chosen, Feature, Lookup, Or, Predicate, disjoin

_FEWEST_RECTANGLES = 4


def fuse_rectangles(predicate: Predicate, queries: Axis, keys: Axis) -> Predicate:
    """The same pairs on these axes, in fewer atoms. Not for planning: it hides ranges, and loosens bounds."""
    if not isinstance(predicate, And | Or):
        return predicate
    if isinstance(predicate, Or):
        found = {part: sides for part in predicate.parts if (sides := _sides(part))}
        if len(found) >= _FEWEST_RECTANGLES and queries.has_compact_tiles and keys.has_compact_tiles:
            rows, columns = zip(*sorted(found.values(), key=lambda sides: sides[0].low), strict=True)
            if _ascend(rows) and _ascend(columns):
                band = Band(_labels(rows, 0, queries), _labels(columns, 1, keys), 0, 0)
                rest = (fuse_rectangles(part, queries, keys) for part in predicate.parts if part not in found)
                return disjoin([band, *rest])
    return type(predicate)(tuple(fuse_rectangles(part, queries, keys) for part in predicate.parts))


def _sides(part: Predicate) -> tuple[Chosen, Chosen] | None:
    """A rectangle's range of rows, and its range of columns."""
    match part:
        case And((Chosen() as one, Chosen() as other)) if one.side != other.side:
            if all(side.feature == Feature(side.feature.divisor) for side in (one, other)):
                return (one, other) if one.side == "query" else (other, one)
    return None


def _ascend(ranges: tuple[Chosen, ...]) -> bool:
    """Only labels that rise along the axis bound a span about as tightly as the ranges did."""
    return all(this.feature == that.feature and this.high < that.low for this, that in itertools.pairwise(ranges))


def _labels(ranges: tuple[Chosen, ...], gap_label: int, axis: Axis) -> Feature:
    """3n + 2 within range n, and 3n + `gap_label` before it: the two sides' gaps must not match."""
    divisor = ranges[0].feature.divisor
    end = int(axis.summary(Feature(divisor)).highs[-1].max()) + 1
    edges = np.minimum([0, *(edge for each in ranges for edge in (each.low, each.high + 1)), end], end)
    nth, is_range = np.divmod(np.arange(len(edges) - 1), 2)
    return Feature(divisor, lookup=Lookup.of(np.repeat(3 * nth + np.where(is_range, 2, gap_label), np.diff(edges))))
