"""Longformer, whose attention lies outside transformers' AttentionInterface."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

from layoutc.hf.attention import PASS_KEYWORD, attend
from layoutc.hf.masks import Reach, outline_of
from layoutc.hf.passes import Pass, Rows, Span
from layoutc.hf.rows import find_restarts

_PACKED = "layoutc cannot serve packed documents (cu_seq_lens_q, or position_ids that restart) in Longformer"


class RoutedLongformerSelfAttention(LongformerSelfAttention):
    """The class that a layer has while it has a pattern."""

    def forward(
        self,
        hidden_states: Tensor,
        *,
        is_index_masked: Tensor,
        is_index_global_attn: Tensor,
        is_global_attn: bool,
        **_: Any,
    ) -> tuple[Tensor]:
        real, flags = ~is_index_masked, is_index_global_attn if is_global_attn else None
        local = Reach(False, self.one_sided_attn_window_size, global_tokens="columns" if is_global_attn else None)
        out = self._attend(hidden_states, (self.query, self.key, self.value), local, real, flags)
        if is_global_attn:
            projections = self.query_global, self.key_global, self.value_global
            of_globals = self._attend(hidden_states, projections, Reach(False, global_tokens="rows"), real, flags)
            out = torch.where(is_index_global_attn[..., None], of_globals, out)
        return (out.masked_fill(is_index_masked[..., None], 0),)

    def _attend(
        self, hidden: Tensor, projections: tuple[nn.Module, ...], reach: Reach, real: Tensor, flags: Tensor | None
    ) -> Tensor:
        batch, tokens, _ = hidden.shape
        q, k, v = (project(hidden).unflatten(2, (self.num_heads, -1)).transpose(1, 2) for project in projections)
        mask = outline_of(batch, tokens, reach, Span(tokens, 0, 0), real, flags)
        # The layers share no pass, so each would wait for the device. They assume padding on either side instead.
        rows = Rows(batch, tokens, is_padded=True, is_shifted=None, cu_seqlens=None, max_seqlen=None)
        options: dict[str, Any] = {PASS_KEYWORD: Pass(None, None, (), rows={False: rows})}
        return attend(self, q, k, v, mask, self.dropout if self.training else 0.0, **options)[0].flatten(2)


def is_longformer(module: nn.Module) -> bool:
    """A subclass, or a `forward` set on the module, would be lost or would go round the pattern."""
    return type(module) in (LongformerSelfAttention, RoutedLongformerSelfAttention) and "forward" not in vars(module)


def refuse_packing(arguments: dict[str, Any]) -> None:
    """For the arguments of a LongformerModel."""
    if arguments.get("cu_seq_lens_q") is not None or arguments.get("cu_seq_lens_k") is not None:
        raise NotImplementedError(_PACKED)
    if (positions := arguments.get("position_ids")) is not None:
        mask = arguments.get("attention_mask")
        real = torch.ones_like(torch.atleast_2d(positions), dtype=torch.bool) if mask is None else mask != 0
        restarts, _ = find_restarts(positions.expand_as(real), real)
        torch._assert_async(~restarts.any(), _PACKED)
