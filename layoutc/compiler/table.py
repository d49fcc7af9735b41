"""The lookup table of one pass: which tiles hold allowed pairs, and which pairs those are."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from layoutc.compiler.arrays import distinct_rows, expand_ranges

# The side of the tiles that a layout stores. Tables for other shapes are derived from these.
TILE = 64
# Fills the slots of a token order that hold no token. It is past every length, so one bounds check covers both.
HOLE = 1 << 30
# Of a run or a partial tile.
ENTRY_BYTES = 12


def full_word(bits: int) -> np.uint64:
    return np.uint64((1 << bits) - 1)


def empty_and_full_masks(height: int, width: int) -> np.ndarray:
    return np.repeat(np.array([[0], [full_word(width)]], np.uint64), height, axis=1)


def full_and_partial(masks: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Which masks allow every pair, and which some but not all."""
    is_full = np.bitwise_and.reduce(masks, axis=1) == full_word(width)
    return is_full, (np.bitwise_or.reduce(masks, axis=1) != 0) & ~is_full


@dataclass(frozen=True, eq=False)
class TileTable:
    """A grid of `rows` x `columns` tiles of `height` x `width` slots, of which only the non-empty ones are listed.

    runs      int32 [n, 3]: row, begin, end. The tiles of these columns are full: every slot holds a token and every
              pair is allowed. Sorted, and as long as they can be.
    partials  int32 [n, 3]: row, column, mask. Sorted.
    masks     uint64 [n, height]: bit c of word r is set where slot r may pair with slot c. Holes are never set.
    """

    height: int
    width: int
    rows: int
    columns: int
    runs: np.ndarray
    partials: np.ndarray
    masks: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.runs.nbytes + self.partials.nbytes + self.masks.nbytes

    def full_tiles(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and column of every full tile."""
        run, column = expand_ranges(self.runs[:, 1], self.runs[:, 2])
        return self.runs[run, 0], column

    def full_per_row(self) -> np.ndarray:
        return np.bincount(self.runs[:, 0], self.runs[:, 2] - self.runs[:, 1], self.rows).astype(np.int64)

    def partial_per_row(self) -> np.ndarray:
        return np.bincount(self.partials[:, 0], minlength=self.rows)

    def pairs_per_row(self) -> np.ndarray:
        """How many pairs each row of tiles allows."""
        per_mask = np.bitwise_count(self.masks).sum(1, dtype=np.int64)
        in_partials = np.bincount(self.partials[:, 0], per_mask[self.partials[:, 2]], self.rows).astype(np.int64)
        return self.full_per_row() * self.height * self.width + in_partials


def assemble(
    tile_shape: tuple[int, int], grid: tuple[int, int], runs: np.ndarray, tiles: np.ndarray, masks: np.ndarray
) -> TileTable:
    """A table from disjoint `runs` and masked `tiles` in any order. The masks may be empty, full or repeated."""
    return assemble_strips(tile_shape, grid, [(runs, tiles)], masks)


def assemble_strips(
    tile_shape: tuple[int, int],
    grid: tuple[int, int],
    strips: Iterable[tuple[np.ndarray, np.ndarray]],
    masks: np.ndarray,
) -> TileTable:
    """The same from the runs and tiles of one stretch of rows after another."""
    masks, mask_of = distinct_rows(masks)
    is_full, is_partial = full_and_partial(masks, tile_shape[1])
    is_used = np.zeros(len(masks), bool)
    all_runs, all_partials = [], []
    for runs, tiles in strips:
        mask = mask_of.take(tiles[:, 2])
        row, column, _ = tiles.compress(is_full[mask], axis=0).T
        if len(row):
            runs = np.concatenate([runs, triples(row, column, column + 1)])
        all_runs.append(_joined(runs, grid[1]))

        kept = np.flatnonzero(is_partial[mask])
        places = (tiles[:, 0] * np.int64(grid[1]) + tiles[:, 1])[kept]
        if (places[1:] < places[:-1]).any():
            kept = kept[np.argsort(places, kind="stable")]
        all_partials.append(tiles.take(kept, axis=0))
        all_partials[-1][:, 2] = mask = mask[kept]
        is_used[mask] = True
    partials = np.concatenate(all_partials, dtype=np.int32)
    partials[:, 2] = (is_used.cumsum(dtype=np.int32) - 1)[partials[:, 2]]
    return TileTable(
        *tile_shape, *grid, np.concatenate(all_runs, dtype=np.int32), partials, masks.compress(is_used, axis=0)
    )


def _joined(runs: np.ndarray, columns: int) -> np.ndarray:
    """Sorts disjoint runs, and makes one of those that adjoin."""
    # One spare column keeps a row's last run apart from the next row's first.
    row_starts = runs[:, 0] * np.int64(columns + 1)
    begins, ends = row_starts + runs[:, 1], row_starts + runs[:, 2]
    if (ends[:-1] < begins[1:]).all():
        return runs
    # They mostly come as a few sorted sequences, which a stable sort merges in linear time.
    order = np.argsort(begins, kind="stable")
    is_gap = np.ones(len(runs) + 1, bool)
    is_gap[1:-1] = ends[order[:-1]] < begins[order[1:]]
    first, last = order[is_gap[:-1]], order[is_gap[1:]]
    return triples(runs[first, 0], runs[first, 1], runs[last, 2])


def triples(first: np.ndarray, second: np.ndarray | int, third: np.ndarray | int) -> np.ndarray:
    table = np.empty((len(first), 3), np.int32)
    table[:, 0], table[:, 1], table[:, 2] = first, second, third
    return table
