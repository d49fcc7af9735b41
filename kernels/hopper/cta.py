"""Starts a CTA: a producer, and consumers that each own a row of tiles and share the walked tiles that they need.

CTAs stay on their multiprocessors and take item after item. The consumers drift apart as far as the ring lets them,
so that while one takes exponentials or stores its results, another keeps the tensor cores busy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from layoutc.kernels.hopper.dialect import IN_EVERY_WARP, TILE, UNSWIZZLED, WARPGROUP_THREADS, left_factor
from layoutc.kernels.hopper.ordered_dq import make_rings, write
from layoutc.kernels.hopper.producer import Feed, produce
from layoutc.kernels.hopper.rings import (
    Rings,
    make_ring,
    tile_in,
    wait_until_full,
)
from layoutc.kernels.hopper.work import Work
from layoutc.kernels.records import Cta


@gluon.jit
def run_cta(
    CONSUMER: gl.constexpr, work: Work, feed: Feed, arguments: gl.tuple, V: gl.constexpr, C: gl.constexpr
) -> None:
    """Each consumer runs `CONSUMER(work, rings, arguments, its number, V, C)`.

    Pass variables. Assigning a tuple makes tensors of its constants, which Triton 3.6 would lose in nested ones.
    """
    dtype: gl.constexpr = feed.own[0].pointer.dtype.element_ty
    fillers: gl.constexpr = C.by_tma + (0 if C.by_tma and C.vectors == 0 else WARPGROUP_THREADS)
    adding = make_rings(dtype, V, C) if C.adds_dq else (None, None)
    rings = Rings(
        make_ring(dtype, C.own_slots, len(feed.own), feed.own_lse is not None, WARPGROUP_THREADS + 1, 1, V),
        gl.allocate_shared_memory(gl.int32, [C.own_slots, 1], UNSWIZZLED),
        make_ring(dtype, C.walked_slots, 1 if C.is_apart else 2, C.vectors, fillers, C.consumers, V),
        adding[0],
        adding[1],
    )
    fence_async_shared()
    partitions: gl.constexpr = C.consumers * (1 + C.adds_dq) + 1
    gl.warp_specialize(
        [(_play, (nth, CONSUMER, work, rings, feed, arguments, V, C)) for nth in (0, 1, 2, 3, 4, 5, 6)[:partitions]],
        _worker_warps(C),
        _worker_registers(C),
    )


@gluon.constexpr_function
def _worker_warps(cta: Cta) -> list[int]:
    """The first consumer runs on the launch's own warps, and is no worker."""
    return [4] * int(cta.consumers) + [1] * int(cta.consumers * cta.adds_dq)


@gluon.constexpr_function
def _worker_registers(cta: Cta) -> list[int]:
    writers = [int(cta.writer_registers)] * int(cta.consumers * cta.adds_dq)
    return [int(cta.consumer_registers)] * (int(cta.consumers) - 1) + [int(cta.producer_registers), *writers]


@gluon.jit
def _play(
    NTH: gl.constexpr,
    CONSUMER: gl.constexpr,
    work: Work,
    rings: Rings,
    feed: Feed,
    arguments: gl.tuple,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    if C.consumers > NTH:
        CONSUMER(work, rings, arguments, NTH, V, C)
    elif C.consumers == NTH:
        produce(work, rings, feed, V, C)
    else:
        write(rings, arguments.totals, NTH - C.consumers - 1, C)


@gluon.jit
def receive(rings: Rings, own_turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The slot of a consumer's next owned tiles, and their ticket. After the last item comes one that is too high."""
    slot = wait_until_full(rings.own, own_turn, False)
    return slot, gl.max(rings.tickets.index(slot).load(IN_EVERY_WARP), 0)


@gluon.jit
def own_factor(rings: Rings, slot: gl.tensor, NTH: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """An owned tile as the left factor of `start_pair_products`."""
    # Where a loop's products all have one shape, ptxas 12.8 overwrites this factor's registers with the next one's.
    gl.static_assert(not C.own_in_registers or rings.own.tiles.shape[2] != TILE)
    tile = tile_in(rings.own, slot, NTH)
    return tile.load(left_factor(TILE)) if C.own_in_registers else tile
