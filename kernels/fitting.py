"""Lists the work of a call's sequences from templates, on the device. `schedule.fitting` documents the tables.

One launch makes the lists of all the launches that follow. In each, a sequence has a range of *candidates*, with room
for the items of its size class. Those that hold a token are written in order and without gaps, so a program must know
how many the programs before it keep. Where the host knows the sequence it counts them itself. Otherwise a first launch
does.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc import limits
from layoutc.compiler import table
from layoutc.kernels.bounds import start_and_offset
from layoutc.kernels.records import Bounds, Tables
from layoutc.kernels.tiles import Span
from layoutc.kernels.work import LIST_FIELDS, SEQUENCE_FIELDS, UNCUT_FIELDS, column_at, find_loop
from layoutc.schedule import fitting, hopper
from layoutc.schedule.templates import Directory

CANDIDATES_PER_PROGRAM = tl.constexpr(64)
_AT_ONCE = tl.constexpr(1024)
_TILE = tl.constexpr(table.TILE)
_UNIT = tl.constexpr(fitting.UNIT)
_DOUBLINGS = tl.constexpr((limits.MAX_TOKENS // table.TILE).bit_length() - 1)
_DIRECTORY_FIELDS = tl.constexpr(len(Directory._fields))
_FIRST_ROW = tl.constexpr(fitting.FIRST_ROW)
_FIRST_LOOP = tl.constexpr(fitting.FIRST_LOOP)
_NO_ROW = tl.constexpr(hopper.NO_ROW)


class Sequence(NamedTuple):
    """That of each candidate, and which of its class's items the candidate stands for."""

    nth_item: tl.tensor
    length: tl.tensor
    first_unit: tl.tensor
    queries: Span
    keys: Span


@triton.jit
def _read_directory(at: tl.tensor) -> Directory:
    # Triton's comprehensions take no range.
    return Directory(
        *[tl.load(at + nth) for nth in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20)]
    )


@triton.jit
def _document_of(
    cu_seqlens: tl.tensor, documents: tl.tensor, candidate: tl.tensor, per_unit: tl.tensor, halvings: tl.tensor
) -> Sequence:
    low = tl.zeros_like(candidate)
    high = low + documents
    for _ in tl.range(halvings):
        middle = (low + high + 1) // 2
        is_reached = tl.load(cu_seqlens + middle) // _UNIT + middle <= candidate // per_unit
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, tl.maximum(middle - 1, 0))
    begin = tl.load(cu_seqlens + low).to(tl.int32)
    length = tl.load(cu_seqlens + tl.minimum(low + 1, documents)).to(tl.int32) - begin
    first_unit, span = begin // _UNIT + low, Span(begin, tl.zeros_like(begin), length)
    return Sequence(candidate - first_unit * per_unit, length, first_unit, span, span)


@triton.jit
def _row_of(
    start: tl.tensor, end: tl.tensor, q_offset: tl.tensor, queries: tl.tensor, candidate: tl.tensor
) -> Sequence:
    zero = tl.zeros_like(candidate)
    start = zero + start
    own = Span(start - q_offset, tl.maximum(q_offset - start, 0), q_offset + queries - start)
    return Sequence(candidate, tl.maximum(end - start, own.end), zero, own, Span(start, zero, end - start))


@triton.jit
def _in_segment(span: Span, length: tl.tensor, block: tl.tensor, begin: tl.tensor, end: tl.tensor) -> Span:
    blocks = tl.cdiv(length, block)
    begin, end = tl.maximum(blocks + begin, 0) * block, tl.maximum(blocks + end, 0) * block
    return Span(span.shift, tl.maximum(span.begin, begin), tl.minimum(span.end, end))


@triton.jit
def _either(is_first: tl.tensor, first: Span, second: Span) -> Span:
    shift, begin = tl.where(is_first, first.shift, second.shift), tl.where(is_first, first.begin, second.begin)
    return Span(shift, begin, tl.where(is_first, first.end, second.end))


@triton.jit
def _size_class(length: tl.tensor, classes: tl.tensor) -> tl.tensor:
    """A template has every class up to its largest, or that one alone."""
    doublings = tl.zeros_like(length)
    for nth in tl.static_range(_DOUBLINGS):
        doublings += (length > (_TILE << nth)).to(tl.int32)
    return tl.minimum(doublings, classes - 1)


