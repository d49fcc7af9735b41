"""The warps that take tickets and fetch all that the consumers compute on, as far ahead as the rings allow.

Consecutive tokens come by TMA, if the launch has descriptors. Otherwise each thread copies its own share
of a tile, which serves any token order, and puts zeros in place of padding and of what lies outside a sequence.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from layoutc.kernels.gradients import statistics_row, statistics_slots
from layoutc.kernels.hopper.bias_matrix import fetch_matrices
from layoutc.kernels.hopper.dialect import (
    TILE,
    copied,
    copied_rows,
    copy_async,
    copy_by_tma,
    one_per_thread,
    sync_warpgroup,
)
from layoutc.kernels.hopper.rings import Ring, Rings, tile_in, vector_in, wait_until_empty
from layoutc.kernels.hopper.scores import STATISTICS, term_addresses
from layoutc.kernels.hopper.tiles import addresses_of
from layoutc.kernels.hopper.work import (
    NO_ROW,
    Item,
    Walk,
    Work,
    advance,
    column_at,
    find_item,
    find_share,
    find_walk,
    mask_at,
    own_tokens,
    walked_tokens,
)
from layoutc.kernels.records import NO_MATRIX, Strided
from layoutc.kernels.scores import BIAS, FIELDS_PER_BIAS, KEY_WORDS, QUERY_WORDS
from layoutc.kernels.tiles import Tokens, head_of
from layoutc.kernels.work import head_index


class Statistics(NamedTuple):
    """[batch, heads, passes, statistic, slots], as dQ writes it and dK/dV reads it."""

    pointer: gl.tensor
    passes: gl.tensor
    stride: gl.tensor


class Feed(NamedTuple):
    """What the producer fetches: the owned tensors, the two walked ones, and vectors. Whatever is not used is None.

    The first of each is q or k, and the others have the head size of v. A third descriptor is for the rest.
    """

    own: gl.tuple
    walked: gl.tuple
    descriptors: gl.tuple
    own_lse: gl.tensor
    walked_statistics: Statistics | None
    scoring: gl.tuple


@gluon.jit
def produce(work: Work, rings: Rings, feed: Feed, V: gl.constexpr, C: gl.constexpr) -> None:
    # A CTA that is not yet resident must not hold a ticket that others wait for.
    first_untaken = 0 if C.adds_dq else gl.num_programs(0)
    ticket = gl.atomic_add(work.tickets_taken, 1, sem="relaxed") if C.adds_dq else gl.program_id(0)
    own_turn, turn = 0, 0
    while ticket < work.batches * work.items:
        item = find_item(work, ticket, V, C)
        for consumer in range(C.consumers):
            row = find_share(item, consumer, V).row
            slot = wait_until_empty(rings.own, own_turn + consumer)
            if row != NO_ROW:
                _fetch_own(work, item, row, rings.own, slot, feed, V, C)
            _hand_over(rings, slot, ticket)
        own_turn += C.consumers
        for nth in range(work.walks):
            turn = _fetch_walk(work, item, find_walk(work, item, nth, V, C), rings, turn, feed, V, C)
        ticket = first_untaken + gl.atomic_add(work.tickets_taken, 1, sem="relaxed")
    for consumer in range(C.consumers):
        _hand_over(rings, wait_until_empty(rings.own, own_turn + consumer), ticket)


@gluon.jit
def _hand_over(rings: Rings, slot: gl.tensor, ticket: gl.tensor) -> None:
    rings.tickets.index(slot).store(gl.full([1], ticket, gl.int32, one_per_thread(gl.num_warps())))
    sync_warpgroup()
    mbarrier.arrive(rings.own.full.index(slot))
    async_copy.mbarrier_arrive(rings.own.full.index(slot), increment_count=False)


@gluon.jit
def _fetch_own(
    work: Work, item: Item, row: gl.tensor, ring: Ring, slot: gl.tensor, feed: Feed, V: gl.constexpr, C: gl.constexpr
) -> None:
    tokens = own_tokens(work, item, row, copied_rows(gl.num_warps()), V, C)
    for nth in gl.static_range(len(feed.own)):
        _copy_tile(tile_in(ring, slot, nth), feed.own[nth], item.batch, item.head, tokens, V.for_values if nth else V)
    if V.has_rest:
        _copy_tile(ring.rests.index(slot), feed.own[0], item.batch, item.head, tokens, V.for_rest)
    if feed.own_lse is not None:
        queries = own_tokens(work, item, row, one_per_thread(gl.num_warps()), V, C)
        first = feed.own_lse + head_index(item.batch, item.head, work.heads) * work.own_length
        copy_async(vector_in(ring, slot, 0), first + queries.index, queries.is_real)


@gluon.jit
def _copy_tile(
    tile: gl.shared_memory_descriptor,
    tensor: Strided,
    batch: gl.tensor,
    head: gl.tensor,
    tokens: Tokens,
    V: gl.constexpr,
) -> None:
    addresses, exists = addresses_of(head_of(tensor, batch, head, V), tokens, copied(gl.num_warps()), V)
    copy_async(tile, addresses, exists)


@gluon.jit
def _fetch_walk(
    work: Work, item: Item, walk: Walk, rings: Rings, turn: gl.tensor, feed: Feed, V: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    step, column, mask = walk.begin, column_at(work, walk.begin, C), mask_at(work, walk.begin, 0, C)
    while step < walk.end:
        # The lookups go ahead of the wait, which hides them.
        next_column, next_mask = column_at(work, step + 1, C), mask_at(work, step + 1, 0, C)
        if C.is_apart:
            _fill_slot(work, item, walk, step, column, rings, 2 * turn, feed, C.early_tile, V, C)
            _fill_slot(work, item, walk, step, column, rings, 2 * turn + 1, feed, 1 - C.early_tile, V, C)
        else:
            _fill_slot(work, item, walk, step, column, rings, turn, feed, 0, V, C)
        next_step, mask = advance(work, walk, step, mask, next_mask, V, C)
        column = gl.where(next_step == step, column + 1, next_column) if C.has_runs else next_column
        step, turn = next_step, turn + 1
    return turn


@gluon.jit
def _fill_slot(
    work: Work,
    item: Item,
    walk: Walk,
    step: gl.tensor,
    column: gl.tensor,
    rings: Rings,
    turn: gl.tensor,
    feed: Feed,
    FIRST: gl.constexpr,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """With the walked tensors' tiles from the `FIRST` on."""
    tiles: gl.constexpr = 1 if C.is_apart else 2
    ring, tokens = rings.walked, walked_tokens(work, walk, column, copied_rows(gl.num_warps()), V)
    slot = wait_until_empty(ring, turn)
    if feed.descriptors[0] is None:
        for nth in gl.static_range(FIRST, FIRST + tiles):
            tile = tile_in(ring, slot, nth - FIRST)
            _copy_tile(tile, feed.walked[nth], item.batch, walk.head, tokens, V.for_values if nth else V)
        if V.has_rest:
            _copy_tile(ring.rests.index(slot), feed.walked[0], item.batch, walk.head, tokens, V.for_rest)
    else:
        full = ring.full.index(slot)
        mbarrier.expect(full, TILE * (tiles * V.slice_dim + (V.for_rest.slice_dim if V.has_rest else 0)) * 2)
        for nth in gl.static_range(FIRST, FIRST + tiles):
            tile = tile_in(ring, slot, nth - FIRST).reshape([1, 1, TILE, V.slice_dim])
            copy_by_tma(feed.descriptors[nth], [item.batch, walk.head, tokens.first_slot, 0], full, tile)
        if V.has_rest:
            rest = ring.rests.index(slot).reshape([1, 1, TILE, V.for_rest.slice_dim])
            copy_by_tma(feed.descriptors[2], [item.batch, walk.head, tokens.first_slot, V.slice_dim], full, rest)
    if not C.is_apart or C.early_tile != FIRST:
        _copy_vectors(work, item, walk, column, ring, slot, feed, V, C)
    if V.matrix_term != NO_MATRIX:
        fetch_matrices(work, item, walk, step, column, rings.matrices, slot, feed.scoring, V, C)
    if feed.descriptors[0] is None or C.vectors > 0:
        async_copy.mbarrier_arrive(ring.full.index(slot), increment_count=False)


