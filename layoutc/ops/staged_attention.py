"""The custom ops behind `attention(..., backend="staged")`. `backends.staged_passes` has the arithmetic."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from layoutc import registry
from layoutc.backends.call import empty_lse
from layoutc.backends.staged_passes import StagedCall, ops_for
from layoutc.layout.blocks import Blocks, attention_blocks
from layoutc.layout.layout import Layout
from layoutc.ops.attention_ops import define_attention, empty_gradients
from layoutc.ops.request import Arguments, exact_layout, warn_if_wasteful


def staged_attention(given: Arguments) -> tuple[Tensor, Tensor]:
    """The output and the natural-log normaliser. `given.backend` is that of the three stages."""
    return _OPS[given.q_offset_tensor is not None].forward(*given)[:2]


def _blocks_for(given: Arguments) -> Blocks | None:
    """None if there is nothing to store."""
    if given.q.numel() == 0 or given.k.numel() == 0:
        if isinstance(registry.lookup(given.digest), Layout):
            exact_layout(given)
        return None
    blocks = attention_blocks(exact_layout(given), given.q.shape[1])
    return blocks if blocks.slots else None


def staged_call(given: Arguments, blocks: Blocks) -> StagedCall:
    ops = ops_for(given.backend, given.q)
    return StagedCall(given.q, given.k, given.key_padding_mask, given.bias, blocks, given.actual_scale, ops)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The weights come flat for each batch row, since a tracer may not know the size of their blocks."""
    given = Arguments(*arguments)
    q, k, v = given[:3]
    if (blocks := _blocks_for(given)) is None:
        return torch.zeros_like(q), empty_lse(q).fill_(-math.inf), q.new_empty(len(q), 0)
    call = staged_call(given, blocks)
    warn_if_wasteful(exact_layout(given), "staged", q, k, v)
    weights, lse = call.weights()
    return call.sum_over_keys(weights, v), lse, weights.flatten(1)


def _backward(
    grad_out: Tensor, grad_lse: Tensor | None, lse: Tensor, weights: Tensor, wanted_bias: list[bool], *arguments: Any
) -> list[Tensor]:
    given = Arguments(*arguments)
    q, k, v = given[:3]
    if (blocks := _blocks_for(given)) is None:
        return [x.zero_() for x in empty_gradients(grad_out, grad_lse, lse, weights, wanted_bias, *arguments)]
    if grad_lse is not None:
        # What comes back for an empty row's -inf is often NaN.
        grad_lse = grad_lse.masked_fill(lse == -math.inf, 0)
    call, weights = staged_call(given, blocks), weights.unflatten(1, (-1, blocks.size, blocks.size))
    d_scores, d_bias = call.score_gradients(weights, call.pair_products(grad_out, v), grad_lse, wanted_bias)
    d_q, d_k = call.sum_over_keys(d_scores, k), call.sum_over_queries(d_scores, q, k)
    del d_scores
    return [d_q, d_k, call.sum_over_queries(weights, grad_out, v), *d_bias]


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The number of blocks depends on the heads and lengths, so a trace holds for one value of each."""
    given = Arguments(*arguments)
    if given.q_offset_tensor is None:
        q, k = (x.new_empty(x.shape[0], *map(int, x.shape[1:3]), 1) for x in (given.q, given.k))
        numbers = {name: None if (x := getattr(given, name)) is None else int(x) for name in ("layer", "q_offset")}
        blocks = _blocks_for(given._replace(q=q, k=k, **numbers))  # type: ignore[arg-type]
        values: Any = 0 if blocks is None else blocks.slots * blocks.size**2
    else:
        values = torch.library.get_ctx().new_dynamic_size()
    return torch.empty_like(given.q), empty_lse(given.q), given.q.new_empty(given.q.shape[0], values)


_OPS = define_attention(
    "staged_attention", "Tensor out, Tensor lse, Tensor weights", _forward, _fake_forward, _backward
)
