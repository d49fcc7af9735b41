"""Softmax over the rows of a packed tensor, and its gradient.

A program owns `height` lines of one row of blocks, as [height, blocks, block] tiles.
It keeps the first `held` blocks in registers, so most rows are read once. The rest of a longer row is read twice.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.records import Strided
from layoutc.kernels.staged.products import addresses
from layoutc.kernels.tiles import narrow

_MINUS_INFINITY = tl.constexpr(float("-inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)
_ROW_FIELDS = tl.constexpr(4)


class RowTables(NamedTuple):
    """`rows` is that of `block_tiles.SoftmaxRows`, and `columns` gives each slot's. For the masks see `Blocks`."""

    rows: tl.tensor
    columns: tl.tensor
    mask_ids: tl.tensor
    masks: tl.tensor


class SoftmaxVariant(NamedTuple):
    block: tl.constexpr
    height: tl.constexpr
    held: tl.constexpr
    streamed: tl.constexpr
    # Bit n is set if the zeros of term n forbid pairs. Otherwise that term is added.
    forbids: tl.constexpr
    # Wider than the inputs, since a sum's rounding error is in every result of its line.
    sum_dtype: tl.constexpr


class Strip(NamedTuple):
    """What a program owns: some lines, counted within a block, of the slots from `begin` to `end`."""

    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    lines: tl.tensor
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def _find_strip(tables: RowTables, rows: tl.tensor, V: tl.constexpr) -> Strip:
    strips: tl.constexpr = V.block // V.height
    program = tl.program_id(0) // strips
    lines = tl.program_id(0) % strips * V.height + tl.arange(0, V.height)[:, None, None]
    at = tables.rows + (program % rows).to(tl.int64) * _ROW_FIELDS
    return Strip(program // rows, tl.load(at), tl.load(at + 1), lines, tl.load(at + 2), tl.load(at + 3))


@triton.jit
def _slots(first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, COUNT)[None, :, None]


@triton.jit
def _load(packed: Strided, strip: Strip, slots: tl.tensor, V: tl.constexpr) -> tl.tensor:
    at = addresses(packed, strip.batch, slots, strip.lines, tl.arange(0, V.block)[None, None, :])
    return tl.load(at, slots < strip.end, other=0.0).to(tl.float32)


@triton.jit
def _store(packed: Strided, strip: Strip, slots: tl.tensor, tile: tl.tensor, V: tl.constexpr) -> None:
    at = addresses(packed, strip.batch, slots, strip.lines, tl.arange(0, V.block)[None, None, :])
    tl.store(at, narrow(tile, packed.pointer.dtype.element_ty), slots < strip.end)


@triton.jit
def _per_query(tensor: Strided, strip: Strip, query_count: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where the strip's lines are in a [batch, heads, queries, 1] tensor, and which of them exist."""
    queries = strip.row * V.block + strip.lines
    return addresses(tensor, strip.batch, strip.head, queries, tl.zeros_like(queries)), queries < query_count


@triton.jit
def _line_max(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile, 2), 1)


@triton.jit
def _line_sum(tile: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.sum(tile.to(V.sum_dtype), 2), 1)


@triton.jit
def _weights(scores: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(scores - peak), and 0 where both are -inf. Subtracting first keeps the lowest float32 from overflowing."""
    return tl.exp2((scores - tl.where(peak == _MINUS_INFINITY, 0.0, peak)) * _LOG2_E)


@triton.jit
def _normalised(weights: tl.tensor, total: tl.tensor, out: Strided) -> tl.tensor:
    """Multiplying by the reciprocal is cheaper, and its second rounding shows only in float32."""
    total = tl.where(total == 0, 1.0, total.to(tl.float32))[:, None, None]
    return tl.div_rn(weights, total) if out.pointer.dtype.element_ty == tl.float32 else weights * (1.0 / total)


@triton.jit
def _scores(
    x: Strided,
    terms: tl.tuple,
    tables: RowTables,
    strip: Strip,
    slots: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    scores = _load(x, strip, slots, V) * scale
    within, is_stored = tl.arange(0, V.block)[None, None, :], slots < strip.end
    is_allowed = is_stored
    for nth in tl.static_range(len(terms)):
        queries = strip.row * V.block + strip.lines
        keys = tl.load(tables.columns + slots, is_stored, other=0) * V.block + within
        is_inside = is_stored & (queries < query_count) & (keys < key_count)
        at = addresses(terms[nth], strip.batch, strip.head, queries, keys)
        term = tl.load(at, is_inside, other=0).to(tl.float32)
        if V.forbids >> nth & 1:
            is_allowed = is_allowed & (term != 0)
        else:
            scores += term
    if tables.masks is not None:
        mask = tl.load(tables.mask_ids + slots, is_stored, other=0).to(tl.int64)
        is_allowed = is_allowed & (tl.load(tables.masks + (mask * V.block + strip.lines) * V.block + within) != 0)
    return tl.where(is_allowed, scores, _MINUS_INFINITY)


@triton.jit(do_not_specialize=["rows"])
def softmax_forward(
    x: Strided,
    terms: tl.tuple,
    out: Strided,
    lse: Strided,
    tables: RowTables,
    rows: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> None:
    strip = _find_strip(tables, rows, V)
    held_slots = _slots(strip.begin, V.held)
    held = _scores(x, terms, tables, strip, held_slots, query_count, key_count, scale, V)
    peak, total = _line_max(held), tl.zeros([V.height], V.sum_dtype)
    for first in tl.range(strip.begin + V.held, strip.end, V.streamed):
        scores = _scores(x, terms, tables, strip, _slots(first, V.streamed), query_count, key_count, scale, V)
        new_peak = tl.maximum(peak, _line_max(scores))
        total = total * _weights(peak, new_peak) + _line_sum(_weights(scores, new_peak[:, None, None]), V)
        peak = new_peak
    weights = _weights(held, peak[:, None, None])
    total += _line_sum(weights, V)
    if lse is not None:
        at, exists = _per_query(lse, strip, query_count, V)
        tl.store(at, (peak + tl.log(tl.where(total == 0, 1.0, total))).to(tl.float32)[:, None, None], exists)
    _store(out, strip, held_slots, _normalised(weights, total, out), V)
    for first in tl.range(strip.begin + V.held, strip.end, V.streamed):
        slots = _slots(first, V.streamed)
        scores = _scores(x, terms, tables, strip, slots, query_count, key_count, scale, V)
        _store(out, strip, slots, _normalised(_weights(scores, peak[:, None, None]), total, out), V)


@triton.jit
def _weights_and_gradient(
    y: Strided, d_y: Strided, strip: Strip, slots: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What comes back for a forbidden pair may be NaN, from a padded token, and must not count."""
    weights = _load(y, strip, slots, V)
    return weights, tl.where(weights == 0, 0.0, _load(d_y, strip, slots, V))


@triton.jit(do_not_specialize=["rows"])
def softmax_backward(
    y: Strided,
    d_y: Strided,
    d_lse: Strided,
    out: Strided,
    tables: RowTables,
    rows: tl.tensor,
    query_count: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> None:
    strip = _find_strip(tables, rows, V)
    held_slots = _slots(strip.begin, V.held)
    held, d_held = _weights_and_gradient(y, d_y, strip, held_slots, V)
    delta = _line_sum(held * d_held, V)
    for first in tl.range(strip.begin + V.held, strip.end, V.streamed):
        weights, d_weights = _weights_and_gradient(y, d_y, strip, _slots(first, V.streamed), V)
        delta += _line_sum(weights * d_weights, V)
    line_delta = delta.to(tl.float32)[:, None, None]
    if d_lse is not None:
        at, exists = _per_query(d_lse, strip, query_count, V)
        line_delta -= tl.load(at, exists, other=0.0)
    _store(out, strip, held_slots, held * (d_held - line_delta) * scale, V)
    for first in tl.range(strip.begin + V.held, strip.end, V.streamed):
        slots = _slots(first, V.streamed)
        weights, d_weights = _weights_and_gradient(y, d_y, strip, slots, V)
        _store(out, strip, slots, weights * (d_weights - line_delta) * scale, V)
