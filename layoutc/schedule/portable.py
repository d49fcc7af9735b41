"""The work lists of the portable kernels.

An item owns one tile. Its int32 record is HEADER_FIELDS, then for each walk WALK_HEADER_FIELDS and its full and its
partial loop. The items that combine splits hold the range of their splits in place of the full loop's steps.
"""

from __future__ import annotations

import numpy as np

from layoutc.compiler.arrays import expand_ranges
from layoutc.compiler.table import TILE
from layoutc.layout.contents import Contents
from layoutc.schedule import launches
from layoutc.schedule.fitting import Format, sort_steps
from layoutc.schedule.launches import Load, OwnedHead, Schedule, Tiling, WorkList
from layoutc.schedule.lookups import LOOP_FIELDS, join_tables
from layoutc.schedule.settings import Settings

HEADER_FIELDS = ("head", "order_start", "row", "split")
WALK_HEADER_FIELDS = ("head", "order_start", "nth_pass")
WALK_FIELDS = len(WALK_HEADER_FIELDS) + 2 * LOOP_FIELDS
# In place of a split's number.
WHOLE = -1
_BEGINS = slice(len(WALK_HEADER_FIELDS), None, LOOP_FIELDS)
_ENDS = slice(len(WALK_HEADER_FIELDS) + 1, None, LOOP_FIELDS)
FORMAT = Format(rows=1, loops=2, loop_fields=LOOP_FIELDS)
COMBINE_FORMAT = FORMAT._replace(has_steps=False)
_walks = FORMAT.walks

# A heavy row is split once it has more steps than each of this many programs per multiprocessor would take if the
# work were spread evenly, but never into splits so short that their start and end outweigh their steps.
PROGRAMS_PER_MULTIPROCESSOR = 4
FEWEST_KEYS_PER_SPLIT = 16 * TILE


def list_work(owned_heads: list[OwnedHead], contents: Contents, tiling: Tiling, continues: bool) -> WorkList:
    passes = launches.distinct_passes(owned_heads)
    tables = [part.tiles(tiling.height, tiling.width, tiling.transposed) for part in passes]
    (own_orders, own_starts), (walk_orders, walk_starts) = launches.join_both_orders(passes, contents, tiling)
    # Sorted by position, the columns of an order form no runs.
    is_sorted = tiling.is_fitted and walk_orders is not None
    lookups = join_tables(tables, tiling.masks_every_tile, tiling.inline_runs and not is_sorted)
    loops = np.split(np.c_[lookups.full.records, lookups.partial.records], lookups.first_rows[1:-1])

    index_of = {part: index for index, part in enumerate(passes)}
    most_walks = max(len(owned.walked) for owned in owned_heads)
    per_head = []
    for owned in owned_heads:
        first = index_of[owned.walked[0].part]
        items = np.zeros((tables[first].rows, len(HEADER_FIELDS) + most_walks * WALK_FIELDS), np.int32)
        items[:, : len(HEADER_FIELDS)] = owned.head, own_starts[first], 0, WHOLE
        items[:, HEADER_FIELDS.index("row")] = np.arange(len(items))
        for nth, (head, nth_pass, part) in enumerate(owned.walked):
            _walks(items)[:, nth, : len(WALK_HEADER_FIELDS)] = head, walk_starts[index_of[part]], nth_pass
            _walks(items)[:, nth, len(WALK_HEADER_FIELDS) :] = loops[index_of[part]]
        per_head.append(_sorted_and_needed(items, continues))
    named = lookups.by_name() | {"own_orders": own_orders, "walk_orders": walk_orders}
    items = np.concatenate(per_head)
    reaches: tuple[np.ndarray, ...] = ()
    if tiling.is_fitted and lookups.full.columns is not None and lookups.partial.columns is not None:
        (full, partial), reaches = zip(
            sort_steps(items, FORMAT, 0, lookups.full.columns, walk_orders, tiling.width),
            sort_steps(items, FORMAT, 1, lookups.partial.columns, walk_orders, tiling.width),
            strict=True,
        )
        named |= {"full_columns": lookups.full.columns[full], "partial_columns": lookups.partial.columns[partial]}
        named["mask_ids"] = lookups.mask_ids[partial]
    return WorkList(items, count_steps(items), launches.size_classes_of(owned_heads, per_head), named, reaches)


def format_of(tiling: Tiling) -> Format:
    return FORMAT


def _sorted_and_needed(items: np.ndarray, continues: bool) -> np.ndarray:
    steps = count_steps(items)
    order = launches.longest_first(steps)
    # The first launch must visit empty rows too: nothing else writes their zeros.
    return items[order[steps[order] > 0] if continues else order]


def balance(work: WorkList, settings: Settings, load: Load) -> Schedule:
    """Puts the heavy items first, having split the longest of them."""
    items, steps, once = work.items, work.tiles, np.ones_like(work.tiles)
    heavy = np.flatnonzero(launches.is_heavy(steps, once))
    heavy = heavy[np.argsort(-steps[heavy], kind="stable")]
    counts = _split_counts(steps, once, settings, load)
    cut, whole = heavy[counts[heavy] > 1], heavy[counts[heavy] == 1]
    splits = _cut(items[cut], counts[cut])
    first = np.concatenate([splits, items[whole]])
    combines = list_combines(items[cut, : HEADER_FIELDS.index("split")], counts[cut])
    return Schedule(np.concatenate([first, np.delete(items, heavy, axis=0)]), len(first), combines, len(splits))


def count_splits(heads: list[tuple[np.ndarray, int]], settings: Settings, load: Load) -> int:
    """What `balance` would make, given the steps of the rows of each kind of head, and how many heads are of it."""
    steps = np.concatenate([rows for rows, _ in heads])
    copies = np.concatenate([np.full(len(rows), count) for rows, count in heads])
    counts = _split_counts(steps, copies, settings, load)
    return int(np.where(counts > 1, counts, 0) @ copies)


def _split_counts(steps: np.ndarray, copies: np.ndarray, settings: Settings, load: Load) -> np.ndarray:
    even_share = int(steps @ copies) * load.batch // (load.multiprocessors * PROGRAMS_PER_MULTIPROCESSOR)
    most = min(max(even_share, FEWEST_KEYS_PER_SPLIT // settings.width), int(steps.max(initial=1)) + 1)
    return np.where(launches.is_heavy(steps, copies), -(-steps // most), 1)


def list_combines(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For `rows` of head, order start and row, whose splits have consecutive numbers."""
    combines = np.zeros((len(rows), len(HEADER_FIELDS) + WALK_FIELDS), np.int32)
    combines[:, : len(HEADER_FIELDS)] = np.c_[rows, np.full(len(rows), WHOLE)]
    _walks(combines)[:, 0, _BEGINS.start], _walks(combines)[:, 0, _ENDS.start] = (
        counts.cumsum() - counts,
        counts.cumsum(),
    )
    return combines


def count_steps(items: np.ndarray) -> np.ndarray:
    return (_walks(items)[..., _ENDS] - _walks(items)[..., _BEGINS]).sum((1, 2), dtype=np.int64)


def _cut(items: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each split takes an equal share of every loop of its item."""
    source, nth = expand_ranges(np.zeros_like(counts), counts)
    splits = items[source]
    splits[:, HEADER_FIELDS.index("split")] = np.arange(len(splits))
    walks = _walks(splits)
    nth, count = nth[:, None, None], counts[source, None, None]
    walks[..., _BEGINS], walks[..., _ENDS] = launches.equal_parts(walks[..., _BEGINS], walks[..., _ENDS], nth, count)
    return splits
