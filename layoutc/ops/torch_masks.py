"""The masks of `torch.nn.MultiheadAttention` as arguments of `attention`, and checks on masks that are added."""

from __future__ import annotations

import math
import warnings

import torch
from torch import Tensor

from layoutc.ops.checks import check_strided
from layoutc.ops.tracing import is_traced


def translate_masks(
    key_padding_mask: Tensor | None, attn_mask: Tensor | None, q: Tensor, k: Tensor, is_batched: bool
) -> tuple[Tensor | None, list[Tensor]]:
    """`key_padding_mask` and `bias`, for q and k of [batch, heads, tokens, dim]."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    padding, bias = None, []
    if key_padding_mask is not None:
        shapes: dict[str, tuple[int, ...]] = {"[batch, keys]": (batch, keys)} if is_batched else {"[keys]": (keys,)}
        padding = _checked("key_padding_mask", key_padding_mask, shapes, q).reshape(batch, keys)
        # torch's transformer layers pass padding as 0 and -inf. Keys that are marked as well are never read.
        if padding.is_floating_point():
            bias.append(padding[:, None, None])
            padding = padding == -math.inf
    if attn_mask is not None:
        shapes = {"[queries, keys]": (queries, keys), "[batch * heads, queries, keys]": (batch * heads, queries, keys)}
        mask = _checked("attn_mask", attn_mask, shapes, q)
        if mask.dtype == torch.bool:
            mask = torch.where(mask, -math.inf, q.new_zeros(()))
        bias.append(mask.unflatten(0, (batch, heads)) if mask.ndim == 3 else mask)
    return padding, bias


def _checked(name: str, mask: Tensor, shapes: dict[str, tuple[int, ...]], q: Tensor) -> Tensor:
    check_strided(name, mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be bool (True forbids) or floating-point (it is added), got {mask.dtype}")
    if not any(mask.shape == shape for shape in shapes.values()):
        expected = " or ".join(f"{axes} = {list(shape)}" for axes, shape in shapes.items())
        raise ValueError(f"{name} must be {expected}, got {list(mask.shape)}")
    if mask.device != q.device:
        raise ValueError(f"{name} must be on {q.device}, as query is, got {mask.device}")
    return mask if mask.dtype == torch.bool or mask.requires_grad else _unless_zeros_and_ones(name, mask)


def _unless_zeros_and_ones(name: str, mask: Tensor) -> Tensor:
    """Added to the scores, such a mask would hide nothing. Where raising would wait for a device, it becomes NaN."""
    is_zero, is_one = mask == 0, mask == 1
    is_unclear = (is_zero | is_one).all() & is_zero.any() & is_one.any()
    if not mask.is_cpu or is_traced():
        return mask.masked_fill(is_unclear, math.nan)
    if is_unclear:
        raise ValueError(
            f"{name} holds only 0 and 1, but a floating-point mask is added to the scores. "
            "Pass a bool mask in which True forbids: `mask == 0` if 1 marks what is allowed."
        )
    return mask


def warn_of_zeros_and_ones(name: str, mask: Tensor, looked_at: set[str]) -> None:
    """For a mask in "add" mode. Looking waits for its device, so an op looks only at the first of each name."""
    if is_traced() or name in looked_at or mask.requires_grad or mask.is_meta:
        return
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    looked_at.add(name)
    is_one = mask == 1
    if is_one.any() & (is_one | (mask == 0)).all():
        warnings.warn(
            f"{name} holds only 0 and 1, but {name}_mode is 'add', so it hides nothing. If 0 marks what to leave out, "
            "use the mode 'mul'.",
            stacklevel=4,
        )
