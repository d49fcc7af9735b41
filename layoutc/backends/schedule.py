"""Turns a layout into the work lists of the fused kernels, one for each launch. NumPy only.

An *item* is one program's work in one batch row: a tile that it owns, and one or more *walks* over the other side.
Its int32 record is HEADER_FIELDS followed by WALK_FIELDS for each walk. A walk's full range indexes `full_tiles`,
or is itself the columns if there is no such table. Its partial range indexes `partial_tiles`: (column, mask) pairs.

A row that is far longer than the others is cut into *pieces*. Their results go to scratch memory, and a second
launch joins them: its items, `merges`, hold the range of their pieces in place of the full range.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layoutc import limits
from layoutc.compiler.arrays import expand_ranges
from layoutc.compiler.axis import natural_order
from layoutc.compiler.table import HOLE, TILE, TileTable, empty_and_full_masks
from layoutc.layout.contents import Contents
from layoutc.layout.passes import Pass

HEADER_FIELDS = ("head", "order_start", "row", "piece")
WALK_FIELDS = ("head", "order_start", "full_begin", "full_end", "partial_begin", "partial_end")
_PIECE = HEADER_FIELDS.index("piece")
_FULL_BEGIN = WALK_FIELDS.index("full_begin")

# An item with this many times the mean number of steps is heavy: it starts first, and may be cut into pieces.
_HEAVY = 4
# Within a head, items of about the same length stay in order, since neighbours read the same tiles.
_STEPS_OF_A_LENGTH_CLASS = 8


class Stint(NamedTuple):
    """One head that a launch owns tiles of, and the heads that it walks, each with its pass."""

    head: int
    walks: tuple[tuple[int, Pass], ...]


def query_launches(contents: Contents, heads: int, group: int) -> list[list[Stint]]:
    """For the kernels that own queries: launch n runs pass n of every head that has one."""
    launches: dict[int, list[Stint]] = defaultdict(list)
    for head in range(heads):
        for nth, part in enumerate(contents.plan_of(head)):
            launches[nth].append(Stint(head, ((head // group, part),)))
    return list(launches.values())


def key_launches(contents: Contents, heads: int, group: int) -> list[list[Stint]]:
    """For the kernel that owns keys: a KV head takes one launch for each key order that its query heads use."""
    launches: dict[int, list[Stint]] = defaultdict(list)
    for kv_head in range(heads // group):
        by_order: dict[int, list[tuple[int, Pass]]] = defaultdict(list)
        for head in range(kv_head * group, (kv_head + 1) * group):
            for part in contents.plan_of(head):
                by_order[id(part.key_order)].append((head, part))
        for nth, walks in enumerate(by_order.values()):
            launches[nth].append(Stint(kv_head, tuple(walks)))
    return list(launches.values())


@dataclass(frozen=True)
class Tiling:
    """How a launch sees its passes. With `masks_every_tile` it has one loop, and full tiles get a full mask."""

    height: int
    width: int
    transposed: bool
    masks_every_tile: bool
    tabulates_orders: bool


@dataclass(frozen=True)
class Lookups:
    """The tables of all the passes in a launch, joined. None stands for a table that the kernel can do without."""

    full_tiles: np.ndarray | None
    partial_tiles: np.ndarray | None
    masks: np.ndarray | None
    own_orders: np.ndarray | None
    walk_orders: np.ndarray | None
    has_full: bool


@dataclass(frozen=True)
class Schedule:
    items: np.ndarray
    heavy_items: int
    merges: np.ndarray
    pieces: int


def list_work(stints: list[Stint], contents: Contents, tiling: Tiling, continues: bool) -> tuple[Lookups, np.ndarray]:
    """The tables of a launch, and its items head by head."""
    passes = list(dict.fromkeys(part for stint in stints for _, part in stint.walks))
    tables = [part.tiles(tiling.height, tiling.width, tiling.transposed) for part in passes]
    ranges, full_tiles, partial_tiles, masks = _join_tables(tables, tiling)
    ranges_of = dict(zip(passes, ranges, strict=True))

    own_length, walk_length = (contents.request.seq_len, contents.request.kv_len)[:: -1 if tiling.transposed else 1]
    own, walked = zip(*(part.orders(tiling.transposed) for part in passes), strict=True)
    own_orders, own_starts = _join_orders(own, own_length, tiling.height, tiling.tabulates_orders and tiling.transposed)
    walk_orders, walk_starts = _join_orders(
        walked, walk_length, tiling.width, tiling.tabulates_orders and not tiling.transposed
    )
    starts_of = dict(zip(passes, zip(own_starts, walk_starts, strict=True), strict=True))

    most_walks = max(len(stint.walks) for stint in stints)
    per_head = []
    for stint in stints:
        first = stint.walks[0][1]
        items = np.zeros((len(ranges_of[first]), len(HEADER_FIELDS) + most_walks * len(WALK_FIELDS)), np.int32)
        items[:, : len(HEADER_FIELDS)] = stint.head, starts_of[first][0], 0, -1
        items[:, HEADER_FIELDS.index("row")] = np.arange(len(items))
        for nth, (head, part) in enumerate(stint.walks):
            _walks(items)[:, nth, :_FULL_BEGIN] = head, starts_of[part][1]
            _walks(items)[:, nth, _FULL_BEGIN:] = ranges_of[part]
        steps = count_steps(items)
        longest_first = np.argsort(-(steps // _STEPS_OF_A_LENGTH_CLASS), kind="stable")
        # The first launch must visit empty rows too: nothing else writes their zeros.
        per_head.append(items[longest_first[steps[longest_first] > 0] if continues else longest_first])
    has_full = not tiling.masks_every_tile and any(len(table.runs) for table in tables)
    return Lookups(full_tiles, partial_tiles, masks, own_orders, walk_orders, has_full), np.concatenate(per_head)


def balance(items: np.ndarray, most_steps: int | None) -> Schedule:
    """Puts the heavy items first, having cut any with more than `most_steps` steps into pieces."""
    steps = count_steps(items)
    heavy = np.flatnonzero(steps * len(steps) > _HEAVY * steps.sum())
    heavy = heavy[np.argsort(-steps[heavy], kind="stable")]
    is_cut = steps[heavy] > most_steps if most_steps else np.zeros(len(heavy), bool)
    cut = heavy[is_cut]
    counts = -(-steps[cut] // (most_steps or 1))
    pieces = _cut(items[cut], counts)

    merges = items[cut, : len(HEADER_FIELDS) + len(WALK_FIELDS)]
    _walks(merges)[:, 0, _FULL_BEGIN : _FULL_BEGIN + 2] = np.c_[counts.cumsum() - counts, counts.cumsum()]
    first = np.concatenate([pieces, items[heavy[~is_cut]]])
    return Schedule(np.concatenate([first, np.delete(items, heavy, axis=0)]), len(first), merges, len(pieces))


def count_steps(items: np.ndarray) -> np.ndarray:
    ranges = _walks(items)[:, :, _FULL_BEGIN:]
    return (ranges[..., 1::2] - ranges[..., ::2]).sum((1, 2), dtype=np.int64)


def _walks(items: np.ndarray) -> np.ndarray:
    """A view of the records as [items, walks, WALK_FIELDS]."""
    walks = (items.shape[1] - len(HEADER_FIELDS)) // len(WALK_FIELDS)
    return items[:, len(HEADER_FIELDS) :].reshape(len(items), walks, len(WALK_FIELDS))


def _cut(items: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each piece takes an equal share of every range of its item."""
    source, nth = expand_ranges(np.zeros_like(counts), counts)
    pieces = items[source]
    pieces[:, _PIECE] = np.arange(len(pieces))
    ranges = _walks(pieces)[:, :, _FULL_BEGIN:]
    begins, lengths = ranges[..., ::2].copy(), ranges[..., 1::2] - ranges[..., ::2]
    nth, count = nth[:, None, None], counts[source, None, None]
    ranges[..., ::2], ranges[..., 1::2] = begins + lengths * nth // count, begins + lengths * (nth + 1) // count
    return pieces


