"""How a program finds its work in the tables, steps through it and masks its partial tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.records import Tables
from layoutc.kernels.tiles import INTERPRETED, Span, Tokens, load_across, tokens_at
from layoutc.schedule import lookups, portable

HEADER_FIELDS = tl.constexpr(len(portable.HEADER_FIELDS))
WALK_HEADER_FIELDS = tl.constexpr(len(portable.WALK_HEADER_FIELDS))
WALK_FIELDS = tl.constexpr(portable.WALK_FIELDS)
LOOP_FIELDS = tl.constexpr(lookups.LOOP_FIELDS)
SPAN_FIELDS = tl.constexpr(len(portable.SPAN_FIELDS))
EDGE_FIELDS = tl.constexpr(len(portable.EDGE_FIELDS))
WHOLE = tl.constexpr(portable.WHOLE)
OF_BAD_BOUNDS = tl.constexpr(portable.OF_BAD_BOUNDS)
# The few programs that join splits spend their time waiting for memory.
SPLITS_IN_FLIGHT = tl.constexpr(4)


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
    """From `first_step` on, the partial loop takes the full tiles that a sequence's bounds cut."""

    first_step: tl.tensor
    first_column: tl.tensor
    second_column: tl.tensor


class Walk(NamedTuple):
    """One head that an item visits."""

    loops: tl.tensor
    head: tl.tensor
    order_start: tl.tensor
    nth_pass: tl.tensor
    span: Span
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
    batches: tl.tensor,
    items: tl.tensor,
    heavy_items: tl.tensor,
    walks: tl.tensor,
    order_batch_stride: tl.tensor,
    length: tl.tensor,
    V: tl.constexpr,
) -> Item:
    """The heavy items of all batch rows start first. The rest go batch row by batch row, to share the L2 cache."""
    program = tl.program_id(0) // V.slices
    first_dim = 0 if V.slices == 1 else tl.program_id(0) % V.slices * V.slice_dim
    if program < heavy_items * batches:
        batch, index = program % batches, program // batches
    else:
        light, light_items = program - heavy_items * batches, items - heavy_items
        batch, index = light // light_items, heavy_items + light % light_items
    if V.has_sequences:
        index += batch * items
    record = tables.items + index.to(tl.int64) * _fields_before(walks, V)
    head, order_start, row, split = tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)
    order_start = start_of_order(order_start, batch, order_batch_stride, V.owns_keys, V)
    span = _span(record, 0, length, V)
    tokens = tokens_at(tables.own_orders, order_start, row * V.height, tl.arange(0, V.height), span, V)
    return Item(record, batch, head, first_dim, split, tokens)


