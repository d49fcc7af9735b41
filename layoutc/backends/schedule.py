"""Turns a layout into the work lists of the fused kernels, one for each launch. NumPy only.

An *item* is one program's work in one batch row: a tile that it owns, and one or more *walks* over the other side.
Its int32 record is HEADER_FIELDS, then for each walk WALK_HEADER_FIELDS and its full and its partial loop.

A row that is far longer than the others is cut into *pieces*. Their results go to scratch memory, and a second
launch joins them: its items, `merges`, hold the range of their pieces in place of the full loop's steps.

For sequences, a kernel makes each call's items from these. It adds SPAN_FIELDS to the header and EDGE_FIELDS to each
walk: a full tile that a sequence's bound cuts becomes a last step of the partial loop.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layoutc.backends.lookups import LOOP_FIELDS, Orders, join_orders, join_tables
from layoutc.compiler.arrays import expand_ranges
from layoutc.layout.contents import Contents
from layoutc.layout.passes import Pass

HEADER_FIELDS = ("head", "order_start", "row", "piece")
WALK_HEADER_FIELDS = ("head", "order_start", "nth_pass")
WALK_FIELDS = len(WALK_HEADER_FIELDS) + 2 * LOOP_FIELDS
SPAN_FIELDS = ("own_shift", "own_begin", "own_end", "walk_shift", "walk_begin", "walk_end")
EDGE_FIELDS = ("first_step", "first_column", "second_column")
# In place of a piece's number.
WHOLE, OF_BAD_BOUNDS = -1, -2
_BEGINS = slice(len(WALK_HEADER_FIELDS), None, LOOP_FIELDS)
_ENDS = slice(len(WALK_HEADER_FIELDS) + 1, None, LOOP_FIELDS)

# An item with this many times the mean number of steps is heavy: it starts first, and may be cut into pieces.
HEAVY = 4
# Within a head, items of about the same length stay in order, since neighbours read the same tiles.
_STEPS_OF_A_LENGTH_CLASS = 8


class Visit(NamedTuple):
    """A head that is walked, under the nth pass of a query head's plan."""

    head: int
    nth_pass: int
    part: Pass


class Stint(NamedTuple):
    """A head whose tiles a launch owns."""

    head: int
    visits: tuple[Visit, ...]


