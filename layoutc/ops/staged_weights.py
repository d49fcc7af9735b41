"""`attention_weights`: the first two stages of attention, for those who want to see or use the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layoutc.backends.staged_passes import StagedCall, empty_packed, ops_for
from layoutc.language.nodes import Pattern
from layoutc.layout.blocks import Blocks, attention_blocks
from layoutc.layout.layout import Layout
from layoutc.layout.request import checked_layer, not_a_pattern
from layoutc.ops import inputs, staged_library
from layoutc.ops.request import exact_layout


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
        whole = [self.shape[0], *self._blocks.shape]
        return staged_library.unpack(self.values, whole, self._blocks.digest).view(self.shape)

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
    queries, keys, _ = inputs.checked_qkv(q, k, k)
    if key_padding_mask is not None:
        inputs.check_key_padding_mask(key_padding_mask, keys)
    if isinstance(pattern, Layout) and layer is not None:
        layer = checked_layer(pattern.pattern, layer)
    terms = inputs.checked_bias(bias, queries, keys, has_heads=q.ndim == 4)
    scale, q_offset = inputs.checked_scale(scale, q.shape[-1]), inputs.checked_q_offset(q_offset, q.shape[-2])

    blocks = attention_blocks(exact_layout(queries, keys, pattern.digest, layer, q_offset), queries.shape[1], block)
    values = _Weights.apply(blocks, scale, key_padding_mask, queries, keys, *terms)
    return AttentionWeights(values, (*q.shape[:-1], k.shape[-2]), blocks)


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, blocks: Blocks, scale: float, padding: Tensor | None, q: Tensor, k: Tensor, *bias: Tensor
    ) -> Tensor:
        if len(q) == 0 or blocks.slots == 0:
            weights = empty_packed(blocks, q)
        else:
            weights, _ = StagedCall(q, k, padding, bias, blocks, scale, ops_for("auto", q)).weights()
        ctx.save_for_backward(weights, padding, q, k, *bias)
        ctx.blocks, ctx.scale = blocks, scale
        return weights

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_weights: Tensor) -> tuple[Tensor | None, ...]:
        weights, padding, q, k, *bias = ctx.saved_tensors
        if weights.numel() == 0:
            return None, None, None, *map(torch.zeros_like, (q, k, *bias))
        call, wanted = (
            StagedCall(q, k, padding, bias, ctx.blocks, ctx.scale, ops_for("auto", q)),
            ctx.needs_input_grad[5:],
        )
        d_scores, d_terms = call.score_gradients(weights, d_weights, None, wanted)
        d_bias = [d_terms.pop(0) if is_wanted else None for is_wanted in wanted]
        return None, None, None, call.sum_over_keys(d_scores, k), call.sum_over_queries(d_scores, q, k), *d_bias