def _join_tables(
    tables: list[TileTable], tiling: Tiling
) -> tuple[list[np.ndarray], np.ndarray | None, np.ndarray | None, np.ndarray | None]:
    """Each table's [rows, 4] full and partial ranges; then the full tiles, partial tiles and masks of them all."""
    lists_full = not tiling.masks_every_tile and any((np.diff(table.runs[:, 0]) == 0).any() for table in tables)
    listed_full = sum(table.full_per_row().sum() for table in tables) if lists_full or tiling.masks_every_tile else 0
    listed_bytes = 4 * listed_full + sum(8 * len(table.partials) + table.masks.nbytes for table in tables)
    limits.check_table_bytes(listed_bytes, "the kernels' tables")
    if max(listed_full, 2 * sum(len(table.partials) for table in tables)) >= 1 << 30:
        raise ValueError("the kernels' tables would list over 2**30 tiles, the most that they can index")

    ranges, full_tiles, partial_tiles = [], [np.empty(0, np.int32)], [np.empty((0, 2), np.int32)]
    masks = [empty_and_full_masks(tiling.height, tiling.width)[1:]]
    for table in tables:
        full, partial = table.full_per_row(), table.partial_per_row()
        tiles = table.partials[:, 1:] + np.int32([0, sum(map(len, masks))])
        full_begin = np.zeros_like(full)
        if tiling.masks_every_tile:
            rows, columns = table.full_tiles()
            by_place = np.lexsort((np.r_[columns, table.partials[:, 1]], np.r_[rows, table.partials[:, 0]]))
            tiles = np.concatenate([np.c_[columns, np.zeros_like(columns)].astype(np.int32), tiles])[by_place]
            full, partial = np.zeros_like(full), full + partial
        elif lists_full:
            full_begin = sum(map(len, full_tiles)) + full.cumsum() - full
            full_tiles.append(table.full_tiles()[1].astype(np.int32))
        else:
            full_begin[table.runs[:, 0]] = table.runs[:, 1]
        partial_begin = sum(map(len, partial_tiles)) + partial.cumsum() - partial
        ranges.append(np.c_[full_begin, full_begin + full, partial_begin, partial_begin + partial])
        partial_tiles.append(tiles)
        masks.append(table.masks)

    joined_full = np.concatenate(full_tiles) if lists_full else None
    if not any(map(len, partial_tiles)):
        return ranges, joined_full, None, None
    # [masks, words of 32 columns, rows], so that a tile's rows load together.
    words = np.concatenate(masks).view(np.int32).reshape(-1, tiling.height, 2)[..., : -(-tiling.width // 32)]
    return ranges, joined_full, np.concatenate(partial_tiles), np.ascontiguousarray(words.transpose(0, 2, 1))


def _join_orders(
    orders: tuple[np.ndarray | None, ...], length: int, tile: int, is_needed: bool
) -> tuple[np.ndarray | None, list[int]]:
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