@triton.jit
def _overlaps(extent: tl.tensor, exists: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    return exists & (tl.load(extent, exists) < end) & (tl.load(extent + 1, exists) >= begin) & (begin < end)


@triton.jit
def _count_overlaps(hulls: tl.tensor, items: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    total = tl.zeros([_AT_ONCE], tl.int32)
    for first in tl.range(0, items, _AT_ONCE):
        nth = first + tl.arange(0, _AT_ONCE)
        total += _overlaps(hulls + 2 * nth, nth < items, begin, end).to(tl.int32)
    return tl.sum(total)


@triton.jit
def add_up(counts: tl.tensor, programs: tl.tensor, STRIDE: tl.constexpr = 1) -> tl.tensor:
    total = tl.zeros([_AT_ONCE], tl.int32)
    for first in tl.range(0, programs, _AT_ONCE):
        nth = first + tl.arange(0, _AT_ONCE)
        total += tl.load(counts + nth * STRIDE, nth < programs, other=0)
    return tl.sum(total)


@triton.jit
def store_fields(record: tl.tensor, fields: tl.tuple, is_kept: tl.tensor) -> None:
    for nth in tl.static_range(len(fields)):
        tl.store(record + nth, fields[nth], is_kept)


@triton.jit
def _copy(record: tl.tensor, item: tl.tensor, is_kept: tl.tensor, of: Directory) -> None:
    """Leaves room for UNCUT_FIELDS after each walk."""
    header_fields = 2 * of.rows + _FIRST_ROW
    fields = header_fields + of.walks * of.walk_fields
    for first in tl.range(0, fields, 8):
        field = first + tl.arange(0, 8)[None, :]
        exists, walk = is_kept[:, None] & (field < fields), tl.maximum(field - header_fields, 0) // of.walk_fields
        tl.store(record[:, None] + field + walk * UNCUT_FIELDS, tl.load(item[:, None] + field, exists), exists)


@triton.jit
def _find_steps(templates: tl.tensor, of: Directory, walk: tl.tensor, walked: Span) -> tl.tensor:
    """[candidates, loop, bound of the span, 2]: the first step that reaches the bound, and the first to begin there."""
    lane = tl.arange(0, 8)[None, :]
    is_second, of_highest = (lane >= 4) & (of.loops > 1), 1 - lane % 2
    position = tl.where(lane % 4 < 2, walked.begin[:, None], walked.end[:, None])
    loop = find_loop(walk[:, None] + _FIRST_LOOP + tl.where(is_second, of.loop_fields, 0), False)
    reaches = templates + tl.where(is_second, of.second_reaches, of.first_reaches) + of_highest
    low, high, width = loop.begin, loop.end, of.inline_width
    for _ in tl.range(of.halvings):
        middle = low + (high - low) // 2
        inline = column_at(Tables(None, None, None), loop, middle, None, False) * width + of_highest * (width - 1)
        reach = tl.load(reaches + 2 * middle, (low < high) & (width == 0), other=inline)
        is_before = (low < high) & (reach < position)
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return low.reshape(CANDIDATES_PER_PROGRAM, 2, 2, 2)


@triton.jit
def _clip_walk(
    record: tl.tensor, walk: tl.tensor, is_kept: tl.tensor, templates: tl.tensor, of: Directory, walked: Span
) -> None:
    reaching, beginning = tl.split(_find_steps(templates, of, walk, walked))
    begins, uncut_ends = tl.split(reaching)
    uncut_begins, ends = tl.split(beginning)
    begin, second_begin = tl.split(begins)
    end, second_end = tl.split(tl.where((walked.begin < walked.end)[:, None], ends, begins))
    store_fields(record + _FIRST_LOOP, (begin, end), is_kept)
    store_fields(record + _FIRST_LOOP + of.loop_fields, (second_begin, second_end), is_kept & (of.loops > 1))
    uncut_begin = tl.minimum(tl.split(uncut_begins)[0], end)
    store_fields(record + of.walk_fields, (uncut_begin, tl.maximum(tl.split(uncut_ends)[0], uncut_begin)), is_kept)


@triton.jit(
    do_not_specialize=[
        *("is_counting", "classes", "programs_per_list", "programs_per_row", "first_list", "list_stride"),
        *("cut_count", "cut_halvings", "queries", "keys", "q_offset"),
    ]
)
def fit_items(
    lists: tl.tensor,
    templates: tl.tensor,
    directories: tl.tensor,
    bounds: Bounds,
    ends: tl.tensor,
    is_counting: tl.tensor,
    classes: tl.tensor,
    programs_per_list: tl.tensor,
    programs_per_row: tl.tensor,
    first_list: tl.tensor,
    list_stride: tl.tensor,
    cut_count: tl.tensor,
    cut_halvings: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
) -> None:
    """`lists` begins with each program's count.

    `ends` is what `clear_slack` found, or None where the host knows the one sequence that every batch row has.
    """
    nth_list, program = tl.program_id(0) // programs_per_list, tl.program_id(0) % programs_per_list
    of, batch = _read_directory(directories + nth_list * _DIRECTORY_FIELDS), program // programs_per_row
    candidate = program % programs_per_row * CANDIDATES_PER_PROGRAM + tl.arange(0, CANDIDATES_PER_PROGRAM)
    end = keys if ends is None else tl.load(ends + batch)
    if bounds.cu_seqlens is None:
        start = 0
        if ends is not None:
            start, q_offset, _ = start_and_offset(bounds, batch, q_offset, queries, keys)
        sequence = _row_of(start, end, q_offset, queries, candidate)
    else:
        cu_seqlens = bounds.cu_seqlens + batch.to(tl.int64) * cut_count
        sequence = _document_of(cu_seqlens, cut_count - 1, candidate, of.per_unit, cut_halvings)
    query_span = _in_segment(sequence.queries, sequence.length, of.block, of.queries_begin, of.queries_end)
    key_span = _in_segment(sequence.keys, sequence.length, of.block, of.keys_begin, of.keys_end)
    own, walked = _either(of.owns_keys != 0, key_span, query_span), _either(of.owns_keys != 0, query_span, key_span)

    first_items = templates + of.first_items + _size_class(sequence.length, classes)
    index = tl.load(first_items) + sequence.nth_item
    is_item = (index < tl.load(first_items + 1)) & (end >= 0)
    is_kept = _overlaps(templates + of.hulls + 2 * index, is_item, own.begin, own.end)
    index, kept = tl.where(is_kept, index, 0), is_kept.to(tl.int32)
    count = tl.sum(kept)
    if is_counting != 0:
        tl.store(lists + tl.program_id(0), count)
    elif (count > 0) | (program == programs_per_list - 1):
        if ends is None:
            earlier = tl.minimum(program * CANDIDATES_PER_PROGRAM, tl.load(templates + of.first_items + 1))
            before = _count_overlaps(templates + of.hulls, earlier, tl.max(own.begin), tl.max(own.end))
        else:
            before = add_up(lists + nth_list * programs_per_list, program)
        listed = lists + first_list + nth_list.to(tl.int64) * list_stride
        lane = tl.arange(0, LIST_FIELDS)
        tl.store(listed + lane, tl.where(lane == 0, before + count, 0), program == programs_per_list - 1)

        header_fields, walks = 2 * of.rows + _FIRST_ROW, of.walks
        item = templates + of.items + index * (header_fields + walks * of.walk_fields)
        fields = header_fields + SEQUENCE_FIELDS + walks * (of.walk_fields + UNCUT_FIELDS)
        record = listed + LIST_FIELDS + (before + tl.cumsum(kept, 0) - kept).to(tl.int64) * fields
        first_split = (sequence.first_unit.to(tl.int64) * of.splits_per_unit >> 16).to(tl.int32)
        store_fields(record, (batch, first_split, own.shift, own.begin, own.end), is_kept)
        store_fields(record + 5, (walked.shift, walked.begin, walked.end), is_kept)
        record += SEQUENCE_FIELDS
        _copy(record, item, is_kept, of)
        tl.debug_barrier()  # What follows replaces fields that other threads have copied.
        for row in tl.range(of.rows):
            has_tokens = _overlaps(templates + of.extents + 2 * (index * of.rows + row), is_kept, own.begin, own.end)
            tl.store(record + _FIRST_ROW + 2 * row, _NO_ROW, is_kept & ~has_tokens)
        for walk in tl.range(tl.where(of.loops > 0, walks, 0)):
            at = header_fields + walk * of.walk_fields
            _clip_walk(record + at + walk * UNCUT_FIELDS, item + at, is_kept, templates, of, walked)
