"""Makes a call's items from the bounds of its sequences, on the device, so that the host never reads them.

The bounds cut a batch row into *segments*: the sequences, and the slack before and after them. Slack gets items with
empty loops, which write its zeros. Each segment's items begin at a slot that follows from its own start, with a few to
spare, so no running sum is needed. Bad bounds turn the whole row into slack, and mark its items.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.records import Bounds, Tables
from layoutc.kernels.tiles import Span
from layoutc.kernels.work import (
    EDGE_FIELDS,
    HEADER_FIELDS,
    LOOP_FIELDS,
    OF_BAD_BOUNDS,
    SPAN_FIELDS,
    WALK_FIELDS,
    WALK_HEADER_FIELDS,
    WHOLE,
    Loop,
    column_at,
    find_loop,
)

SLOTS_PER_PROGRAM = tl.constexpr(128)
_BOUNDS_AT_ONCE = tl.constexpr(1024)
# For `triton.jit`: new values of these must not build new kernels.
SIZES = ("heads", "rows", "slots", "walks", "cut_count", "longest", "queries", "keys", "q_offset", "halvings")


class Listing(NamedTuple):
    """The constants of the launch that the items are for."""

    owns_keys: tl.constexpr
    height: tl.constexpr
    width: tl.constexpr
    spare_slots: tl.constexpr


class Cuts(NamedTuple):
    """One batch row. Segment n lies between cuts n - 1 and n, the row's ends standing in for those that are missing.

    An unpacked row has two cuts: its `start`, and for its keys the `end` of those that its queries see.
    """

    cu_seqlens: tl.tensor
    count: tl.tensor
    start: tl.tensor
    end: tl.tensor
    q_offset: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


class Slots(NamedTuple):
    """A program's places among the call's items, and the item of the longest sequence that each is made from."""

    index: tl.tensor
    exists: tl.tensor
    source: tl.tensor
    row: tl.tensor
    split: tl.tensor
    own: Span
    walked: Span


@triton.jit
def start_and_offset(
    bounds: Bounds, batch: tl.tensor, q_offset: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's first real key, its first query's place among the keys, and whether either was out of range."""
    start = tl.zeros([], tl.int32) if bounds.starts is None else tl.load(bounds.starts + batch)
    if bounds.q_offset is not None:
        q_offset = tl.load(bounds.q_offset)
    is_bad = (start < 0) | (start > keys) | (q_offset < 0) | (q_offset > keys - queries)
    return tl.where(is_bad, keys, start).to(tl.int32), tl.where(is_bad, 0, q_offset).to(tl.int32), is_bad


@triton.jit
def _are_bad(cu_seqlens: tl.tensor, count: tl.tensor, keys: tl.tensor, longest: tl.tensor) -> tl.tensor:
    is_bad = tl.load(cu_seqlens) != 0
    for first in tl.range(1, count, _BOUNDS_AT_ONCE):
        nth = first + tl.arange(0, _BOUNDS_AT_ONCE)
        begin, end = (
            tl.load(cu_seqlens + nth - 1, nth < count, other=0),
            tl.load(cu_seqlens + nth, nth < count, other=0),
        )
        is_bad |= tl.max(((end < begin) | (end > keys) | (end - begin > longest)).to(tl.int32)) > 0
    return is_bad


