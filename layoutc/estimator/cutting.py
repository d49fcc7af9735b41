"""Counts what documents visit of a pass that was planned for their size class: each, the corner that it fills."""

from __future__ import annotations

import numpy as np

from layoutc.compiler.arrays import unpack_words
from layoutc.compiler.axis import Axis
from layoutc.compiler.cost import TileCounts
from layoutc.compiler.planner import PlannedPass
from layoutc.compiler.table import HOLE, TILE
from layoutc.compiler.tiling import Tiler
from layoutc.estimator.tiles import Tiles

_VALUES_PER_BATCH = 1 << 21


def cut_work(planned: PlannedPass, tiles: Tiles, lengths: np.ndarray, copies: np.ndarray) -> TileCounts:
    """Summed over `copies` documents of each of the ascending `lengths`. `tiles` are those of the whole pass."""
    queries, keys = planned.ordering.queries.take(tiles.rows), planned.ordering.keys
    down, across = _Side(queries, lengths, copies), _Side(keys, lengths, copies)

    def over_runs(by_row: np.ndarray, by_column: np.ndarray) -> float:
        """The sum of their products over the runs' tiles and the documents. Both are [tiles, lengths]."""
        before, total = np.pad(by_column.cumsum(0), ((1, 0), (0, 0))), 0.0
        for runs in np.array_split(tiles.runs, 1 + len(tiles.runs) * len(lengths) // _VALUES_PER_BATCH):
            row, begin, end = runs.T
            total += tiles.row_weights[row] @ (by_row[row] * (before[end] - before[begin])) @ copies
        return float(total)

    weights, pairs = tiles.row_weights[tiles.row] * tiles.share, tiles.mask_pairs[tiles.mask]
    visits = np.minimum(down.touching[tiles.row], across.touching[tiles.column])
    uncut = np.minimum(down.covering[tiles.row], across.covering[tiles.column])
    held, cut = (pairs * uncut).astype(float), np.flatnonzero(visits > uncut)
    tiler = Tiler(planned.predicate, queries, keys)
    for first in range(0, len(cut), step := _VALUES_PER_BATCH // TILE**2):
        row, column = tiles.row[cut[first : first + step]], tiles.column[cut[first : first + step]]
        holding = np.minimum(down.holding[row, :, None], across.holding[column, None])
        held[cut[first : first + step]] = (unpack_words(tiler.exact_masks(row, column), TILE) * holding).sum((1, 2))

    visited = over_runs(down.tokens > 0, across.tokens > 0) + float(weights @ visits)
    # A full tile that a document's end cuts is masked.
    full = over_runs(down.tokens == TILE, across.tokens == TILE) + float(weights @ (uncut * (pairs == TILE * TILE)))
    empty_halves = [(2 - halves[tiles.mask]) * weights @ visits for halves in tiles.halves]
    return TileCounts(
        rows=float((tiles.per_row > 0) * down.touching @ tiles.row_weights),
        full_tiles=full,
        partial_tiles=visited - full,
        key_halves=2 * (visited - full) - float(empty_halves[0]),
        query_halves=2 * (visited - full) - float(empty_halves[1]),
        pairs=over_runs(down.tokens, across.tokens) + float(weights @ held),
        runs=float(tiles.row_weights[tiles.runs[:, 0]] @ down.touching[tiles.runs[:, 0]]),
        is_gathered=planned.work.is_gathered,
    )


class _Side:
    """How the documents lie on the tiles of an axis.

    holding             [tiles, TILE]: how many documents have each slot's token
    touching, covering  [tiles]: how many have any of its tokens, and all
    tokens              [tiles, lengths]: how many of its tokens a document of each length has
    """

    def __init__(self, axis: Axis, lengths: np.ndarray, copies: np.ndarray) -> None:
        shorter = np.searchsorted(lengths, np.where(axis.is_token, axis.positions, HOLE), "right")
        self.holding = np.append(copies[::-1].cumsum()[::-1], 0).astype(np.int32)[shorter]
        self.touching = self.holding.max(1)
        self.covering = np.where(axis.is_token, self.holding, self.touching[:, None]).min(1)
        places = shorter + np.arange(axis.tiles)[:, None] * (len(lengths) + 1)
        first_held = np.bincount(places.ravel(), minlength=axis.tiles * (len(lengths) + 1))
        self.tokens = first_held.reshape(axis.tiles, -1)[:, :-1].cumsum(1)
