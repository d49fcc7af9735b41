"""`attention_weights`: the first two stages of attention, for those who want to see or use the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from layoutc import registry
from layoutc.backends.call import Arguments, Upstream
from layoutc.backends.dispatch import empty_gradients
from layoutc.backends.dtypes import empty_lse
from layoutc.backends.prepare import exact_layout
from layoutc.backends.staged.attention import StagedCall, empty_packed
from layoutc.language.inputs import refuse_inputs
from layoutc.language.nodes import Pattern
from layoutc.layout.blocks import Blocks, attention_blocks
from layoutc.layout.layout import Layout
from layoutc.layout.request import not_a_pattern
from layoutc.ops import checks, staged_library
from layoutc.ops.attention import checked
from layoutc.ops.attention_ops import define_attention, operands_of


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
    if isinstance(pattern, Pattern):
        refuse_inputs(pattern, "attention_weights")
    if isinstance(q_offset, Tensor) and (torch.jit.is_tracing() or torch._C._functorch.is_batchedtensor(q_offset)):
        raise NotImplementedError("layoutc.attention_weights cannot be traced or mapped over q_offset. Pass an int.")
    options = {"key_padding_mask": key_padding_mask, "layer": layer, "scale": scale, "bias_0": bias}
    given = checked(Arguments(q, k, k, digest=pattern.digest, **options), pattern)  # type: ignore[arg-type]
    given = given._replace(q_offset=checks.checked_q_offset(q_offset, q))
    blocks = attention_blocks(exact_layout(given), int(given.q.shape[1]), block)
    values, _ = _OPS[False].forward(*operands_of(given._replace(v=given.k.detach()[:, :, :0], digest=blocks.digest)))
    return AttentionWeights(values, (*q.shape[:-1], k.shape[-2]), blocks)


def _call_of(given: Arguments) -> StagedCall:
    """In these ops the digest is that of the blocks, and there are no values."""
    blocks = cast(Blocks, registry.lookup(given.digest))
    if blocks.shape != (*given.q.shape[1:3], given.k.shape[2]):
        raise ValueError(f"layoutc.attention_weights was traced for [heads, queries, keys] = {list(blocks.shape)}")
    return StagedCall(given, blocks)


def _empty(given: Arguments) -> tuple[Tensor, Tensor]:
    return empty_packed(_call_of(given).blocks, given.q), empty_lse(given.q)


def _forward(given: Arguments) -> tuple[Tensor, Tensor]:
    call = _call_of(given)
    return call.weights() if len(given.q) and call.blocks.slots else _empty(given)


def _backward(upstream: Upstream, given: Arguments) -> list[Tensor]:
    if upstream.kept.numel() == 0:
        return [gradient.zero_() for gradient in empty_gradients(upstream, given)]
    d_q, d_k, *d_bias = _call_of(given).gradients(upstream.kept, lambda: upstream.grad_out, upstream)
    return [d_q, d_k, torch.empty_like(given.v), *d_bias]


_OPS = define_attention("attention_weights", _forward, _empty, _backward)
