"""Token orders, and the ones that the structure of a predicate suggests."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from layoutc.compiler.ordering.boxes import likely_boxes
from layoutc.compiler.predicate import (
    UNBOUNDED,
    And,
    Band,
    Chosen,
    Feature,
    Not,
    Predicate,
    Side,
    atoms,
    evaluate,
    factors,
)
from layoutc.compiler.table import TILE

SortKey = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Arrangement:
    """Sorts each side's tokens by hashable keys, the major one first. Ties stay in natural order.

    With `padded`, holes keep each group of equal keys from straddling the edge of a tile.
    """

    query_keys: tuple[SortKey, ...] = ()
    key_keys: tuple[SortKey, ...] = ()
    padded: bool = False

    def then(self, minor: Arrangement) -> Arrangement:
        return Arrangement(self.query_keys + minor.query_keys, self.key_keys + minor.key_keys, minor.padded)


NATURAL = Arrangement()


@dataclass(frozen=True)
class _ChosenFirst:
    """0 for the tokens that meet every condition of any one selection, and 1 for the rest."""

    selections: tuple[tuple[Predicate, ...], ...]

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        def value_of(atom: object) -> np.ndarray:
            assert isinstance(atom, Chosen)
            return atom(positions)

        is_chosen = np.zeros(positions.shape, bool)
        for conditions in self.selections:
            is_chosen |= np.logical_and.reduce([evaluate(condition, value_of, True) for condition in conditions])
        return ~is_chosen


def _cycle(key: object) -> tuple[int, int]:
    match key:
        case Feature(period=int(period)) | Chosen(feature=Feature(period=int(period))):
            return 0, period
        case Chosen(feature=Feature(divisor, lookup=lookup)):
            last_edge = key.high + 1 if key.high < UNBOUNDED else key.low
            return divisor * (last_edge if lookup is None else len(lookup.values)), 1
        case _ChosenFirst(selections):
            return joint_cycle(atoms(And(tuple(itertools.chain(*selections)))))
    return UNBOUNDED, 1


def joint_cycle(keys: Iterable[object]) -> tuple[int, int]:
    """From which position on these sort keys all repeat, and with what period."""
    cycles = [_cycle(key) for key in keys]
    return max((lead for lead, _ in cycles), default=0), math.lcm(*(period for _, period in cycles))


def packing_arrangements(term: Predicate) -> tuple[Arrangement, ...]:
    """For an intersection: sort by the residues or ids that query and key must share, then into boxes of its grid."""
    bands = [factor for factor in factors(term) if isinstance(factor, Band)]
    residues = [band for band in bands if band.grid_length is None and _is_worth_sorting(band)]
    # A range of values stays together only within the classes of the equalities.
    residues.sort(key=lambda band: band.low != band.high)
    axes = [band for band in bands if band.grid_length is not None]
    by_residue = Arrangement(tuple(band.query for band in residues), tuple(band.key for band in residues))
    found = [by_residue, replace(by_residue, padded=True)] if residues else []
    # Chunks need no sorting, but they fill fewer tiles if each begins on a tile's edge.
    chunks = [band.key for band in bands if band.low == band.high and band.key.modulus is None and band.key.divisor > 1]
    if chunks and not residues and math.lcm(chunks[0].divisor, TILE) > max(chunks[0].divisor, TILE):
        found.append(Arrangement((chunks[0],), (chunks[0],), padded=True))
    if chunks and residues and chunks[0].divisor % (TILE * math.prod(band.key.modulus or 1 for band in residues)):
        found.append(by_residue.then(Arrangement((chunks[0],), (chunks[0],), padded=True)))
    if len(axes) > 1:
        found += [by_residue.then(Arrangement(*boxes)) for boxes in dict.fromkeys(likely_boxes(axes))]
    return tuple(found)


def _is_worth_sorting(band: Band) -> bool:
    """Ascending ids are sorted already, but their groups may gain from padding."""
    if band.key.modulus is not None or band.key.lookup is None:
        return band.key.modulus is not None
    return band.low == band.high or bool((np.diff(band.key.lookup.values) < 0).any())


def selecting_arrangement(terms: list[Predicate], merged: bool) -> Arrangement:
    """Moves the rows and the columns that the terms select to the front: as one group, or a group for each term."""

    def sort_keys(side: Side) -> tuple[SortKey, ...]:
        conditions = (tuple(factor for factor in factors(term) if _selects(factor, side)) for term in terms)
        selections = tuple(dict.fromkeys(filter(None, conditions)))
        if merged and selections:
            return (_ChosenFirst(selections),)
        return tuple(_ChosenFirst((selection,)) for selection in selections)

    return Arrangement(sort_keys("query"), sort_keys("key"))


def is_selection(term: Predicate) -> bool:
    return any(_selects(factor, "query") or _selects(factor, "key") for factor in factors(term))


def _selects(factor: Predicate, side: Side) -> bool:
    atom = factor.atom if isinstance(factor, Not) else factor
    return isinstance(atom, Chosen) and atom.side == side
