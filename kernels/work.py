"""How a program finds its work in the tables, and steps through it."""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.by_query import count_listed_steps, find_query, list_of, listed_keys, place_of
from layoutc.kernels.records import Tables
from layoutc.kernels.terms import KEYS
from layoutc.kernels.tiles import Place, Span, Tokens, load_across, tokens_at
from layoutc.schedule import fitting, lookups, portable

HEADER_FIELDS = tl.constexpr(len(portable.HEADER_FIELDS))
WALK_HEADER_FIELDS = tl.constexpr(len(portable.WALK_HEADER_FIELDS))
WALK_FIELDS = tl.constexpr(portable.WALK_FIELDS)
LOOP_FIELDS = tl.constexpr(lookups.LOOP_FIELDS)
LIST_FIELDS = tl.constexpr(len(fitting.LIST_FIELDS))
SEQUENCE_FIELDS = tl.constexpr(len(fitting.SEQUENCE_FIELDS))
UNCUT_FIELDS = tl.constexpr(len(fitting.UNCUT_FIELDS))
# These precede an item's record.
_BATCH, _FIRST_SPLIT, _OWN_SPAN, _WALKED_SPAN = (
    tl.constexpr(fitting.SEQUENCE_FIELDS.index(name) - len(fitting.SEQUENCE_FIELDS))
    for name in ("batch", "first_split", "own_shift", "walk_shift")
)
# The few programs that join splits spend their time waiting for memory.
SPLITS_IN_FLIGHT = tl.constexpr(4)
# For `jit`: new values of these must not build new kernels.
SIZES = (
    "list_start",
    "batches",
    "items",
    "heavy_items",
    "splits",
    "heads",
    "passes",
    "queries",
    "keys",
    "q_offset",
    "length",
    "tiles",
)


class Item(NamedTuple):
    """The tile that a program owns. A `split` of a long row (0 or more) leaves its result in scratch memory."""

    record: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    first_dim: tl.tensor
    split: tl.tensor
    tokens: Tokens


class Loop(NamedTuple):
    """The steps over a row's full tiles, or over its partial ones, and the three runs that they may lie in."""

    begin: tl.tensor
    end: tl.tensor
    first_shift: tl.tensor
    second_begin: tl.tensor
    second_shift: tl.tensor
    third_begin: tl.tensor
    third_shift: tl.tensor


class Edges(NamedTuple):
    """From `first_step` on, the partial loop takes those steps of the `full` one that a sequence's bounds cut."""

    first_step: tl.tensor
    full: Loop
    uncut_begin: tl.tensor
    uncut_end: tl.tensor


class Walk(NamedTuple):
    """One head that an item visits."""

    loops: tl.tensor
    head: tl.tensor
    nth_pass: tl.tensor
    place: Place
    edges: Edges


class Row(NamedTuple):
    """All that a loop needs to find its tiles, and to score and mask them."""

    tables: Tables
    item: Item
    walk: Walk
    q_offset: tl.tensor
    scoring: tl.tuple


@triton.jit
def find_item(
    tables: Tables,
    list_start: tl.tensor,
    batches: tl.tensor,
    items: tl.tensor,
    heavy_items: tl.tensor,
    walks: tl.tensor,
    order_batch_stride: tl.tensor,
    length: tl.tensor,
    V: tl.constexpr,
) -> Item:
    program = tl.program_id(0) // V.slices
    first_dim = 0 if V.slices == 1 else tl.program_id(0) % V.slices * V.slice_dim
    if V.bundle:
        header, batch, query, heads = find_query(tables, program, items, V)
        item = Item(header, batch, query, first_dim, -1, heads)
    else:
        item = _listed_item(
            tables, program, first_dim, list_start, batches, items, heavy_items, walks, order_batch_stride, length, V
        )
    return item