@triton.jit
def _most_keys_seen(keys_seen: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """By the queries at these positions."""
    most = tl.zeros([_BOUNDS_AT_ONCE], tl.int32)
    for first in tl.range(begin, end, _BOUNDS_AT_ONCE):
        position = first + tl.arange(0, _BOUNDS_AT_ONCE)
        most = tl.maximum(most, tl.load(keys_seen + position, position < end, other=0))
    return tl.max(most)


@triton.jit
def _segment_start(cuts: Cuts, segment: tl.tensor, OF_KEYS: tl.constexpr) -> tl.tensor:
    is_inner = (segment > 0) & (segment <= cuts.count)
    if cuts.cu_seqlens is None:
        cut = tl.where(segment == 1, cuts.start, cuts.end if OF_KEYS else cuts.keys)
    else:
        cut = tl.load(cuts.cu_seqlens + segment - 1, is_inner, other=0).to(tl.int32)
    return tl.where(is_inner, cut, tl.where(segment == 0, 0, cuts.keys))


@triton.jit
def _span(cuts: Cuts, segment: tl.tensor, OF_KEYS: tl.constexpr) -> Span:
    begin, end = _segment_start(cuts, segment, OF_KEYS), _segment_start(cuts, segment + 1, OF_KEYS)
    shift = begin
    if not OF_KEYS:
        shift = begin - cuts.q_offset
        begin = tl.minimum(tl.maximum(shift, 0), cuts.queries)
        end = tl.minimum(tl.maximum(end - cuts.q_offset, 0), cuts.queries)
    return Span(shift, begin - shift, end - shift)


@triton.jit
def _first_slot(cuts: Cuts, segment: tl.tensor, L: tl.constexpr) -> tl.tensor:
    span = _span(cuts, segment, L.owns_keys)
    return (span.shift + span.begin) // L.height + L.spare_slots * segment


@triton.jit
def _segment_of(cuts: Cuts, slot: tl.tensor, halvings: tl.tensor, L: tl.constexpr) -> tl.tensor:
    low, high = tl.zeros_like(slot), tl.zeros_like(slot) + cuts.count
    for _ in tl.range(halvings):
        middle = (low + high + 1) // 2
        is_reached = _first_slot(cuts, middle, L) <= slot
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle - 1)
    return low


@triton.jit
def _first_step_from(
    tables: Tables, loop: Loop, column: tl.tensor, halvings: tl.tensor, PARTIAL: tl.constexpr
) -> tl.tensor:
    """A loop's columns ascend."""
    low, high = loop.begin, loop.end
    for _ in tl.range(halvings):
        middle = low + (high - low) // 2
        is_before = (low < high) & (column_at(tables, loop, middle, low < high, PARTIAL) < column)
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return low


