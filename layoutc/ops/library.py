"""The custom ops behind `attention`. They look the pattern up by its digest, so tracers never see the planner.

Where nothing traces, the same functions run under a plain autograd function, at half the host time.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from layoutc.backends import gathered_sequences
from layoutc.backends.call import accumulator_dtype, empty_lse
from layoutc.backends.choice import choose_backend
from layoutc.ops.attention_ops import BIAS, define_attention, differentiate, save_for_backward
from layoutc.ops.request import TENSOR_COUNT, Arguments, prepare, warn_if_wasteful
from layoutc.ops.tracing import is_observed, is_traced


def attend(given: Arguments) -> tuple[Tensor, Tensor]:
    """The output and the base-2 log-normaliser."""
    tensors: Any = given[:TENSOR_COUNT]
    if is_observed(tensors):
        return OPS[_needs_the_host(given)].forward(*given)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors[: BIAS.stop]):
        return _EagerAttention.apply(*given)
    return _forward(*given)


def _needs_the_host(given: Arguments) -> bool:
    if not (given.q.is_cuda and is_traced()):
        return False
    from layoutc.ops.capture import needs_the_host

    return needs_the_host(given)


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
) -> list[Tensor]:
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
    return [dq, dk, dv, *d_bias]


def _zero_gradient(term: Tensor, given: Arguments) -> Tensor:
    """A term that is broadcast sums many gradients, which takes more precision than it may have itself."""
    is_broadcast = term.shape != (*given.q.shape[:3], given.k.shape[2])
    return term.new_zeros(term.shape, dtype=accumulator_dtype(given.q) if is_broadcast else term.dtype)


def _fake_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), empty_lse(q)


def gradients_of(grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *rest: Any) -> list[Tensor]:
    """The backward op, which is passed by where nothing needs it."""
    # With gradients enabled, the op is there to refuse a second derivative.
    needs_op = (
        torch.is_grad_enabled()
        or is_observed((grad_out, grad_lse, out, *rest[1 : 1 + TENSOR_COUNT]))
        or torch._C._functorch.is_legacy_batchedtensor(grad_out)
    )
    if needs_op:
        return OPS[_needs_the_host(Arguments(*rest[1:]))].backward(grad_out, grad_lse, out, lse, *rest)
    return _backward(grad_out, grad_lse, out, lse, *rest)


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*arguments)
        save_for_backward(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return differentiate(gradients_of, ctx, *gradients)


OPS = define_attention("attention", "Tensor out, Tensor lse", _forward, _fake_forward, _backward)
