"""dQ as a fifth product of the dK/dV kernel, added to float32 totals in an order that the schedule has fixed.

The consumers leave each step's dS in shared memory, and take turns to multiply it by all their keys. Each hands its
results to a *writer*, a warp that waits until a tile's counter shows the step's place in the order, adds by TMA, and
then counts. The order is that of the tickets, and only a running CTA takes one. So whatever a writer waits for is
already under way, however few CTAs are resident.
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
    IN_ONE_WARP,
    ONE_PER_THREAD,
    TILE,
    UNSWIZZLED,
    add_by_tma,
    store_by_tma,
    summed,
    swizzled,
    sync_warpgroup,
)
from layoutc.kernels.hopper.rings import Ring, Rings, barriers, release, tile_in, wait_until_empty, wait_until_full
from layoutc.kernels.hopper.work import Item, Walk, Work, column_at
from layoutc.kernels.work import head_index

# In place of a tile, it ends a writer.
_NO_TILE = gl.constexpr(-1)


class Totals(NamedTuple):
    """dQ's, as [batch * heads * tiles * TILE, slice_dim], and how many results each of those tiles has had."""

    descriptor: gl.tensor
    counters: gl.tensor
    tiles: gl.tensor


@gluon.jit
def make_rings(dtype: gl.constexpr, V: gl.constexpr, C: gl.constexpr) -> tuple[Ring, Ring]:
    """For dS, with a tile from each consumer in a slot; and for the results, with their tile and place as vectors."""
    d_scores = gl.allocate_shared_memory(dtype, [C.consumers * C.consumers, TILE, TILE], swizzled(2))
    results = gl.allocate_shared_memory(gl.float32, [C.consumers, TILE, V.slice_dim], swizzled(2, 32))
    notes = gl.allocate_shared_memory(gl.int32, [2 * C.consumers, 1], UNSWIZZLED)
    return (
        Ring(d_scores, d_scores, notes, barriers(C.consumers, C.consumers), barriers(C.consumers, 1)),
        Ring(results, results, notes, barriers(C.consumers, 1), barriers(C.consumers, 1)),
    )


@gluon.jit
def _signal_full(ring: Ring, slot: gl.tensor) -> None:
    """Threads have stored what a product or TMA will read."""
    fence_async_shared()
    sync_warpgroup()
    mbarrier.arrive(ring.full.index(slot))


@gluon.jit
def share_d_scores(d_scores: gl.tensor, rings: Rings, turn: gl.tensor, CONSUMER: gl.constexpr) -> None:
    slot = wait_until_empty(rings.d_scores, turn)
    tile_in(rings.d_scores, slot, CONSUMER).store(d_scores)
    _signal_full(rings.d_scores, slot)


@gluon.jit
def _hand_to_writer(ring: Ring, slot: gl.tensor, tile: gl.tensor, place: gl.tensor) -> None:
    ring.vectors.index(2 * slot).store(gl.full([1], tile, gl.int32, ONE_PER_THREAD))
    ring.vectors.index(2 * slot + 1).store(gl.full([1], place, gl.int32, ONE_PER_THREAD))
    _signal_full(ring, slot)


@gluon.jit
def make_dq(
    work: Work,
    item: Item,
    walk: Walk,
    step: gl.tensor,
    rings: Rings,
    first_own_slot: gl.tensor,
    turn: gl.tensor,
    tiles: gl.tensor,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Of one step, for the consumer whose turn it is."""
    tile = head_index(item.batch, walk.head, work.heads).to(gl.int32) * tiles + column_at(work, step, C)
    place = gl.load(work.tables.places + step)
    slot = wait_until_full(rings.d_scores, turn, False)
    dq = gl.zeros([TILE, V.slice_dim], gl.float32, summed(V.slice_dim))
    for nth in gl.static_range(C.consumers):
        d_scores, k = tile_in(rings.d_scores, slot, nth).permute((1, 0)), tile_in(rings.own, first_own_slot + nth, 0)
        dq = warpgroup_mma(d_scores, k, dq, use_acc=nth > 0, is_async=True)
    wait_until_empty(rings.results, turn)
    result = warpgroup_mma_wait(0, deps=[dq])
    release(rings.d_scores, slot)
    rings.results.tiles.index(slot).store(result)
    _hand_to_writer(rings.results, slot, tile, place)


@gluon.jit
def wait_until_keys_are_spent(rings: Rings, turn: gl.tensor, C: gl.constexpr) -> None:
    """Until the other consumers have made the dQ of every step before `turn`."""
    for ahead in gl.static_range(C.consumers):
        wait_until_empty(rings.d_scores, turn + ahead)


@gluon.jit
def dismiss_writer(rings: Rings, turn: gl.tensor, CONSUMER: gl.constexpr, C: gl.constexpr) -> None:
    own_turn = turn + (C.consumers + CONSUMER - turn % C.consumers) % C.consumers
    _hand_to_writer(rings.results, wait_until_empty(rings.results, own_turn), _NO_TILE, 0)


@gluon.jit
def _receive(ring: Ring, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    slot = wait_until_full(ring, turn, True)
    tile, place = ring.vectors.index(2 * slot).load(IN_ONE_WARP), ring.vectors.index(2 * slot + 1).load(IN_ONE_WARP)
    return gl.max(tile, 0), gl.max(place, 0)


@gluon.jit
def _run(PTX: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def write(rings: Rings, totals: Totals, WRITER: gl.constexpr, C: gl.constexpr) -> None:
    ring, turn = rings.results, gl.to_tensor(WRITER)
    tile, place = _receive(ring, turn)
    while tile != _NO_TILE:
        while gl.atomic_add(totals.counters + tile, 0, sem="acquire") != place:
            pass
        # The counters are ordinary memory, and TMA goes through the async proxy.
        _run("fence.proxy.async.global;")
        if place == 0:
            store_by_tma(totals.descriptor, [tile * TILE, 0], ring.tiles.index(WRITER))
        else:
            add_by_tma(totals.descriptor, [tile * TILE, 0], ring.tiles.index(WRITER))
        _run("cp.async.bulk.wait_group.read 0;")
        sync_warpgroup()
        release(ring, WRITER)
        _run("cp.async.bulk.wait_group 0;")
        _run("fence.proxy.async.global;")
        sync_warpgroup()
        gl.atomic_add(totals.counters + tile, 1, sem="release")
        turn += C.consumers
        tile, place = _receive(ring, turn)
