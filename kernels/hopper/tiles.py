"""A tile's way between memory and registers, and the products."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from layoutc.kernels.hopper.dialect import (
    DOWN,
    PAIRS,
    TILE,
    copied,
    copied_rows,
    left_factor,
    stored,
    summed,
    sync_warpgroup,
)
from layoutc.kernels.hopper.rings import Rings, walked_tile
from layoutc.kernels.hopper.work import Item, Share, Work, written_tokens
from layoutc.kernels.tiles import Head, Tokens, token_offsets


@gluon.jit
def addresses_of(head: Head, tokens: Tokens, LAYOUT: gl.constexpr, V: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """[TILE, slice_dim], and which of them exist."""
    rows: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    dims = gl.arange(V.first_dim, V.first_dim + V.slice_dim, gl.SliceLayout(0, LAYOUT))[None, :]
    offsets = token_offsets(head, gl.convert_layout(tokens.index, rows, assert_trivial=True), V)
    exists = gl.convert_layout(tokens.is_real, rows, assert_trivial=True)[:, None]
    if V.head_dim < V.first_dim + V.slice_dim:
        exists = exists & (dims < V.head_dim)
    return (head.pointer + offsets)[:, None] + dims, exists


@gluon.jit
def load_sums(head: Head, tokens: Tokens, V: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = stored(V.slice_dim, head.pointer.dtype.element_ty.primitive_bitwidth)
    addresses, exists = addresses_of(head, tokens, layout, V)
    return gl.convert_layout(gl.load(addresses, exists, other=0.0), summed(V.slice_dim)).to(gl.float32)


@gluon.jit
def store_sums(
    head: Head,
    sums: gl.tensor,
    spent: gl.shared_memory_descriptor,
    work: Work,
    item: Item,
    share: Share,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Stores of whole cache lines are much the quickest. An owned tile that is `spent` lets the threads regroup."""
    dtype: gl.constexpr = head.pointer.dtype.element_ty
    if C.own_in_registers or dtype != spent.dtype:
        layout: gl.constexpr = stored(V.slice_dim, dtype.primitive_bitwidth)
        addresses, exists = addresses_of(head, written_tokens(work, item, share, DOWN, V, C), layout, V)
        gl.store(addresses, gl.convert_layout(sums.to(dtype), layout), exists)
    else:
        tokens = written_tokens(work, item, share, copied_rows(4), V, C)
        spent.store(sums.to(dtype))
        sync_warpgroup()
        addresses, exists = addresses_of(head, tokens, copied(4), V)
        gl.store(addresses, spent.load(copied(4)), exists)


@gluon.jit
def scratch_rows(work: Work, item: Item, share: Share) -> gl.tensor:
    """Where a split's rows lie in a [batch, splits, TILE] scratch tensor."""
    return (item.batch.to(gl.int64) * work.splits + share.split) * TILE + gl.arange(0, TILE, DOWN)


@gluon.jit
def store_split(scratch: gl.tensor, rows: gl.tensor, sums: gl.tensor, V: gl.constexpr) -> None:
    dims = gl.arange(V.first_dim, V.first_dim + V.slice_dim, gl.SliceLayout(0, summed(V.slice_dim)))
    gl.store(scratch + beside_sums(rows, V) * (V.slices * V.slice_dim) + dims[None, :], sums)


@gluon.jit
def beside_sums(vector: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """A value for each owned token, as a column that broadcasts to [TILE, slice_dim]."""
    return gl.convert_layout(vector, gl.SliceLayout(1, summed(V.slice_dim)), assert_trivial=True)[:, None]


@gluon.jit
def no_sums(V: gl.constexpr) -> gl.tensor:
    return gl.zeros([TILE, V.slice_dim], gl.float32, summed(V.slice_dim))


@gluon.jit
def start_pair_products(own: gl.tensor, walked: gl.shared_memory_descriptor, added: gl.tensor) -> gl.tensor:
    """[own, walked]: the dot product of every pair of tokens, plus `added` if that is not None."""
    sums = gl.zeros([TILE, TILE], gl.float32, PAIRS) if added is None else added
    return warpgroup_mma(own, walked.permute((1, 0)), sums, use_acc=added is not None, is_async=True)


@gluon.jit
def start_products(
    own: gl.tensor, rings: Rings, own_slot: gl.tensor, slot: gl.tensor, V: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """Those of q and k. `own` is the first owned tile."""
    products = start_pair_products(own, walked_tile(rings.walked, slot, 0, C), None)
    if V.has_rest:
        products = start_pair_products(rings.own.rests.index(own_slot), rings.walked.rests.index(slot), products)
    return products


@gluon.jit
def as_factor(pairs: gl.tensor, walked: gl.shared_memory_descriptor) -> gl.tensor:
    """A tile of pairs, ready to multiply `walked`. It must stay among the `deps` of the wait for that product."""
    return gl.convert_layout(pairs.to(walked.dtype), left_factor(walked.shape[1]), assert_trivial=True)


@gluon.jit
def widened(factor: gl.tensor) -> gl.tensor:
    """Undoes `as_factor`. Given a plain conversion, LLVM would hold every element in a register of its own."""
    of_bfloat16: gl.constexpr = "{ .reg .b32 w; mov.b32 w, $2; shl.b32 $0, w, 16; and.b32 $1, w, 0xffff0000; }"
    of_float16: gl.constexpr = "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }"
    ptx: gl.constexpr = of_bfloat16 if factor.dtype == gl.bfloat16 else of_float16
    pairs = gl.convert_layout(factor, PAIRS, assert_trivial=True)
    return gl.inline_asm_elementwise(ptx, "=r,=r,r", [pairs], gl.float32, is_pure=False, pack=2)
