"""What the Hopper backward kernels share: products, gradients through dropout and scores, and writing a result."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from layoutc.kernels.hopper.dialect import DOWN
from layoutc.kernels.hopper.rings import Ring, Rings, release_early_tile, tile_in, wait_for_late_tile, walked_tile
from layoutc.kernels.hopper.scores import OwnTerms, Step, drop
from layoutc.kernels.hopper.tiles import (
    as_factor,
    beside_sums,
    load_sums,
    no_sums,
    scratch_rows,
    start_pair_products,
    start_products,
    store_split,
    store_sums,
)
from layoutc.kernels.hopper.work import Item, Share, Work, own_tokens, written_tokens
from layoutc.kernels.records import Strided
from layoutc.kernels.scores import but_for_sole_keys, kept_share
from layoutc.kernels.tiles import head_of


class Slots(NamedTuple):
    """Where a consumer's tiles are. `turn` counts its steps."""

    rings: Rings
    own: gl.tensor
    walked: gl.tensor
    turn: gl.tensor


class Gradient(NamedTuple):
    """The sums of dQ or dK. Where there is no such tile, a number stands in."""

    tile: gl.tensor
    rest: gl.tensor


@gluon.jit
def no_gradient(V: gl.constexpr) -> Gradient:
    return Gradient(no_sums(V), no_sums(V.for_rest) if V.has_rest else gl.to_tensor(0))


@gluon.jit
def start_both_products(
    own_first: gl.tensor, own_second: gl.tensor, added: gl.tensor, slots: Slots, V: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Those of q and k, and those of dO and v plus `added`. Only the latter may outlast a wait for all but one."""
    ring = slots.rings.walked
    if C.is_apart:
        d_weights = start_pair_products(own_second, walked_tile(ring, slots.walked, 1, C), added)
        wait_for_late_tile(ring, slots.turn, C)
        products = start_products(own_first, slots.rings, slots.own, slots.walked, V, C)
        d_weights = warpgroup_mma_wait(1, deps=[d_weights])
        release_early_tile(ring, slots.walked, C)
        products = warpgroup_mma_wait(0, deps=[products])
    else:
        products = start_products(own_first, slots.rings, slots.own, slots.walked, V, C)
        d_weights = start_pair_products(own_second, walked_tile(ring, slots.walked, 1, C), added)
    return products, d_weights


@gluon.jit
def add_product(gradient: Gradient, d_scores: gl.tensor, step: Step, V: gl.constexpr, C: gl.constexpr) -> Gradient:
    """Of `d_scores` and the walked q or k. It waits for every product."""
    walked = walked_tile(step.ring, step.slot, 0, C)
    factor = as_factor(d_scores, walked)
    tile, rest = warpgroup_mma(factor, walked, gradient.tile, is_async=True), gradient.rest
    if V.has_rest:
        walked_rest = step.ring.rests.index(step.slot)
        started = warpgroup_mma(as_factor(factor, walked_rest), walked_rest, rest, is_async=True)
        sums, rest, factor = warpgroup_mma_wait(0, deps=[tile, started, factor])
    else:
        sums, factor = warpgroup_mma_wait(0, deps=[tile, factor])
    return Gradient(sums, rest)


@gluon.jit
def undropped_gradient(
    d_weights: gl.tensor, scoring: gl.tuple, terms: OwnTerms, step: Step, V: gl.constexpr
) -> gl.tensor:
    return kept_share(drop(d_weights, scoring, terms, step, V), scoring, V)


@gluon.jit
def factor_of_d_scores(
    weights: gl.tensor, products: gl.tensor, positions: gl.tuple, scoring: gl.tuple, V: gl.constexpr
) -> gl.tensor:
    """The weights times a score function's derivative. Taking that in here frees the products early."""
    weights = but_for_sole_keys(weights, V)
    if V.has_score_function:
        weights = V.score_gradient(products, weights, *positions, scoring, V)
    return weights


@gluon.jit
def finish_gradient(
    gradient: Strided,
    scratch: gl.tensor,
    sums: gl.tensor,
    spent: gl.shared_memory_descriptor,
    work: Work,
    item: Item,
    share: Share,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    if V.has_splits and share.split >= 0:
        store_split(scratch, scratch_rows(work, item, share), sums, V)
    else:
        head = head_of(gradient, item.batch, item.head, V)
        if V.has_padding and V.owns_keys:
            # A padded key took no part, and its row may hold anything.
            sums = gl.where(beside_sums(own_tokens(work, item, share.row, DOWN, V, C).is_real, V), sums, 0.0)
        if V.continues:
            sums += load_sums(head, written_tokens(work, item, share, DOWN, V, C), V)
        store_sums(head, sums, spent, work, item, share, V, C)


@gluon.jit
def finish_scaled(
    result: Strided,
    scratch: gl.tensor,
    gradient: Gradient,
    scale: gl.tensor,
    own: Ring,
    slot: gl.tensor,
    work: Work,
    item: Item,
    share: Share,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """dQ or dK. Where the kernel adds up dQ, its last step may still be reading the keys."""
    spent = tile_in(own, slot, 1 if C.adds_dq else 0)
    finish_gradient(result, scratch, gradient.tile * scale, spent, work, item, share, V, C)
    if V.has_rest:
        finish_gradient(result, scratch, gradient.rest * scale, own.rests.index(slot), work, item, share, V.for_rest, C)
