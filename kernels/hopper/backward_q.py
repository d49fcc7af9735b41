"""Fused attention on Hopper, dQ. It computes delta and leaves the statistics just as `kernels.backward_q` does."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from layoutc.kernels.backward_q import less_d_lse
from layoutc.kernels.gradients import statistics_row, statistics_slots
from layoutc.kernels.hopper.cta import own_factor, run_cta
from layoutc.kernels.hopper.dialect import DOWN, TILE, anew, left_factor, summed
from layoutc.kernels.hopper.gradients import (
    Gradient,
    Slots,
    add_product,
    factor_of_d_scores,
    finish_scaled,
    no_gradient,
    start_both_products,
    undropped_gradient,
)
from layoutc.kernels.hopper.producer import Feed, Statistics
from layoutc.kernels.hopper.rings import (
    Ring,
    Rings,
    receive,
    release,
    skip_step,
    tile_in,
    vector_in,
    wait_for_step,
)
from layoutc.kernels.hopper.scores import (
    OwnTerms,
    Step,
    mask_tile,
    own_terms,
    positions_of,
    scores_of,
    step_at,
    weights_of,
)
from layoutc.kernels.hopper.tiles import load_sums
from layoutc.kernels.hopper.work import (
    NO_ROW,
    Item,
    Walk,
    Work,
    advance,
    find_item,
    find_list,
    find_share,
    find_walk,
    mask_at,
    own_tokens,
    takes_step,
)
from layoutc.kernels.online_softmax import MINUS_INFINITY
from layoutc.kernels.records import Strided, Tables
from layoutc.kernels.tiles import Tokens, head_of
from layoutc.kernels.work import SIZES, head_index


class Arguments(NamedTuple):
    # None where shared memory has room for it.
    out: Strided | None
    dq: Strided
    split_dq: gl.tensor
    d_lse: gl.tensor
    delta: gl.tensor
    statistics: Statistics
    score_scale: gl.tensor
    scale: gl.tensor
    scoring: gl.tuple


class Owned(NamedTuple):
    """What a consumer holds of its queries."""

    q: gl.tensor
    d_out: gl.tensor
    lse: gl.tensor
    delta: gl.tensor
    terms: OwnTerms


@gluon.jit
def _find_statistics(
    ring: Ring, slot: gl.tensor, work: Work, item: Item, queries: Tokens, given: Arguments, V: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    lse = vector_in(ring, slot, 0).load(DOWN)
    # An infinite normaliser gives an empty or unreal row no weights, whatever its scores.
    lse = gl.where(queries.is_real & (lse != MINUS_INFINITY), lse, -MINUS_INFINITY)
    rows = head_index(item.batch, item.head, work.heads) * work.own_length + queries.index
    if V.continues:
        delta = gl.load(given.delta + rows, queries.is_real, other=0.0)
    else:
        if given.out is None:
            d_out, out = tile_in(ring, slot, 1).load(left_factor(TILE)), tile_in(ring, slot, 2).load(left_factor(TILE))
        else:
            out = load_sums(head_of(given.out, item.batch, item.head, V), queries, V.for_values)
            d_out = tile_in(ring, slot, 1).load(summed(V.slice_dim))
        delta = gl.convert_layout(gl.sum(d_out.to(gl.float32) * out.to(gl.float32), 1), DOWN, assert_trivial=True)
        delta = less_d_lse(delta, given.d_lse, rows, queries.is_real)
        if given.delta is not None:
            gl.store(given.delta + rows, delta, queries.is_real)
    return lse, delta


@gluon.jit
def _leave_statistics(
    own: Owned, work: Work, item: Item, walk: Walk, queries: Tokens, statistics: Statistics, V: gl.constexpr
) -> None:
    lse_row = statistics_row(item.batch, item.head, walk.nth_pass, work.heads, statistics.passes, V)
    slots = statistics.pointer + lse_row * statistics.stride + statistics_slots(queries, gl.arange(0, TILE, DOWN), V)
    gl.store(slots, own.lse, queries.is_real if V.has_sequences else None)
    gl.store(slots + statistics.stride, own.delta, queries.is_real if V.has_sequences else None)


@gluon.jit
def _accumulate(
    dq: Gradient, own: Owned, slots: Slots, work: Work, step: Step, given: Arguments, V: gl.constexpr, C: gl.constexpr
) -> Gradient:
    positions = positions_of(own.terms, work, step, V, C)
    products, d_weights = start_both_products(own.q, own.d_out, None, slots, V, C)
    products = warpgroup_mma_wait(1, deps=[products])
    scores = scores_of(products, given.score_scale, given.scoring, own.terms, positions, step, V)
    weights = weights_of(scores, given.score_scale, own.lse[:, None], V)
    weights = mask_tile(factor_of_d_scores(weights, products, positions, given.scoring, V), 0.0, work, step, V, C)
    d_weights, weights = warpgroup_mma_wait(0, deps=[d_weights, weights])
    d_scores = weights * (undropped_gradient(d_weights, given.scoring, own.terms, step, V) - own.delta[:, None])
    return add_product(dq, d_scores, step, V, C)


@gluon.jit
def _consumer(
    work: Work, rings: Rings, given: Arguments, CONSUMER: gl.constexpr, V: gl.constexpr, C: gl.constexpr
) -> None:
    own_turn, turn = gl.to_tensor(CONSUMER), 0
    own_slot, ticket = receive(rings, own_turn)
    while ticket < work.batches * work.items:
        item = find_item(work, ticket, V, C)
        share, walk = find_share(item, CONSUMER, V), find_walk(work, item, 0, V, C)
        number, mask = walk.begin, mask_at(work, walk.begin, CONSUMER, C)
        queries = own_tokens(work, item, share.row, DOWN, V, C)
        lse, delta = _find_statistics(rings.own, own_slot, work, item, queries, given, V)
        q, d_out = own_factor(rings, own_slot, 0, C), own_factor(rings, own_slot, 1, C)
        if C.own_in_registers and not V.has_rest:
            release(rings.own, own_slot)
        own, dq = Owned(q, d_out, lse, delta, own_terms(given.scoring, work, item, walk, queries, V)), no_gradient(V)
        while number < walk.end:
            next_mask = mask_at(work, number + 1, CONSUMER, C)
            slot = wait_for_step(rings.walked, turn, C)
            if takes_step(share, mask, V, C):
                step = step_at(rings, slot, work, walk, number, mask, share.row, CONSUMER, V, C)
                if V.has_rest or C.is_apart:
                    # Otherwise the owned tiles' many descriptors are spilled.
                    wide = tile_in(rings.own, anew(own_slot), 0), tile_in(rings.own, anew(own_slot), 1)
                    now = Owned(wide[0], wide[1], own.lse, own.delta, own.terms)
                else:
                    now = own
                dq = _accumulate(dq, now, Slots(rings, own_slot, slot, turn), work, step, given, V, C)
            else:
                skip_step(rings.walked, slot, turn, C)
            release(rings.walked, slot)
            number, mask = advance(work, walk, number, mask, next_mask, V, C)
            turn += 1
        if share.row != NO_ROW:
            if not V.is_term and not (V.has_sequences and V.continues):
                _leave_statistics(own, work, item, walk, queries, given.statistics, V)
            finish_scaled(given.dq, given.split_dq, dq, given.scale, rings.own, own_slot, work, item, share, V, C)
        if V.has_rest or not C.own_in_registers:
            release(rings.own, own_slot)
        own_turn += C.consumers
        own_slot, ticket = receive(rings, own_turn)


@gluon.jit(do_not_specialize=SIZES)
def hopper_backward_q(
    q: Strided,
    k: Strided,
    v: Strided,
    k_descriptor: gl.tensor,
    v_descriptor: gl.tensor,
    rest_descriptor: gl.tensor,
    out: Strided,
    d_out: Strided,
    lse: gl.tensor,
    d_lse: gl.tensor,
    delta: gl.tensor,
    statistics: gl.tensor,
    dq: Strided,
    split_dq: gl.tensor,
    tables: Tables,
    tickets_taken: gl.tensor,
    list_start: gl.tensor,
    batches: gl.tensor,
    items: gl.tensor,
    splits: gl.tensor,
    heads: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    passes: gl.tensor,
    statistics_stride: gl.tensor,
    order_batch_stride: gl.tensor,
    score_scale: gl.tensor,
    scale: gl.tensor,
    scoring: gl.tuple,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    listed, tickets_taken, items = find_list(tables, list_start, tickets_taken, items, V)
    work = Work(tables, listed, tickets_taken, batches, items, 1, splits, heads, queries, keys, order_batch_stride)
    is_wide: gl.constexpr = V.has_rest or C.is_apart
    descriptors = (k_descriptor, v_descriptor, rest_descriptor)
    feed = Feed((q, d_out) if V.continues or is_wide else (q, d_out, out), (k, v), descriptors, lse, None, scoring)
    left = Statistics(statistics, passes, statistics_stride)
    given = Arguments(out if is_wide else None, dq, split_dq, d_lse, delta, left, score_scale, scale, scoring)
    run_cta(_consumer, work, feed, given, V, C)
