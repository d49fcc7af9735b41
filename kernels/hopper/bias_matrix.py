"""A term of the bias that has a value for each pair. Every walked slot has a [queries, keys] tile of it per consumer.

The producer copies whole vectors, so rows must be contiguous and aligned, and keys in natural order from their start.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from layoutc.kernels.hopper.dialect import PAIRS, TILE, copied, copy_async, swizzled
from layoutc.kernels.hopper.work import Item, Walk, Work, find_share, mask_at, own_tokens, takes_step, walked_tokens
from layoutc.kernels.records import Strided
from layoutc.kernels.scores import BIAS, FIELDS_PER_BIAS
from layoutc.kernels.tiles import head_of, token_offsets
from layoutc.schedule.policy import HOPPER_VECTOR

_VECTOR = gl.constexpr(HOPPER_VECTOR)


@gluon.jit
def make_matrices(scoring: gl.tuple, V: gl.constexpr, C: gl.constexpr) -> gl.shared_memory_descriptor:
    dtype: gl.constexpr = scoring[BIAS + FIELDS_PER_BIAS * V.matrix_term].dtype.element_ty
    layout: gl.constexpr = swizzled(2, dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(dtype, [C.walked_slots * C.consumers, TILE, TILE], layout)


@gluon.jit
def fetch_matrices(
    work: Work,
    item: Item,
    walk: Walk,
    step: gl.tensor,
    column: gl.tensor,
    matrices: gl.shared_memory_descriptor,
    slot: gl.tensor,
    scoring: gl.tuple,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    at: gl.constexpr = BIAS + FIELDS_PER_BIAS * V.matrix_term
    layout: gl.constexpr = copied(gl.num_warps(), matrices.dtype.primitive_bitwidth)
    term = Strided(scoring[at], scoring[at + 1], scoring[at + 2], scoring[at + 3], 1)
    head = head_of(term, item.batch, walk.head if V.owns_keys else item.head, V)
    lanes = gl.arange(0, TILE, gl.SliceLayout(0, layout))
    for consumer in range(C.consumers):
        share = find_share(item, consumer, V)
        if takes_step(share, mask_at(work, step, consumer, C), V, C):
            if V.owns_keys:
                queries = walked_tokens(work, walk, column, gl.SliceLayout(1, layout), V)
                keys, length = share.row * TILE + lanes, work.own_length
            else:
                queries = own_tokens(work, item, share.row, gl.SliceLayout(1, layout), V, C)
                keys, length = column * TILE + lanes, work.walk_length
            # A vector that the last key cuts is still within the term, and its further pairs are masked.
            exists = queries.is_real[:, None] & (keys // _VECTOR * _VECTOR < length)[None, :]
            rows = head.pointer + token_offsets(head, queries.index, V)
            copy_async(matrices.index(slot * C.consumers + consumer), rows[:, None] + keys[None, :], exists)


@gluon.jit
def load_matrix(tile: gl.shared_memory_descriptor, V: gl.constexpr) -> gl.tensor:
    """As [own, walked]."""
    return (tile.permute((1, 0)) if V.owns_keys else tile).load(PAIRS).to(gl.float32)
