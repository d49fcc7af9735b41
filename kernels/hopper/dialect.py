"""The parts of Gluon whose names differ between Triton's releases, and the layouts that the Hopper kernels share."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from layoutc.compiler import table


@builtin
def _add_through_the_builder(descriptor: Any, corner: Any, tile: Any, _semantic: Any = None) -> None:
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, corner, tile.handle)


add_by_tma = getattr(tma, "async_atomic_add", _add_through_the_builder)
store_by_tma = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
copy_by_tma = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
sync_warpgroup = getattr(gl, "barrier", None) or gl.thread_barrier

TILE = gl.constexpr(table.TILE)

# Every warp holds the whole vector, so reducing it needs no shared memory.
IN_EVERY_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0])))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def copied(warps: int, bits: int = 16) -> gl.BlockedLayout:
    """Eight threads copy 128 bytes of a token."""
    return gl.BlockedLayout([1, 128 // bits], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def copied_rows(warps: int) -> gl.SliceLayout:
    return gl.SliceLayout(1, copied(warps))


@gluon.constexpr_function
def one_per_thread(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.constexpr_function
def summed(columns: int) -> gl.NVMMADistributedLayout:
    """Of a product's result."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def left_factor(columns: int) -> gl.DotOperandLayout:
    """For a product whose result has this many columns."""
    return gl.DotOperandLayout(operand_index=0, parent=summed(columns), k_width=2)


@gluon.constexpr_function
def stored(columns: int, bits: int) -> gl.DistributedLinearLayout | gl.NVMMADistributedLayout:
    """A thread keeps the rows that it has in `summed`, and trades columns with its neighbours to fill whole sectors."""
    if bits == 32:
        return summed(columns)
    registers = [[0, 1], [0, 2], [8, 0], *([0, step] for step in (16, 32, 64, 128) if step < columns)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [table.TILE, columns])


@gluon.constexpr_function
def swizzled(rank: int, bits: int = 16) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=rank)


@gluon.jit
def anew(value: gl.tensor) -> gl.tensor:
    """Keeps the compiler from working out what follows from `value` before a loop, which has no registers for it."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def any_in_warp(flags: gl.tensor) -> gl.tensor:
    """Of a thread's two. Gluon takes the result for the whole warpgroup's, so what it guards must have no barrier.

    Assembly that reads a tensor can only give one. So a second statement reads the vote, and closes its scope.
    """
    vote: gl.constexpr = (
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; setp.ne.or.u32 p, $3, 0, p; vote.sync.any.pred p, p, -1;"
    )
    gl.inline_asm_elementwise(vote, "=r,=r,r,r", [flags.to(gl.int32)], gl.int32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, p; }", "=r", [], gl.int32, is_pure=False, pack=1) != 0


PAIRS = gl.constexpr(summed(table.TILE))
DOWN = gl.constexpr(gl.SliceLayout(1, PAIRS.value))
ACROSS = gl.constexpr(gl.SliceLayout(0, PAIRS.value))
