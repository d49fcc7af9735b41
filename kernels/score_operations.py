"""What generated score functions call, in either family of kernels. `PRECISE` asks for float32's full precision."""

import triton
import triton.language as tl

from layoutc.kernels.tiles import INTERPRETED


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, added: tl.tensor) -> tl.tensor:
    """Spelled out so that every kernel rounds alike: beside a bias of -1e9, one last bit is a factor of 2^128."""
    left, right = tl.broadcast(left, right)
    left, added = tl.broadcast(left, added)
    return tl.fma(left, tl.broadcast(right, added)[0], added)


@triton.jit
def tanh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if INTERPRETED or PRECISE:
        result = (1 - 2 / (1 + tl.exp(tl.minimum(2 * x.to(tl.float64), 80.0, tl.PropagateNan.ALL)))).to(x.dtype)
    else:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def widened(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """For the functions that Triton only approximates in float32."""
    return x.to(tl.float64) if PRECISE else x


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    size = tl.exp2(widened(exponent, PRECISE) * tl.log2(tl.abs(widened(base, PRECISE)))).to(base.dtype)
    signed = tl.where(tl.floor(exponent * 0.5) == exponent * 0.5, size, -size)
    of_negative = tl.where(tl.floor(exponent) == exponent, signed, float("nan"))
    return tl.where(exponent == 0, 1.0, tl.where(base == 1, 1.0, tl.where(base < 0, of_negative, size)))


@triton.jit
def _unsigned(index: tl.tensor, size: tl.tensor, stride: tl.tensor, MAY_BE_NEGATIVE: tl.constexpr) -> tl.tuple:
    """A negative index counts from the end, and one that is still negative is then too large."""
    # Triton hands over a 1 as a constant, which these sums make a tensor again.
    size, stride = tl.cast(0, tl.int32) + size, tl.cast(0, tl.int32) + stride
    unsigned: tl.constexpr = tl.uint32 if size.dtype == tl.int32 else tl.uint64
    if index.dtype == tl.int64 and size.dtype == tl.int32:
        index = tl.maximum(tl.minimum(index, size), -1 - size)
    index, size = index.to(size.dtype).to(unsigned), size.to(unsigned)
    if MAY_BE_NEGATIVE:
        index = tl.minimum(index, index + size)
    return index, size, stride.to(tl.uint32 if stride.dtype == tl.int32 else tl.uint64)


@triton.jit
def along(
    addresses: tl.tensor,
    exists: tl.tensor,
    index: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    MAY_BE_NEGATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Follows one axis of a captured tensor. `exists` says which addresses lie within it."""
    index, size, stride = _unsigned(index, size, stride, MAY_BE_NEGATIVE)
    return addresses + index.to(tl.int64) * stride.to(tl.int64), (index < size) & exists


@triton.jit
def read_along(
    addresses: tl.tensor,
    exists: tl.tensor,
    index: tl.tensor,
    size: tl.tensor,
    stride: tl.tensor,
    MAY_BE_NEGATIVE: tl.constexpr,
    byte_stride: tl.tensor,
) -> tl.tensor:
    """Follows the last axis, and gives 0 outside the tensor.

    Triton would pass a tile of loads through shared memory, and LLVM would pack their masks and unpack them again. As
    PTX, each thread loads what it needs itself, in fewer instructions.
    """
    index, size, stride = _unsigned(index, size, stride, MAY_BE_NEGATIVE)
    byte_stride += tl.cast(0, tl.int32)
    dtype: tl.constexpr = tl.int8 if addresses.dtype.element_ty == tl.int1 else addresses.dtype.element_ty
    bits: tl.constexpr = dtype.primitive_bitwidth
    if INTERPRETED or index.dtype != tl.uint32 or byte_stride.dtype != tl.int32:
        values = tl.load(addresses + index.to(tl.int64) * stride.to(tl.int64), (index < size) & exists, other=0)
    else:
        operands = [addresses.to(tl.int64), index, tl.where(exists, size, 0), byte_stride]
        if bits == 64:
            words = tl.inline_asm_elementwise(_load(bits), "=l,l,r,r,r", operands, tl.int64, is_pure=True, pack=1)
        elif bits == 32:
            words = tl.inline_asm_elementwise(_load(bits), "=r,l,r,r,r", operands, tl.int32, is_pure=True, pack=1)
        else:
            words = tl.inline_asm_elementwise(_load(bits), "=h,l,r,r,r", operands, tl.int16, is_pure=True, pack=1)
        values = words.to(dtype, bitcast=bits > 8)
    return values


@triton.constexpr_function
def _load(bits: int) -> str:
    """$0 is what lies $2 * $4 bytes past $1 if $2 < $3, or else 0."""
    word = f"b{max(bits, 16)}"
    return (
        f"{{ .reg .pred p; .reg .u64 at; .reg .{word} value; setp.lt.u32 p, $2, $3; mad.wide.u32 at, $2, $4, $1; "
        f"mov.{word} value, 0; @p ld.global.nc.u{bits} value, [at]; mov.{word} $0, value; }}"
    )
