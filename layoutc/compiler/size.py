"""Foresees the size of a plan's tables, so that one past the limit is refused before it is built."""

import numpy as np

from layoutc import limits
from layoutc.compiler.cost import spread
from layoutc.compiler.planner import Plan, PlannedPass
from layoutc.compiler.table import ENTRY_BYTES, TILE
from layoutc.compiler.tiling import build_table

_MASK_BYTES = 8 * TILE
# How many tiles to sample, and by what factor the result must pass the limit to be believed. The small sample has been
# a fifth too high, and the large one a twentieth. What is closer to the limit is left to the exact count.
_SAMPLES = ((1 << 14, 1.5), (1 << 20, 1.1))


def check_room(plan: Plan, bytes_so_far: int, plans_left: int) -> None:
    """Takes the plans that are left, this one among them, to be alike."""
    limit = limits.max_table_bytes()
    needed = bytes_so_far + plans_left * sum(map(_bytes_at_worst, plan))
    for tiles, margin in _SAMPLES:
        if needed <= limit:
            return
        needed = bytes_so_far + plans_left * sum(
            min(_likely_bytes(part, tiles), _bytes_at_worst(part)) for part in plan
        )
        if needed > margin * limit:
            limits.check_table_bytes(needed, "the pattern's tables")


def _bytes_at_worst(part: PlannedPass) -> float:
    """From the planner's sample, if no two tiles have the same mask."""
    return part.work.runs * ENTRY_BYTES + part.work.partial_tiles * (ENTRY_BYTES + _MASK_BYTES)


def _likely_bytes(part: PlannedPass, sampled_tiles: int) -> float:
    """Builds the table of some rows. Their distinct masks are scaled up as fast as they grew from half of the rows."""
    queries, keys = part.ordering.queries, part.ordering.keys
    entries_per_row = max((part.work.runs + part.work.partial_tiles) / queries.tiles, 1)
    count = int(min(max(sampled_tiles // entries_per_row, 2), queries.tiles))
    rows = np.unique((spread(count) * queries.tiles / count).astype(np.int64))
    table = build_table(part.predicate, queries.take(rows), keys)
    masks_in_half = len(np.unique(table.partials[table.partials[:, 0] % 2 == 0, 2]))
    growth = np.clip(np.log2(max(len(table.masks), 1) / max(masks_in_half, 1)), 0, 1)
    scale = queries.tiles / len(rows)
    return (table.runs.nbytes + table.partials.nbytes) * scale + table.masks.nbytes * scale**growth
