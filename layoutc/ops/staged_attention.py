"""The custom ops behind `attention(..., backend="staged")`. `backends.staged_passes` has the arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layoutc import registry
from layoutc.backends.call import empty_lse
from layoutc.backends.staged_passes import StagedCall, empty_packed, ops_for
from layoutc.language.nodes import Pattern
from layoutc.layout.blocks import Blocks, attention_blocks
from layoutc.layout.layout import Layout
from layoutc.ops.registration import define, no_second_derivative
from layoutc.ops.request import exact_layout, warn_if_wasteful

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? key_padding_mask, Tensor[] bias, "
    "str digest, int? layer, SymInt? q_offset, float scale, str backend"
)


def staged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout | Pattern,
    *,
    scale: float,
    key_padding_mask: Tensor | None,
    bias: tuple[Tensor, ...],
    return_lse: bool,
    layer: int | None = None,
    q_offset: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The output and the natural-log normaliser, for checked 4-D inputs. `backend` is that of the three stages."""
    out, lse, _ = _forward_op(q, k, v, key_padding_mask, list(bias), layout.digest, layer, q_offset, scale, backend)
    return out, lse if return_lse else None


def _blocks_for(q: Tensor, k: Tensor, digest: str, layer: int | None, q_offset: int | None) -> Blocks | None:
    """None if there is nothing to store."""
    if q.numel() == 0 or k.numel() == 0:
        if isinstance(registry.lookup(digest), Layout):
            exact_layout(q, k, digest, layer, q_offset)
        return None
    blocks = attention_blocks(exact_layout(q, k, digest, layer, q_offset), q.shape[1])
    return blocks if blocks.slots else None


def _prepare(q: Tensor, k: Tensor, padding: Tensor | None, bias: Sequence[Tensor], *options: Any) -> StagedCall | None:
    *source, scale, backend = options
    blocks = _blocks_for(q, k, *source)
    return None if blocks is None else StagedCall(q, k, padding, bias, blocks, scale, ops_for(backend, q))


def _forward(q: Tensor, k: Tensor, v: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = _prepare(q, k, *inputs)
    if call is None:
        return torch.zeros_like(q), empty_lse(q).fill_(-math.inf), q.new_empty(0)
    warn_if_wasteful(exact_layout(q, k, *inputs[2:5]), "staged", q, k, v)
    weights, lse = call.weights()
    return call.sum_over_keys(weights, v), lse, weights


def _backward(
    grad_out: Tensor, grad_lse: Tensor | None, weights: Tensor, wanted: Sequence[bool], *inputs: Any
) -> list[Tensor]:
    """The gradients of q, k, v and the `wanted` bias terms."""
    q, k, v, padding, bias, *options = inputs
    call = _prepare(q, k, padding, bias, *options)
    if call is None:
        return [gradient.zero_() for gradient in _fake_backward(grad_out, grad_lse, weights, wanted, *inputs)]
    d_scores, d_bias = call.score_gradients(weights, call.pair_products(grad_out, v), grad_lse, wanted)
    d_q, d_k = call.sum_over_keys(d_scores, k), call.sum_over_queries(d_scores, q, k)
    del d_scores
    return [d_q, d_k, call.sum_over_queries(weights, grad_out, v), *d_bias]


def _fake_forward(q: Tensor, k: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The number of blocks depends on the heads and lengths, so a trace holds for one value of each."""
    digest, layer, q_offset = inputs[3:6]
    q_like, k_like = (x.new_empty(x.shape[0], *map(int, x.shape[1:3]), 1) for x in (q, k))
    blocks = _blocks_for(q_like, k_like, digest, layer, None if q_offset is None else int(q_offset))
    return torch.empty_like(q), empty_lse(q), q.new_empty(0) if blocks is None else empty_packed(blocks, q)


def _fake_backward(
    grad_out: Tensor, grad_lse: Tensor | None, weights: Tensor, wanted: Sequence[bool], *inputs: Any
) -> list[Tensor]:
    terms = [term for term, is_wanted in zip(inputs[4], wanted, strict=True) if is_wanted]
    return [*map(torch.empty_like, inputs[:3]), *(term.new_empty(term.shape) for term in terms)]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output[1:], *inputs[:4], *inputs[4])
    ctx.options = inputs[5:]
    # The caller may drop the pattern or layout before the backward pass needs it.
    ctx.source = registry.lookup(inputs[5])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    lse, weights, q, k, v, padding, *bias = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[4])
    if grad_out is None:
        grad_out = q.new_zeros(()).expand_as(q)
    if grad_lse is not None:
        # What comes back for an empty row's -inf is often NaN.
        grad_lse = grad_lse.masked_fill(lse == -math.inf, 0)
    d_q, d_k, d_v, *d_terms = _backward_op(grad_out, grad_lse, weights, wanted, q, k, v, padding, bias, *ctx.options)
    d_bias = [d_terms.pop(0) if is_wanted else None for is_wanted in wanted]
    return d_q, d_k, d_v, None, d_bias, *[None] * len(ctx.options)


_forward_op = define(
    f"staged_attention({_INPUTS}) -> (Tensor out, Tensor lse, Tensor weights)",
    _forward,
    _fake_forward,
    _differentiate,
    _save_for_backward,
)
_backward_op = define(
    f"staged_attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor weights, bool[] wanted, {_INPUTS})"
    " -> Tensor[]",
    _backward,
    _fake_backward,
    no_second_derivative("attention"),
)
