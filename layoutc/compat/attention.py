"""What the attention modules of both libraries share: their masks, and the call to the fused kernels."""

from __future__ import annotations

import math
import warnings
from typing import ClassVar

import torch
from torch import Tensor, nn

from layoutc.compat import terms
from layoutc.compat.layouts import BlockLayout, Ops
from layoutc.language.nodes import Pattern
from layoutc.ops import checks
from layoutc.ops.attention import attention
from layoutc.ops.torch_masks import warn_of_zeros_and_ones


class FusedAttention(nn.Module):
    """A subclass supplies the layout, and calls `_set_options` from its constructor."""

    # The libraries cached ops here for all instances, and callers clear it to get round that. It stays empty.
    ops: ClassVar[dict[int, Ops]] = {}

    def _set_options(self, key_padding_mask_mode: str, attn_mask_mode: str, causal: bool) -> None:
        terms.known_mode("key_padding_mask_mode", key_padding_mask_mode)
        terms.known_mode("attn_mask_mode", attn_mask_mode)
        self.key_padding_mask_mode = key_padding_mask_mode
        self.attn_mask_mode = attn_mask_mode
        self.causal = causal
        self._has_warned_of_future = False
        self._masks_looked_at: set[str] = set()

    def _block_layout(self, heads: int, length: int) -> BlockLayout:
        raise NotImplementedError

    def _is_unidirectional(self) -> bool:
        raise NotImplementedError

    # A traced graph would keep the layout that it first saw.
    @torch.compiler.disable
    def _pattern(self, heads: int, length: int, causal: bool, has_attn_mask: bool) -> Pattern:
        pattern = self._block_layout(heads, length).pattern(heads, length, causal)
        if not (causal or has_attn_mask or self._has_warned_of_future) and self._is_unidirectional():
            warnings.warn(
                "a unidirectional layout is causal by blocks at most, so tokens still see later tokens of their own "
                f"block. Pass a causal attn_mask, or build {type(self).__name__} with causal=True, which is faster.",
                stacklevel=2,
            )
            self._has_warned_of_future = True
        return pattern

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rpe: Tensor | None,
        key_padding_mask: Tensor | None,
        attn_mask: Tensor | None,
        causal: bool,
    ) -> Tensor:
        """q, k and v are [batch, heads, tokens, dim], and each mask has two axes."""
        batch, heads, length, _ = q.shape
        pattern = self._pattern(heads, length, causal, attn_mask is not None)
        terms.check_dtypes(q, rpe=rpe, key_padding_mask=key_padding_mask, attn_mask=attn_mask)
        bias, padding = [], None
        if rpe is not None:
            _check_shape("rpe", rpe, batch=batch, heads=heads, queries=length, keys=length)
            bias.append(rpe)
        if key_padding_mask is not None:
            _check_shape("key_padding_mask", key_padding_mask, batch=batch, keys=length)
            if terms.known_mode("key_padding_mask_mode", self.key_padding_mask_mode) == "mul":
                padding = (key_padding_mask == 0).expand(batch, length)
            else:
                warn_of_zeros_and_ones("key_padding_mask", key_padding_mask, self._masks_looked_at)
                bias.append(key_padding_mask[:, None, None])
        if attn_mask is not None:
            _check_shape("attn_mask", attn_mask, queries=length, keys=length)
            if terms.known_mode("attn_mask_mode", self.attn_mask_mode) == "mul":
                attn_mask = attn_mask.new_zeros(attn_mask.shape).masked_fill_(attn_mask == 0, -math.inf)
            else:
                warn_of_zeros_and_ones("attn_mask", attn_mask, self._masks_looked_at)
            bias.append(attn_mask)
        return attention(q, k, v, pattern, key_padding_mask=padding, bias=bias or None)


class SelfAttention(FusedAttention):
    """The interface of DeepSpeed's module, and of its forerunner in torch_blocksparse."""

    def transpose_key_for_scores(self, x: Tensor, L: int) -> Tensor:
        """Takes a key whose axis 2 is not L long as [batch, heads, dim, tokens]."""
        return x if x.shape[2] == L else x.transpose(2, 3)

    def transpose_mask_for_sparse(self, qtype: torch.dtype, x: Tensor, is_key_padding_mask: bool = False) -> Tensor:
        """Casts a mask, and drops axes of size 1 until two are left: [batch, keys] or [queries, keys]."""
        x = x.to(qtype)
        if is_key_padding_mask:
            spare = [axis for axis in range(1, x.ndim) if x.shape[axis] == 1]
        else:
            # Only the outer axes may go, or [batch, 1, 1, keys] could pass for [queries, keys].
            wide = [axis for axis in range(x.ndim) if x.shape[axis] != 1] or [0]
            spare = [axis for axis in range(x.ndim) if not wide[0] <= axis <= wide[-1]]
        return x.squeeze(spare[: x.ndim - 2]) if x.ndim > 2 and spare else x

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """Takes and returns [batch, heads, tokens, dim]. In `rpe` and the masks, an axis of size 1 broadcasts.

        Args:
            rpe: [batch, heads, tokens, tokens], added to the scores.
            key_padding_mask: [batch, tokens] or [batch, 1, 1, tokens].
            attn_mask: [tokens, tokens] or [1, 1, tokens, tokens].
        """
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            checks.check_operand(name, tensor)
            if tensor.ndim != 4:
                raise ValueError(f"{name} must be [batch, heads, tokens, dim], got {list(tensor.shape)}")
        turned_key = self.transpose_key_for_scores(key, query.shape[2])
        check_self_attention(query.shape == turned_key.shape == value.shape, query, key, value)
        if key_padding_mask is not None:
            checks.check_strided("key_padding_mask", key_padding_mask)
            key_padding_mask = self.transpose_mask_for_sparse(query.dtype, key_padding_mask, is_key_padding_mask=True)
        if attn_mask is not None:
            checks.check_strided("attn_mask", attn_mask)
            attn_mask = self.transpose_mask_for_sparse(query.dtype, attn_mask)
        # Callers were given a contiguous result, and some `view` it.
        return self._attend(query, turned_key, value, rpe, key_padding_mask, attn_mask, self.causal).contiguous()


def check_self_attention(shapes_agree: bool, query: Tensor, key: Tensor, value: Tensor) -> None:
    if not shapes_agree:
        raise NotImplementedError(
            f"query, key and value must have one shape, got {list(query.shape)}, {list(key.shape)} and "
            f"{list(value.shape)}. lc.attention takes keys of another length."
        )


def _check_shape(name: str, term: Tensor, **sizes: int) -> None:
    if term.ndim != len(sizes) or any(
        given != 1 and given != size for given, size in zip(term.shape, sizes.values(), strict=True)
    ):
        wanted = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
        raise ValueError(f"{name} must be [{wanted}], or 1 on any axis, got {list(term.shape)}")
