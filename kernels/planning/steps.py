"""Judges a term's tiles and lists them as steps, for either family of kernels. A *group* is the rows of one item.

Room for steps and bitmasks is handed out as programs come, so where they lie may differ between runs. Their order
within an item does not, and so the same data always gives the same sums.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.compiler import table
from layoutc.kernels import terms
from layoutc.kernels.fitting import store_fields
from layoutc.kernels.records import Tables
from layoutc.schedule import hopper, routes

# For each group: its steps in each loop, whether it owns a token, and where its steps begin.
FIRST_LOOP, SECOND_LOOP, HAS_TOKENS, FIRST_STEP = map(tl.constexpr, range(4))
# `place_groups` adds whether it starts early, and where its items, its splits and the items that join them begin.
IS_EARLY, FIRST_ITEM, FIRST_SPLIT, FIRST_COMBINE, GROUP_FIELDS = map(tl.constexpr, range(4, 9))
_TILE = tl.constexpr(table.TILE)
_COLUMNS_AT_ONCE = tl.constexpr(64)
_FIELDS_AT_ONCE = tl.constexpr(128)
_SKIPPED, _FULL = map(tl.constexpr, (hopper.SKIPPED, hopper.FULL))
_SHARING_THAT_PAYS = tl.constexpr(routes.SHARING_THAT_PAYS)


class Listing(NamedTuple):
    """The compile-time constants. A Hopper item owns several rows, and a portable one has two loops."""

    owns_keys: tl.constexpr
    rows: tl.constexpr
    # The next power of two.
    lanes: tl.constexpr
    # So many tiles of each side lie in one entry of `Marks`.
    query_tiles_each: tl.constexpr = 1
    key_tiles_each: tl.constexpr = 1


class Marks(NamedTuple):
    """What the driver's blocks leave of each tile, as [batch, heads, rows, columns]."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    heads_each: tl.tensor


class Group(NamedTuple):
    features: tl.tensor
    header: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


class Counts(NamedTuple):
    """A group's steps in each loop, each of its rows' tiles and partial tiles, and the columns that hold them all."""

    first_loop: tl.tensor
    second_loop: tl.tensor
    tiles: tl.tensor
    partial_tiles: tl.tensor
    begin: tl.tensor
    end: tl.tensor


class Room(NamedTuple):
    """Where a group's steps go, and the row and column of each tile that gets a bitmask."""

    steps: tl.tensor
    requests: tl.tensor
    first_mask: tl.tensor
    masks_end: tl.tensor


