"""Joins the tables and orders of a launch's passes into the flat int32 arrays that the fused kernels read.

A kernel walks a row of tiles in two loops, over its full tiles and over its partial ones. A loop is a range of
*steps*. If no row of a launch has more than INLINE_RUNS runs of adjacent columns in either loop, a step's column is the
step plus its run's shift, and the loop reads no table for it. Otherwise steps index a list of columns.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from layoutc import limits
from layoutc.compiler.arrays import expand_ranges
from layoutc.compiler.axis import natural_order
from layoutc.compiler.table import HOLE, TILE, TileTable, empty_and_full_masks, triples

INLINE_RUNS = 3
# The range of steps, the first run's shift, then the first step and the shift of each further run.
LOOP_FIELDS = 2 + 2 * INLINE_RUNS - 1
_NEVER = np.iinfo(np.int32).max

Orders = tuple[np.ndarray | None, list[int]]


@dataclass(frozen=True)
class Loop:
    """`records` is [the rows of all the tables, LOOP_FIELDS]. `columns` is None if the runs are inline."""

    records: np.ndarray
    columns: np.ndarray | None


@dataclass(frozen=True)
class Lookups:
    """`mask_ids` is indexed by the partial loop's steps."""

    first_rows: list[int]
    full: Loop
    partial: Loop
    mask_ids: np.ndarray
    masks: np.ndarray

    def by_name(self) -> dict[str, np.ndarray | None]:
        columns = {"full_columns": self.full.columns, "partial_columns": self.partial.columns}
        return columns | {"mask_ids": self.mask_ids, "masks": self.masks}


def join_tables(tables: list[TileTable], masks_every_tile: bool, inline_runs: bool) -> Lookups:
    """With `masks_every_tile`, full tiles join the partial loop under a full mask."""
    first_rows = np.cumsum([0] + [table.rows for table in tables])
    masks, first_masks = join_masks(tables)
    runs = np.concatenate(
        [table.runs + np.array([row, 0, 0], np.int32) for table, row in zip(tables, first_rows, strict=False)]
    )
    partials = np.concatenate(
        [
            table.partials + np.array([row, 0, mask], np.int32)
            for table, row, mask in zip(tables, first_rows, first_masks, strict=False)
        ]
    )
    if masks_every_tile:
        run, column = expand_ranges(runs[:, 1], runs[:, 2])
        partials = np.concatenate([partials, triples(runs[run, 0], column, np.zeros_like(column))])
        runs, partials = runs[:0], partials[np.lexsort((partials[:, 1], partials[:, 0]))]

    partial_runs = _runs_of(partials)
    # One choice for both loops keeps the number of distinct kernels down.
    most_runs = max(np.bincount(loop[:, 0]).max(initial=0) for loop in (runs, partial_runs))
    is_listed = most_runs > INLINE_RUNS or not inline_runs
    return Lookups(
        first_rows.tolist(),
        full=_loop(runs, first_rows[-1], is_listed, has_masks=False),
        partial=_loop(partial_runs, first_rows[-1], is_listed, has_masks=True),
        mask_ids=np.ascontiguousarray(partials[:, 2]),
        masks=masks,
    )


def join_masks(tables: list[TileTable]) -> tuple[np.ndarray, list[int]]:
    """[masks, words of 32 columns, height], of which mask 0 is the full one, and where each table's masks begin."""
    height, width = tables[0].height, tables[0].width
    masks = np.concatenate([empty_and_full_masks(height, width)[1:], *(table.masks for table in tables)])
    words = masks.view(np.int32).reshape(-1, height, 2)[..., : -(-width // 32)]
    first_masks = np.cumsum([1] + [len(table.masks) for table in tables])
    return np.ascontiguousarray(words.transpose(0, 2, 1)), first_masks.tolist()


def _runs_of(tiles: np.ndarray) -> np.ndarray:
    row, column = tiles[:, 0], tiles[:, 1]
    first = np.flatnonzero((np.diff(row, prepend=-1) != 0) | (np.diff(column, prepend=-1) != 1))
    return triples(row[first], column[first], column[first] + np.diff(first, append=len(tiles)))


def _loop(runs: np.ndarray, rows: int, is_listed: bool, has_masks: bool) -> Loop:
    row, begin, end = runs.T
    steps_before = np.r_[0, np.cumsum(end - begin, dtype=np.int64)]
    first_run = np.searchsorted(row, np.arange(rows + 1))
    row_begin, row_end, run_begin = steps_before[first_run[:-1]], steps_before[first_run[1:]], steps_before[:-1]
    if is_listed or has_masks:
        limits.check_table_bytes(4 * steps_before[-1], "the kernels' list of tiles")
        if steps_before[-1] >= _NEVER:
            raise ValueError(f"the kernels' list would have {steps_before[-1]:,} tiles, over the limit of {_NEVER:,}")
    else:
        # These steps index nothing, so each row counts from 0, and any number of tiles fits int32.
        row_begin, row_end, run_begin = np.zeros_like(row_begin), row_end - row_begin, run_begin - row_begin[row]

    records = np.full((rows, LOOP_FIELDS), _NEVER, np.int32)
    records[:, 0], records[:, 1] = row_begin, row_end
    if is_listed:
        return Loop(records, expand_ranges(begin, end)[1].astype(np.int32))
    nth = np.arange(len(runs)) - first_run[row]
    records[row, 2 + 2 * nth] = begin - run_begin
    records[row[nth > 0], 1 + 2 * nth[nth > 0]] = run_begin[nth > 0]
    return Loop(records, None)


def join_orders(orders: list[np.ndarray | None], length: int, tile: int, is_needed: bool) -> Orders:
    """The distinct orders end to end, each filled up to whole tiles, and where each of `orders` begins."""
    if not is_needed and all(order is None for order in orders):
        return None, [0] * len(orders)
    joined: list[np.ndarray] = []
    starts: dict[int, int] = {}
    for order in orders:
        if id(order) not in starts:
            starts[id(order)] = sum(map(len, joined))
            slots = natural_order(length) if order is None else order
            joined.append(np.pad(slots, (0, -len(slots) % max(tile, TILE)), constant_values=HOLE))
    return np.concatenate(joined), [starts[id(order)] for order in orders]