@triton.jit
def _write_walk(
    record: tl.tensor,
    source: tl.tensor,
    is_slot: tl.tensor,
    tables: Tables,
    walked: Span,
    halvings: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Copies a walk, keeping to the tiles that `walked` touches. Its full loop keeps those that lie wholly inside."""
    full, partial = find_loop(source + WALK_HEADER_FIELDS, False), find_loop(source + WALK_HEADER_FIELDS, True)
    touched_begin, touched_end = walked.begin // L.width, tl.cdiv(walked.end, L.width)
    inside_begin = tl.cdiv(walked.begin, L.width)
    full_begin = _first_step_from(tables, full, inside_begin, halvings, False)
    full_end = _first_step_from(tables, full, tl.maximum(walked.end // L.width, inside_begin), halvings, False)
    cuts_first = _first_step_from(tables, full, touched_begin, halvings, False) < full_begin
    cuts_last = _first_step_from(tables, full, touched_end, halvings, False) > full_end
    partial_begin = _first_step_from(tables, partial, touched_begin, halvings, True)
    partial_end = _first_step_from(tables, partial, touched_end, halvings, True)

    with_edges = partial_end + cuts_first.to(tl.int32) + cuts_last.to(tl.int32)
    write_fields(record, (tl.load(source), tl.load(source + 1), tl.load(source + 2)), is_slot)
    write_fields(record + WALK_HEADER_FIELDS, _between(full, full_begin, full_end), is_slot)
    write_fields(record + WALK_HEADER_FIELDS + LOOP_FIELDS, _between(partial, partial_begin, with_edges), is_slot)
    write_fields(
        record + WALK_FIELDS,
        (partial_end, tl.where(cuts_first, touched_begin, touched_end - 1), touched_end - 1),
        is_slot,
    )


@triton.jit
def _between(loop: Loop, begin: tl.tensor, end: tl.tensor) -> Loop:
    return Loop(begin, end, loop.first_shift, loop.second_begin, loop.second_shift, loop.third_begin, loop.third_shift)


@triton.jit
def write_fields(record: tl.tensor, fields: tl.tuple, is_slot: tl.tensor) -> None:
    for nth in tl.static_range(len(fields)):
        tl.store(record + nth, fields[nth], is_slot)


@triton.jit
def place_slots(
    bounds: Bounds,
    keys_seen: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    cut_count: tl.tensor,
    longest: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
    halvings: tl.tensor,
    L: tl.constexpr,
) -> Slots:
    programs_per_head = tl.cdiv(slots, SLOTS_PER_PROGRAM)
    batch_and_head = tl.program_id(0) // programs_per_head
    slot = tl.program_id(0) % programs_per_head * SLOTS_PER_PROGRAM + tl.arange(0, SLOTS_PER_PROGRAM)
    batch = batch_and_head // heads
    start, q_offset, is_bad = start_and_offset(bounds, batch, q_offset, queries, keys)
    end = keys
    if keys_seen is not None:
        seen = _most_keys_seen(keys_seen, tl.maximum(q_offset - start, 0), q_offset + queries - start)
        end = tl.minimum(start + seen, keys)
    if bounds.cu_seqlens is None:
        cuts = Cuts(None, tl.where(is_bad, 0, cut_count), start, end, q_offset, queries, keys)
    else:
        cu_seqlens = bounds.cu_seqlens + batch.to(tl.int64) * cut_count
        is_bad = _are_bad(cu_seqlens, cut_count, keys, longest)
        cuts = Cuts(cu_seqlens, tl.where(is_bad, 0, cut_count), start, end, q_offset, queries, keys)

    segment = _segment_of(cuts, slot, halvings, L)
    own, walked = _span(cuts, segment, L.owns_keys), _span(cuts, segment, not L.owns_keys)
    nth_tile = slot - _first_slot(cuts, segment, L)
    first_row, last_row = tl.maximum(own.begin, 0) // L.height, tl.maximum(own.end - 1, 0) // L.height
    is_used = (own.begin < own.end) & (nth_tile <= last_row - first_row)
    # Where rows differ in length, late queries and early keys have the long ones, which should start first.
    row = tl.where(is_used, first_row + nth_tile if L.owns_keys else last_row - nth_tile, 0)
    is_sequence = (segment > 0) & (segment < cut_count)
    has_work = is_used & is_sequence & (walked.begin < walked.end)
    own = Span(own.shift, own.begin, tl.where(is_used, own.end, own.begin))
    walked = Span(walked.shift, tl.where(has_work, walked.begin, 0), tl.where(has_work, walked.end, 0))

    index = batch_and_head.to(tl.int64) * slots + slot
    source = (batch_and_head % heads).to(tl.int64) * rows + tl.where(has_work, row, 0)
    return Slots(index, slot < slots, source, row, tl.where(is_bad, OF_BAD_BOUNDS, WHOLE), own, walked)


@triton.jit(do_not_specialize=SIZES)
def list_sequence_work(
    items: tl.tensor,
    tables: Tables,
    bounds: Bounds,
    keys_seen: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    walks: tl.tensor,
    cut_count: tl.tensor,
    longest: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
    halvings: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Fills `items` [batch, heads, slots] from `tables.items` [heads, rows], which are for the longest sequence."""
    slot = place_slots(bounds, keys_seen, heads, rows, slots, cut_count, longest, queries, keys, q_offset, halvings, L)
    own, walked = slot.own, slot.walked
    source = tables.items + slot.source * (HEADER_FIELDS + walks * WALK_FIELDS)
    record = items + slot.index * (HEADER_FIELDS + SPAN_FIELDS + walks * (WALK_FIELDS + EDGE_FIELDS))
    write_fields(record, (tl.load(source), 0, slot.row, slot.split), slot.exists)
    spans = (own.shift, own.begin, own.end, walked.shift, walked.begin, walked.end)
    write_fields(record + HEADER_FIELDS, spans, slot.exists)
    for nth in tl.range(walks):
        walk = record + HEADER_FIELDS + SPAN_FIELDS + nth * (WALK_FIELDS + EDGE_FIELDS)
        _write_walk(walk, source + HEADER_FIELDS + nth * WALK_FIELDS, slot.exists, tables, walked, halvings, L)
