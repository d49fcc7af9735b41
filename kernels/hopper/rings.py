"""The shared memory through which the producer feeds a CTA: one ring of slots for owned tiles, and one for walked ones.

The producer fills a ring's slots in turn. Its nth *turn* waits until the slot is `empty`, and ends when it is `full`.
Every consumer must release every walked slot. An owned slot is one consumer's, and also tells it its next ticket.

Wide tiles leave no room for two whole steps. A step's tiles then lie *apart*, in a slot each: the *early* one is used
and released first, and the *late* one brings the vectors.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from layoutc.kernels.hopper.dialect import IN_EVERY_WARP, TILE, UNSWIZZLED, swizzled


class Ring(NamedTuple):
    """Each slot has the same number of [TILE, slice_dim] tiles, and of vectors with 32 bits for each token.

    A slot's first tile may have a rest. Otherwise `rests` is not used.
    """

    tiles: gl.shared_memory_descriptor
    rests: gl.shared_memory_descriptor
    vectors: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Rings(NamedTuple):
    own: Ring
    tickets: gl.shared_memory_descriptor
    walked: Ring
    # For `bias_matrix`. Without one, other memory stands in.
    matrices: gl.shared_memory_descriptor
    # For `ordered_dq`, or None.
    d_scores: gl.tuple
    results: gl.tuple


@gluon.jit
def make_ring(
    dtype: gl.constexpr,
    SLOTS: gl.constexpr,
    TILES: gl.constexpr,
    VECTORS: gl.constexpr,
    FILLERS: gl.constexpr,
    READERS: gl.constexpr,
    V: gl.constexpr,
) -> Ring:
    tiles = gl.allocate_shared_memory(dtype, [SLOTS * TILES, TILE, V.slice_dim], swizzled(2))
    rests = gl.allocate_shared_memory(dtype, [SLOTS, TILE, V.for_rest.slice_dim], swizzled(2)) if V.has_rest else tiles
    vectors = gl.allocate_shared_memory(gl.float32, [SLOTS * VECTORS if VECTORS else 1, TILE], UNSWIZZLED)
    return Ring(tiles, rests, vectors, barriers(SLOTS, FILLERS), barriers(SLOTS, READERS))


@gluon.jit
def barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(made.index(slot), count=ARRIVALS)
    return made


@gluon.jit
def _slot_and_parity(ring: Ring, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    slots: gl.constexpr = ring.full.shape[0]
    lap = (turn.to(gl.uint32) // slots).to(gl.int32)
    return turn - lap * slots, lap & 1


@gluon.jit
def wait_until_full(ring: Ring, turn: gl.tensor, BY_TMA: gl.constexpr) -> gl.tensor:
    slot, parity = _slot_and_parity(ring, turn)
    mbarrier.wait(ring.full.index(slot), parity)
    if not BY_TMA:
        # cp.async writes through the generic proxy, and wgmma reads through the async one. This costs under 1%.
        fence_async_shared()
    return slot


@gluon.jit
def wait_until_empty(ring: Ring, turn: gl.tensor) -> gl.tensor:
    slot, parity = _slot_and_parity(ring, turn)
    # A new barrier counts as having ended the odd lap before its first.
    mbarrier.wait(ring.empty.index(slot), parity ^ 1)
    return slot


@gluon.jit
def receive(rings: Rings, own_turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The slot of a consumer's next owned tiles, and their ticket. After the last item comes one that is too high."""
    slot = wait_until_full(rings.own, own_turn, False)
    return slot, gl.max(rings.tickets.index(slot).load(IN_EVERY_WARP), 0)


@gluon.jit
def release(ring: Ring, slot: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(slot))


@gluon.jit
def tile_in(ring: Ring, slot: gl.tensor, NTH: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.tiles.index(slot * (ring.tiles.shape[0] // ring.full.shape[0]) + NTH)


@gluon.jit
def vector_in(ring: Ring, slot: gl.tensor, NTH: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.vectors.index(slot * (ring.vectors.shape[0] // ring.full.shape[0]) + NTH)


@gluon.jit
def wait_for_step(ring: Ring, turn: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The slot that its consumer releases last. `turn` counts steps."""
    if C.is_apart:
        wait_until_full(ring, 2 * turn, True)
        # A fence while a product is in flight crashes ptxas, so tiles that need one are awaited together.
        slot = _slot_and_parity(ring, 2 * turn + 1)[0] if C.by_tma else wait_until_full(ring, 2 * turn + 1, False)
    else:
        slot = wait_until_full(ring, turn, C.by_tma)
    return slot


@gluon.jit
def wait_for_late_tile(ring: Ring, turn: gl.tensor, C: gl.constexpr) -> None:
    if C.is_apart and C.by_tma:
        wait_until_full(ring, 2 * turn + 1, True)


@gluon.jit
def _slot_before(ring: Ring, slot: gl.tensor) -> gl.tensor:
    return gl.where(slot == 0, ring.full.shape[0] - 1, slot - 1)


@gluon.jit
def release_early_tile(ring: Ring, slot: gl.tensor, C: gl.constexpr) -> None:
    if C.is_apart:
        release(ring, _slot_before(ring, slot))


@gluon.jit
def skip_step(ring: Ring, slot: gl.tensor, turn: gl.tensor, C: gl.constexpr) -> None:
    release_early_tile(ring, slot, C)
    wait_for_late_tile(ring, turn, C)


@gluon.jit
def walked_tile(ring: Ring, slot: gl.tensor, NTH: gl.constexpr, C: gl.constexpr) -> gl.shared_memory_descriptor:
    if C.is_apart:
        tile = tile_in(ring, _slot_before(ring, slot) if C.early_tile == NTH else slot, 0)
    else:
        tile = tile_in(ring, slot, NTH)
    return tile
