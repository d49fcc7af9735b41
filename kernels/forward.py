"""Fused attention, forward. A program owns a tile of queries and walks over its key tiles with an online softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.records import Strided, Tables
from layoutc.kernels.tiles import (
    Head,
    Source,
    Tokens,
    head_of,
    load_tile,
    load_walked_tile,
    matmul,
    narrow,
    pair_products,
    store_tile,
)
from layoutc.kernels.work import (
    Item,
    Row,
    find_item,
    find_loop,
    find_walk,
    head_index,
    mask_tile,
    scratch_rows,
    scratch_tile,
    walked_tokens,
)

# The peak of a row that has met no allowed key. It is finite, so -inf scores minus it stay -inf and never give NaN.
_NO_PEAK = tl.constexpr(-3.0e38)
_MINUS_INFINITY = tl.constexpr(float("-inf"))


class Softmax(NamedTuple):
    """With scores s in base-2 units: peak = max s, total = sum 2^(s - peak), weighted = sum 2^(s - peak) v."""

    weighted: tl.tensor
    peak: tl.tensor
    total: tl.tensor


@triton.jit
def _resumed(out: tl.tensor, lse: tl.tensor) -> Softmax:
    """A finished result as a state that more keys can be added to."""
    return Softmax(out.to(tl.float32), tl.maximum(lse, _NO_PEAK), tl.where(lse == _MINUS_INFINITY, 0.0, 1.0))


@triton.jit
def _finished(state: Softmax) -> tuple[tl.tensor, tl.tensor]:
    is_empty = state.total == 0
    total = tl.where(is_empty, 1.0, state.total)
    return state.weighted * (1.0 / total)[:, None], tl.where(is_empty, _MINUS_INFINITY, state.peak + tl.log2(total))


@triton.jit
def _initial(out: Head, earlier_lse: tl.tensor, item: Item, resumes: tl.tensor, V: tl.constexpr) -> Softmax:
    if V.continues:
        queries = Tokens(item.tokens.first_slot, item.tokens.index, item.tokens.is_real & resumes)
        lse = tl.load(earlier_lse + queries.index, queries.is_real, other=_MINUS_INFINITY)
        state = _resumed(load_tile(out, queries, item.first_dim, V), lse)
    else:
        weighted = tl.zeros([V.height, V.slice_dim], tl.float32)
        state = Softmax(weighted, tl.full([V.height], _NO_PEAK, tl.float32), tl.zeros([V.height], tl.float32))
    return state


@triton.jit
def _store(out: Head, lse: tl.tensor, item: Item, out_tile: tl.tensor, lse_tile: tl.tensor, V: tl.constexpr) -> None:
    if V.continues:
        tl.debug_barrier()  # Every warp must have read the earlier result before any replaces it.
    store_tile(out, item.tokens, item.first_dim, out_tile, V)
    tl.store(lse + item.tokens.index, lse_tile, item.tokens.is_real)


@triton.jit
def _attend(
    state: Softmax,
    q_tile: tl.tensor,
    q: Head,
    k: Source,
    v: Source,
    row: Row,
    score_scale: tl.tensor,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> Softmax:
    all_real: tl.constexpr = not (PARTIAL or V.has_padding)
    weighted, peak, total = state
    # A positive scale commutes with the maximum, and then folds into the exponent's multiply-add.
    late_scale = score_scale if V.scale_is_positive else 1.0
    item, loop = row.item, find_loop(row.walk, PARTIAL)
    for step in tl.range(loop.begin, loop.end, num_stages=V.partial_stages if PARTIAL else V.full_stages):
        keys = walked_tokens(row, loop, step, V, PARTIAL)
        k_tile = load_walked_tile(k, keys, item.first_dim, V, all_real)
        scores = pair_products(q_tile, q, item.tokens, k_tile, k.head, keys, V)
        if not V.scale_is_positive:
            scores *= score_scale
        if PARTIAL:
            scores = mask_tile(scores, _MINUS_INFINITY, row, step, keys, FORMULA, V)
        if V.has_padding:
            scores = tl.where(keys.is_real[None, :], scores, _MINUS_INFINITY)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * late_scale)
        weights = tl.exp2(scores * late_scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        v_tile = load_walked_tile(v, keys, item.first_dim, V, all_real)
        weighted = matmul(narrow(weights, v_tile.dtype), v_tile, weighted * decay[:, None], V)
        peak = new_peak
    return Softmax(weighted, peak, total)


@triton.jit(do_not_specialize=["batches", "items", "heavy_items", "pieces", "heads", "queries", "keys", "q_offset"])
def attention_forward(
    q: Strided,
    k: Strided,
    v: Strided,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    out: Strided,
    lse: tl.tensor,
    earlier_lse: tl.tensor,
    piece_out: tl.tensor,
    piece_lse: tl.tensor,
    tables: Tables,
    batches: tl.tensor,
    items: tl.tensor,
    heavy_items: tl.tensor,
    pieces: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
    order_batch_stride: tl.tensor,
    score_scale: tl.tensor,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
) -> None:
    item = find_item(tables, batches, items, heavy_items, 1, 0, queries, V)
    walk = find_walk(item, 0, order_batch_stride, keys, V)
    row = Row(tables, item, walk, q_offset)
    q_head = head_of(q, item.batch, item.head, V)
    out_head = head_of(out, item.batch, item.head, V)
    k_source = Source(head_of(k, item.batch, walk.head, V), k_descriptor)
    v_source = Source(head_of(v, item.batch, walk.head, V), v_descriptor)
    first_query = head_index(item.batch, item.head, heads) * queries

    q_tile = load_tile(q_head, item.tokens, item.first_dim, V)
    state = _initial(out_head, earlier_lse + first_query, item, item.piece < 0, V)
    for partial in tl.static_range(0 if V.has_full else 1, 2):
        state = _attend(state, q_tile, q_head, k_source, v_source, row, score_scale, FORMULA, V, partial)

    out_tile, lse_tile = _finished(state)
    if V.has_pieces and item.piece >= 0:
        rows = scratch_rows(item.batch, item.piece, pieces, V)
        tl.store(scratch_tile(piece_out, rows, item.first_dim, V), out_tile)
        tl.store(piece_lse + rows, lse_tile)
    else:
        _store(out_head, lse + first_query, item, out_tile, lse_tile, V)


@triton.jit(do_not_specialize=["batches", "items", "pieces", "heads", "queries"])
def merge_forward_pieces(
    out: Strided,
    lse: tl.tensor,
    earlier_lse: tl.tensor,
    piece_out: tl.tensor,
    piece_lse: tl.tensor,
    tables: Tables,
    batches: tl.tensor,
    items: tl.tensor,
    pieces: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Joins the pieces of each split row by their normalisers, always in the same order."""
    item = find_item(tables, batches, items, 0, 1, 0, queries, V)
    parts = find_loop(find_walk(item, 0, 0, 0, V), False)
    out_head = head_of(out, item.batch, item.head, V)
    first_query = head_index(item.batch, item.head, heads) * queries
    weighted, peak, total = _initial(out_head, earlier_lse + first_query, item, True, V)
    for piece in tl.range(parts.begin, parts.end):
        rows = scratch_rows(item.batch, piece, pieces, V)
        part = _resumed(tl.load(scratch_tile(piece_out, rows, item.first_dim, V)), tl.load(piece_lse + rows))
        new_peak = tl.maximum(peak, part.peak)
        decay, share = tl.exp2(peak - new_peak), tl.exp2(part.peak - new_peak) * part.total
        weighted = weighted * decay[:, None] + part.weighted * share[:, None]
        total = total * decay + share
        peak = new_peak
    out_tile, lse_tile = _finished(Softmax(weighted, peak, total))
    _store(out_head, lse + first_query, item, out_tile, lse_tile, V)
