"""The custom ops behind `attention`. They look the pattern up by its digest, so tracers never see the planner.

Where nothing traces, the same functions run under a plain autograd function, at half the host time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from layoutc import registry
from layoutc.backends import gathered_sequences
from layoutc.backends.call import accumulator_dtype, empty_lse
from layoutc.backends.choice import choose_backend
from layoutc.ops.registration import define, no_second_derivative
from layoutc.ops.request import SCHEMA, TENSOR_COUNT, Arguments, prepare, warn_if_wasteful

_Gradients = tuple[Tensor, Tensor, Tensor, list[Tensor]]
_BIAS = slice(Arguments._fields.index("bias_0"), Arguments._fields.index("key_padding_mask"))
PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}


def attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The output and the base-2 log-normaliser, for the fields of `Arguments`."""
    if _is_observed(arguments[:TENSOR_COUNT]):
        return attention_op(*arguments)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arguments[: _BIAS.stop]):
        return _EagerAttention.apply(*arguments)
    return _forward(*arguments)


def is_traced() -> bool:
    return (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _is_observed(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a tracer, a transform, a subclass or a lazy negation needs the op. The first tensor is not None."""
    return (
        is_traced()
        or not PLAIN_TYPES.issuperset(map(type, tensors))
        or cast(Tensor, tensors[0]).is_meta
        or any(x is not None and x.is_neg() for x in tensors)
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = Arguments(*arguments)
    backend = choose_backend(given.backend, given.q.device, given.q.dtype)
    call, decodes = prepare(given)
    if call is None:
        return torch.zeros_like(given.q), empty_lse(given.q).fill_(-math.inf)
    if call.sequences is None:
        warn_if_wasteful(call.layout, "torch" if backend is gathered_sequences else "fused", *given[:3])
    return backend.decode(call) if decodes else backend.forward(call)


def _backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, wanted_bias: list[bool], *arguments: Any
) -> _Gradients:
    given = Arguments(*arguments)
    terms = list(zip(given.bias, wanted_bias, strict=False))
    totals = tuple(_zero_gradient(term, given) if wanted else None for term, wanted in terms)
    call, _ = prepare(given, totals)
    if call is None:
        dq, dk, dv = map(torch.zeros_like, given[:3])
    else:
        backend = choose_backend(given.backend, given.q.device, given.q.dtype)
        dq, dk, dv = backend.backward(call, out, lse, grad_out, grad_lse)
    d_bias = [total.to(term.dtype) for term, total in zip(given.bias, totals, strict=True) if total is not None]
    return dq, dk, dv, d_bias


def _zero_gradient(term: Tensor, given: Arguments) -> Tensor:
    """A term that is broadcast sums many gradients, which takes more precision than it may have itself."""
    is_broadcast = term.shape != (*given.q.shape[:3], given.k.shape[2])
    return term.new_zeros(term.shape, dtype=accumulator_dtype(given.q) if is_broadcast else term.dtype)


def _fake_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), empty_lse(q)


def _fake_backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, wanted_bias: list[bool], *arguments: Any
) -> _Gradients:
    given = Arguments(*arguments)
    d_bias = [term.new_empty(term.shape) for term, wanted in zip(given.bias, wanted_bias, strict=False) if wanted]
    return torch.empty_like(given.q), torch.empty_like(given.k), torch.empty_like(given.v), d_bias


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSOR_COUNT])
    ctx.options = inputs[TENSOR_COUNT:]
    # The caller may drop the pattern or layout before the backward pass needs it.
    ctx.source = registry.lookup(inputs[TENSOR_COUNT])
    ctx.set_materialize_grads(False)


def gradients_of(
    grad_out: Tensor | None, grad_lse: Tensor | None, out: Tensor, lse: Tensor, wanted_bias: list[bool], *arguments: Any
) -> _Gradients:
    if grad_out is None:
        grad_out = out.new_zeros(()).expand_as(out)
    # With gradients enabled, the op is there to refuse a second derivative.
    needs_op = (
        torch.is_grad_enabled()
        or _is_observed((grad_out, grad_lse, out, *arguments[:TENSOR_COUNT]))
        or torch._C._functorch.is_legacy_batchedtensor(grad_out)
    )
    return (_backward_op if needs_op else _backward)(grad_out, grad_lse, out, lse, wanted_bias, *arguments)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    wanted_bias = list(ctx.needs_input_grad[_BIAS])
    dq, dk, dv, d_bias = gradients_of(grad_out, grad_lse, out, lse, wanted_bias, *tensors, *ctx.options)
    in_turn = iter(d_bias)
    gradients = [dq, dk, dv, *(next(in_turn) if wanted else None for wanted in wanted_bias)]
    return *gradients, *[None] * (len(Arguments._fields) - len(gradients))


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*arguments)
        _save_for_backward(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, *gradients)


attention_op = define(
    f"attention({SCHEMA}) -> (Tensor, Tensor)", _forward, _fake_forward, _differentiate, _save_for_backward
)
_backward_op = define(
    f"attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, bool[] wanted_bias, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor[])",
    _backward,
    _fake_backward,
    no_second_derivative("attention"),
)
