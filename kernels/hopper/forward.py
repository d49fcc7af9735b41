"""Fused attention on Hopper, forward. Each consumer owns a tile of queries, as a program does in `kernels.forward`."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from layoutc.kernels.hopper.cta import own_factor, run_cta
from layoutc.kernels.hopper.dialect import DOWN, PAIRS, TILE, any_in_warp
from layoutc.kernels.hopper.producer import Feed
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
    drop,
    mask_tile,
    own_terms,
    positions_of,
    scores_of,
    step_at,
    weights_of,
)
from layoutc.kernels.hopper.tiles import (
    as_factor,
    beside_sums,
    load_sums,
    no_sums,
    scratch_rows,
    start_products,
    store_split,
    store_sums,
)
from layoutc.kernels.hopper.work import (
    NO_ROW,
    Item,
    Share,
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
from layoutc.kernels.online_softmax import MINUS_INFINITY, NO_PEAK, Softmax, normaliser, resumed
from layoutc.kernels.records import Strided, Tables
from layoutc.kernels.scores import kept_share
from layoutc.kernels.tiles import Tokens, head_of
from layoutc.kernels.work import SIZES, head_index

# Far within float16's range.
_LARGEST_WEIGHT = gl.constexpr(256.0)


class Arguments(NamedTuple):
    out: Strided
    lse: gl.tensor
    split_out: gl.tensor
    split_lse: gl.tensor
    score_scale: gl.tensor
    scoring: gl.tuple


@gluon.jit
def _lse_addresses(work: Work, item: Item, queries: Tokens, given: Arguments) -> gl.tensor:
    return given.lse + head_index(item.batch, item.head, work.heads) * work.own_length + queries.index


@gluon.jit
def _by_thread(pairs: gl.tensor) -> gl.tensor:
    """A row lies in the four threads of the third axis."""
    return pairs.reshape([TILE, TILE // 8, 4, 2])


@gluon.jit
def _sum_in_threads(weights: gl.tensor) -> gl.tensor:
    """[TILE, 4]. Each thread keeps its own share of a row's total, and they meet only at the end."""
    return gl.sum(gl.sum(_by_thread(weights), 3), 1)


