"""Fused attention on Hopper, dK and dV. A consumer owns a tile of keys, as a program does in `kernels.backward_kv`.

Where registers are short, a step makes its two tiles of products *in turn*. Where even the sums do not fit together, a
launch makes one gradient, and the other is None. For long rows of narrower heads, the kernel can make dQ too: see
`ordered_dq`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from layoutc.kernels.hopper.cta import own_factor, renewed, run_cta
from layoutc.kernels.hopper.dialect import DOWN, PAIRS, TILE, anew
from layoutc.kernels.hopper.gradients import (
    Gradient,
    Slots,
    add_product,
    factor_of_d_scores,
    finish_gradient,
    finish_scaled,
    no_gradient,
    start_both_products,
    undropped_gradient,
)
from layoutc.kernels.hopper.ordered_dq import Totals, share_d_scores
from layoutc.kernels.hopper.producer import Feed, Statistics
from layoutc.kernels.hopper.rings import (
    Rings,
    receive,
    release,
    release_early_tile,
    skip_step,
    tile_in,
    wait_for_late_tile,
    wait_for_step,
    walked_tile,
)
from layoutc.kernels.hopper.scores import (
    OwnTerms,
    Step,
    across,
    drop,
    mask_tile,
    own_terms,
    positions_of,
    scores_of,
    step_at,
    weights_of,
)
from layoutc.kernels.hopper.tiles import as_factor, no_sums, start_pair_products, start_products, widened
from layoutc.kernels.hopper.work import (
    NO_ROW,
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
from layoutc.kernels.records import Strided, Tables
from layoutc.kernels.scores import kept_share
from layoutc.kernels.work import SIZES


class Arguments(NamedTuple):
    dk: Strided
    dv: Strided
    split_dk: gl.tensor
    split_dv: gl.tensor
    score_scale: gl.tensor
    scale: gl.tensor
    scoring: gl.tuple
    totals: Totals


class Owned(NamedTuple):
    """What a consumer holds of its keys."""

    k: gl.tensor
    v: gl.tensor
    terms: OwnTerms


@gluon.jit
def _negated_now(row: gl.tensor) -> gl.tensor:
    """As a whole tile. Left to the compiler, it is made between two products, which then wait for each other."""
    tile = gl.broadcast(row, gl.zeros([TILE, TILE], gl.float32, PAIRS))[0]
    return gl.inline_asm_elementwise("neg.f32 $0, $1;", "=f,f", [tile], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _add_to_dk(
    dk: Gradient,
    d_scores: gl.tensor,
    slots: Slots,
    step: Step,
    CONSUMER: gl.constexpr,
    V: gl.constexpr,
    C: gl.constexpr,
) -> Gradient:
    """It waits for every product."""
    if C.adds_dq:
        q = walked_tile(step.ring, step.slot, 0, C)
        factor = as_factor(d_scores, q)
        started = warpgroup_mma(factor, q, dk.tile, is_async=True)
        share_d_scores(d_scores.to(q.dtype), slots.rings, slots.turn, CONSUMER)
        dk = Gradient(warpgroup_mma_wait(0, deps=[started, factor])[0], dk.rest)
    else:
        dk = add_product(dk, d_scores, step, V, C)
    return dk


@gluon.jit
def _accumulate(
    dk: Gradient,
    dv: gl.tensor,
    own: Owned,
    slots: Slots,
    work: Work,
    step: Step,
    given: Arguments,
    CONSUMER: gl.constexpr,
    V: gl.constexpr,
    C: gl.constexpr,
) -> tuple[Gradient, gl.tensor]:
    """Adds to dK, and to dV if the launch makes it."""
    starts_at_delta: gl.constexpr = not (V.has_dropout or C.is_apart)
    # Products of two shared tiles leave other reads of shared memory no bandwidth, so the statistics are read first.
    # Delta then needs no registers of its own: it is where the second product's sums begin.
    lse, positions = None if C.is_apart else across(step, 0), positions_of(own.terms, work, step, V, C)
    less_delta = _negated_now(across(step, 1)) if starts_at_delta else None
    products, d_weights = start_both_products(own.k, own.v, less_delta, slots, V, C)
    products = warpgroup_mma_wait(1, deps=[products])
    scores = scores_of(products, given.score_scale, given.scoring, own.terms, positions, step, V)
    weights = weights_of(scores, given.score_scale, across(step, 0) if C.is_apart else lse, V)
    d_out = walked_tile(step.ring, step.slot, 1, C)
    if given.dv is None:
        weights = mask_tile(factor_of_d_scores(weights, products, positions, given.scoring, V), 0.0, work, step, V, C)
    else:
        weights = mask_tile(weights, 0.0, work, step, V, C)
        kept = as_factor(drop(weights, given.scoring, own.terms, step, V), d_out)
        weights = factor_of_d_scores(weights, products, positions, given.scoring, V)
    if C.early_dv:
        dv = warpgroup_mma(kept, d_out, dv, is_async=True)
        d_weights = warpgroup_mma_wait(1, deps=[d_weights])
    else:
        d_weights, weights = warpgroup_mma_wait(0, deps=[d_weights, weights])
    if not starts_at_delta:
        d_weights = undropped_gradient(d_weights, given.scoring, own.terms, step, V) - across(step, 1)
    d_scores = (weights * d_weights).to(d_out.dtype)
    if given.dv is not None and not C.early_dv:
        dv = warpgroup_mma(kept, d_out, dv, is_async=True)
    dk = _add_to_dk(dk, d_scores, slots, step, CONSUMER, V, C)
    if given.dv is not None:
        dv, kept = warpgroup_mma_wait(0, deps=[dv, kept])
    return dk, dv


@gluon.jit
def _kept_alone(
    own: Owned, slots: Slots, work: Work, step: Step, given: Arguments, V: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """The weights that multiply dO, with no other product in flight."""
    positions = positions_of(own.terms, work, step, V, C)
    products = start_products(own.k, slots.rings, slots.own, step.slot, V, C)
    wait_for_late_tile(step.ring, slots.turn, C)
    lse = across(step, 0)
    products = warpgroup_mma_wait(0, deps=[products])
    release_early_tile(step.ring, step.slot, C)
    scores = scores_of(products, given.score_scale, given.scoring, own.terms, positions, step, V)
    weights = mask_tile(weights_of(scores, given.score_scale, lse, V), 0.0, work, step, V, C)
    return as_factor(drop(weights, given.scoring, own.terms, step, V), walked_tile(step.ring, step.slot, 1, C))


@gluon.jit
def _accumulate_in_turn(
    dk: Gradient,
    dv: gl.tensor,
    own: Owned,
    slots: Slots,
    work: Work,
    step: Step,
    given: Arguments,
    CONSUMER: gl.constexpr,
    V: gl.constexpr,
    C: gl.constexpr,
) -> tuple[Gradient, gl.tensor]:
    """dS takes the weights as they were rounded for dV, which hold half as many registers."""
    gl.static_assert(not (V.has_dropout or V.has_score_function))
    kept, d_out = _kept_alone(own, slots, work, step, given, V, C), walked_tile(step.ring, step.slot, 1, C)
    d_weights = start_pair_products(own.v, d_out, _negated_now(across(step, 1)))
    started = warpgroup_mma(kept, d_out, dv, is_async=True)
    # dS is made while the tensor cores work on dV.
    d_weights = warpgroup_mma_wait(1, deps=[d_weights])
    dk = _add_to_dk(dk, widened(kept) * d_weights, slots, step, CONSUMER, V, C)
    return dk, warpgroup_mma_wait(0, deps=[started, kept])[0]


@gluon.jit
def _take_step(
    dk: Gradient,
    dv: gl.tensor,
    own: Owned,
    slots: Slots,
    work: Work,
    step: Step,
    given: Arguments,
    CONSUMER: gl.constexpr,
    V: gl.constexpr,
    C: gl.constexpr,
) -> tuple[Gradient, gl.tensor]:
    if given.dk is None:
        kept, d_out = _kept_alone(own, slots, work, step, given, V, C), walked_tile(step.ring, step.slot, 1, C)
        dv = warpgroup_mma_wait(0, deps=[warpgroup_mma(kept, d_out, dv, is_async=True), kept])[0]
    elif C.in_turn:
        dk, dv = _accumulate_in_turn(dk, dv, own, slots, work, step, given, CONSUMER, V, C)
    else:
        dk, dv = _accumulate(dk, dv, own, slots, work, step, given, CONSUMER, V, C)
    return dk, dv


@gluon.jit
def _consumer(
    work: Work, rings: Rings, given: Arguments, CONSUMER: gl.constexpr, V: gl.constexpr, C: gl.constexpr
) -> None:
    own_turn, turn = gl.to_tensor(CONSUMER), 0
    own_slot, ticket = receive(rings, own_turn)
    while ticket < work.batches * work.items:
        item = find_item(work, ticket, V, C)
        share = find_share(item, CONSUMER, V)
        dk, dv = no_gradient(V), no_sums(V)
        if C.own_in_registers:
            k, v = own_factor(rings, own_slot, 0, C, True), own_factor(rings, own_slot, 1, C, True)
        for nth in range(work.walks):
            walk = find_walk(work, item, nth, V, C)
            number, mask = walk.begin, mask_at(work, walk.begin, CONSUMER, C)
            terms = own_terms(given.scoring, work, item, walk, own_tokens(work, item, share.row, DOWN, V, C), V)
            while number < walk.end:
                next_mask = mask_at(work, number + 1, CONSUMER, C)
                if C.own_in_registers:
                    k, v = renewed(k, number), renewed(v, number)
                slot = wait_for_step(rings.walked, turn, C)
                if takes_step(share, mask, V, C):
                    step = step_at(rings, slot, work, walk, number, mask, share.row, CONSUMER, V, C)
                    if C.own_in_registers:
                        own = Owned(k, v, terms)
                    else:
                        # Otherwise the owned tiles' sixteen descriptors are spilled.
                        first = tile_in(rings.own, anew(own_slot), 0)
                        own = Owned(first, None if given.dk is None else tile_in(rings.own, anew(own_slot), 1), terms)
                    slots = Slots(rings, own_slot, slot, turn)
                    dk, dv = _take_step(dk, dv, own, slots, work, step, given, CONSUMER, V, C)
                else:
                    skip_step(rings.walked, slot, turn, C)
                    if C.adds_dq:
                        share_d_scores(gl.zeros([TILE, TILE], rings.own.tiles.dtype, PAIRS), rings, turn, CONSUMER)
                release(rings.walked, slot)
                number, mask = advance(work, walk, number, mask, next_mask, V, C)
                turn += 1
        if share.row != NO_ROW:
            # Reading the item again spares the loop its registers.
            item = find_item(work, ticket, V, C)
            share = find_share(item, CONSUMER, V)
            if given.dk is not None:
                finish_scaled(given.dk, given.split_dk, dk, given.scale, rings.own, own_slot, work, item, share, V, C)
            if given.dv is not None:
                dv, spent = kept_share(dv, given.scoring, V), tile_in(rings.own, own_slot, 0 if given.dk is None else 1)
                finish_gradient(given.dv, given.split_dv, dv, spent, work, item, share, V.for_values, C)
        release(rings.own, own_slot)
        own_turn += C.consumers
        own_slot, ticket = receive(rings, own_turn)


@gluon.jit(do_not_specialize=SIZES)
def hopper_backward_kv(
    q: Strided,
    k: Strided,
    v: Strided,
    q_descriptor: gl.tensor,
    d_out_descriptor: gl.tensor,
    rest_descriptor: gl.tensor,
    d_out: Strided,
    statistics: gl.tensor,
    dk: Strided,
    dv: Strided,
    split_dk: gl.tensor,
    split_dv: gl.tensor,
    totals_descriptor: gl.tensor,
    counters: gl.tensor,
    tiles: gl.tensor,
    tables: Tables,
    tickets_taken: gl.tensor,
    list_start: gl.tensor,
    batches: gl.tensor,
    items: gl.tensor,
    walks: gl.tensor,
    splits: gl.tensor,
    heads: gl.tensor,
    passes: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    statistics_stride: gl.tensor,
    order_batch_stride: gl.tensor,
    score_scale: gl.tensor,
    scale: gl.tensor,
    scoring: gl.tuple,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    listed, tickets_taken, items = find_list(tables, list_start, tickets_taken, items, V)
    work = Work(tables, listed, tickets_taken, batches, items, walks, splits, heads, keys, queries, order_batch_stride)
    left = Statistics(statistics, passes, statistics_stride)
    descriptors = (q_descriptor, d_out_descriptor, rest_descriptor)
    feed = Feed((k,) if dk is None else (k, v), (q, d_out), descriptors, None, left, scoring)
    totals = Totals(totals_descriptor, counters, tiles)
    given = Arguments(dk, dv, split_dk, split_dv, score_scale, scale, scoring, totals)
    run_cta(_consumer, work, feed, given, V, C)
