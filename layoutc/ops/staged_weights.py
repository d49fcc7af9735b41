"""`attention_weights`: the first two stages of attention, for those who want to see or use the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from layoutc import registry
from layoutc.backends.staged_passes import empty_packed
from layoutc.language.nodes import Pattern
from layoutc.layout.blocks import Blocks, attention_blocks
from layoutc.layout.layout import Layout
from layoutc.layout.request import checked_layer, not_a_pattern
from layoutc.ops import inputs, staged_library
from layoutc.ops.attention_ops import differentiate, empty_gradients, save_for_backward
from layoutc.ops.registration import define, no_second_derivative
from layoutc.ops.request import SCHEMA, Arguments, bias_fields, exact_layout
from layoutc.ops.staged_attention import staged_call


class AttentionWeights:
    """The blocks of the attention matrix that hold any allowed pair.

    Attributes:
        values: [batch, blocks, block, block], packed as `MatMul` takes it. Pairs that are not allowed hold 0.
        shape: that of the dense matrix.
    """

    def __init__(self, values: Tensor, shape: Sequence[int], blocks: Blocks) -> None:
        self.values, self.shape, self._blocks = values, torch.Size(shape), blocks

    @property
    def indices(self) -> Tensor:
        """int64 [blocks, 3]: the head, row and column of each block. Rows and columns count blocks."""
        return torch.tensor(self._blocks.places, dtype=torch.int64, device=self.values.device)

    def to_dense(self) -> Tensor:
        """The whole matrix, for small sizes. Differentiable."""
        return staged_library.unpack(self.values, self._blocks.shape, self._blocks.digest).view(self.shape)

    def __repr__(self) -> str:
        return (
            f"AttentionWeights(shape={list(self.shape)}, values={list(self.values.shape)}, dtype={self.values.dtype})"
        )


@torch.compiler.disable
def attention_weights(
    q: Tensor,
    k: Tensor,
    pattern: Pattern | Layout,
    *,
    layer: int | None = None,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    block: int | None = None,
) -> AttentionWeights:
    """The weights that `attention` gives to the values for the same arguments, in q's dtype. Differentiable.

    Args:
        block: 16, 32, 64 or 128. By default the largest of the first three that stores few forbidden pairs.
    """
    if not isinstance(pattern, Pattern | Layout):
        raise not_a_pattern(pattern, "a Pattern or a Layout")
    if isinstance(q_offset, Tensor) and (torch.jit.is_tracing() or torch._C._functorch.is_batchedtensor(q_offset)):
        raise NotImplementedError("layoutc.attention_weights cannot be traced or mapped over q_offset. Pass an int.")
    queries, keys, _ = inputs.checked_qkv(q, k, k)
    if key_padding_mask is not None:
        inputs.check_key_padding_mask(key_padding_mask, keys)
    if isinstance(pattern, Pattern) or layer is not None:
        layer = checked_layer(pattern if isinstance(pattern, Pattern) else pattern.pattern, layer)
    given = Arguments(
        queries,
        keys,
        keys,
        **bias_fields(inputs.checked_bias(bias, queries, keys, has_heads=q.ndim == 4)),
        key_padding_mask=key_padding_mask,
        digest=pattern.digest,
        layer=layer,
        q_offset=inputs.checked_q_offset(q_offset, q),
        scale=inputs.checked_scale(scale),
    )
    blocks = attention_blocks(exact_layout(given), int(queries.shape[1]), block)
    values = _weights_op(*given._replace(digest=blocks.digest))
    return AttentionWeights(values, (*q.shape[:-1], k.shape[-2]), blocks)


def _blocks_of(given: Arguments) -> Blocks:
    """In these ops the digest is that of the blocks."""
    blocks = cast(Blocks, registry.lookup(given.digest))
    if blocks.shape != (*given.q.shape[1:3], given.k.shape[2]):
        raise ValueError(f"layoutc.attention_weights was traced for [heads, queries, keys] = {list(blocks.shape)}")
    return blocks


def _empty_weights(*arguments: Any) -> Tensor:
    given = Arguments(*arguments)
    return empty_packed(_blocks_of(given), given.q)


def _weights(*arguments: Any) -> Tensor:
    given = Arguments(*arguments)
    blocks = _blocks_of(given)
    return staged_call(given, blocks).weights()[0] if len(given.q) and blocks.slots else empty_packed(blocks, given.q)


def _empty_gradients(d_weights: Tensor, weights: Tensor, wanted_bias: list[bool], *arguments: Any) -> list[Tensor]:
    d_q, d_k, _, *d_bias = empty_gradients(d_weights, None, weights, weights, wanted_bias, *arguments)
    return [d_q, d_k, *d_bias]


def _backward(d_weights: Tensor, weights: Tensor, wanted_bias: list[bool], *arguments: Any) -> list[Tensor]:
    given = Arguments(*arguments)
    if weights.numel() == 0:
        return [x.zero_() for x in _empty_gradients(d_weights, weights, wanted_bias, *arguments)]
    call = staged_call(given, _blocks_of(given))
    d_scores, d_bias = call.score_gradients(weights, d_weights, None, wanted_bias)
    return [call.sum_over_keys(d_scores, given.k), call.sum_over_queries(d_scores, given.q, given.k), *d_bias]


def _differentiate(ctx: Any, d_weights: Tensor | None) -> tuple[Tensor | None, ...]:
    def backward(_: Tensor, __: None, weights: Tensor, ___: Tensor, *rest: Any) -> list[Any]:
        d_q, d_k, *d_bias = _backward_op(torch.zeros_like(weights) if d_weights is None else d_weights, weights, *rest)
        return [d_q, d_k, None, *d_bias]

    return differentiate(backward, ctx, d_weights, None)


_weights_op = define(
    f"attention_weights({SCHEMA}) -> Tensor",
    _weights,
    _empty_weights,
    _differentiate,
    lambda ctx, inputs, weights: save_for_backward(ctx, inputs, (weights, weights)),
)
_backward_op = define(
    f"attention_weights_backward(Tensor d_weights, Tensor weights, bool[] wanted_bias, {SCHEMA}) -> Tensor[]",
    _backward,
    _empty_gradients,
    no_second_derivative("attention_weights"),
)
