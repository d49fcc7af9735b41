"""The tables through which decoding reads one query's row of a layout."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from layoutc.compiler.table import TILE
from layoutc.layout.contents import Contents
from layoutc.layout.passes import slots_of_tokens
from layoutc.schedule.lookups import LOOP_FIELDS, join_orders, join_tables

MOST_HEADS_PER_BUNDLE = 16


class Rows(NamedTuple):
    """`loops` [rows, 2, LOOP_FIELDS] holds the rows of every pass, after row 0, which is empty.

    `items` [heads, passes, 3] gives a pass's first row (0 if the head has no such pass), and where it begins in
    `own_orders`, which here give each query's slot, and in `walk_orders`.
    """

    tables: dict[str, np.ndarray | None]
    loops: np.ndarray
    most_steps: int


def list_rows(contents: Contents, heads: int, width: int) -> Rows:
    capacity = contents.request.kv_len
    passes = [part for plan in contents.plans for part in plan]
    tables = [part.tiles(TILE, width) for part in passes]
    lookups = join_tables(tables, masks_every_tile=False, inline_runs=True)
    inverses = {
        id(part.query_order): slots_of_tokens(part.query_order, capacity)
        for part in passes
        if part.query_order is not None
    }
    slots, slot_starts = join_orders([inverses.get(id(part.query_order)) for part in passes], capacity, TILE, False)
    key_orders, key_starts = join_orders([part.key_order for part in passes], capacity, TILE, False)
    entries = dict(zip(passes, zip(np.add(lookups.first_rows, 1), slot_starts, key_starts, strict=False), strict=True))
    items = np.zeros((heads, max(map(len, contents.plans)), 3), np.int32)
    for head in range(heads):
        items[head, : len(contents.plan_of(head))] = [entries[part] for part in contents.plan_of(head)]

    named = lookups.by_name() | {"items": items, "own_orders": slots, "walk_orders": key_orders}
    loops = np.r_[np.zeros((1, 2 * LOOP_FIELDS), np.int32), np.c_[lookups.full.records, lookups.partial.records]]
    return Rows(named, loops, max(int((table.full_per_row() + table.partial_per_row()).max()) for table in tables))


def bundle_size(contents: Contents, heads: int, group: int) -> int:
    """How many neighbouring query heads always share both a KV head and a plan, and so read the same keys."""
    plans = contents.head_plans or (0,) * heads
    sizes = (size for size in range(min(group, MOST_HEADS_PER_BUNDLE), 0, -1) if group % size == 0)
    return next(size for size in sizes if all(plans[head] == plans[head - head % size] for head in range(heads)))
