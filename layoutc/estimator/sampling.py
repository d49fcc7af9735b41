"""Chooses the rows and tiles that are looked at when looking at all of them would take too long."""

from __future__ import annotations

import numpy as np

from layoutc.compiler.axis import Axis
from layoutc.compiler.cost import spread
from layoutc.compiler.predicate import Chosen, Entries, Predicate, atoms
from layoutc.compiler.tiling import Tiler

_FEWEST_ROWS = 16
# In units of the time that one tile's mask takes: setting a row up, and bounding a span by arithmetic or by search.
_ROW_COST = 2
_SPAN_COST, _SPAN_COST_WITH_DATA = 1 / 8, 1 / 2


def affordable_rows(predicate: Predicate, queries: Axis, keys: Axis, most_masks: int) -> tuple[np.ndarray, np.ndarray]:
    """Every row of tiles if the budget allows, else a sample; and how many rows each stands for."""
    every_row = np.arange(queries.tiles), np.ones(queries.tiles)
    if queries.tiles * keys.tiles <= most_masks:
        return every_row
    kinds = _kinds_of_row(predicate, queries)
    rows, weights = _sample(kinds, _FEWEST_ROWS)
    runs, undecided, _ = map(np.concatenate, zip(*Tiler(predicate, queries.take(rows), keys).refine(), strict=True))
    spans = weights[runs[:, 0]].sum() + weights[undecided].sum()
    span_cost = _SPAN_COST_WITH_DATA if any(isinstance(atom, Entries) for atom in atoms(predicate)) else _SPAN_COST
    wanted = queries.tiles * most_masks / (queries.tiles * _ROW_COST + spans * span_cost)
    if wanted >= queries.tiles:
        return every_row
    return _sample(kinds, wanted) if wanted > _FEWEST_ROWS else (rows, weights)


def thin(row: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """About `most` of these tiles, which are sorted by row, and how many each stands for. Every row keeps some."""
    if len(row) <= most:
        return np.arange(len(row)), np.ones(len(row))
    found = np.bincount(row)
    kept = np.ceil(found * (most / len(row))).astype(np.int64)
    source = np.repeat(np.arange(len(found)), kept)
    place = spread(len(source)) - (kept.cumsum() - kept)[source]
    share = found[source] / kept[source]
    return (found.cumsum() - found)[source] + (place * share).astype(np.int64), share


def _kinds_of_row(predicate: Predicate, queries: Axis) -> list[np.ndarray]:
    """Rows that a sample must not mix: a few may be global, and those at the ends are cut short."""
    kind = np.zeros(queries.tiles, np.int64)
    kind[0], kind[-1] = 1, 2
    for atom in dict.fromkeys(atoms(predicate)):
        if isinstance(atom, Chosen) and atom.side == "query":
            trait = queries.summary(atom).highs[0][: queries.tiles]
        elif isinstance(atom, Entries) and atom.shows_structure:
            entries = np.diff(atom.matrix.indptr)[queries.positions // atom.block - atom.first_row]
            trait = np.frexp(entries.sum(1))[1]
        else:
            continue
        kind = np.unique(kind * 64 + trait, return_inverse=True)[1]
    return [np.flatnonzero(kind == value) for value in np.unique(kind)]


def _sample(kinds: list[np.ndarray], wanted: float) -> tuple[np.ndarray, np.ndarray]:
    """Cuts each kind into stretches, and takes one row of each."""
    total = sum(map(len, kinds))
    rows, weights = [], []
    for members in kinds:
        count = min(int(np.ceil(wanted * len(members) / total)), len(members))
        edges = np.arange(count + 1) * len(members) // count
        rows.append(members[edges[:-1] + (spread(count) % 1 * np.diff(edges)).astype(np.int64)])
        weights.append(np.diff(edges).astype(float))
    return np.concatenate(rows), np.concatenate(weights)