@gluon.jit
def _beside(vector: gl.tensor, shares: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, shares.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _initial(work: Work, item: Item, share: Share, queries: Tokens, given: Arguments, V: gl.constexpr) -> Softmax:
    if V.continues:
        resuming = Tokens(queries.first_slot, queries.index, queries.is_real & (share.split < 0), queries.position)
        lse = gl.load(_lse_addresses(work, item, queries, given), resuming.is_real, other=MINUS_INFINITY)
        earlier = load_sums(head_of(given.out, item.batch, item.head, V), resuming, V.for_values)
        state = resumed(earlier / given.scoring.keep_scale if V.has_dropout else earlier, lse)
    else:
        state = Softmax(no_sums(V), gl.full([TILE], NO_PEAK, gl.float32, DOWN), gl.zeros([TILE], gl.float32, DOWN))
    shares = _sum_in_threads(gl.zeros([TILE, TILE], gl.float32, PAIRS))
    return Softmax(state.weighted, state.peak, shares + _beside(state.total / shares.shape[1], shares))


@gluon.jit
def _with_room_for(state: Softmax, scores: gl.tensor, score_scale: gl.tensor, V: gl.constexpr) -> Softmax:
    """Raises a peak only for a key that would outweigh those that its thread has met, so most steps rescale nothing.

    A key that dominates its row then still gets a weight of 1, which no rounding changes.
    """
    late_scale, highest = score_scale if V.scales_late else 1.0, gl.max(gl.max(_by_thread(scores), 3), 1)
    weight = weights_of(highest, score_scale, _beside(state.peak, highest), V)
    is_too_high = weight > gl.minimum(gl.maximum(state.total, 1.0), _LARGEST_WEIGHT)
    if any_in_warp(is_too_high):
        of_row = gl.convert_layout(gl.max(gl.where(is_too_high, highest, MINUS_INFINITY), 1), DOWN, assert_trivial=True)
        peak = gl.maximum(state.peak, of_row * late_scale)
        decay = gl.exp2(state.peak - peak)
        state = Softmax(state.weighted * beside_sums(decay, V), peak, state.total * _beside(decay, state.total))
    return state


@gluon.jit
def _absorb(
    state: Softmax,
    products: gl.tensor,
    positions: gl.tuple,
    terms: OwnTerms,
    work: Work,
    step: Step,
    given: Arguments,
    V: gl.constexpr,
    C: gl.constexpr,
) -> Softmax:
    v = walked_tile(step.ring, step.slot, 1, C)
    scores = scores_of(products, given.score_scale, given.scoring, terms, positions, step, V)
    scores = mask_tile(scores, MINUS_INFINITY, work, step, V, C)
    state = _with_room_for(state, scores, given.score_scale, V)
    weights = weights_of(scores, given.score_scale, state.peak[:, None], V)
    kept = as_factor(drop(weights, given.scoring, terms, step, V), v)
    weighted = warpgroup_mma(kept, v, state.weighted, is_async=True)
    total = state.total + _sum_in_threads(weights)
    return Softmax(warpgroup_mma_wait(0, deps=[weighted, kept])[0], state.peak, total)


@gluon.jit
def _finish(
    state: Softmax,
    spent: gl.shared_memory_descriptor,
    work: Work,
    item: Item,
    share: Share,
    queries: Tokens,
    given: Arguments,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    total = gl.convert_layout(gl.sum(state.total, 1), DOWN, assert_trivial=True)
    total, lse = normaliser(Softmax(state.weighted, state.peak, total))
    out = state.weighted * beside_sums(1.0 / total, V)
    if V.has_splits and share.split >= 0:
        rows = scratch_rows(work, item, share)
        store_split(given.split_out, rows, out, V.for_values)
        gl.store(given.split_lse + rows, lse)
    else:
        head = head_of(given.out, item.batch, item.head, V)
        store_sums(head, kept_share(out, given.scoring, V), spent, work, item, share, V.for_values, C)
        gl.store(_lse_addresses(work, item, queries, given), lse, queries.is_real)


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
        q = own_factor(rings, own_slot, 0, C)
        if C.own_in_registers and not V.has_rest:
            release(rings.own, own_slot)
        terms = own_terms(given.scoring, work, item, walk, queries, V)
        state = _initial(work, item, share, queries, given, V)
        while number < walk.end:
            next_mask = mask_at(work, number + 1, CONSUMER, C)
            slot = wait_for_step(rings.walked, turn, C)
            if takes_step(share, mask, V, C):
                step = step_at(rings, slot, work, walk, number, mask, share.row, CONSUMER, V, C)
                positions = positions_of(terms, work, step, V, C)
                products = start_products(q, rings, own_slot, slot, V, C)
                wait_for_late_tile(rings.walked, turn, C)
                products = warpgroup_mma_wait(0, deps=[products])
                release_early_tile(rings.walked, slot, C)
                state = _absorb(state, products, positions, terms, work, step, given, V, C)
            else:
                skip_step(rings.walked, slot, turn, C)
            release(rings.walked, slot)
            number, mask = advance(work, walk, number, mask, next_mask, V, C)
            turn += 1
        if share.row != NO_ROW:
            if V.has_sequences:
                # Reading the item again leaves the loop the registers for its bounds.
                item = find_item(work, ticket, V, C)
                share = find_share(item, CONSUMER, V)
                queries = own_tokens(work, item, share.row, DOWN, V, C)
            _finish(state, tile_in(rings.own, own_slot, 0), work, item, share, queries, given, V, C)
        if V.has_rest or not C.own_in_registers:
            release(rings.own, own_slot)
        own_turn += C.consumers
        own_slot, ticket = receive(rings, own_turn)


@gluon.jit(do_not_specialize=SIZES)
def hopper_forward(
    q: Strided,
    k: Strided,
    v: Strided,
    k_descriptor: gl.tensor,
    v_descriptor: gl.tensor,
    rest_descriptor: gl.tensor,
    out: Strided,
    lse: gl.tensor,
    split_out: gl.tensor,
    split_lse: gl.tensor,
    tables: Tables,
    tickets_taken: gl.tensor,
    list_start: gl.tensor,
    batches: gl.tensor,
    items: gl.tensor,
    splits: gl.tensor,
    heads: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    order_batch_stride: gl.tensor,
    score_scale: gl.tensor,
    scoring: gl.tuple,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    listed, tickets_taken, items = find_list(tables, list_start, tickets_taken, items, V)
    work = Work(tables, listed, tickets_taken, batches, items, 1, splits, heads, queries, keys, order_batch_stride)
    feed = Feed((q,), (k, v), (k_descriptor, v_descriptor, rest_descriptor), None, None, scoring)
    given = Arguments(out, lse, split_out, split_lse, score_scale, scoring)
    run_cta(_consumer, work, feed, given, V, C)
