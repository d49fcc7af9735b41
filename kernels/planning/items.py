"""Makes items of a term's groups of steps, in the records of a fitted list, and splits the long ones."""

import triton
import triton.language as tl

from layoutc.kernels import terms
from layoutc.kernels.fitting import add_up, store_fields
from layoutc.kernels.planning.steps import (
    FIRST_COMBINE,
    FIRST_ITEM,
    FIRST_LOOP,
    FIRST_SPLIT,
    FIRST_STEP,
    GROUP_FIELDS,
    HAS_TOKENS,
    IS_EARLY,
    SECOND_LOOP,
)
from layoutc.kernels.work import HEADER_FIELDS, LIST_FIELDS, LOOP_FIELDS, SEQUENCE_FIELDS, UNCUT_FIELDS, WALK_FIELDS
from layoutc.schedule import hopper, routes
from layoutc.schedule.portable import WHOLE

# For each list: its early items, its others, its split groups, and the most steps of an item.
_EARLY_ITEMS, _OTHER_ITEMS, _COMBINES, _MOST_STEPS, TOTAL_FIELDS = map(tl.constexpr, range(5))
_RECORDS_AT_ONCE = tl.constexpr(32)
_AT_ONCE = tl.constexpr(512)
_FEWEST_STEPS = tl.constexpr(routes.FEWEST_STEPS_PER_SPLIT)
# The last head's long items would end well after all the rest. So those of all heads start early, or are split.
_EARLY_TIMES_THE_MEAN, _MOST_TIMES_THE_MEAN = tl.constexpr(1.3), tl.constexpr(3)
_WHOLE, _NO_ROW = map(tl.constexpr, (WHOLE, hopper.NO_ROW))
_HOPPER_WALK_FIELDS = tl.constexpr(len(hopper.WALK_FIELDS))
_SIZES = (
    "lists",
    "groups",
    "rows",
    "continues",
    "share",
    "copies",
    "walks",
    "head_group",
    "first_head",
    "combines_start",
)