def query_launches(contents: Contents, heads: int, group: int) -> list[list[Stint]]:
    """For the kernels that own queries: launch n runs pass n of every head that has one."""
    launches: dict[int, list[Stint]] = defaultdict(list)
    for head in range(heads):
        for nth, part in enumerate(contents.plan_of(head)):
            launches[nth].append(Stint(head, (Visit(head // group, nth, part),)))
    return list(launches.values())


def key_launches(contents: Contents, heads: int, group: int) -> list[list[Stint]]:
    """For the kernel that owns keys: a KV head takes one launch for each key order that its query heads use."""
    launches: dict[int, list[Stint]] = defaultdict(list)
    for kv_head in range(heads // group):
        by_order: dict[int, list[Visit]] = defaultdict(list)
        for head in range(kv_head * group, (kv_head + 1) * group):
            for nth, part in enumerate(contents.plan_of(head)):
                by_order[id(part.key_order)].append(Visit(head, nth, part))
        for nth, visits in enumerate(by_order.values()):
            launches[nth].append(Stint(kv_head, tuple(visits)))
    return list(launches.values())


def distinct_passes(stints: list[Stint]) -> list[Pass]:
    return list(dict.fromkeys(visit.part for stint in stints for visit in stint.visits))


@dataclass(frozen=True)
class Tiling:
    """How a launch sees its passes. Padding is marked in the key orders, so it needs even the natural one listed."""

    height: int
    width: int
    transposed: bool
    has_padding: bool
    keeps_rows_in_order: bool
    masks_every_tile: bool = False
    inline_runs: bool = False


@dataclass(frozen=True)
class Work:
    """The items of a launch head by head, and its tables by name. None is a table that the kernel can do without."""

    items: np.ndarray
    tables: dict[str, np.ndarray | None]


@dataclass(frozen=True)
class Schedule:
    items: np.ndarray
    heavy_items: int
    merges: np.ndarray
    pieces: int


def list_work(stints: list[Stint], contents: Contents, tiling: Tiling, continues: bool) -> Work:
    passes = distinct_passes(stints)
    tables = [part.tiles(tiling.height, tiling.width, tiling.transposed) for part in passes]
    lookups = join_tables(tables, tiling.masks_every_tile, tiling.inline_runs)
    loops = np.split(np.c_[lookups.full.records, lookups.partial.records], lookups.first_rows[1:-1])
    (own_orders, own_starts), (walk_orders, walk_starts) = join_both_orders(passes, contents, tiling)

    index_of = {part: index for index, part in enumerate(passes)}
    most_walks = max(len(stint.visits) for stint in stints)
    per_head = []
    for stint in stints:
        first = index_of[stint.visits[0].part]
        items = np.zeros((tables[first].rows, len(HEADER_FIELDS) + most_walks * WALK_FIELDS), np.int32)
        items[:, : len(HEADER_FIELDS)] = stint.head, own_starts[first], 0, WHOLE
        items[:, HEADER_FIELDS.index("row")] = np.arange(len(items))
        for nth, (head, nth_pass, part) in enumerate(stint.visits):
            _walks(items)[:, nth, : len(WALK_HEADER_FIELDS)] = head, walk_starts[index_of[part]], nth_pass
            _walks(items)[:, nth, len(WALK_HEADER_FIELDS) :] = loops[index_of[part]]
        per_head.append(items if tiling.keeps_rows_in_order else _sorted_and_needed(items, continues))
    named = {
        "full_columns": lookups.full.columns,
        "partial_columns": lookups.partial.columns,
        "mask_ids": lookups.mask_ids,
        "masks": lookups.masks,
        "own_orders": own_orders,
        "walk_orders": walk_orders,
    }
    return Work(np.concatenate(per_head), named)


def join_both_orders(passes: list[Pass], contents: Contents, tiling: Tiling) -> tuple[Orders, Orders]:
    """Of the owned side, and of the walked one."""
    tile = max(tiling.height, tiling.width)
    query_orders = join_orders([part.query_order for part in passes], contents.request.seq_len, tile, False)
    key_orders = join_orders([part.key_order for part in passes], contents.request.kv_len, tile, tiling.has_padding)
    return (key_orders, query_orders) if tiling.transposed else (query_orders, key_orders)


def longest_first(steps: np.ndarray) -> np.ndarray:
    return np.argsort(-(steps // _STEPS_OF_A_LENGTH_CLASS), kind="stable")


def _sorted_and_needed(items: np.ndarray, continues: bool) -> np.ndarray:
    steps = count_steps(items)
    order = longest_first(steps)
    # The first launch must visit empty rows too: nothing else writes their zeros.
    return items[order[steps[order] > 0] if continues else order]


def balance(items: np.ndarray, most_steps: int) -> Schedule:
    """Puts the heavy items first, having cut any with more than `most_steps` steps into pieces."""
    steps = count_steps(items)
    heavy = np.flatnonzero(steps * len(steps) > HEAVY * steps.sum())
    heavy = heavy[np.argsort(-steps[heavy], kind="stable")]
    cut, whole = heavy[steps[heavy] > most_steps], heavy[steps[heavy] <= most_steps]
    counts = -(-steps[cut] // most_steps)
    pieces = _cut(items[cut], counts)
    first = np.concatenate([pieces, items[whole]])
    merges = list_merges(items[cut, : HEADER_FIELDS.index("piece")], counts)
    return Schedule(np.concatenate([first, np.delete(items, heavy, axis=0)]), len(first), merges, len(pieces))


def list_merges(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For `rows` of head, order start and row, whose pieces have consecutive numbers."""
    merges = np.zeros((len(rows), len(HEADER_FIELDS) + WALK_FIELDS), np.int32)
    merges[:, : len(HEADER_FIELDS)] = np.c_[rows, np.full(len(rows), WHOLE)]
    _walks(merges)[:, 0, _BEGINS.start], _walks(merges)[:, 0, _ENDS.start] = counts.cumsum() - counts, counts.cumsum()
    return merges


def equal_parts(
    begins: np.ndarray, ends: np.ndarray, nth: np.ndarray, count: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The nth of `count` parts of each range."""
    lengths = ends - begins
    return begins + lengths * nth // count, begins + lengths * (nth + 1) // count


def count_steps(items: np.ndarray) -> np.ndarray:
    return (_walks(items)[..., _ENDS] - _walks(items)[..., _BEGINS]).sum((1, 2), dtype=np.int64)


def _walks(items: np.ndarray) -> np.ndarray:
    """A view of the records as [items, walks, WALK_FIELDS]."""
    walks = (items.shape[1] - len(HEADER_FIELDS)) // WALK_FIELDS
    return items[:, len(HEADER_FIELDS) :].reshape(len(items), walks, WALK_FIELDS)


def _cut(items: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each piece takes an equal share of every loop of its item."""
    source, nth = expand_ranges(np.zeros_like(counts), counts)
    pieces = items[source]
    pieces[:, HEADER_FIELDS.index("piece")] = np.arange(len(pieces))
    walks = _walks(pieces)
    nth, count = nth[:, None, None], counts[source, None, None]
    walks[..., _BEGINS], walks[..., _ENDS] = equal_parts(walks[..., _BEGINS], walks[..., _ENDS], nth, count)
    return pieces
