"""The custom ops behind `attention`. They look the pattern up by its digest, so tracers never see the planner."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from layoutc import registry
from layoutc.backends.call import Call, empty_lse
from layoutc.backends.choice import choose_backend
from layoutc.language.nodes import Pattern
from layoutc.layout.build import compile
from layoutc.layout.layout import Layout

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? key_padding_mask, "
    "str digest, int? layer, SymInt? q_offset, float scale, str backend"
)
_library = torch.library.Library("layoutc", "DEF")
_library.define(f"attention({_INPUTS}) -> (Tensor, Tensor)")
_library.define(
    f"attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {_INPUTS})"
    " -> (Tensor, Tensor, Tensor)"
)
attention_op = torch.ops.layoutc.attention.default
_backward_op = torch.ops.layoutc.attention_backward.default


def _layout_for(q: Tensor, k: Tensor, digest: str, layer: int | None, q_offset: int | None) -> Layout:
    source = registry.lookup(digest)
    _, heads, queries, _ = q.shape
    keys = k.shape[2]
    if isinstance(source, Pattern):
        return compile(source, queries, heads, keys, q_offset, layer)
    assert isinstance(source, Layout)
    serves_any_heads = source.heads == 1 and source.contents.head_plans is None
    for name, compiled_for, given in (
        ("seq_len", source.seq_len, queries),
        ("kv_len", source.kv_len, keys),
        ("heads", source.heads, None if serves_any_heads else heads),
        ("q_offset", source.q_offset, q_offset),
        ("layer", source.layer, layer),
    ):
        if given is not None and given != compiled_for:
            raise ValueError(
                f"the layout was compiled for {name}={compiled_for}, but this call has {name}={given}. "
                "Compile it again, or pass the pattern instead."
            )
    return source


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    padding: Tensor | None,
    digest: str,
    layer: int | None,
    q_offset: int | None,
    scale: float,
) -> Call | None:
    """None if there are no queries or no keys."""
    if q.numel() > 0 and k.numel() > 0:
        return Call(q, k, v, padding, _layout_for(q, k, digest, layer, q_offset), scale)
    if isinstance(registry.lookup(digest), Layout):
        _layout_for(q, k, digest, layer, q_offset)
    return None


def _forward(q: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
    backend = choose_backend(inputs[-1], q.device, q.dtype)
    call = _prepare(q, *inputs[:-1])
    return (torch.zeros_like(q), empty_lse(q).fill_(-math.inf)) if call is None else backend.forward(call)


def _backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *inputs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    call = _prepare(q, k, v, *inputs[:-1])
    if call is None:
        return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    return choose_backend(inputs[-1], q.device, q.dtype).backward(call, out, lse, grad_out, grad_lse)


def _fake_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), empty_lse(q)


def _fake_backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.options = inputs[4:]
    # The caller may drop the pattern or layout before the backward pass needs it.
    ctx.source = registry.lookup(inputs[4])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if grad_out is None:
        grad_out = saved[0].new_zeros(()).expand_as(saved[0])
    return *_backward_op(grad_out, grad_lse, *saved, *ctx.options), *[None] * (1 + len(ctx.options))


def _refuse_second_derivative(ctx: Any, *_: Tensor) -> None:
    raise NotImplementedError("layoutc.attention has no second derivative")


_library.impl("attention", _forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(attention_op, _fake_forward, lib=_library)
torch.library.register_fake(_backward_op, _fake_backward, lib=_library)
torch.library.register_autograd(attention_op, _differentiate, setup_context=_save_for_backward, lib=_library)
torch.library.register_autograd(_backward_op, _refuse_second_derivative, lib=_library)
