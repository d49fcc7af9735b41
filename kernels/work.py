"""How a program finds its work in the tables, steps through it and masks its partial tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.backends import lookups, schedule
from layoutc.kernels.records import Tables
from layoutc.kernels.tiles import INTERPRETED, Tokens, tokens_at

_HEADER_FIELDS = tl.constexpr(len(schedule.HEADER_FIELDS))
_WALK_HEADER_FIELDS = tl.constexpr(len(schedule.WALK_HEADER_FIELDS))
_WALK_FIELDS = tl.constexpr(schedule.WALK_FIELDS)
_LOOP_FIELDS = tl.constexpr(lookups.LOOP_FIELDS)


class Item(NamedTuple):
    """The tile that a program owns. A `piece` of a long row (0 or more) leaves its result in scratch memory."""

    record: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    first_dim: tl.tensor
    piece: tl.tensor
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


class Walk(NamedTuple):
    """One head that an item visits."""

    loops: tl.tensor
    head: tl.tensor
    order_start: tl.tensor
    nth_pass: tl.tensor
    length: tl.tensor


class Row(NamedTuple):
    """All that a loop needs to find its tiles and to mask them."""

    tables: Tables
    item: Item
    walk: Walk
    q_offset: tl.tensor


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
    record = tables.items + index.to(tl.int64) * (_HEADER_FIELDS + walks * _WALK_FIELDS)
    head, order_start, row, piece = tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)
    order_start = _order_start(order_start, batch, order_batch_stride, V)
    tokens = tokens_at(tables.own_orders, order_start, row * V.height, length, V.height)
    return Item(record, batch, head, first_dim, piece, tokens)


@triton.jit
def find_walk(item: Item, nth: tl.tensor, order_batch_stride: tl.tensor, length: tl.tensor, V: tl.constexpr) -> Walk:
    record = item.record + _HEADER_FIELDS + nth * _WALK_FIELDS
    order_start = _order_start(tl.load(record + 1), item.batch, order_batch_stride, V)
    return Walk(record + _WALK_HEADER_FIELDS, tl.load(record), order_start, tl.load(record + 2), length)


@triton.jit
def find_loop(walk: Walk, PARTIAL: tl.constexpr) -> Loop:
    at = walk.loops + PARTIAL * _LOOP_FIELDS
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
def _order_start(start: tl.tensor, batch: tl.tensor, batch_stride: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.has_padding:
        start += batch.to(tl.int64) * batch_stride
    return tl.multiple_of(start, 64)


@triton.jit
def walked_tokens(row: Row, loop: Loop, step: tl.tensor, V: tl.constexpr, PARTIAL: tl.constexpr) -> Tokens:
    if PARTIAL and row.tables.partial_columns is not None:
        column = tl.load(row.tables.partial_columns + step)
    elif not PARTIAL and row.tables.full_columns is not None:
        column = tl.load(row.tables.full_columns + step)
    else:
        later_shift = tl.where(step < loop.third_begin, loop.second_shift, loop.third_shift)
        column = step + tl.where(step < loop.second_begin, loop.first_shift, later_shift)
    return tokens_at(row.tables.walk_orders, row.walk.order_start, column * V.width, row.walk.length, V.width)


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
        down, across = row.item.tokens.index[:, None], walked.index[None, :]
        allowed = FORMULA(across + row.q_offset, down) if V.owns_keys else FORMULA(down + row.q_offset, across)
        tile = tl.where(allowed & walked.is_real[None, :], tile, blocked_value)
    else:
        mask = tl.load(row.tables.mask_ids + step).to(tl.int64)
        words = row.tables.masks + mask * (V.height * ((V.width + 31) // 32)) + tl.arange(0, V.height)
        column = tl.arange(0, V.width)[None, :]
        word = tl.load(words)[:, None]
        if V.width > 32:
            word = tl.where(column < 32, word, tl.load(words + V.height)[:, None])
        # In a tensor core's layout only bits 1 and 2 of a column depend on the thread. Shifting by those first
        # leaves constant bit tests, which the GPU makes several at a time.
        tile = _where_nonzero((word >> (column & 6)) & (1 << (column & 25)), tile, blocked_value)
    return tile


@triton.jit
def _where_nonzero(bits: tl.tensor, tile: tl.tensor, otherwise: tl.constexpr) -> tl.tensor:
    """Given `tl.where`, LLVM packs the tests into a vector and unpacks them again, at twice the mask's cost."""
    if INTERPRETED:
        tile = tl.where(bits != 0, tile, otherwise)
    else:
        select: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $1, 0; selp.f32 $0, $2, $3, p; }"
        operands = [bits, tile, tl.full(tile.shape, otherwise, tl.float32)]
        tile = tl.inline_asm_elementwise(select, "=f,r,f,f", operands, tl.float32, is_pure=True, pack=1)
    return tile


@triton.jit
def scratch_rows(batch: tl.tensor, piece: tl.tensor, pieces: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Where a piece's rows lie in a [batch, pieces, height] scratch tensor."""
    return (batch.to(tl.int64) * pieces + piece) * V.height + tl.arange(0, V.height)


@triton.jit
def scratch_tile(scratch: tl.tensor, rows: tl.tensor, first_dim: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return scratch + rows[:, None] * (V.slices * V.slice_dim) + (first_dim + tl.arange(0, V.slice_dim))[None, :]


@triton.jit
def head_index(batch: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return batch.to(tl.int64) * heads + head
