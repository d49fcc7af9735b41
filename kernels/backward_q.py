"""Fused attention, dQ. A program owns a tile of queries and walks over its key tiles.

With weights p, dS = p * (dO V^T - delta) and dQ = scale * dS K, where delta = sum(O * dO) for each query.
The first launch computes delta, which saves a pass over O and dO. Every launch leaves lse and delta in its own order
of the queries, in which the dK/dV kernel walks them: that one then never gathers single numbers.

In float32 that delta, and the rounding of lse, would be the largest errors: the terms of dS no longer cancel as they
do in softmax's own backward. There a first sweep (`V.measures`) sums p and p * dO V^T over each row, from the very
numbers that the later sweeps recompute, and those sums give delta and a correction of p.

Where a query's heads walk single keys, the kernel also adds their dK and dV atomically (`V.adds_to_keys`). A tile of
such keys would otherwise have to fetch all those heads again for each one of its pairs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.gradients import finish_gradient, statistics_row, statistics_slots
from layoutc.kernels.masks import is_real_across, mask_tile
from layoutc.kernels.records import Strided, Tables
from layoutc.kernels.scores import (
    LOG2_E,
    add_bias_gradients,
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
    add_tile,
    head_of,
    load_tile,
    load_walked_tile,
    matmul,
    narrow,
    pair_products,
)
from layoutc.kernels.work import (
    SIZES,
    Item,
    Row,
    find_item,
    find_loop,
    find_walk,
    is_spare,
    rows_of,
    steps_of,
    walked_tokens,
)

_INFINITY = tl.constexpr(float("inf"))


class Owned(NamedTuple):
    """What a program holds of its queries, and where that came from."""

    q_tile: tl.tensor
    d_out_tile: tl.tensor
    lse: tl.tensor
    delta: tl.tensor
    correction: tl.tensor
    q: Head
    d_out: Head


class Added(NamedTuple):
    """Where `V.adds_to_keys`: the float32 totals of the walked head."""

    dk: Head
    dv: Head
    scale: tl.tensor


class Sums(NamedTuple):
    """Over the keys so far. A measuring sweep keeps the last two, and any other the first."""

    dq: tl.tensor
    weights: tl.tensor
    weighted_d_weights: tl.tensor


@triton.jit
def _accumulate(
    sums: Sums,
    own: Owned,
    k: Source,
    v: Source,
    added: Added,
    row: Row,
    score_scale: tl.tensor,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> Sums:
    dq, weight_sum, product_sum = sums
    all_real: tl.constexpr = not (PARTIAL or V.has_padding)
    item, loop = row.item, find_loop(row.walk.loops, PARTIAL)
    begin, end = steps_of(row, loop, V, PARTIAL)
    for step in tl.range(begin, end, num_stages=V.partial_stages if PARTIAL else V.full_stages):
        keys = walked_tokens(row, loop, step, V, PARTIAL)
        k_tile = load_walked_tile(k, keys, item.first_dim, V, all_real)
        v_tile = load_walked_tile(v, keys, item.first_dim, V.for_values, all_real)
        products = pair_products(own.q_tile, own.q, item.tokens, k_tile, k.head, keys, V)
        d_weights = pair_products(own.d_out_tile, own.d_out, item.tokens, v_tile, v.head, keys, V.for_values)
        pairs = pairs_of(row, keys, V, all_real)
        weights = weights_of(products, score_scale, own.lse[:, None], row.scoring, pairs, V)
        d_weights = undropped_gradient(d_weights, row.scoring, pairs, V)
        if PARTIAL:
            weights = mask_tile(weights, 0.0, row, step, keys, FORMULA, V)
        if V.has_padding:
            weights = tl.where(is_real_across(row, keys, V), weights, 0.0)
        if V.measures:
            weight_sum += tl.sum(weights, 1)
            product_sum += tl.sum(weights * d_weights, 1)
        else:
            d_scores = but_for_sole_keys(weights, V) * (d_weights - own.delta[:, None])
            add_bias_gradients(d_scores * own.correction[:, None], item.first_dim == 0, row.scoring, pairs, V)
            d_products = narrow(product_gradient(d_scores, products, row.scoring, pairs, V), k_tile.dtype)
            dq = matmul(d_products, k_tile, dq, V)
            if V.learns_captured:
                in_order: tl.constexpr = row.tables.own_orders is None and row.tables.walk_orders is None
                upstream = d_scores * own.correction[:, None] if V.renormalises else d_scores
                counts = pairs.queries.is_real & (item.first_dim == 0)
                V.add_to_captured(products, upstream, counts, pairs, row.scoring, V, in_order)
            if V.adds_to_keys:
                kept = drop(weights, row.scoring, pairs, V)
                if V.renormalises:
                    d_products, kept = d_products * own.correction[:, None], kept * own.correction[:, None]
                dk = matmul(d_products.T, own.q_tile, None, V) * added.scale
                add_tile(added.dk, keys, item.first_dim, dk, V)
                dv = matmul(narrow(kept, k_tile.dtype).T, own.d_out_tile, None, V)
                add_tile(added.dv, keys, item.first_dim, kept_share(dv, row.scoring, V), V.for_values)
    return Sums(dq, weight_sum, product_sum)


@triton.jit
def _delta(out: Head, d_out: Head, d_out_tile: tl.tensor, item: Item, V: tl.constexpr) -> tl.tensor:
    delta = tl.zeros([V.height], tl.float32)
    is_whole: tl.constexpr = V.slices == 1 and V.head_dim <= V.slice_dim
    for nth in tl.static_range((V.head_dim - 1) // V.slice_dim + 1):
        d_out_slice = d_out_tile if is_whole else load_tile(d_out, item.tokens, nth * V.slice_dim, V)
        delta += tl.sum(
            load_tile(out, item.tokens, nth * V.slice_dim, V).to(tl.float32) * d_out_slice.to(tl.float32), 1
        )
    return delta


@triton.jit
def less_d_lse(delta: tl.tensor, d_lse: tl.tensor, rows: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    """A gradient of lse reaches each score in proportion to its weight, just as delta does."""
    if d_lse is not None:
        delta -= tl.load(d_lse + rows, is_real, other=0.0) * LOG2_E
    return delta


@triton.jit(do_not_specialize=SIZES)
def attention_backward_q(
    q: Strided,
    k: Strided,
    v: Strided,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    out: Strided,
    d_out: Strided,
    lse: tl.tensor,
    d_lse: tl.tensor,
    delta: tl.tensor,
    row_sums: tl.tensor,
    statistics: tl.tensor,
    dq: Strided,
    split_dq: tl.tensor,
    added_dk: Strided,
    added_dv: Strided,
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
    passes: tl.tensor,
    statistics_stride: tl.tensor,
    order_batch_stride: tl.tensor,
    score_scale: tl.tensor,
    scale: tl.tensor,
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
    d_out_head = head_of(d_out, item.batch, item.head, V)
    k_source = Source(head_of(k, item.batch, walk.head, V), k_descriptor, walk.place.span)
    v_source = Source(head_of(v, item.batch, walk.head, V), v_descriptor, walk.place.span)
    rows = rows_of(item, heads, queries, V)
    is_real = item.tokens.is_real

    q_tile = load_tile(q_head, item.tokens, item.first_dim, V)
    d_out_tile = load_tile(d_out_head, item.tokens, item.first_dim, V.for_values)
    # An infinite normaliser gives an empty or unreal row no weights, whatever its scores.
    own_lse = tl.load(lse + rows, is_real, other=_INFINITY)
    own_lse = tl.where(own_lse == -_INFINITY, _INFINITY, own_lse)
    correction = tl.full([V.height], 1.0, tl.float32)
    if V.renormalises:
        weight_sum = tl.load(row_sums + 2 * rows, is_real, other=0.0)
        product_sum = tl.load(row_sums + 2 * rows + 1, is_real, other=0.0)
        divisor = tl.where(weight_sum == 0, 1.0, weight_sum)
        correction = tl.div_rn(correction, divisor)
        own_delta = less_d_lse(tl.div_rn(product_sum, divisor), d_lse, rows, is_real)
    elif V.continues:
        own_delta = tl.load(delta + rows, is_real, other=0.0)
    else:
        own_delta = _delta(head_of(out, item.batch, item.head, V), d_out_head, d_out_tile, item, V.for_values)
        own_delta = less_d_lse(own_delta, d_lse, rows, is_real)
        if delta is not None:
            tl.store(delta + rows, own_delta, is_real)

    if not V.is_term and not (V.measures or (V.has_sequences and V.continues)):
        lse_row = statistics_row(item.batch, item.head, walk.nth_pass, heads, passes, V)
        slots = statistics + lse_row * statistics_stride + statistics_slots(item.tokens, tl.arange(0, V.height), V)
        is_own = is_real if V.has_sequences else tl.full([V.height], True, tl.int1)
        tl.store(slots, own_lse, is_own)
        tl.store(slots + statistics_stride, own_delta, is_own)
        if V.renormalises:
            tl.store(slots + 2 * statistics_stride, correction, is_own)

    own = Owned(q_tile, d_out_tile, own_lse, own_delta, correction, q_head, d_out_head)
    added = None
    if V.adds_to_keys:
        added = Added(head_of(added_dk, item.batch, walk.head, V), head_of(added_dv, item.batch, walk.head, V), scale)
    no_sum = tl.zeros([V.height], tl.float32)
    sums = Sums(tl.zeros([V.height, V.slice_dim], tl.float32), no_sum, no_sum)
    for partial in tl.static_range(0 if V.has_full else 1, 2):
        sums = _accumulate(sums, own, k_source, v_source, added, row, score_scale, FORMULA, V, partial)

    if V.measures:
        tl.store(row_sums + 2 * rows, weight_sum + sums.weights, is_real & (item.first_dim == 0))
        tl.store(row_sums + 2 * rows + 1, product_sum + sums.weighted_d_weights, is_real & (item.first_dim == 0))
    else:
        finish_gradient(dq, split_dq, splits, item, queries, sums.dq * correction[:, None] * scale, V)
