"""The tables through which decoding reads one query's row of a layout."""

from __future__ import annotations

import bisect
from typing import NamedTuple

import numpy as np

from layoutc.compiler.arrays import expand_ranges, unpack_words
from layoutc.compiler.table import TILE
from layoutc.layout.capacity import capacity_for
from layoutc.layout.contents import Contents
from layoutc.layout.layout import Layout
from layoutc.layout.passes import Pass, slots_of_tokens
from layoutc.schedule.lookups import LOOP_FIELDS, join_orders, join_tables
from layoutc.schedule.policy import MOST_DECODING_QUERIES
from layoutc.schedule.settings import MOST_HEADS_PER_BUNDLE

# A compile takes time for each key too, so bands grow with the length.
_FEWEST_ROWS_IN_A_BAND, _BANDS_IN_A_CLASS = 1024, 32


class Rows(NamedTuple):
    """`loops` [rows, 2, LOOP_FIELDS] holds the rows of every pass, after row 0, which is empty.

    `items` [heads, passes, 3] gives a pass's first row (0 if the head has no such pass), and where it begins in
    `own_orders`, which here give each query's slot, and in `walk_orders`.
    """

    tables: dict[str, np.ndarray | None]
    loops: np.ndarray
    most_steps: int


def rows_in_a_band(capacity: int) -> int:
    return max(capacity // _BANDS_IN_A_CLASS, _FEWEST_ROWS_IN_A_BAND)


def band_of(position: int, keys: int) -> range:
    """The rows to compile for a few queries from `position` on, which is known on the host."""
    rows = rows_in_a_band(capacity := capacity_for(keys))
    return range(first := position // rows * rows, min(first + rows + MOST_DECODING_QUERIES, capacity))


def list_rows(contents: Contents, heads: int, width: int) -> Rows:
    queries, keys = contents.request.seq_len, contents.request.kv_len
    passes = [part for plan in contents.plans for part in plan]
    tables = [part.tiles(TILE, width) for part in passes]
    lookups = join_tables(tables, masks_every_tile=False, inline_runs=True)
    inverses = {
        id(part.query_order): slots_of_tokens(part.query_order, queries)
        for part in passes
        if part.query_order is not None
    }
    slots, slot_starts = join_orders([inverses.get(id(part.query_order)) for part in passes], queries, TILE, False)
    key_orders, key_starts = join_orders([part.key_order for part in passes], keys, TILE, False)
    entries = dict(zip(passes, zip(np.add(lookups.first_rows, 1), slot_starts, key_starts, strict=False), strict=True))
    items = np.zeros((heads, max(map(len, contents.plans)), 3), np.int32)
    for head in range(heads):
        items[head, : len(contents.plan_of(head))] = [entries[part] for part in contents.plan_of(head)]

    named = lookups.by_name() | {"items": items, "own_orders": slots, "walk_orders": key_orders}
    loops = np.r_[np.zeros((1, 2 * LOOP_FIELDS), np.int32), np.c_[lookups.full.records, lookups.partial.records]]
    return Rows(named, loops, max(int((table.full_per_row() + table.partial_per_row()).max()) for table in tables))


def keys_of_row(layout: Layout, part: Pass, position: int) -> np.ndarray:
    """Those that the query at `position` sees in one pass."""
    slot, order = position - layout.q_offset, part.query_order
    if order is not None:
        slot = layout.derived(("slots", id(order)), lambda: slots_of_tokens(order, layout.seq_len))[slot]
    row, slot_in_tile = divmod(int(slot), TILE)
    # NumPy's own search would first copy the whole column.
    runs, partials = (
        entries[bisect.bisect_left(entries[:, 0], row) : bisect.bisect_right(entries[:, 0], row)]
        for entries in (part.table.runs, part.table.partials)
    )
    nth, lane = np.nonzero(unpack_words(part.table.masks[partials[:, 2], slot_in_tile], TILE))
    slots = np.r_[expand_ranges(runs[:, 1] * TILE, runs[:, 2] * TILE)[1], partials[nth, 1] * TILE + lane]
    return (slots if part.key_order is None else part.key_order[slots]).astype(np.int64)


def bundle_size(contents: Contents, heads: int, group: int) -> int:
    """How many neighbouring query heads always share both a KV head and a plan, and so read the same keys."""
    plans = contents.head_plans or (0,) * heads
    sizes = (size for size in range(min(group, MOST_HEADS_PER_BUNDLE), 0, -1) if group % size == 0)
    return next(size for size in sizes if all(plans[head] == plans[head - head % size] for head in range(heads)))