@triton.jit
def _listed_item(
    tables: Tables,
    program: tl.tensor,
    first_dim: tl.tensor,
    list_start: tl.tensor,
    batches: tl.tensor,
    items: tl.tensor,
    heavy_items: tl.tensor,
    walks: tl.tensor,
    order_batch_stride: tl.tensor,
    length: tl.tensor,
    V: tl.constexpr,
) -> Item:
    """The heavy items of all batch rows start first. The rest go batch row by batch row, to share the L2 cache."""
    if V.has_sequences:
        count = tl.load(tables.items + list_start)
        batch, index = program // count, program % count
    elif program < heavy_items * batches:
        batch, index = program % batches, program // batches
    else:
        light, light_items = program - heavy_items * batches, items - heavy_items
        batch, index = light // light_items, heavy_items + light % light_items
    record, batch = find_record(tables.items + list_start, index, batch, _fields_before(walks, V), V)
    head, row, split = tl.load(record), tl.load(record + 2), split_at(record, tl.load(record + 3), V)
    place = find_place(record, tl.load(record + 1), batch, order_batch_stride, length, V, True)
    tokens = tokens_at(tables, place, row * V.height, tl.arange(0, V.height), V, True)
    return Item(record, batch, head, first_dim, split, tokens)


@triton.jit
def is_spare(tables: Tables, list_start: tl.tensor, batches: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The host knows only a bound on the items of sequences."""
    return tl.program_id(0) // V.slices >= tl.load(tables.items + list_start) * batches


@triton.jit
def _fields_before(nth_walk: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return HEADER_FIELDS + nth_walk * (WALK_FIELDS + V.has_sequences * UNCUT_FIELDS)


@triton.jit
def find_record(
    listed: tl.tensor, index: tl.tensor, batch: tl.tensor, fields: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """And its batch row. A list either serves every row, or names the row of each item."""
    if V.has_sequences:
        record = listed + LIST_FIELDS + index.to(tl.int64) * (SEQUENCE_FIELDS + fields) + SEQUENCE_FIELDS
        batch += tl.load(record + _BATCH)
    else:
        record = listed + index.to(tl.int64) * fields
    return record, batch


@triton.jit
def split_at(record: tl.tensor, split: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Each packed document numbers its splits from 0."""
    if V.has_sequences and V.has_splits:
        split = tl.where(split < 0, split, split + tl.load(record + _FIRST_SPLIT))
    return split


@triton.jit
def find_place(
    record: tl.tensor,
    order_start: tl.tensor,
    batch: tl.tensor,
    batch_stride: tl.tensor,
    length: tl.tensor,
    V: tl.constexpr,
    OWN: tl.constexpr,
) -> Place:
    padding_start = batch.to(tl.int64) * batch_stride
    if V.has_sequences:
        at = record + (_OWN_SPAN if OWN else _WALKED_SPAN)
        # Knowing that keys begin at 0 spares the loops registers.
        span = Span(tl.load(at), 0 if V.owns_keys == OWN and not V.has_regions else tl.load(at + 1), tl.load(at + 2))
    else:
        span = Span(0, 0, length)
        # Padding is marked in the keys' orders, so they alone differ between batch rows.
        if V.has_padding and V.owns_keys == OWN:
            order_start += padding_start
    return Place(tl.multiple_of(order_start, 64), padding_start, span)


@triton.jit
def find_walk(item: Item, nth: tl.tensor, order_batch_stride: tl.tensor, length: tl.tensor, V: tl.constexpr) -> Walk:
    if V.bundle:
        bundle = tl.min(item.tokens.index) // V.bundle
        place = place_of(item.record + KEYS, item.batch.to(tl.int64) * order_batch_stride)
        nth_list, no_edges = list_of(item.batch, bundle, V), Edges(0, Loop(0, 0, 0, 0, 0, 0, 0), 0, 0)
        walk = Walk(item.record, bundle // V.bundles_per_kv_head, nth_list, place, no_edges)
    else:
        walk = _listed_walk(item, nth, order_batch_stride, length, V)
    return walk


@triton.jit
def _listed_walk(item: Item, nth: tl.tensor, order_batch_stride: tl.tensor, length: tl.tensor, V: tl.constexpr) -> Walk:
    record = item.record + _fields_before(nth, V)
    place = find_place(item.record, tl.load(record + 1), item.batch, order_batch_stride, length, V, False)
    loops, uncut = record + WALK_HEADER_FIELDS, record + WALK_FIELDS
    if V.has_sequences:
        full = find_loop(loops, False)
        uncut_begin = tl.load(uncut) if V.owns_keys or V.has_regions else full.begin
        edges = Edges(find_loop(loops, True).end, full, uncut_begin, tl.load(uncut + 1))
    else:
        edges = Edges(0, Loop(0, 0, 0, 0, 0, 0, 0), 0, 0)
    return Walk(loops, tl.load(record), tl.load(record + 2), place, edges)


@triton.jit
def steps_of(row: Row, loop: Loop, V: tl.constexpr, PARTIAL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    begin, end, edges = loop.begin, loop.end, row.walk.edges
    if V.bundle:
        begin, end = 0, count_listed_steps(row.tables, row.item.tokens, V)
    elif V.has_sequences and not V.is_term:
        if PARTIAL:
            end += (edges.full.end - edges.full.begin) - (edges.uncut_end - edges.uncut_begin)
        else:
            begin, end = edges.uncut_begin, edges.uncut_end
    return begin, end


@triton.jit
def splits_of(item: Item, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Those that an item combines."""
    parts = find_loop(item.record + HEADER_FIELDS + WALK_HEADER_FIELDS, False)
    return split_at(item.record, parts.begin, V), split_at(item.record, parts.end, V)


@triton.jit
def find_loop(loops: tl.tensor, PARTIAL: tl.constexpr) -> Loop:
    at = loops + PARTIAL * LOOP_FIELDS
    return Loop(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
    )


@triton.jit
def column_at(tables: Tables, loop: Loop, step: tl.tensor, is_listed: tl.tensor, PARTIAL: tl.constexpr) -> tl.tensor:
    """`is_listed` says whether the step has an entry in the lists. None is for a step that must have."""
    if PARTIAL and tables.partial_columns is not None:
        column = tl.load(tables.partial_columns + step, is_listed)
    elif not PARTIAL and tables.full_columns is not None:
        column = tl.load(tables.full_columns + step, is_listed)
    else:
        later_shift = tl.where(step < loop.third_begin, loop.second_shift, loop.third_shift)
        column = step + tl.where(step < loop.second_begin, loop.first_shift, later_shift)
    return column


@triton.jit
def walked_tokens(row: Row, loop: Loop, step: tl.tensor, V: tl.constexpr, PARTIAL: tl.constexpr) -> Tokens:
    if V.bundle:
        tokens = listed_keys(row.tables, row.item.record, row.item.tokens.first_slot, row.walk.place, step, V)
    else:
        tokens = _tile_of_tokens(row, loop, step, V, PARTIAL)
    return tokens


@triton.jit
def _tile_of_tokens(row: Row, loop: Loop, step: tl.tensor, V: tl.constexpr, PARTIAL: tl.constexpr) -> Tokens:
    place = row.walk.place
    if PARTIAL and V.has_sequences and V.has_full and not V.is_term:
        edges = row.walk.edges
        is_listed, cut_step = step < edges.first_step, step - edges.first_step + edges.uncut_end
        if V.owns_keys or V.has_regions:
            cut_step -= tl.where(cut_step < edges.full.end, 0, edges.full.end - edges.full.begin)
        cut_column = column_at(row.tables, edges.full, cut_step, ~is_listed, False)
        column = tl.where(is_listed, column_at(row.tables, loop, step, is_listed, True), cut_column)
    else:
        column = column_at(row.tables, loop, step, None, PARTIAL)
    tokens = tokens_at(row.tables, place, column * V.width, tl.arange(0, V.width), V, False)
    if row.tables.walk_orders is not None:
        slots = row.tables.walk_orders + place.order_start + column * V.width + tl.arange(0, V.width)
        tokens = Tokens(tokens.first_slot, tokens.index, tokens.is_real, load_across(slots[None, :], True))
    return tokens


@triton.jit
def scratch_rows(batch: tl.tensor, split: tl.tensor, splits: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Where a split's rows lie in a [batch, splits, height] scratch tensor."""
    return (batch.to(tl.int64) * splits + split) * V.height + tl.arange(0, V.height)


@triton.jit
def scratch_tile(scratch: tl.tensor, rows: tl.tensor, first_dim: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return scratch + rows[:, None] * (V.slices * V.slice_dim) + (first_dim + tl.arange(0, V.slice_dim))[None, :]


@triton.jit
def head_index(batch: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return batch.to(tl.int64) * heads + head


@triton.jit
def rows_of(item: Item, heads: tl.tensor, queries: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Where an item's queries lie in a [batch, heads, queries] tensor."""
    if V.bundle:
        rows = head_index(item.batch, item.tokens.index, heads) * queries + item.head
    else:
        rows = head_index(item.batch, item.head, heads) * queries + item.tokens.index
    return rows
