"""Foresees the size of a plan's tables, so that one past the limit is refused before it is built."""

import numpy as np

from layoutc import limits
from layoutc.compiler.cost import spread
from layoutc.compiler.planner import Plan, PlannedPass
from layoutc.compiler.table import TILE
from layoutc.compiler.tiling import build_table

_ENTRY_BYTES = 12
_MASK_BYTES = 8 * TILE
_SAMPLED_TILES = 1 << 14


def check_room(plan: Plan, bytes_so_far: int, plans_left: int) -> None:
    """Takes the plans that are left, this one among them, to be alike."""
    at_worst = sum(
        part.work.runs * _ENTRY_BYTES + part.work.partial_tiles * (_ENTRY_BYTES + _MASK_BYTES) for part in plan
    )
    if bytes_so_far + plans_left * at_worst > limits.max_table_bytes():
        limits.check_table_bytes(bytes_so_far + plans_left * sum(map(_likely_bytes, plan)), "the pattern's tables")


def _likely_bytes(part: PlannedPass) -> float:
    """Builds the table of some rows. Their distinct masks are scaled up as fast as they grew from half of the rows."""
    queries, keys = part.ordering.queries, part.ordering.keys
    entries_per_row = max((part.work.runs + part.work.partial_tiles) / queries.tiles, 1)
    count = int(min(max(_SAMPLED_TILES // entries_per_row, 2), queries.tiles))
    rows = np.unique((spread(count) * queries.tiles / count).astype(np.int64))
    table = build_table(part.predicate, queries.take(rows), keys)
    masks_in_half = len(np.unique(table.partials[table.partials[:, 0] % 2 == 0, 2]))
    growth = np.clip(np.log2(max(len(table.masks), 1) / max(masks_in_half, 1)), 0, 1)
    scale = queries.tiles / len(rows)
    return (table.runs.nbytes + table.partials.nbytes) * scale + table.masks.nbytes * scale**growth
