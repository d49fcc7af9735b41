"""Fused attention, dK and dV. A program owns a tile of keys and walks over the queries of each head that reads them.

Tiles are transposed, [keys, queries]: dV = p dO and dK = scale * dS Q. No two programs add to one key, so there
are no atomics and every run gives the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.gradients import finish_gradient, statistics_row, statistics_slots
from layoutc.kernels.masks import mask_tile
from layoutc.kernels.records import Strided, Tables
from layoutc.kernels.scores import (
    but_for_sole_keys,
    drop,
    kept_share,
    pairs_of,
    product_gradient,
    undropped_gradient,
    weights_of,
)
from layoutc.kernels.tiles import (
    Head,
    Source,
    Tokens,
    head_of,
    load_across,
    load_tile,
    load_walked_tile,
    matmul,
    narrow,
    pair_products,
)
from layoutc.kernels.work import (
    SIZES,
    Row,
    find_item,
    find_loop,
    find_walk,
    is_spare,
    steps_of,
    walked_tokens,
)


class Owned(NamedTuple):
    """What a program holds of its keys, and where that came from."""

    k_tile: tl.tensor
    v_tile: tl.tensor
    k: Head
    v: Head


class Walked(NamedTuple):
    """One query head."""

    q: Source
    d_out: Source
    statistics: tl.tensor
    statistics_stride: tl.tensor
    lse_row: tl.tensor


@triton.jit
def _statistic(walked: Walked, nth: tl.constexpr, queries: Tokens, V: tl.constexpr, PARTIAL: tl.constexpr) -> tl.tensor:
    row = walked.statistics + (walked.lse_row + nth) * walked.statistics_stride
    slots = row + statistics_slots(queries, tl.arange(0, V.width), V)
    return load_across(slots[None, :], queries.is_real[None, :] if PARTIAL and V.has_sequences else True)


@triton.jit
def _accumulate(
    dk: tl.tensor,
    dv: tl.tensor,
    own: Owned,
    walked: Walked,
    row: Row,
    score_scale: tl.tensor,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    # Delta is then read from shared memory before the products, which would otherwise leave that read no bandwidth.
    starts_at_delta: tl.constexpr = V.slices == 1 and not (V.has_dropout or V.renormalises)
    item, loop = row.item, find_loop(row.walk.loops, PARTIAL)
    begin, end = steps_of(row, loop, V, PARTIAL)
    for step in tl.range(begin, end, num_stages=V.partial_stages if PARTIAL else V.full_stages):
        queries = walked_tokens(row, loop, step, V, PARTIAL)
        q_tile = load_walked_tile(walked.q, queries, item.first_dim, V, not PARTIAL)
        d_out_tile = load_walked_tile(walked.d_out, queries, item.first_dim, V.for_values, not PARTIAL)
        lse = _statistic(walked, 0, queries, V, PARTIAL)
        delta = _statistic(walked, 1, queries, V, PARTIAL)
        products = pair_products(own.k_tile, own.k, item.tokens, q_tile, walked.q.head, queries, V)
        if starts_at_delta:
            d_weights = matmul(own.v_tile, d_out_tile.T, (-delta)[None, :].broadcast_to(V.height, V.width), V)
        else:
            d_weights = pair_products(
                own.v_tile, own.v, item.tokens, d_out_tile, walked.d_out.head, queries, V.for_values
            )
        pairs = pairs_of(row, queries, V, not PARTIAL)
        weights = weights_of(products, score_scale, lse[None, :], row.scoring, pairs, V)
        if V.renormalises:
            weights *= _statistic(walked, 2, queries, V, PARTIAL)[None, :]
        if PARTIAL:
            weights = mask_tile(weights, 0.0, row, step, queries, FORMULA, V)
        dv = matmul(narrow(drop(weights, row.scoring, pairs, V), q_tile.dtype), d_out_tile, dv, V)
        if not starts_at_delta:
            d_weights = undropped_gradient(d_weights, row.scoring, pairs, V) - delta[None, :]
        d_scores = but_for_sole_keys(weights, V) * d_weights
        dk = matmul(narrow(product_gradient(d_scores, products, row.scoring, pairs, V), q_tile.dtype), q_tile, dk, V)
    return dk, dv


@triton.jit(do_not_specialize=SIZES)
def attention_backward_kv(
    q: Strided,
    k: Strided,
    v: Strided,
    q_descriptor: tl.tensor_descriptor,
    d_out_descriptor: tl.tensor_descriptor,
    d_out: Strided,
    statistics: tl.tensor,
    dk: Strided,
    dv: Strided,
    split_dk: tl.tensor,
    split_dv: tl.tensor,
    tables: Tables,
    list_start: tl.tensor,
    batches: tl.tensor,
    items: tl.tensor,
    heavy_items: tl.tensor,
    walks: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    passes: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
    statistics_stride: tl.tensor,
    order_batch_stride: tl.tensor,
    score_scale: tl.tensor,
    scale: tl.tensor,
    scoring: tl.tuple,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
) -> None:
    if V.has_sequences:  # noqa: SIM102
        if is_spare(tables, list_start, batches, V):
            return
    item = find_item(tables, list_start, batches, items, heavy_items, walks, order_batch_stride, keys, V)
    k_head, v_head = head_of(k, item.batch, item.head, V), head_of(v, item.batch, item.head, V)
    k_tile = load_tile(k_head, item.tokens, item.first_dim, V)
    own = Owned(k_tile, load_tile(v_head, item.tokens, item.first_dim, V.for_values), k_head, v_head)

    total_dk = tl.zeros([V.height, V.slice_dim], tl.float32)
    total_dv = tl.zeros([V.height, V.for_values.slice_dim], tl.float32)
    for nth in tl.range(walks):
        walk = find_walk(item, nth, order_batch_stride, queries, V)
        lse_row = statistics_row(item.batch, walk.head, walk.nth_pass, heads, passes, V)
        q_source = Source(head_of(q, item.batch, walk.head, V), q_descriptor, walk.place.span)
        d_out_source = Source(head_of(d_out, item.batch, walk.head, V), d_out_descriptor, walk.place.span)
        walked = Walked(q_source, d_out_source, statistics, statistics_stride, lse_row)
        row = Row(tables, item, walk, q_offset, scoring)
        for partial in tl.static_range(0 if V.has_full else 1, 2):
            total_dk, total_dv = _accumulate(total_dk, total_dv, own, walked, row, score_scale, FORMULA, V, partial)
    finish_gradient(dk, split_dk, splits, item, keys, total_dk * scale, V)
    finish_gradient(dv, split_dv, splits, item, keys, kept_share(total_dv, scoring, V), V.for_values)