@triton.jit
def _fields_before(nth_walk: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return HEADER_FIELDS + V.has_sequences * SPAN_FIELDS + nth_walk * (WALK_FIELDS + V.has_sequences * EDGE_FIELDS)


@triton.jit
def _span(record: tl.tensor, nth: tl.constexpr, length: tl.tensor, V: tl.constexpr) -> Span:
    at = record + HEADER_FIELDS + 3 * nth
    return Span(tl.load(at), tl.load(at + 1), tl.load(at + 2)) if V.has_sequences else Span(0, 0, length)


@triton.jit
def find_walk(item: Item, nth: tl.tensor, order_batch_stride: tl.tensor, length: tl.tensor, V: tl.constexpr) -> Walk:
    record = item.record + _fields_before(nth, V)
    order_start = start_of_order(tl.load(record + 1), item.batch, order_batch_stride, not V.owns_keys, V)
    at = record + WALK_FIELDS
    edges = Edges(tl.load(at), tl.load(at + 1), tl.load(at + 2)) if V.has_sequences else Edges(0, 0, 0)
    span = _span(item.record, 1, length, V)
    return Walk(record + WALK_HEADER_FIELDS, tl.load(record), order_start, tl.load(record + 2), span, edges)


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
def start_of_order(
    start: tl.tensor, batch: tl.tensor, batch_stride: tl.tensor, OF_KEYS: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Padding is marked in the keys' orders, so they alone differ between batch rows."""
    if V.has_padding and OF_KEYS:
        start += batch.to(tl.int64) * batch_stride
    return start if V.has_sequences else tl.multiple_of(start, 64)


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
    if PARTIAL and V.has_sequences:
        edges = row.walk.edges
        edge_column = tl.where(step == edges.first_step, edges.first_column, edges.second_column)
        is_listed = step < edges.first_step
        column = tl.where(is_listed, column_at(row.tables, loop, step, is_listed, True), edge_column)
    else:
        column = column_at(row.tables, loop, step, None, PARTIAL)
    first_slot = column * V.width
    tokens = tokens_at(
        row.tables.walk_orders, row.walk.order_start, first_slot, tl.arange(0, V.width), row.walk.span, V
    )
    if row.tables.walk_orders is not None and not V.has_sequences:
        slots = row.tables.walk_orders + row.walk.order_start + first_slot + tl.arange(0, V.width)
        tokens = Tokens(first_slot, tokens.index, tokens.is_real, load_across(slots[None, :], True))
    return tokens


@triton.jit
def is_real_across(row: Row, walked: Tokens, V: tl.constexpr) -> tl.tensor:
    """`walked.is_real` as [1, width], from the positions, which already lie across the tile."""
    is_real = walked.is_real if V.has_sequences else walked.position.to(tl.uint32) < row.walk.span.end.to(tl.uint32)
    return is_real[None, :]


@triton.jit
def mask_tile(
    tile: tl.tensor,
    blocked_value: tl.constexpr,
    row: Row,
    step: tl.tensor,
    walked: Tokens,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Replaces the forbidden pairs of a partial [own, walked] tile."""
    if FORMULA is not None:
        down, across = row.item.tokens.position[:, None], walked.position[None, :]
        allowed = FORMULA(across + row.q_offset, down) if V.owns_keys else FORMULA(down + row.q_offset, across)
        tile = tl.where(allowed & is_real_across(row, walked, V), tile, blocked_value)
    else:
        if V.has_sequences:
            # Mask 0 is the full one.
            mask = tl.load(row.tables.mask_ids + step, step < row.walk.edges.first_step, other=0).to(tl.int64)
            tile = tl.where(walked.is_real[None, :], tile, blocked_value)
        else:
            mask = tl.load(row.tables.mask_ids + step).to(tl.int64)
        words = row.tables.masks + mask * (V.height * ((V.width + 31) // 32)) + tl.arange(0, V.height)
        column = tl.arange(0, V.width)[None, :]
        word = tl.load(words)[:, None]
        if V.width > 32:
            word = tl.where(column < 32, word, tl.load(words + V.height)[:, None])
        tile = where_bit_set(word, column, tile, blocked_value)
    return tile


@triton.jit
def where_bit_set(word: tl.tensor, column: tl.tensor, tile: tl.tensor, otherwise: tl.constexpr) -> tl.tensor:
    """Keeps the elements whose `word` has bit `column` % 32 set."""
    # In a tensor core's layout only bits 1 and 2 of a column depend on the thread. Shifting by those first leaves
    # constant bit tests, which the GPU makes several at a time.
    bits = (word >> (column & 6)) & (1 << (column & 25))
    if INTERPRETED:
        tile = tl.where(bits != 0, tile, otherwise)
    else:
        # Given `tl.where`, LLVM packs the tests into a vector and unpacks them again, at twice the mask's cost.
        select: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $1, 0; selp.f32 $0, $2, $3, p; }"
        operands = [bits, tile, tl.cast(otherwise, tl.float32)]
        tile = tl.inline_asm_elementwise(select, "=f,r,f,f", operands, tl.float32, is_pure=True, pack=1)
    return tile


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
