"""dQ as a fifth product of the dK/dV kernel, added to float32 totals in an order that the schedule has fixed.

The consumers leave each step's dS in shared memory, and a warpgroup of its own multiplies that by all their keys. It
hands the results in turn to two *writers*. Each is a warp that waits until a tile's counter shows the step's place in
the order, adds by TMA, and then counts. The order is that of the tickets, and only a running CTA takes one. So whatever
a writer waits for is already under way, however few CTAs are resident.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from layoutc.kernels.hopper.dialect import (
    PAIRS,
    TILE,
    UNSWIZZLED,
    add_by_tma,
    one_per_thread,
    store_by_tma,
    swizzled,
    sync_warpgroup,
)
from layoutc.kernels.hopper.dq_totals import by_register
from layoutc.kernels.hopper.rings import (
    Ring,
    Rings,
    barriers,
    receive,
    release,
    tile_in,
    wait_until_empty,
    wait_until_full,
)
from layoutc.kernels.hopper.work import SKIPPED, Work, column_at, find_item, find_walk, mask_at
from layoutc.schedule import settings

WRITERS = gl.constexpr(settings.WRITERS)
# In place of a tile, it ends a writer.
_NO_TILE = gl.constexpr(-1)


class Totals(NamedTuple):
    """dQ's, as `dq_totals` describes them, and how many results each tile of queries has had."""

    descriptor: gl.tensor
    counters: gl.tensor
    tiles: gl.tensor