@triton.jit
def _steps(found: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.load(found + FIRST_LOOP, exists, other=0) + tl.load(found + SECOND_LOOP, exists, other=0)


@triton.jit
def _parts(found: tl.tensor, exists: tl.tensor, most: tl.tensor, continues: tl.tensor) -> tl.tensor:
    """The first launch must visit tokens without pairs too: nothing else writes their zeros."""
    return tl.maximum(tl.cdiv(_steps(found, exists), most), tl.load(found + HAS_TOKENS, exists, other=0) - continues)


@triton.jit
def _add_parts(found: tl.tensor, groups: tl.tensor, most: tl.tensor, FEWEST: tl.constexpr) -> tl.tensor:
    """Of the groups that have `FEWEST` or more."""
    total = tl.zeros([_AT_ONCE], tl.int32)
    for first in tl.range(0, groups, _AT_ONCE):
        group = first + tl.arange(0, _AT_ONCE)
        parts = _parts(found + group * GROUP_FIELDS, group < groups, most, 1)
        total += tl.where(parts >= FEWEST, parts, 0)
    return tl.sum(total)


@triton.jit
def _most_steps(found: tl.tensor, groups: tl.tensor, total: tl.tensor, share: tl.tensor) -> tl.tensor:
    """Of an item. One in `share` of the list's steps leaves at most 2 x `share` splits, and often so do far fewer."""
    most = tl.maximum(tl.cdiv(total, share), _FEWEST_STEPS)
    fewer = tl.maximum(tl.cdiv(total, groups) * _MOST_TIMES_THE_MEAN, _FEWEST_STEPS)
    while (fewer < most) & (share > 1):
        most = tl.where(_add_parts(found, groups, fewer, 2) <= 2 * share, fewer, most)
        fewer *= 2
    return most


@triton.jit
def _place(at: tl.tensor, exists: tl.tensor, before: tl.tensor, counts: tl.tensor) -> tl.tensor:
    tl.store(at, before + tl.cumsum(counts, 0) - counts, exists)
    return before + tl.sum(counts)


@triton.jit(do_not_specialize=_SIZES)
def place_groups(
    groups_found: tl.tensor, totals: tl.tensor, groups: tl.tensor, continues: tl.tensor, share: tl.tensor
) -> None:
    found = groups_found + tl.program_id(0) * groups * GROUP_FIELDS
    total = _add_parts(found, groups, 1, 0)
    most = _most_steps(found, groups, total, share)
    early_items, other_items, splits, combines = most * 0, most * 0, most * 0, most * 0
    for first in tl.range(0, groups, _AT_ONCE):
        group = first + tl.arange(0, _AT_ONCE)
        at, exists = found + group * GROUP_FIELDS, group < groups
        parts = _parts(at, exists, most, continues)
        is_early = (parts == 1) & (_steps(at, exists) > total / groups * _EARLY_TIMES_THE_MEAN)
        tl.store(at + IS_EARLY, is_early.to(tl.int32), exists)
        early_items = _place(at + FIRST_ITEM, is_early, early_items, is_early.to(tl.int32))
        other_items = _place(at + FIRST_ITEM, exists & ~is_early, other_items, tl.where(is_early, 0, parts))
        splits = _place(at + FIRST_SPLIT, exists, splits, tl.where(parts > 1, parts, 0))
        combines = _place(at + FIRST_COMBINE, exists, combines, (parts > 1).to(tl.int32))
    store_fields(totals + tl.program_id(0) * TOTAL_FIELDS, (early_items, other_items, combines, most), True)


@triton.jit
def _begin_record(
    record: tl.tensor, exists: tl.tensor, header: tl.tensor, head: tl.tensor, owns_any: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Writes the fields up to the rows, and returns where those go."""
    own, walked = terms.side_of(header, L.owns_keys), terms.side_of(header, not L.owns_keys)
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
    groups_found: tl.tensor,
    totals: tl.tensor,
    features: tl.tensor,
    lists: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    continues: tl.tensor,
    share: tl.tensor,
    copies: tl.tensor,
    walks: tl.tensor,
    head_group: tl.tensor,
    first_head: tl.tensor,
    combines_start: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Each of the `copies` heads of a list has its items of a kind together, and room for 2 x `share` splits."""
    nth_list, first_row = tl.program_id(0) // groups, tl.program_id(0) % groups * L.rows
    header = terms.header_of(features, nth_list)
    at, of_list = groups_found + tl.program_id(0) * GROUP_FIELDS, totals + nth_list * TOTAL_FIELDS
    in_first, in_second, begin = tl.load(at + FIRST_LOOP), tl.load(at + SECOND_LOOP), tl.load(at + FIRST_STEP)
    # The next launch may list its steps from the same features.
    store_fields(terms.side_of(header, L.owns_keys) + terms.STEPS_TAKEN, (0, 0), first_row == 0)

    is_early, all_lists = tl.load(at + IS_EARLY) != 0, tl.num_programs(0) // groups
    kind, all_early = (
        tl.where(is_early, _EARLY_ITEMS, _OTHER_ITEMS),
        add_up(totals + _EARLY_ITEMS, all_lists, TOTAL_FIELDS),
    )
    items, combines = tl.load(of_list + kind), tl.load(of_list + _COMBINES)
    items_before = tl.where(is_early, 0, all_early) + add_up(totals + kind, nth_list, TOTAL_FIELDS)
    combines_before, is_last = (
        add_up(totals + _COMBINES, nth_list, TOTAL_FIELDS),
        tl.program_id(0) == tl.num_programs(0) - 1,
    )
    if is_last:
        store_fields(listed, ((all_early + add_up(totals + _OTHER_ITEMS, all_lists, TOTAL_FIELDS)) * copies, 0), True)
    store_fields(listed + combines_start, ((combines_before + combines) * copies * L.rows, 0), is_last)

    parts = _parts(at, True, tl.load(of_list + _MOST_STEPS), continues)
    walk_fields: tl.constexpr = (WALK_FIELDS if L.rows == 1 else _HOPPER_WALK_FIELDS) + UNCUT_FIELDS
    walked_order = tl.load(terms.side_of(header, not L.owns_keys) + terms.ORDER_START)
    for first in tl.range(0, copies * parts, _RECORDS_AT_ONCE):
        nth = first + tl.arange(0, _RECORDS_AT_ONCE)
        copy, part, exists = nth // parts, nth % parts, nth < copies * parts
        head = nth_list % lists * copies + copy
        index = items_before * copies + copy * items + tl.load(at + FIRST_ITEM) + part
        record = listed + LIST_FIELDS + index.to(tl.int64) * (SEQUENCE_FIELDS + 2 + 2 * L.rows + walks * walk_fields)
        record = _begin_record(record, exists, header, head, True, L)
        first_split = (head * 2 * share + tl.load(at + FIRST_SPLIT)) * L.rows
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
        index = (combines_before * copies + copy * combines + tl.load(at + FIRST_COMBINE)) * L.rows + row_in_group
        record = listed + combines_start + LIST_FIELDS
        record += index.to(tl.int64) * (SEQUENCE_FIELDS + HEADER_FIELDS + WALK_FIELDS + UNCUT_FIELDS)
        record = _begin_record(record, exists, header, head, own_row < rows, L)
        first_split = (head * 2 * share + tl.load(at + FIRST_SPLIT)) * L.rows + row_in_group * parts
        store_fields(record, (tl.minimum(own_row, rows - 1), _WHOLE), exists)
        store_fields(record + 5, (first_split, tl.where(own_row < rows, first_split + parts, first_split)), exists)
