"""Fused attention, forward. A program owns a tile of queries and walks over its key tiles with an online softmax."""

import triton
import triton.language as tl

from layoutc.kernels.masks import is_real_across, mask_tile
from layoutc.kernels.online_softmax import MINUS_INFINITY, Softmax, absorb, begun, finished, resumed
from layoutc.kernels.paging import Paging, as_stored, spoil_missing, stored_head
from layoutc.kernels.records import Strided, Tables
from layoutc.kernels.scores import kept_share, pairs_of, scores_of
from layoutc.kernels.tiles import Head, Source, Tokens, head_of, load_tile, load_walked_tile, pair_products, store_tile
from layoutc.kernels.work import (
    SIZES,
    SPLITS_IN_FLIGHT,
    Item,
    Row,
    find_item,
    find_loop,
    find_walk,
    is_spare,
    rows_of,
    scratch_rows,
    scratch_tile,
    splits_of,
    steps_of,
    walked_tokens,
)


@triton.jit
def _initial(
    out: Head, earlier_lse: tl.tensor, item: Item, resumes: tl.tensor, scoring: tl.tuple, V: tl.constexpr
) -> Softmax:
    if V.continues:
        queries = Tokens(item.tokens.first_slot, item.tokens.index, item.tokens.is_real & resumes, item.tokens.position)
        lse = tl.load(earlier_lse, queries.is_real, other=MINUS_INFINITY)
        earlier = load_tile(out, queries, item.first_dim, V.for_values).to(tl.float32)
        state = resumed(earlier / scoring.keep_scale if V.has_dropout else earlier, lse)
    else:
        state = begun(V)
    return state


@triton.jit
def _store(
    out: Head, lse: tl.tensor, item: Item, out_tile: tl.tensor, lse_tile: tl.tensor, scoring: tl.tuple, V: tl.constexpr
) -> None:
    if V.continues:
        tl.debug_barrier()  # Every warp must have read the earlier result before any replaces it.
    store_tile(out, item.tokens, item.first_dim, kept_share(out_tile, scoring, V), V.for_values)
    tl.store(lse, lse_tile, item.tokens.is_real)


@triton.jit
def _attend(
    state: Softmax,
    q_tile: tl.tensor,
    q: Head,
    k: Source,
    v: Source,
    paging: Paging,
    row: Row,
    score_scale: tl.tensor,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> Softmax:
    all_real: tl.constexpr = not (PARTIAL or V.has_padding)
    all_stored: tl.constexpr = all_real and V.page_size == 0
    item, loop = row.item, find_loop(row.walk.loops, PARTIAL)
    begin, end = steps_of(row, loop, V, PARTIAL)
    for step in tl.range(begin, end, num_stages=V.partial_stages if PARTIAL else V.full_stages):
        keys = walked_tokens(row, loop, step, V, PARTIAL)
        pairs = pairs_of(row, keys, V, all_real)
        stored = as_stored(keys, paging, item.batch, row.walk.head, V)
        k_tile = load_walked_tile(k, stored, item.first_dim, V, all_stored)
        products = pair_products(q_tile, q, item.tokens, k_tile, k.head, stored, V)
        scores = spoil_missing(scores_of(products, score_scale, row.scoring, pairs, V), keys, stored, V)
        if PARTIAL:
            scores = mask_tile(scores, MINUS_INFINITY, row, step, keys, FORMULA, V)
        if V.has_padding:
            scores = tl.where(is_real_across(row, keys, V), scores, MINUS_INFINITY)
        state = absorb(state, scores, score_scale, v, stored, item.first_dim, row.scoring, pairs, V, all_stored)
    return state


@triton.jit(do_not_specialize=SIZES)
def attention_forward(
    q: Strided,
    k: Strided,
    v: Strided,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    paging: Paging,
    out: Strided,
    lse: tl.tensor,
    earlier_lse: tl.tensor,
    split_out: tl.tensor,
    split_lse: tl.tensor,
    tables: Tables,
    list_start: tl.tensor,
    batches: tl.tensor,
    items: tl.tensor,
    heavy_items: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
    order_batch_stride: tl.tensor,
    score_scale: tl.tensor,
    scoring: tl.tuple,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
) -> None:
    if V.has_sequences and not V.bundle:  # noqa: SIM102
        if is_spare(tables, list_start, batches, V):
            return
    item = find_item(tables, list_start, batches, items, heavy_items, 1, order_batch_stride, queries, V)
    walk = find_walk(item, 0, order_batch_stride, keys, V)
    row = Row(tables, item, walk, q_offset, scoring)
    q_head = head_of(q, item.batch, item.head, V)
    out_head = head_of(out, item.batch, item.head, V)
    k_source = Source(stored_head(k, item.batch, walk.head, V), k_descriptor, walk.place.span)
    v_source = Source(stored_head(v, item.batch, walk.head, V), v_descriptor, walk.place.span)

    q_tile = load_tile(q_head, item.tokens, item.first_dim, V)
    state = _initial(out_head, earlier_lse + rows_of(item, heads, queries, V), item, item.split < 0, scoring, V)
    for partial in tl.static_range(0 if V.has_full else 1, 2):
        state = _attend(state, q_tile, q_head, k_source, v_source, paging, row, score_scale, FORMULA, V, partial)

    out_tile, lse_tile = finished(state)
    if V.has_splits and item.split >= 0:
        rows = scratch_rows(item.batch, item.split, splits, V)
        tl.store(scratch_tile(split_out, rows, item.first_dim, V.for_values), out_tile)
        tl.store(split_lse + rows, lse_tile)
    else:
        _store(out_head, lse + rows_of(item, heads, queries, V), item, out_tile, lse_tile, scoring, V)


@triton.jit(do_not_specialize=SIZES)
def combine_forward_splits(
    out: Strided,
    lse: tl.tensor,
    earlier_lse: tl.tensor,
    split_out: tl.tensor,
    split_lse: tl.tensor,
    tables: Tables,
    list_start: tl.tensor,
    batches: tl.tensor,
    items: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    scoring: tl.tuple,
    V: tl.constexpr,
) -> None:
    """Joins the splits of each split row by their normalisers, always in the same order."""
    if V.has_sequences:  # noqa: SIM102
        if is_spare(tables, list_start, batches, V):
            return
    item = find_item(tables, list_start, batches, items, 0, 1, 0, queries, V)
    first_split, end_split = splits_of(item, V)
    out_head = head_of(out, item.batch, item.head, V)
    own_rows = rows_of(item, heads, queries, V)
    weighted, peak, total = _initial(out_head, earlier_lse + own_rows, item, True, scoring, V)
    for split in tl.range(first_split, end_split, loop_unroll_factor=SPLITS_IN_FLIGHT):
        rows = scratch_rows(item.batch, split, splits, V)
        part = resumed(tl.load(scratch_tile(split_out, rows, item.first_dim, V.for_values)), tl.load(split_lse + rows))
        new_peak = tl.maximum(peak, part.peak)
        decay, share = tl.exp2(peak - new_peak), tl.exp2(part.peak - new_peak) * part.total
        weighted = weighted * decay[:, None] + part.weighted * share[:, None]
        total = total * decay + share
        peak = new_peak
    out_tile, lse_tile = finished(Softmax(weighted, peak, total))
    _store(out_head, lse + own_rows, item, out_tile, lse_tile, scoring, V)
