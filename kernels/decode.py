"""Attention for a few queries against a long cache. A program reads one query's row of one pass, or a split of it.

The rows of its tile are a *bundle* of query heads that share a plan and a KV head, so the cache is read once for all
of them. Keys are masked as they are loaded: none that the query may not see is read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.compiler.table import TILE
from layoutc.kernels.bounds import start_and_offset
from layoutc.kernels.online_softmax import MINUS_INFINITY, NO_PEAK, Softmax, absorb, begun, finished
from layoutc.kernels.paging import Paging, as_stored_for_one_query, stored_head
from layoutc.kernels.records import Bounds, Strided, Tables
from layoutc.kernels.scores import Pairs, Side, kept_share, scores_of, side_of
from layoutc.kernels.tiles import Head, Source, Span, Tokens, head_of, load_tile, pair_products, store_tile
from layoutc.kernels.work import LOOP_FIELDS, column_at, find_loop, head_index, scratch_tile

MOST_SPLITS = tl.constexpr(64)
_TILE = tl.constexpr(TILE)


class Query(NamedTuple):
    """One query of a bundle of heads, which `heads` holds in the place of tokens."""

    batch: tl.tensor
    heads: Tokens
    side: Side
    q: Head
    q_tile: tl.tensor
    first_dim: tl.tensor


class Reach(NamedTuple):
    """Where its keys are. The program takes share `split_in_pass` of `splits_per_pass` of each loop."""

    tables: Tables
    loops: tl.tensor
    slot_in_tile: tl.tensor
    order_start: tl.tensor
    start: tl.tensor
    length: tl.tensor
    padding: Strided
    split_in_pass: tl.tensor
    splits_per_pass: tl.tensor


@triton.jit
def _across_heads(tensor: Strided, batch: tl.tensor, token: tl.tensor, V: tl.constexpr) -> Head:
    """The [heads, dim] matrix of one token."""
    swapped = Strided(tensor.pointer, tensor.batch_stride, tensor.token_stride, tensor.head_stride, tensor.dim_stride)
    return head_of(swapped, batch, token, V)


@triton.jit
def _allowed_keys(
    reach: Reach, batch: tl.tensor, column: tl.tensor, step: tl.tensor, V: tl.constexpr, PARTIAL: tl.constexpr
) -> Tokens:
    lanes = tl.arange(0, V.width)
    position = column * V.width + lanes
    if reach.tables.walk_orders is not None:
        position = tl.load(reach.tables.walk_orders + reach.order_start + position)
    index, is_real = position + reach.start, position < reach.length
    if PARTIAL:
        mask = tl.load(reach.tables.mask_ids + step).to(tl.int64)
        words = reach.tables.masks + (mask * ((V.width + 31) // 32) + lanes // 32) * _TILE + reach.slot_in_tile
        is_real &= (tl.load(words) >> (lanes % 32)) & 1 != 0
    if reach.padding is not None:
        flags = reach.padding.pointer + batch.to(tl.int64) * reach.padding.batch_stride
        is_real &= tl.load(flags + index.to(tl.int64) * reach.padding.dim_stride, is_real, other=1) == 0
    return Tokens(column * V.width, index, is_real, position)


@triton.jit
def _attend(
    state: Softmax,
    query: Query,
    k: Head,
    v: Head,
    paging: Paging,
    reach: Reach,
    score_scale: tl.tensor,
    scoring: tl.tuple,
    V: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> Softmax:
    loop = find_loop(reach.loops, PARTIAL)
    share = tl.cdiv(loop.end - loop.begin, reach.splits_per_pass)
    begin = loop.begin + share * reach.split_in_pass
    missing = tl.zeros([V.width], tl.int32)
    for step in tl.range(
        begin, tl.minimum(begin + share, loop.end), num_stages=V.partial_stages if PARTIAL else V.full_stages
    ):
        keys = _allowed_keys(reach, query.batch, column_at(reach.tables, loop, step, None, PARTIAL), step, V, PARTIAL)
        pairs = Pairs(query.batch, query.heads.index[:, None], query.side, side_of(keys, 0, 0, False))
        stored, is_missing = as_stored_for_one_query(keys, reach.length, paging, query.batch, k.head, V)
        missing += is_missing.to(tl.int32)
        k_tile = load_tile(k, stored, query.first_dim, V)
        products = pair_products(query.q_tile, query.q, query.heads, k_tile, k, stored, V)
        scores = scores_of(products, score_scale, scoring, pairs, V)
        scores = tl.where(keys.is_real[None, :], scores, MINUS_INFINITY)
        state = absorb(
            state,
            scores,
            score_scale,
            Source(v, None, Span(0, 0, 0)),
            stored,
            query.first_dim,
            scoring,
            pairs,
            V,
            False,
        )
    if V.page_size > 1:
        state = Softmax(state.weighted, state.peak, tl.where(tl.max(missing, 0) > 0, float("nan"), state.total))
    return state


@triton.jit(
    do_not_specialize=[
        "heads",
        "group",
        "bundle",
        "passes",
        "splits_per_pass",
        "queries",
        "keys",
        "q_offset",
        "first_position",
    ]
)
def attention_decode(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    lse: tl.tensor,
    split_out: tl.tensor,
    split_lse: tl.tensor,
    paging: Paging,
    padding: Strided,
    bounds: Bounds,
    tables: Tables,
    loops: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    bundle: tl.tensor,
    passes: tl.tensor,
    splits_per_pass: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
    first_position: tl.tensor,
    score_scale: tl.tensor,
    scoring: tl.tuple,
    V: tl.constexpr,
) -> None:
    """`schedule.decoding` documents the tables, whose rows begin at `first_position`."""
    program, first_dim = tl.program_id(0) // V.slices, tl.program_id(0) % V.slices * V.slice_dim
    program, index = program // queries, program % queries
    program, split = program // (passes * splits_per_pass), program % (passes * splits_per_pass)
    batch, first_head = program // (heads // bundle), program % (heads // bundle) * bundle
    start, q_offset, is_bad = start_and_offset(bounds, batch, q_offset, queries, keys)
    position = index + q_offset - start

    entry = tables.items + (first_head * passes + split // splits_per_pass) * 3
    first_row, slot = tl.load(entry), tl.maximum(position - first_position, 0)
    if tables.own_orders is not None:
        slot = tl.load(tables.own_orders + tl.load(entry + 1) + slot)
    row = tl.where((first_row > 0) & (position >= 0) & ~is_bad, first_row + slot // _TILE, 0)
    row_loops = loops + row.to(tl.int64) * (2 * LOOP_FIELDS)
    nth, order_start = split % splits_per_pass, tl.load(entry + 2)
    end = keys if bounds.row_offsets is None else q_offset + queries
    reach = Reach(tables, row_loops, slot % _TILE, order_start, start, end - start, padding, nth, splits_per_pass)

    lanes = tl.arange(0, V.height)
    own = Tokens(0, first_head + tl.minimum(lanes, bundle - 1), lanes < bundle, lanes)
    side = Side(tl.full([1, 1], index, tl.int32), tl.full([1, 1], True, tl.int1), tl.full([1, 1], position, tl.int32))
    q_heads = _across_heads(q, batch, index, V)
    query = Query(batch, own, side, q_heads, load_tile(q_heads, own, first_dim, V), first_dim)
    k_head, v_head = stored_head(k, batch, first_head // group, V), stored_head(v, batch, first_head // group, V)
    state = begun(V)
    for partial in tl.static_range(2):
        state = _attend(state, query, k_head, v_head, paging, reach, score_scale, scoring, V, partial)

    # A kernel cannot raise, so bad bounds make the results NaN.
    out_tile, lse_tile = finished(Softmax(state.weighted, state.peak, tl.where(is_bad, float("nan"), state.total)))
    out_tile = kept_share(out_tile, scoring, V)
    rows = head_index(batch, own.index, heads) * queries + index
    if V.has_splits:
        rows = rows * (passes * splits_per_pass) + split
        tl.store(scratch_tile(split_out, rows, first_dim, V.for_values), out_tile, own.is_real[:, None])
        tl.store(split_lse + rows, lse_tile, own.is_real)
    else:
        store_tile(_across_heads(out, batch, index, V), own, first_dim, out_tile, V.for_values)
        tl.store(lse + rows, lse_tile, own.is_real)


@triton.jit(do_not_specialize=["heads", "splits", "queries"])
def combine_decode_splits(
    out: Strided,
    lse: tl.tensor,
    split_out: tl.tensor,
    split_lse: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    queries: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Joins the splits of one query of one head by their normalisers."""
    row, first_dim = tl.program_id(0) // V.slices, tl.program_id(0) % V.slices * V.slice_dim
    nth = tl.arange(0, MOST_SPLITS)
    rows = row.to(tl.int64) * splits + nth
    part_lse = tl.load(split_lse + rows, nth < splits, other=MINUS_INFINITY)
    parts = tl.load(scratch_tile(split_out, rows, first_dim, V.for_values), (nth < splits)[:, None], other=0.0)
    peak = tl.maximum(tl.max(part_lse, 0, keep_dims=True), NO_PEAK)
    shares = tl.exp2(part_lse - peak)
    state = Softmax(tl.sum(parts * shares[:, None], 0, keep_dims=True), peak, tl.sum(shares, 0, keep_dims=True))
    out_tile, lse_tile = finished(state)
    index = tl.full([1], row % queries, tl.int32)
    out_head = head_of(out, row // queries // heads, row // queries % heads, V)
    store_tile(out_head, Tokens(0, index, index < queries, index), first_dim, out_tile, V.for_values)
    tl.store(lse + row + tl.arange(0, 1), lse_tile)