@gluon.jit
def make_rings(dtype: gl.constexpr, V: gl.constexpr, C: gl.constexpr) -> tuple[Ring, Ring]:
    """For dS, with a tile from each consumer in a slot; and for the results, with a note of their tile and place."""
    d_scores = gl.allocate_shared_memory(dtype, [C.d_scores_slots * C.consumers, TILE, TILE], swizzled(2))
    results = gl.allocate_shared_memory(gl.float32, [WRITERS * (V.slice_dim // TILE), TILE, TILE], swizzled(2, 32))
    notes = gl.allocate_shared_memory(gl.int64, [WRITERS, 1], UNSWIZZLED)
    return (
        Ring(d_scores, d_scores, notes, barriers(C.d_scores_slots, C.consumers), barriers(C.d_scores_slots, 1)),
        Ring(results, results, notes, barriers(WRITERS, 1), barriers(WRITERS, 1)),
    )


@gluon.jit
def share_d_scores(d_scores: gl.tensor, rings: Rings, turn: gl.tensor, CONSUMER: gl.constexpr) -> None:
    """Their reader fences them, which keeps that wait out of the consumers' loop."""
    slot = wait_until_empty(rings.d_scores, turn)
    tile_in(rings.d_scores, slot, CONSUMER).store(d_scores)
    mbarrier.arrive(rings.d_scores.full.index(slot))


@gluon.jit
def _hand_to_writer(ring: Ring, slot: gl.tensor, tile: gl.tensor, place: gl.tensor) -> None:
    note = (gl.to_tensor(tile).to(gl.int64) << 32) | place
    ring.vectors.index(slot).store(gl.full([1], note, gl.int64, one_per_thread(4)))
    fence_async_shared()
    mbarrier.arrive(ring.full.index(slot))


@gluon.jit
def _owners_of_keys(work: Work, step: gl.tensor, C: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """For each consumer's dS. One that skips the step leaves zeros, which must not meet NaN in its own keys."""
    gl.static_assert(C.consumers == 2)
    return (mask_at(work, step, 0, C) == SKIPPED).to(gl.int32), (mask_at(work, step, 1, C) != SKIPPED).to(gl.int32)


@gluon.jit
def _multiply_step(
    rings: Rings, first_own_slot: gl.tensor, owners: gl.tuple, turn: gl.tensor, V: gl.constexpr, C: gl.constexpr
) -> None:
    """TILE columns of dQ at a time, which is all that the consumers leave registers for."""
    slot = turn % C.d_scores_slots
    for part in gl.static_range(V.slice_dim // TILE):
        dq = gl.zeros([TILE, TILE], gl.float32, PAIRS)
        for nth in gl.static_range(C.consumers):
            k = tile_in(rings.own, first_own_slot + owners[nth], 0).slice(part * TILE, TILE, 1)
            dq = warpgroup_mma(
                tile_in(rings.d_scores, slot, nth).permute((1, 0)), k, dq, use_acc=nth > 0, is_async=True
            )
        if part == 0:
            wait_until_empty(rings.results, turn)
        result = warpgroup_mma_wait(0, deps=[dq])
        if (part + 1) * TILE == V.slice_dim:
            release(rings.d_scores, slot)
        tile_in(rings.results, turn % WRITERS, part).store(by_register(result))


@gluon.jit
def multiply(work: Work, rings: Rings, totals: Totals, V: gl.constexpr, C: gl.constexpr) -> None:
    """Follows the consumers through their items, and shares their owned slots."""
    own_turn, turn = gl.to_tensor(0), 0
    own_slot, ticket = receive(rings, own_turn)
    while ticket < work.batches * work.items:
        item = find_item(work, ticket, V, C)
        for nth in range(work.walks):
            walk = find_walk(work, item, nth, V, C)
            first_tile = (item.batch * work.heads + walk.head) * totals.tiles
            owners = _owners_of_keys(work, walk.begin, C)
            for step in range(walk.begin, walk.end):
                wait_until_full(rings.d_scores, turn, False)
                # After the fence, which would wait for these.
                column, place = column_at(work, step, C), gl.load(work.tables.places + step)
                next_owners = _owners_of_keys(work, step + 1, C)
                _multiply_step(rings, own_slot, owners, turn, V, C)
                _hand_to_writer(rings.results, turn % WRITERS, first_tile + column, place)
                owners, turn = next_owners, turn + 1
        for consumer in gl.static_range(C.consumers):
            release(rings.own, wait_until_full(rings.own, own_turn + consumer, True))
        own_turn += C.consumers
        own_slot, ticket = receive(rings, own_turn)
    for writer in gl.static_range(WRITERS):
        _hand_to_writer(rings.results, wait_until_empty(rings.results, turn + writer), _NO_TILE, 0)


@gluon.jit
def _read_note(ring: Ring, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    note = gl.max(ring.vectors.index(wait_until_full(ring, turn, True)).load(one_per_thread(1)), 0)
    return (note >> 32).to(gl.int32), note.to(gl.int32)


@gluon.jit
def _run(PTX: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def write(rings: Rings, totals: Totals, WRITER: gl.constexpr, V: gl.constexpr) -> None:
    parts: gl.constexpr = V.slice_dim // TILE
    ring, turn = rings.results, gl.to_tensor(WRITER)
    tile, place = _read_note(ring, turn)
    while tile != _NO_TILE:
        while gl.atomic_add(totals.counters + tile, 0, sem="acquire") != place:
            pass
        # The counters are ordinary memory, and TMA goes through the async proxy.
        _run("fence.proxy.async.global;")
        for part in gl.static_range(parts):
            if place == 0:
                store_by_tma(totals.descriptor, [(tile * parts + part) * TILE, 0], tile_in(ring, WRITER, part))
            else:
                add_by_tma(totals.descriptor, [(tile * parts + part) * TILE, 0], tile_in(ring, WRITER, part))
        _run("cp.async.bulk.wait_group.read 0;")
        sync_warpgroup()
        release(ring, WRITER)
        _run("cp.async.bulk.wait_group 0;")
        _run("fence.proxy.async.global;")
        sync_warpgroup()
        gl.atomic_add(totals.counters + tile, 1, sem="release")
        turn += WRITERS
        tile, place = _read_note(ring, turn)
