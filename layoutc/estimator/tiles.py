"""Counts the tiles of one pass, from its table or straight from its predicate.

From a predicate, full ranges are counted by area, and masks are summarised and dropped batch by batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layoutc.compiler.arrays import coverage, distinct_rows, expand_ranges
from layoutc.compiler.axis import Axis
from layoutc.compiler.cost import TileCounts
from layoutc.compiler.predicate import Predicate, atoms
from layoutc.compiler.table import TILE, TileTable, triples
from layoutc.compiler.tiling import Tiler
from layoutc.estimator.sampling import affordable_rows, thin

# A mask is summarised by cells as large as the smallest block that the staged ops store.
_CELL = 16
_CELLS = TILE // _CELL
_MASKS_PER_BATCH = 1 << 11
_FEWEST_MASKS = 1 << 9
_MULTIPLIERS = np.random.PCG64(1).random_raw(_CELL) | np.uint64(1)


@dataclass(frozen=True, eq=False)
class Tiles:
    """The non-empty tiles of some rows of a pass.

    rows, row_weights  [rows]: which of the pass's rows each is, and how many it stands for
    runs               [n, 3]: row, begin, end of full tiles
    row, column, mask  [m]: the other tiles. Each stands for `share` tiles of its row
    mask_pairs         [masks]
    mask_cells         uint64 [masks, 4, 4]: a hash of each cell, which is 0 for an empty one
    """

    rows: np.ndarray
    row_weights: np.ndarray
    columns: int
    runs: np.ndarray
    row: np.ndarray
    column: np.ndarray
    mask: np.ndarray
    share: np.ndarray
    mask_pairs: np.ndarray
    mask_cells: np.ndarray
    is_exact: bool

    @classmethod
    def of_table(cls, table: TileTable, budget: float) -> Tiles:
        """`budget` is how many distinct masks may be read."""
        row, column, mask = table.partials.T
        most_masks = max(int(budget), _FEWEST_MASKS)
        share, masks, is_exact = np.ones(len(row)), table.masks, len(table.masks) <= most_masks
        if not is_exact:
            picked, share = thin(row, most_masks)
            used, mask = np.unique(mask[picked], return_inverse=True)
            row, column, masks = row[picked], column[picked], masks[used]
        rows = np.arange(table.rows), np.ones(table.rows)
        return cls(*rows, table.columns, table.runs, row, column, mask, share, *_summary(masks), is_exact)

    @classmethod
    def of_predicate(cls, predicate: Predicate, queries: Axis, keys: Axis, budget: float) -> Tiles:
        """`budget` is how many masks of a single atom may be worked out. Most atoms are decided on most tiles."""
        most_masks = max(int(budget / max(len(set(atoms(predicate))), 1) ** 0.5), _FEWEST_MASKS)
        rows, row_weights = affordable_rows(predicate, queries, keys, most_masks)
        tiler = Tiler(predicate, queries if len(rows) == queries.tiles else queries.take(rows), keys)
        runs, row, column = map(np.concatenate, zip(*tiler.refine(), strict=True))
        picked, share = thin(row, most_masks)
        is_exact = len(rows) == queries.tiles and len(picked) == len(row)
        row, column, mask = row[picked], column[picked], np.empty(len(picked), np.int64)

        summaries, held = [_summary(np.empty((0, TILE), np.uint64))], 0
        for start in range(0, len(row), _MASKS_PER_BATCH):
            batch = slice(start, start + _MASKS_PER_BATCH)
            distinct, index = distinct_rows(tiler.exact_masks(row[batch], column[batch]))
            summaries.append(_summary(distinct))
            mask[batch], held = index + held, held + len(distinct)
        pairs, cells = map(np.concatenate, zip(*summaries, strict=True))
        kept = pairs[mask] > 0
        row, column, mask, share = row[kept], column[kept], mask[kept], share[kept]
        return cls(rows, row_weights, keys.tiles, runs, row, column, mask, share, pairs, cells, is_exact)

    @cached_property
    def count(self) -> float:
        return self._in_runs + float(self._uses.sum())

    @cached_property
    def pairs(self) -> float:
        return self._in_runs * TILE * TILE + float(self.mask_pairs @ self._uses)

    @cached_property
    def per_row(self) -> np.ndarray:
        rows = len(self.row_weights)
        in_runs = np.bincount(self.runs[:, 0], self.runs[:, 2] - self.runs[:, 1], rows)
        return in_runs + np.bincount(self.row, self.share, rows)

    @cached_property
    def per_column(self) -> np.ndarray:
        row, begin, end = self.runs.T
        begun, ended = (np.bincount(edge, self.row_weights[row], self.columns + 1) for edge in (begin, end))
        return (begun - ended).cumsum()[:-1] + np.bincount(self.column, self._weights, self.columns)

    @property
    def spans_of_columns(self) -> np.ndarray:
        """[tiles, 3]: a tile's column, its row in the pass, and the next row."""
        run, column = expand_ranges(self.runs[:, 1], self.runs[:, 2])
        row = self.rows[np.r_[self.runs[run, 0], self.row]]
        return triples(np.r_[column, self.column], row, row + 1)

    @cached_property
    def halves(self) -> tuple[np.ndarray, np.ndarray]:
        """For each mask, how many halves hold a pair if it is cut between its keys, and between its queries."""
        quarters = self._block_hashes(TILE // 2) != 0
        return quarters.any(1).sum(1), quarters.any(2).sum(1)

    def work(self, is_gathered: bool) -> TileCounts:
        """As the planner's cost model takes it."""
        uses = self._uses * (self.mask_pairs < TILE * TILE)
        return TileCounts(
            rows=float((self.per_row > 0) @ self.row_weights),
            full_tiles=self.count - float(uses.sum()),
            partial_tiles=float(uses.sum()),
            key_halves=float(self.halves[0] @ uses),
            query_halves=float(self.halves[1] @ uses),
            pairs=self.pairs,
            runs=float(self.row_weights[self.runs[:, 0]].sum()),
            is_gathered=is_gathered,
        )

    def blocks(self, size: int) -> float:
        """How many `size` x `size` blocks hold a pair, for a size of 16, 32 or 64."""
        return self._in_runs * (TILE // size) ** 2 + float((self._block_hashes(size) != 0).sum((1, 2)) @ self._uses)

    def distinct_masks(self, size: int = TILE) -> float:
        """Of those blocks. A mask that a sample shows twice is taken to recur, and one shown once to be unique."""
        hashes, per_tile = self._block_hashes(size).ravel(), (TILE // size) ** 2
        distinct, index = np.unique(hashes, return_inverse=True)
        seen = np.bincount(index, np.bincount(self.mask, minlength=len(self.mask_pairs)).repeat(per_tile))
        uses = np.bincount(index, self._uses.repeat(per_tile))
        return float(np.where(seen > 1, 1, uses)[distinct != 0].sum())

    @cached_property
    def most_runs_in_a_row(self) -> int:
        """Of adjacent full tiles, or of adjacent partial ones."""
        singles, pitch = triples(self.row, self.column, self.column + 1), np.int64(self.columns + 1)
        is_full = self.mask_pairs[self.mask] == TILE * TILE
        most = 0
        for spans in (np.concatenate([self.runs, singles[is_full]]), singles[~is_full]):
            row, begin, end = spans.T
            begins, _, depth = coverage(row * pitch + begin, row * pitch + end, np.ones(len(row), np.int8))
            most = max(most, int(np.bincount(begins[depth > 0] // pitch).max(initial=0)))
        return most

    def cta_steps(self, consumers: int, transposed: bool) -> float:
        """How many tiles are fetched if so many neighbouring rows, or columns, fetch each of theirs once."""
        row, begin, end = np.concatenate([self.runs, triples(self.row, self.column, self.column + 1)]).T
        listed, pitch = int((end - begin).sum()), np.int64(self.columns + 1)
        # Sampled rows lack their neighbours, so the columns stand in for them.
        if transposed or self.row_weights.max() > 1:
            begin, end = begin // consumers, (end - 1) // consumers + 1
        else:
            row = row // consumers
        begins, ends, depth = coverage(row * pitch + begin, row * pitch + end, np.ones(len(row), np.int8))
        return self.count * int((ends - begins)[depth > 0].sum()) / max(listed, 1)

    def cta_runs(self, consumers: int, longest: int) -> tuple[float, float]:
        """How many of those steps are full for all the neighbours, and how many runs of at most `longest` they make.

        Each row's runs are taken to lie one tile further on than those of the row before, as in a band.
        """
        shared = np.maximum(np.arange(len(self._runs_of_length)) - (consumers - 1), 0)
        weights = self._runs_of_length / consumers
        return float((shared * weights).sum()), float((-(-shared // longest) * weights).sum())

    @cached_property
    def _runs_of_length(self) -> np.ndarray:
        """How many the pass has of each, once adjacent ones are merged."""
        (row, begin, end), pitch = self.runs.T, np.int64(self.columns + 1)
        begins, ends, depth = coverage(row * pitch + begin, row * pitch + end, np.ones(len(row), np.int8))
        return np.bincount((ends - begins)[depth > 0], self.row_weights[begins[depth > 0] // pitch])

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.row_weights[self.row] * self.share

    @cached_property
    def _uses(self) -> np.ndarray:
        """How many of the pass's tiles each mask stands for."""
        return np.bincount(self.mask, self._weights, len(self.mask_pairs))

    @cached_property
    def _in_runs(self) -> float:
        return float((self.runs[:, 2] - self.runs[:, 1]) @ self.row_weights[self.runs[:, 0]])

    def _block_hashes(self, size: int) -> np.ndarray:
        side, cells = TILE // size, size // _CELL
        blocks = self.mask_cells.reshape(-1, side, cells, side, cells).swapaxes(2, 3).reshape(-1, side, side, cells**2)
        return (blocks ^ blocks >> np.uint64(29)) @ _MULTIPLIERS[: cells**2]


def _summary(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cell_rows = np.ascontiguousarray(masks).view(np.uint16).reshape(-1, _CELLS, _CELL, _CELLS)
    return np.bitwise_count(masks).sum(1, dtype=np.int64), _MULTIPLIERS @ cell_rows
