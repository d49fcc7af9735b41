"""Writes out a table from its distinct regions, narrowest first. A region that repeats is copied, never worked out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layoutc import limits
from layoutc.compiler.arrays import batches_of_ranges, distinct_rows, expand_ranges
from layoutc.compiler.table import ENTRY_BYTES, TILE, TileTable, full_and_partial, triples

_TILES_PER_BATCH = 1 << 11
_MASKS_HELD_AT_FIRST = 1 << 17
_WHAT = "part of the pattern's tables"


@dataclass(frozen=True)
class Division:
    """How `regions` regions fall into pieces of `width` tiles. The regions of the widest division are the rows.

    pieces  int32 [n, 3]: region, first column within it, content. Sorted, and without the empty pieces. The content
            is a region of the next division, or after the last a tile. One past the last of those means full.
    """

    regions: int
    width: int
    pieces: np.ndarray


def distinct_masks(
    masks_of: Callable[[np.ndarray, np.ndarray], np.ndarray], row: np.ndarray, column: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The masks of these tiles, and which each tile has. Repeats are dropped whenever those held have doubled."""
    held, count, most_held = [np.empty((0, TILE), np.uint64)], 0, _MASKS_HELD_AT_FIRST
    mask_of = np.empty(len(row), np.int64)
    for start in range(0, len(row), _TILES_PER_BATCH):
        end = min(start + _TILES_PER_BATCH, len(row))
        masks, index = distinct_rows(masks_of(row[start:end], column[start:end]))
        held.append(masks)
        mask_of[start:end], count = index + count, count + len(masks)
        if count > most_held or (start and end == len(row)):
            held = [np.concatenate(held)]
            held[0], index = distinct_rows(held[0])
            mask_of[:end], count = index[mask_of[:end]], len(held[0])
            most_held = max(2 * count, most_held)
            if end < len(row):
                # Two of them may be the empty and the full one, which no table keeps.
                limits.check_table_bytes(held[0][2:].nbytes, _WHAT)
    return held[-1], mask_of


def table_of_divisions(divisions: list[Division], masks: np.ndarray, mask_of: np.ndarray, columns: int) -> TileTable:
    """`mask_of` gives the mask of each tile that the last division names."""
    is_full, is_partial = full_and_partial(masks, TILE)
    masks = masks if is_partial.all() else masks[is_partial]
    full, partial = np.flatnonzero(is_full[mask_of]), np.flatnonzero(is_partial[mask_of])
    # As in a table, but each entry names a region in place of a row, and counts columns from the region's edge.
    runs, partials = triples(full, 0, 1), triples(partial, 0, (is_partial.cumsum() - 1)[mask_of[partial]])
    contents = len(mask_of)
    for division in reversed(divisions):
        runs = np.concatenate([runs, np.array([[contents, 0, division.width]], np.int32)])
        run_copies = _Copies.of(runs, contents + 1, division.pieces)
        partial_copies = _Copies.of(partials, contents + 1, division.pieces)
        joins = run_copies.leave_out_continuations()
        # In a wider region, at most one run for each of these can be joined to another.
        entries = partial_copies.count + run_copies.count - (0 if division is divisions[0] else division.regions)
        limits.check_table_bytes(masks.nbytes + entries * ENTRY_BYTES, _WHAT)
        runs, partials = run_copies.made(moves_third=True), partial_copies.made(moves_third=False)
        np.maximum.at(runs[:, 2], *joins)
        contents = division.regions
    return TileTable(TILE, TILE, contents, columns, runs, partials, masks)


@dataclass(frozen=True)
class _Copies:
    """Piece n takes `entries[begins[n]:ends[n]]`."""

    entries: np.ndarray
    pieces: np.ndarray
    begins: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, entries: np.ndarray, contents: int, pieces: np.ndarray) -> _Copies:
        counts = np.bincount(entries[:, 0], minlength=contents)
        pieces = pieces.compress(counts[pieces[:, 2]] > 0, axis=0)
        ends = counts.cumsum()[pieces[:, 2]]
        return cls(entries, pieces, ends - counts[pieces[:, 2]], ends)

    @property
    def count(self) -> int:
        return int((self.ends - self.begins).sum())

    def leave_out_continuations(self) -> tuple[np.ndarray, np.ndarray]:
        """Drops each first run that adjoins the piece before. Returns which runs must be lengthened, and to where."""
        region, column, _ = self.pieces.T
        last_end, first_begin = self.entries[self.ends - 1, 2] + column, self.entries[self.begins, 1] + column
        continues = np.flatnonzero((region[1:] == region[:-1]) & (first_begin[1:] == last_end[:-1])) + 1
        new_ends = self.entries[self.begins[continues], 2] + column[continues]
        self.begins[continues] += 1
        return (self.ends - self.begins).cumsum()[continues - 1] - 1, new_ends

    def made(self, moves_third: bool) -> np.ndarray:
        region, column, content = self.pieces.T
        moves = triples(region - content, column, column if moves_third else 0)
        copies, done = np.empty((self.count, 3), np.int32), 0
        for batch in batches_of_ranges(self.ends - self.begins):
            piece, entry = expand_ranges(self.begins[batch], self.ends[batch])
            np.add(self.entries.take(entry, axis=0), moves[batch].take(piece, axis=0), copies[done : done + len(entry)])
            done += len(entry)
        return copies
