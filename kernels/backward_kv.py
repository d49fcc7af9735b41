"""Fused attention, dK and dV. A program owns a tile of keys and walks over the queries of each head that reads them.

Tiles are transposed, [keys, queries]: dV = p dO and dK = scale * dS Q. No two programs add to one key, so there
are no atomics and every run gives the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.gradients import finish_gradient, statistics_row
from layoutc.kernels.records import Strided, Tables
from layoutc.kernels.tiles import (
    Head,
    Tokens,
    head_of,
    load_own_tile,
    load_walked_tile,
    matmul,
    narrow,
    pair_products,
)
from layoutc.kernels.work import Item, Walk, find_item, find_loop, find_walk, mask_tile, walked_tokens


class Owned(NamedTuple):
    """What a program holds of its keys, and where that came from."""

    k_tile: tl.tensor
    v_tile: tl.tensor
    k: Head
    v: Head


class Walked(NamedTuple):
    """One query head."""

    q: Head
    d_out: Head
    statistics: tl.tensor
    statistics_stride: tl.tensor
    lse_row: tl.tensor


@triton.jit
def _statistic(
    walked: Walked, descriptor: tl.tensor_descriptor, row: tl.tensor, queries: Tokens, V: tl.constexpr
) -> tl.tensor:
    if descriptor is None:
        values = tl.load(
            walked.statistics + row * walked.statistics_stride + queries.first_slot + tl.arange(0, V.width)
        )
    else:
        values = descriptor.load([row.to(tl.int32), queries.first_slot]).reshape(V.width)
    return values


@triton.jit
def _accumulate(
    dk: tl.tensor,
    dv: tl.tensor,
    own: Owned,
    walked: Walked,
    q_descriptor: tl.tensor_descriptor,
    d_out_descriptor: tl.tensor_descriptor,
    statistics_descriptor: tl.tensor_descriptor,
    tables: Tables,
    item: Item,
    walk: Walk,
    q_offset: tl.tensor,
    score_scale: tl.tensor,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    loop = find_loop(walk, PARTIAL)
    for step in tl.range(loop.begin, loop.end, num_stages=V.partial_stages if PARTIAL else V.full_stages):
        queries = walked_tokens(tables, walk, loop, step, V, PARTIAL)
        q_tile = load_walked_tile(walked.q, q_descriptor, queries, item.first_dim, V, not PARTIAL)
        d_out_tile = load_walked_tile(walked.d_out, d_out_descriptor, queries, item.first_dim, V, not PARTIAL)
        lse = _statistic(walked, statistics_descriptor, walked.lse_row, queries, V)
        delta = _statistic(walked, statistics_descriptor, walked.lse_row + 1, queries, V)
        scores = pair_products(own.k_tile, own.k, item.tokens, q_tile, walked.q, queries, V)
        d_weights = pair_products(own.v_tile, own.v, item.tokens, d_out_tile, walked.d_out, queries, V)
        weights = tl.exp2(scores * score_scale - lse[None, :])
        if V.renormalises:
            weights *= _statistic(walked, statistics_descriptor, walked.lse_row + 2, queries, V)[None, :]
        if PARTIAL:
            positions = queries.index[None, :] + q_offset
            weights = mask_tile(weights, 0.0, tables, step, positions, item.tokens.index[:, None], queries, FORMULA, V)
        dv = matmul(narrow(weights, q_tile.dtype), d_out_tile, dv, V)
        dk = matmul(narrow(weights * (d_weights - delta[None, :]), q_tile.dtype), q_tile, dk, V)
    return dk, dv


@triton.jit(
    do_not_specialize=["batches", "items", "heavy_items", "pieces", "heads", "passes", "queries", "keys", "q_offset"]
)
def attention_backward_kv(
    q: Strided,
    k: Strided,
    v: Strided,
    q_descriptor: tl.tensor_descriptor,
    d_out_descriptor: tl.tensor_descriptor,
    statistics_descriptor: tl.tensor_descriptor,
    d_out: Strided,
    statistics: tl.tensor,
    dk: Strided,
    dv: Strided,
    piece_dk: tl.tensor,
    piece_dv: tl.tensor,
    tables: Tables,
    batches: tl.tensor,
    items: tl.tensor,
    heavy_items: tl.tensor,
    walks: tl.tensor,
    pieces: tl.tensor,
    heads: tl.tensor,
    passes: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
    statistics_stride: tl.tensor,
    order_batch_stride: tl.tensor,
    score_scale: tl.tensor,
    scale: tl.tensor,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
) -> None:
    item = find_item(tables, batches, items, heavy_items, walks, order_batch_stride, keys, V)
    k_head, v_head = head_of(k, item.batch, item.head, V), head_of(v, item.batch, item.head, V)
    k_tile = load_own_tile(k_head, item.tokens, item.first_dim, V)
    own = Owned(k_tile, load_own_tile(v_head, item.tokens, item.first_dim, V), k_head, v_head)

    total_dk = tl.zeros([V.height, V.slice_dim], tl.float32)
    total_dv = tl.zeros([V.height, V.slice_dim], tl.float32)
    for nth in tl.range(walks):
        walk = find_walk(item, nth, 0, queries, V)
        lse_row = statistics_row(item.batch, walk.head, walk.nth_pass, heads, passes, V)
        q_head = head_of(q, item.batch, walk.head, V)
        walked = Walked(q_head, head_of(d_out, item.batch, walk.head, V), statistics, statistics_stride, lse_row)
        for partial in tl.static_range(0 if V.has_full else 1, 2):
            total_dk, total_dv = _accumulate(
                total_dk,
                total_dv,
                own,
                walked,
                q_descriptor,
                d_out_descriptor,
                statistics_descriptor,
                tables,
                item,
                walk,
                q_offset,
                score_scale,
                FORMULA,
                V,
                partial,
            )
    finish_gradient(dk, piece_dk, pieces, item, keys, total_dk * scale, V)
    finish_gradient(dv, piece_dv, pieces, item, keys, total_dv, V)
