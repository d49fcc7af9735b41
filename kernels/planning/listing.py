"""Lists a term's tiles and items, in the records of a fitted list, for either family of kernels.

A *group* is the rows of tiles that one item owns. `count_steps` judges every tile of each group, `place_groups` adds
the counts up and decides which groups to split, and `list_items` judges the tiles again and writes. Steps ascend, and
nothing depends on the order in which programs run, so the same data always gives the same sums.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels import terms
from layoutc.kernels.fitting import add_up, store_fields
from layoutc.kernels.work import HEADER_FIELDS, LIST_FIELDS, LOOP_FIELDS, SEQUENCE_FIELDS, UNCUT_FIELDS, WALK_FIELDS
from layoutc.schedule import hopper, routes
from layoutc.schedule.portable import WHOLE

# For each group: its full and its other steps, and where its steps, items, splits and combining items begin.
GROUP_FIELDS = tl.constexpr(6)
# For each list: its items, its split groups, and the most steps of an item.
TOTAL_FIELDS = tl.constexpr(3)
_COLUMNS_AT_ONCE = tl.constexpr(256)
_AT_ONCE = tl.constexpr(512)
_RECORDS_AT_ONCE = tl.constexpr(128)
_FEWEST_STEPS = tl.constexpr(routes.FEWEST_STEPS_PER_SPLIT)
_WHOLE, _NO_ROW, _SKIPPED, _FULL = map(tl.constexpr, (WHOLE, hopper.NO_ROW, hopper.SKIPPED, hopper.FULL))
_HOPPER_WALK_FIELDS = tl.constexpr(len(hopper.WALK_FIELDS))
_SIZES = (
    *("lists", "groups", "rows", "columns", "pooled_batch_stride", "pooled_heads_each", "continues", "share"),
    *("steps_per_list", "copies", "walks", "head_group", "first_head", "combines_start"),
)


class Listing(NamedTuple):
    """The compile-time constants. A Hopper item owns several rows, and a portable one has two loops."""

    owns_keys: tl.constexpr
    rows: tl.constexpr
    # The next power of two.
    lanes: tl.constexpr


class Tiles(NamedTuple):
    """Those of one group."""

    features: tl.tensor
    header: tl.tensor
    pooled: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


@triton.jit
def _find_tiles(
    features: tl.tensor,
    pooled: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    pooled_batch_stride: tl.tensor,
    pooled_heads_each: tl.tensor,
    L: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The header, and where the list's part of `pooled` begins."""
    header = terms.header_of(features, tl.program_id(0) // groups)
    nth_map = tl.load(header + terms.BATCH) * pooled_batch_stride + tl.load(header + terms.HEAD) // pooled_heads_each
    return header, nth_map.to(tl.int64) * rows * columns


@triton.jit
def _judge(tiles: Tiles, first: tl.tensor, pooled_start: tl.tensor, JUDGE: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """[lanes, columns from `first` on]: which tiles are visited, and which of those need no mask."""
    lane, column = tl.arange(0, L.lanes)[:, None], first + tl.arange(0, _COLUMNS_AT_ONCE)[None, :]
    exists = (lane < L.rows) & (tiles.first_row + lane < tiles.rows) & (column < tiles.columns)
    row, column = tl.minimum(tiles.first_row + lane, tiles.rows - 1), tl.minimum(column, tiles.columns - 1)
    state = None
    if tiles.pooled is not None:
        state = tl.load(tiles.pooled + pooled_start + row.to(tl.int64) * tiles.columns + column)
    if L.owns_keys:
        own, walked = tiles.header + terms.KEYS, tiles.header + terms.QUERIES
        may, must = JUDGE(tiles.features, tiles.header, column, row, state)
    else:
        own, walked = tiles.header + terms.QUERIES, tiles.header + terms.KEYS
        may, must = JUDGE(tiles.features, tiles.header, row, column, state)
    _, has_own = terms.extremes_at(tiles.features, own, 0, row)
    is_whole, has_walked = terms.extremes_at(tiles.features, walked, 0, column)
    is_visited = may & exists & (has_own != 0) & (has_walked != 0)
    return is_visited, is_visited & must & (is_whole != 0)


@triton.jit
def _loops_of(is_visited: tl.tensor, is_full: tl.tensor, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which columns are steps of the first loop, and which of the second."""
    is_step = tl.max(is_visited.to(tl.int32), 0)
    in_first = tl.max(is_full.to(tl.int32), 0) if L.rows == 1 else is_step
    return in_first, is_step - in_first


@triton.jit(do_not_specialize=_SIZES)
def count_steps(
    counts: tl.tensor,
    features: tl.tensor,
    pooled: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    pooled_batch_stride: tl.tensor,
    pooled_heads_each: tl.tensor,
    JUDGE: tl.constexpr,
    L: tl.constexpr,
) -> None:
    header, start = _find_tiles(features, pooled, groups, rows, columns, pooled_batch_stride, pooled_heads_each, L)
    tiles = Tiles(features, header, pooled, tl.program_id(0) % groups * L.rows, rows, columns)
    first_loop, second_loop = tl.zeros([_COLUMNS_AT_ONCE], tl.int32), tl.zeros([_COLUMNS_AT_ONCE], tl.int32)
    for first in tl.range(0, columns, _COLUMNS_AT_ONCE):
        is_visited, is_full = _judge(tiles, first, start, JUDGE, L)
        in_first, in_second = _loops_of(is_visited, is_full, L)
        first_loop, second_loop = first_loop + in_first, second_loop + in_second
    tl.store(counts + tl.program_id(0) * GROUP_FIELDS, tl.sum(first_loop))
    tl.store(counts + tl.program_id(0) * GROUP_FIELDS + 1, tl.sum(second_loop))


@triton.jit
def _parts(steps: tl.tensor, most: tl.tensor, continues: tl.tensor) -> tl.tensor:
    """The first launch must visit empty rows too: nothing else writes their zeros."""
    return tl.maximum(tl.cdiv(steps, most), 1 - continues)


@triton.jit
def _place(at: tl.tensor, exists: tl.tensor, before: tl.tensor, counts: tl.tensor) -> tl.tensor:
    tl.store(at, before + tl.cumsum(counts, 0) - counts, exists)
    return before + tl.sum(counts)


@triton.jit(do_not_specialize=_SIZES)
def place_groups(
    counts: tl.tensor, totals: tl.tensor, groups: tl.tensor, continues: tl.tensor, share: tl.tensor
) -> None:
    """No item has more than one in `share` of its list's steps, unless that makes it short."""
    counts += tl.program_id(0) * groups * GROUP_FIELDS
    total = tl.full([], 0, tl.int32)
    for first in tl.range(0, groups, _AT_ONCE):
        group = first + tl.arange(0, _AT_ONCE)
        at = counts + group * GROUP_FIELDS
        total += tl.sum(tl.load(at, group < groups, other=0) + tl.load(at + 1, group < groups, other=0))
    most = tl.maximum(tl.cdiv(total, share), _FEWEST_STEPS)
    steps_before, items, splits, combines = total * 0, total * 0, total * 0, total * 0
    for first in tl.range(0, groups, _AT_ONCE):
        group = first + tl.arange(0, _AT_ONCE)
        at, exists = counts + group * GROUP_FIELDS, group < groups
        steps = tl.load(at, exists, other=0) + tl.load(at + 1, exists, other=0)
        parts = tl.where(exists, _parts(steps, most, continues), 0)
        steps_before = _place(at + 2, exists, steps_before, steps)
        items = _place(at + 3, exists, items, parts)
        splits = _place(at + 4, exists, splits, tl.where(parts > 1, parts, 0))
        combines = _place(at + 5, exists, combines, (parts > 1).to(tl.int32))
    store_fields(totals + tl.program_id(0) * TOTAL_FIELDS, (items, combines, most), True)


@triton.jit
def _write_steps(
    steps: tl.tensor,
    begin: tl.tensor,
    middle: tl.tensor,
    tiles: Tiles,
    pooled_start: tl.tensor,
    JUDGE: tl.constexpr,
    L: tl.constexpr,
) -> None:
    for first in tl.range(0, tiles.columns, _COLUMNS_AT_ONCE):
        is_visited, is_full = _judge(tiles, first, pooled_start, JUDGE, L)
        in_first, in_second = _loops_of(is_visited, is_full, L)
        column, step = first + tl.arange(0, _COLUMNS_AT_ONCE), begin + tl.cumsum(in_first, 0) - 1
        if L.rows == 1:
            step = tl.where(in_first != 0, step, middle + tl.cumsum(in_second, 0) - 1)
            tl.store(steps + step, column, in_first + in_second != 0)
            middle += tl.sum(in_second)
        else:
            lane, at = tl.arange(0, L.lanes)[:, None], steps + step * (1 + L.rows)
            mask = tl.where(is_full, _FULL, tl.where(is_visited, _FULL + 1, _SKIPPED))
            tl.store(at, column, in_first != 0)
            tl.store(at[None, :] + 1 + lane, mask, (in_first != 0)[None, :] & (lane < L.rows))
        begin += tl.sum(in_first)


@triton.jit
def _begin_record(
    record: tl.tensor, exists: tl.tensor, header: tl.tensor, head: tl.tensor, owns_any: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Writes the fields up to the rows, and returns where those go."""
    own = header + (terms.KEYS if L.owns_keys else terms.QUERIES)
    walked = header + (terms.QUERIES if L.owns_keys else terms.KEYS)
    own_end = tl.where(owns_any, tl.load(own + terms.END), 0)
    store_fields(record, (tl.load(header + terms.BATCH), 0, 0, tl.load(own + terms.BEGIN), own_end), exists)
    store_fields(record + 5, (0, tl.load(walked + terms.BEGIN), tl.load(walked + terms.END)), exists)
    store_fields(record + SEQUENCE_FIELDS, (head, tl.load(own + terms.ORDER_START)), exists)
    return record + SEQUENCE_FIELDS + 2


@triton.jit
def _share_of(begin: tl.tensor, count: tl.tensor, part: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    wide = count.to(tl.int64)
    return begin + (wide * part // parts).to(tl.int32), begin + (wide * (part + 1) // parts).to(tl.int32)


@triton.jit(do_not_specialize=_SIZES)
def list_items(
    listed: tl.tensor,
    steps: tl.tensor,
    counts: tl.tensor,
    totals: tl.tensor,
    features: tl.tensor,
    pooled: tl.tensor,
    lists: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    pooled_batch_stride: tl.tensor,
    pooled_heads_each: tl.tensor,
    continues: tl.tensor,
    share: tl.tensor,
    steps_per_list: tl.tensor,
    copies: tl.tensor,
    walks: tl.tensor,
    head_group: tl.tensor,
    first_head: tl.tensor,
    combines_start: tl.tensor,
    JUDGE: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """Each of the `copies` heads that share a list has its items together, and room for 2 x `share` split parts."""
    nth_list, first_row = tl.program_id(0) // groups, tl.program_id(0) % groups * L.rows
    header, start = _find_tiles(features, pooled, groups, rows, columns, pooled_batch_stride, pooled_heads_each, L)
    at, of_list = counts + tl.program_id(0) * GROUP_FIELDS, totals + nth_list * TOTAL_FIELDS
    in_first, in_second, begin = tl.load(at), tl.load(at + 1), nth_list * steps_per_list + tl.load(at + 2)
    if in_first + in_second > 0:
        tiles = Tiles(features, header, pooled, first_row, rows, columns)
        _write_steps(steps, begin, begin + in_first, tiles, start, JUDGE, L)

    items, combines = tl.load(of_list), tl.load(of_list + 1)
    items_before, combines_before = add_up(totals, nth_list, TOTAL_FIELDS), add_up(totals + 1, nth_list, TOTAL_FIELDS)
    is_last = tl.program_id(0) == tl.num_programs(0) - 1
    store_fields(listed, ((items_before + items) * copies, 0), is_last)
    store_fields(listed + combines_start, ((combines_before + combines) * copies * L.rows, 0), is_last)

    parts = _parts(in_first + in_second, tl.load(of_list + 2), continues)
    walk_fields: tl.constexpr = (WALK_FIELDS if L.rows == 1 else _HOPPER_WALK_FIELDS) + UNCUT_FIELDS
    walked_order = tl.load(header + (terms.QUERIES if L.owns_keys else terms.KEYS) + terms.ORDER_START)
    for first in tl.range(0, copies * parts, _RECORDS_AT_ONCE):
        nth = first + tl.arange(0, _RECORDS_AT_ONCE)
        copy, part, exists = nth // parts, nth % parts, nth < copies * parts
        head = nth_list % lists * copies + copy
        index = items_before * copies + copy * items + tl.load(at + 3) + part
        record = listed + LIST_FIELDS + index.to(tl.int64) * (SEQUENCE_FIELDS + 2 + 2 * L.rows + walks * walk_fields)
        record = _begin_record(record, exists, header, head, True, L)
        first_split = (head * 2 * share + tl.load(at + 4)) * L.rows
        for lane in tl.static_range(L.rows):
            row, split = first_row + lane, tl.where(parts > 1, first_split + lane * parts + part, _WHOLE)
            store_fields(record + 2 * lane, (tl.where(row < rows, row, _NO_ROW), split), exists)
        full_begin, full_end = _share_of(begin, in_first, part, parts)
        masked_begin, masked_end = _share_of(begin + in_first, in_second, part, parts)
        for walk in tl.range(walks):
            walked_head = head * head_group + first_head + walk if L.owns_keys else head // head_group
            fields = record + 2 * L.rows + walk * walk_fields
            store_fields(fields, (walked_head, walked_order, nth_list, full_begin, full_end), exists)
            store_fields(fields + walk_fields - UNCUT_FIELDS, (full_begin, full_end), exists)
            if L.rows == 1:
                store_fields(fields + 3 + LOOP_FIELDS, (masked_begin, masked_end), exists)

    for first in tl.range(0, tl.where(parts > 1, copies * L.rows, 0), _RECORDS_AT_ONCE):
        nth = first + tl.arange(0, _RECORDS_AT_ONCE)
        copy, row_in_group, exists = nth // L.rows, nth % L.rows, nth < copies * L.rows
        head, own_row = nth_list % lists * copies + copy, first_row + row_in_group
        index = (combines_before * copies + copy * combines + tl.load(at + 5)) * L.rows + row_in_group
        record = listed + combines_start + LIST_FIELDS
        record += index.to(tl.int64) * (SEQUENCE_FIELDS + HEADER_FIELDS + WALK_FIELDS + UNCUT_FIELDS)
        record = _begin_record(record, exists, header, head, own_row < rows, L)
        first_split = (head * 2 * share + tl.load(at + 4)) * L.rows + row_in_group * parts
        store_fields(record, (tl.minimum(own_row, rows - 1), _WHOLE), exists)
        store_fields(record + 5, (first_split, tl.where(own_row < rows, first_split + parts, first_split)), exists)
