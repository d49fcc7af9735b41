"""The custom ops behind `MatMul` and `Softmax`. They find their `Blocks` by digest.

sampled_product  the stored blocks of left @ right.mT
sparse_product   packed @ dense, with the packed matrix transposed, or the result, on request
block_softmax    each term is 4-D and broadcasts to the matrix. It is added, or if it `forbids`, its zeros are left out
pack, unpack     see `backends.staged.packing`. Here the `shape` of unpack leaves the batch out

The two products are each other's gradients, and so are packing and unpacking.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from layoutc import registry
from layoutc.backends.dtypes import accumulator_dtype
from layoutc.backends.staged import packing
from layoutc.backends.staged.attention import empty_packed, ops_for
from layoutc.layout.blocks import Blocks
from layoutc.ops.registration import define, no_second_derivative


def _blocks(digest: str) -> Blocks:
    return cast(Blocks, registry.lookup(digest))


def _filled(out: Tensor, backend: str, inputs: Sequence[Tensor], function: str, digest: str, *arguments: Any) -> Tensor:
    """`out` as the backend's `function` fills it. With nothing in one of `inputs`, every sum is empty."""
    ops = ops_for(backend, inputs[0])
    if any(tensor.numel() == 0 for tensor in inputs):
        return out.zero_()
    getattr(ops, function)(_blocks(digest), *arguments, out)
    return out


def _empty_packed(like: Tensor, digest: str) -> Tensor:
    return empty_packed(_blocks(digest), like)


def _fake_sampled(left: Tensor, right: Tensor, digest: str, backend: str) -> Tensor:
    return _empty_packed(left, digest)


def _sampled(left: Tensor, right: Tensor, digest: str, backend: str) -> Tensor:
    out = _empty_packed(left, digest)
    return _filled(out, backend, (left, out), "sampled_product", digest, left, right)


def _sampled_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right = ctx.saved_tensors
    d_left = sparse_product(grad, right, False, False, *ctx.options) if ctx.needs_input_grad[0] else None
    d_right = sparse_product(grad, left, True, False, *ctx.options) if ctx.needs_input_grad[1] else None
    return d_left, d_right, None, None


def _fake_sparse(
    packed: Tensor, dense: Tensor, transposed: bool, transposes_out: bool, digest: str, backend: str
) -> Tensor:
    sides = _blocks(digest).shape[2 if transposed else 1], dense.shape[3]
    return dense.new_empty(*dense.shape[:2], *(sides[::-1] if transposes_out else sides))


def _sparse(packed: Tensor, dense: Tensor, transposed: bool, transposes_out: bool, digest: str, backend: str) -> Tensor:
    out = _fake_sparse(packed, dense, transposed, transposes_out, digest, backend)
    _filled(
        out.mT if transposes_out else out, backend, (packed, dense), "sparse_product", digest, packed, dense, transposed
    )
    return out


def _sparse_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    packed, dense = ctx.saved_tensors
    transposed, transposes_out, *options = ctx.options
    grad = grad.mT if transposes_out else grad
    d_packed = d_dense = None
    if ctx.needs_input_grad[0]:
        d_packed = sampled_product(*((dense, grad) if transposed else (grad, dense)), *options)
    if ctx.needs_input_grad[1]:
        d_dense = sparse_product(packed, grad, not transposed, False, *options)
    return d_packed, d_dense, None, None, None, None


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    # The caller may drop the op's object before the backward pass needs its blocks.
    ctx.options, ctx.blocks = inputs[2:], _blocks(inputs[-2])


def _fake_softmax(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _softmax(x: Tensor, *inputs: Any) -> Tensor:
    *slots, forbids, scale, digest, backend = inputs
    terms = [(term, flag) for term, flag in zip(slots, forbids, strict=True) if term is not None]
    return _filled(_fake_softmax(x), backend, (x,), "softmax", digest, x, terms, scale)


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.terms = [None if term is None else (term.shape, term.dtype) for term in inputs[1:4]]
    ctx.options, ctx.blocks = inputs[5:], _blocks(inputs[-2])


def _softmax_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (y,), (scale, digest, backend) = ctx.saved_tensors, ctx.options
    needed = ctx.needs_input_grad[1:4]
    if not any(needed):
        return _softmax_backward_op(y, grad, y.dtype, scale, digest, backend), *[None] * 7
    # A term's gradient may be a sum of many of these, so they are not rounded first.
    d_scores = _softmax_backward_op(y, grad, accumulator_dtype(y), 1.0, digest, backend)
    d_terms = [
        _term_gradient(d_scores, term[0], digest).to(term[1]) if is_needed else None
        for term, is_needed in zip(ctx.terms, needed, strict=True)
    ]
    return (d_scores * scale).to(y.dtype), *d_terms, *[None] * 4


def _term_gradient(d_scores: Tensor, shape: torch.Size, digest: str) -> Tensor:
    return unpack(d_scores.sum_to_size(shape[0], *d_scores.shape[1:]), shape[1:], digest)


def _fake_softmax_backward(y: Tensor, grad: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return y.new_empty(y.shape, dtype=dtype)


def _softmax_backward(y: Tensor, grad: Tensor, dtype: torch.dtype, scale: float, digest: str, backend: str) -> Tensor:
    return _filled(_fake_softmax_backward(y, grad, dtype), backend, (y,), "softmax_backward", digest, y, grad, scale)


def _save_shape(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.blocks = inputs[0].shape, _blocks(inputs[-1])


_SOURCE = "str digest, str backend"
sampled_product = define(
    f"sampled_product(Tensor left, Tensor right, {_SOURCE}) -> Tensor",
    _sampled,
    _fake_sampled,
    _sampled_gradients,
    _save_operands,
)
sparse_product = define(
    f"sparse_product(Tensor packed, Tensor dense, bool transposed, bool transposes_out, {_SOURCE}) -> Tensor",
    _sparse,
    _fake_sparse,
    _sparse_gradients,
    _save_operands,
)
softmax = define(
    "block_softmax(Tensor x, Tensor? rpe, Tensor? key_padding_mask, Tensor? attn_mask, bool[] forbids, float scale, "
    f"{_SOURCE}) -> Tensor",
    _softmax,
    _fake_softmax,
    _softmax_gradients,
    _save_weights,
)
_softmax_backward_op = define(
    f"block_softmax_backward(Tensor y, Tensor grad, ScalarType dtype, float scale, {_SOURCE}) -> Tensor",
    _softmax_backward,
    _fake_softmax_backward,
    no_second_derivative("Softmax"),
)
pack = define(
    "pack(Tensor dense, str digest) -> Tensor",
    lambda dense, digest: packing.pack(_blocks(digest), dense),
    _empty_packed,
    lambda ctx, grad: (unpack(grad, ctx.shape[1:], ctx.blocks.digest), None),
    _save_shape,
)
unpack: Callable[..., Tensor] = define(
    "unpack(Tensor packed, SymInt[] shape, str digest) -> Tensor",
    lambda packed, shape, digest: packing.unpack(_blocks(digest), packed, [len(packed), *shape]),
    lambda packed, shape, digest: packed.new_empty(packed.shape[0], *shape),
    lambda ctx, grad: (pack(grad, ctx.blocks.digest).expand(ctx.shape), None, None),
    _save_shape,
)