@triton.jit
def _own_rows(group: Group, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """[lanes, 1]: each row, and whether it has a token."""
    lane = tl.arange(0, L.lanes)[:, None]
    row = tl.minimum(group.first_row + lane, group.rows - 1)
    _, has_token = terms.extremes_at(group.features, terms.side_of(group.header, L.owns_keys), 0, row)
    return row, (lane < L.rows) & (group.first_row + lane < group.rows) & (has_token != 0)


@triton.jit
def _mark(
    marks: Marks, header: tl.tensor, query: tl.tensor, key: tl.tensor, exists: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    batch, head = tl.load(header + terms.BATCH), tl.load(header + terms.HEAD) // marks.heads_each
    at = marks.pointer + batch.to(tl.int64) * marks.batch_stride + head.to(tl.int64) * marks.head_stride
    at += (query // L.query_tiles_each).to(tl.int64) * marks.row_stride
    return tl.load(at + (key // L.key_tiles_each).to(tl.int64) * marks.column_stride, exists, other=terms.NONE)


@triton.jit
def _judge(group: Group, marks: Marks, first: tl.tensor, JUDGE: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """[lanes, columns from `first` on]: which tiles are visited, and which of those need no mask."""
    row, has_own = _own_rows(group, L)
    wanted = first + tl.arange(0, _COLUMNS_AT_ONCE)[None, :]
    column = tl.minimum(wanted, group.columns - 1)
    is_whole, has_walked = terms.extremes_at(group.features, terms.side_of(group.header, not L.owns_keys), 0, column)
    exists = has_own & (has_walked != 0) & (wanted < group.columns)
    query, key = (column, row) if L.owns_keys else (row, column)
    mark = None
    if marks is not None:
        mark = _mark(marks, group.header, query, key, exists, L)
    may, must = JUDGE(group.features, group.header, query, key, mark)
    return may & exists, may & exists & must & (is_whole != 0)


@triton.jit
def _loops_of(is_visited: tl.tensor, is_full: tl.tensor, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which columns are steps of the first loop, and which of the second."""
    is_step = tl.max(is_visited.to(tl.int32), 0)
    in_first = tl.max(is_full.to(tl.int32), 0) if L.rows == 1 else is_step
    return in_first, is_step - in_first


@triton.jit
def _count(group: Group, marks: Marks, JUDGE: tl.constexpr, L: tl.constexpr) -> Counts:
    first_loop, tiles = tl.zeros([_COLUMNS_AT_ONCE], tl.int32), tl.zeros([L.lanes, _COLUMNS_AT_ONCE], tl.int32)
    second_loop, partial_tiles, begin, end = first_loop, tiles, first_loop + group.columns, first_loop
    for first in tl.range(0, group.columns, _COLUMNS_AT_ONCE):
        is_visited, is_full = _judge(group, marks, first, JUDGE, L)
        in_first, in_second = _loops_of(is_visited, is_full, L)
        first_loop, second_loop = first_loop + in_first, second_loop + in_second
        tiles, partial_tiles = tiles + is_visited.to(tl.int32), partial_tiles + (is_visited & ~is_full).to(tl.int32)
        column, is_step = first + tl.arange(0, _COLUMNS_AT_ONCE), in_first + in_second != 0
        begin, end = tl.where(is_step, tl.minimum(begin, column), begin), tl.where(is_step, column + 1, end)
    loops = tl.sum(first_loop), tl.sum(second_loop)
    return Counts(*loops, tl.sum(tiles, 1), tl.sum(partial_tiles, 1), tl.min(begin), tl.max(end))


@triton.jit
def _write_loops(
    steps: tl.tensor, group: Group, marks: Marks, counts: Counts, JUDGE: tl.constexpr, L: tl.constexpr
) -> None:
    full, partial = counts.first_loop * 0, counts.first_loop
    for first in tl.range(counts.begin, counts.end, _COLUMNS_AT_ONCE):
        in_first, in_second = _loops_of(*_judge(group, marks, first, JUDGE, L), L)
        step = tl.where(in_first != 0, full + tl.cumsum(in_first, 0), partial + tl.cumsum(in_second, 0)) - 1
        tl.store(steps + step, first + tl.arange(0, _COLUMNS_AT_ONCE), in_first + in_second != 0)
        full, partial = full + tl.sum(in_first), partial + tl.sum(in_second)


@triton.jit
def _in_turn(nth: tl.tensor, tiles: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The step of each row's `nth` tile, if the rows take one tile each in turn until they run out."""
    lane, step = tl.arange(0, L.lanes), tl.zeros_like(nth)
    for other in tl.static_range(L.rows):
        step += tl.minimum(tl.sum(tl.where(lane == other, tiles, 0)), nth + (other < lane).to(tl.int32)[:, None])
    return step


@triton.jit
def _write_shared_steps(
    room: Room, group: Group, marks: Marks, counts: Counts, takes_turns: tl.tensor, JUDGE: tl.constexpr, L: tl.constexpr
) -> None:
    fields = tl.where(takes_turns, tl.sum(counts.tiles), counts.first_loop) * (1 + L.rows)
    for first in tl.range(0, fields, _FIELDS_AT_ONCE):
        field = first + tl.arange(0, _FIELDS_AT_ONCE)
        tl.store(room.steps + field, _SKIPPED, field < fields)
    tl.debug_barrier()  # Other threads replace some of those.
    lane, tiles_before = tl.arange(0, L.lanes)[:, None], tl.zeros_like(counts.tiles)
    masks_before = room.first_mask + tl.cumsum(counts.partial_tiles, 0) - counts.partial_tiles
    for first in tl.range(counts.begin, counts.end, _COLUMNS_AT_ONCE):
        is_visited, is_full = _judge(group, marks, first, JUDGE, L)
        column, is_partial = first + tl.arange(0, _COLUMNS_AT_ONCE)[None, :], (is_visited & ~is_full).to(tl.int32)
        is_counted = tl.where(takes_turns, is_visited.to(tl.int32), _loops_of(is_visited, is_full, L)[0][None, :])
        nth = tiles_before[:, None] + tl.cumsum(is_counted, 1) - 1
        at = room.steps + tl.where(takes_turns, _in_turn(nth, counts.tiles, L), nth) * (1 + L.rows)
        nth_mask = masks_before[:, None] + tl.cumsum(is_partial, 1) - 1
        has_room = nth_mask < room.masks_end
        mask = tl.where(is_full, _FULL, tl.where(has_room, nth_mask, terms.EVALUATED))
        tl.store(at, column, is_visited)
        tl.store(at + 1 + lane, mask, is_visited)
        store_fields(room.requests + 2 * nth_mask, (group.first_row + lane, column), (is_partial != 0) & has_room)
        tiles_before, masks_before = tiles_before + tl.sum(is_counted, 1), masks_before + tl.sum(is_partial, 1)


@triton.jit(do_not_specialize=["groups", "rows", "columns", "steps_per_list", "first_mask", "masks_per_list"])
def list_steps(
    steps: tl.tensor,
    requests: tl.tensor,
    groups_found: tl.tensor,
    features: tl.tensor,
    marks: Marks,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    steps_per_list: tl.tensor,
    first_mask: tl.tensor,
    masks_per_list: tl.tensor,
    JUDGE: tl.constexpr,
    L: tl.constexpr,
) -> None:
    nth_list = tl.program_id(0) // groups
    group = Group(features, terms.header_of(features, nth_list), tl.program_id(0) % groups * L.rows, rows, columns)
    own, counts = terms.side_of(group.header, L.owns_keys), _count(group, marks, JUDGE, L)
    first_loop, tiles = counts.first_loop, tl.sum(counts.tiles)
    # Consumers that share few tiles would wait through each other's runs of steps.
    takes_turns = (tiles - first_loop) * _SHARING_THAT_PAYS < first_loop
    if L.rows > 1:
        first_loop = tl.where(takes_turns, tiles, first_loop)
    taken = tl.atomic_add(own + terms.STEPS_TAKEN, first_loop + counts.second_loop, sem="relaxed")
    first_step, has_tokens = nth_list * steps_per_list + taken, tl.max(_own_rows(group, L)[1].to(tl.int32))
    found = groups_found + tl.program_id(0) * GROUP_FIELDS
    store_fields(found, (first_loop, counts.second_loop, has_tokens, first_step), True)
    if L.rows == 1:
        _write_loops(steps + first_step, group, marks, counts, JUDGE, L)
    else:
        taken = tl.atomic_add(own + terms.MASKS_TAKEN, tl.sum(counts.partial_tiles), sem="relaxed")
        first_mask += nth_list * masks_per_list
        masks = first_mask + tl.minimum(taken, masks_per_list), first_mask + masks_per_list
        room = Room(steps + first_step * (1 + L.rows), requests, *masks)
        _write_shared_steps(room, group, marks, counts, takes_turns, JUDGE, L)


@triton.jit(do_not_specialize=["first_mask", "masks_per_list", "programs_per_list"])
def make_bitmasks(
    tables: Tables,
    requests: tl.tensor,
    first_mask: tl.tensor,
    masks_per_list: tl.tensor,
    programs_per_list: tl.tensor,
    ALLOWED: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
) -> None:
    """Once for all the heads that share a list, and away from the products that would wait for the features."""
    nth_list = tl.program_id(0) // programs_per_list
    header = terms.header_of(tables.features, nth_list)
    taken = tl.minimum(tl.load(terms.side_of(header, OWNS_KEYS) + terms.MASKS_TAKEN), masks_per_list)
    for nth in tl.range(tl.program_id(0) % programs_per_list, taken, programs_per_list):
        nth_mask = first_mask + nth_list * masks_per_list + nth
        tile = tl.load(requests + 2 * nth_mask), tl.load(requests + 2 * nth_mask + 1)
        terms.write_bitmask(tables, header, nth_mask, *tile, tl.arange(0, _TILE), tl.arange(0, 32), ALLOWED, OWNS_KEYS)
