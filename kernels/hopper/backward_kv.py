"""Fused attention on Hopper, dK and dV. A consumer owns a tile of keys, as a program does in `kernels.backward_kv`."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from layoutc.kernels.hopper.cta import receive, run_cta
from layoutc.kernels.hopper.dialect import DOWN, PAIRS, TILE, anew
from layoutc.kernels.hopper.gradients import finish_gradient, times_derivative, undropped_gradient
from layoutc.kernels.hopper.producer import Feed, Rings, Statistics
from layoutc.kernels.hopper.rings import release, tile_in, wait_until_full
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
from layoutc.kernels.hopper.tiles import as_factor, no_sums, start_pair_products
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
def _accumulate(
    dk: gl.tensor, dv: gl.tensor, own: Owned, work: Work, step: Step, given: Arguments, V: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    q, d_out = tile_in(step.ring, step.slot, 0), tile_in(step.ring, step.slot, 1)
    # Products of two shared tiles leave other reads of shared memory no bandwidth, so the statistics are read first.
    # Delta then needs no registers of its own: it is where the second product's sums begin.
    lse, positions = across(step, 0), positions_of(own.terms, work, step, V, C)
    less_delta = None if V.has_dropout else _negated_now(across(step, 1))
    products = start_pair_products(own.k, q, None)
    d_weights = start_pair_products(own.v, d_out, less_delta)
    products = warpgroup_mma_wait(1, deps=[products])
    scores = scores_of(products, given.score_scale, given.scoring, own.terms, positions, step, V)
    weights = mask_tile(weights_of(scores, given.score_scale, lse, V), 0.0, work, step, V, C)
    kept = as_factor(drop(weights, given.scoring, own.terms, step, V), d_out)
    weights = times_derivative(weights, products, positions, given.scoring, V)
    if C.early_dv:
        dv = warpgroup_mma(kept, d_out, dv, is_async=True)
        d_weights = warpgroup_mma_wait(1, deps=[d_weights])
    else:
        d_weights, weights = warpgroup_mma_wait(0, deps=[d_weights, weights])
    if V.has_dropout:
        d_weights = undropped_gradient(d_weights, given.scoring, own.terms, step, V) - across(step, 1)
    d_scores = as_factor(weights * d_weights, q)
    if not C.early_dv:
        dv = warpgroup_mma(kept, d_out, dv, is_async=True)
    dk = warpgroup_mma(d_scores, q, dk, is_async=True)
    dk, dv, kept, d_scores = warpgroup_mma_wait(0, deps=[dk, dv, kept, d_scores])
    return dk, dv


@gluon.jit
def _consumer(
    work: Work, rings: Rings, given: Arguments, CONSUMER: gl.constexpr, V: gl.constexpr, C: gl.constexpr
) -> None:
    gl.static_assert(not C.own_in_registers)
    own_turn, turn = gl.to_tensor(CONSUMER), 0
    own_slot, ticket = receive(rings, own_turn)
    while ticket < work.batches * work.items:
        item = find_item(work, ticket, V, C)
        share = find_share(item, CONSUMER, V)
        dk, dv = no_sums(V), no_sums(V)
        for nth in range(work.walks):
            walk = find_walk(work, item, nth, V, C)
            number, mask = walk.begin, mask_at(work, walk.begin, CONSUMER, C)
            terms = own_terms(given.scoring, work, item, walk, own_tokens(work, item, share.row, DOWN, V, C), V)
            while number < walk.end:
                next_mask = mask_at(work, number + 1, CONSUMER, C)
                slot = wait_until_full(rings.walked, turn, C.by_tma)
                if takes_step(share, mask, V, C):
                    step = step_at(rings.walked, slot, work, walk, number, mask, share.row, CONSUMER, V, C)
                    # Otherwise the owned tiles' sixteen descriptors are spilled.
                    own = Owned(tile_in(rings.own, anew(own_slot), 0), tile_in(rings.own, anew(own_slot), 1), terms)
                    dk, dv = _accumulate(dk, dv, own, work, step, given, V, C)
                release(rings.walked, slot)
                number, mask = advance(work, walk, number, mask, next_mask, V, C)
                turn += 1
        if share.row != NO_ROW:
            # Reading the item again spares the loop its registers.
            item = find_item(work, ticket, V, C)
            share = find_share(item, CONSUMER, V)
            dk, dv = dk * given.scale, kept_share(dv, given.scoring, V)
            finish_gradient(given.dk, given.split_dk, dk, tile_in(rings.own, own_slot, 0), work, item, share, V, C)
            finish_gradient(given.dv, given.split_dv, dv, tile_in(rings.own, own_slot, 1), work, item, share, V, C)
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
    d_out: Strided,
    statistics: gl.tensor,
    dk: Strided,
    dv: Strided,
    split_dk: gl.tensor,
    split_dv: gl.tensor,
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
    feed = Feed((k, v), (q, d_out), (q_descriptor, d_out_descriptor), None, left, scoring)
    given = Arguments(dk, dv, split_dk, split_dv, score_scale, scale, scoring)
    run_cta(_consumer, work, feed, given, V, C)
