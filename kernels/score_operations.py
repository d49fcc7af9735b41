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
    return tl.where((exponent == 0) | (base == 1), 1.0, tl.where(base < 0, of_negative, size))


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
    # Triton hands over a 1 as a constant, which these sums make a tensor again.
    size, stride = tl.cast(0, index.dtype) + size, tl.cast(0, tl.int32) + stride
    unsigned: tl.constexpr = tl.uint32 if size.dtype == tl.int32 else tl.uint64
    index = index.to(size.dtype)
    if MAY_BE_NEGATIVE:
        index = tl.where(index < 0, index + size, index)
    if stride.dtype == tl.int32:
        stride = stride.to(tl.uint32)
    index = index.to(unsigned)
    return addresses + index.to(tl.int64) * stride.to(tl.int64), (index < size.to(unsigned)) & exists