@gluon.jit
def _copy_vectors(
    work: Work,
    item: Item,
    walk: Walk,
    column: gl.tensor,
    ring: Ring,
    slot: gl.tensor,
    feed: Feed,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    tokens, statistics = walked_tokens(work, walk, column, one_per_thread(gl.num_warps()), V), feed.walked_statistics
    if statistics is not None:
        lse_row = statistics_row(item.batch, walk.head, walk.nth_pass, work.heads, statistics.passes, V)
        slots = statistics_slots(tokens, gl.arange(0, TILE, one_per_thread(gl.num_warps())), V)
        for nth in gl.static_range(STATISTICS):
            row = statistics.pointer + (lse_row + nth) * statistics.stride
            copy_async(vector_in(ring, slot, nth), row + slots, tokens.is_real if V.has_sequences else None)
    else:
        for nth in gl.static_range(V.bias_terms):
            if nth != V.matrix_term:
                bias = term_addresses(feed.scoring, BIAS + FIELDS_PER_BIAS * nth, item, walk, tokens, V)
                copy_async(vector_in(ring, slot, nth), bias, tokens.is_real)
    if V.has_dropout:
        words = term_addresses(feed.scoring, QUERY_WORDS if V.owns_keys else KEY_WORDS, item, walk, tokens, V)
        vector = vector_in(ring, slot, C.vectors - 1)
        copy_async(vector, words.to(gl.pointer_type(gl.float32)), tokens.is_real)
