"""Starts a CTA: a producer, and consumers that each own a row of tiles and share the walked tiles that they need.

CTAs stay on their multiprocessors and take item after item. The consumers drift apart as far as the ring lets them,
so that while one takes exponentials or stores its results, another keeps the tensor cores busy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from layoutc.kernels.hopper.bias_matrix import make_matrices
from layoutc.kernels.hopper.dialect import TILE, UNSWIZZLED, left_factor
from layoutc.kernels.hopper.ordered_dq import WRITERS, make_rings, multiply, write
from layoutc.kernels.hopper.producer import Feed, produce
from layoutc.kernels.hopper.rings import Rings, make_ring, tile_in
from layoutc.kernels.hopper.work import Work
from layoutc.kernels.records import NO_MATRIX, Cta


@gluon.jit
def run_cta(
    CONSUMER: gl.constexpr, work: Work, feed: Feed, arguments: gl.tuple, V: gl.constexpr, C: gl.constexpr
) -> None:
    """Each consumer runs `CONSUMER(work, rings, arguments, its number, V, C)`.

    Pass variables. Assigning a tuple makes tensors of its constants, which Triton 3.6 would lose in nested ones.
    """
    dtype: gl.constexpr = feed.own[0].pointer.dtype.element_ty
    copiers: gl.constexpr = 32 * C.producer_warps
    fillers: gl.constexpr = C.by_tma + (0 if C.by_tma and C.vectors == 0 else copiers)
    adding = make_rings(dtype, V, C) if C.adds_dq else (None, None)
    own = make_ring(dtype, C.own_slots, len(feed.own), feed.own_lse is not None, copiers + 1, 1 + C.adds_dq, V)
    tickets = gl.allocate_shared_memory(gl.int32, [C.own_slots, 1], UNSWIZZLED)
    walked = make_ring(dtype, C.walked_slots, 1 if C.is_apart else 2, C.vectors, fillers, C.consumers, V)
    matrices = walked.tiles if V.matrix_term == NO_MATRIX else make_matrices(feed.scoring, V, C)
    rings = Rings(own, tickets, walked, matrices, adding[0], adding[1])
    fence_async_shared()
    partitions: gl.constexpr = C.consumers + 1 + C.adds_dq * (1 + WRITERS)
    gl.warp_specialize(
        [(_play, (nth, CONSUMER, work, rings, feed, arguments, V, C)) for nth in (0, 1, 2, 3, 4, 5, 6)[:partitions]],
        _worker_warps(C),
        _worker_registers(C),
    )


@gluon.constexpr_function
def _worker_warps(cta: Cta) -> list[int]:
    """The first consumer runs on the launch's own warps, and is no worker."""
    for_dq = [4] + [1] * int(WRITERS) if cta.adds_dq else []
    return [4] * (int(cta.consumers) - 1) + [int(cta.producer_warps), *for_dq]


@gluon.constexpr_function
def _worker_registers(cta: Cta) -> list[int]:
    for_dq = [int(cta.dq_registers)] + [int(cta.producer_registers)] * int(WRITERS) if cta.adds_dq else []
    return [int(cta.consumer_registers)] * (int(cta.consumers) - 1) + [int(cta.producer_registers), *for_dq]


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
    elif C.consumers + 1 == NTH:
        multiply(work, rings, arguments.totals, V, C)
    else:
        write(rings, arguments.totals, NTH - C.consumers - 2, V)


@gluon.jit
def own_factor(
    rings: Rings, slot: gl.tensor, NTH: gl.constexpr, C: gl.constexpr, IS_RENEWED: gl.constexpr = False
) -> gl.tensor:
    """An owned tile as the left factor of `start_pair_products`."""
    # Where a loop's products all have one shape, ptxas 12.8 may give this factor's registers to the next one.
    gl.static_assert(not C.own_in_registers or rings.own.tiles.shape[2] != TILE or IS_RENEWED)
    tile = tile_in(rings.own, slot, NTH)
    return tile.load(left_factor(TILE)) if C.own_in_registers else tile


@gluon.jit
def renewed(factor: gl.tensor, not_negative: gl.tensor) -> gl.tensor:
    """The same bits, from an instruction that ptxas can neither drop nor take out of the loop."""
    ptx: gl.constexpr = "{ .reg .b32 zero; shr.u32 zero, $2, 31; xor.b32 $0, $1, zero; }"
    return gl.inline_asm_elementwise(ptx, "=r,r,r,r", [factor, not_negative], factor.dtype, is_pure=False, pack=2)
