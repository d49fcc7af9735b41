"""Checks and normalises the arguments of the ops, before anything is launched."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from layoutc import limits
from layoutc.backends.call import has_autocast
from layoutc.layout.request import whole_number

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_strided(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a plain strided tensor, got a nested or sparse one ({tensor.layout})")
    if not torch.compiler.is_compiling() and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, but layoutc has no forward-mode derivative")


def check_operand(name: str, tensor: Any) -> None:
    check_strided(name, tensor)
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Tensors of one device, as autocast would hand them to a matrix product."""
    device_type = tensors[0].device.type
    if not (has_autocast(device_type) and torch.is_autocast_enabled(device_type)):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in tensors)


def checked_qkv(q: Any, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
    """As [batch, heads, tokens, dim], in one dtype."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_operand(name, tensor)
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, got {q.device}, {k.device} and {v.device}")
    _check_shapes(q, k, v)
    q, k, v = autocast(q, k, v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    return (q, k, v) if q.ndim == 4 else (q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1))


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    problem = None
    if q.ndim not in (3, 4) or k.ndim != q.ndim:
        problem = "q, k and v must all be [batch, heads, tokens, dim] or all be [batch, tokens, dim]"
    elif k.shape != v.shape:
        problem = "k and v must have the same shape"
    elif q.shape[0] != k.shape[0]:
        problem = "q and k must have the same batch size"
    elif q.shape[-1] != k.shape[-1]:
        problem = "q and k must have the same head size"
    elif not 1 <= q.shape[-1] <= limits.MAX_HEAD_DIM:
        problem = f"the head size must be 1 to {limits.MAX_HEAD_DIM}"
    elif q.ndim == 4 and (k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0):
        problem = "q's heads must be a multiple of k's, in [batch, heads, tokens, dim]"
    if problem is not None:
        raise ValueError(f"{problem}; got q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}")


def check_key_padding_mask(mask: Any, k: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        came = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(
            f"key_padding_mask must be a torch.bool tensor in which True marks padding, got {came}. "
            "For a mask in which 1 marks real tokens, pass `mask == 0`."
        )
    if mask.shape != (k.shape[0], k.shape[2]):
        expected = [k.shape[0], k.shape[2]]
        raise ValueError(f"key_padding_mask must be [batch, keys] = {expected}, got {list(mask.shape)}")
    if mask.device != k.device:
        raise ValueError(f"key_padding_mask must be on {k.device}, as k is, got {mask.device}")


def checked_scale(scale: Any, head_dim: int) -> float:
    if scale is None:
        return head_dim**-0.5
    if isinstance(scale, bool) or not isinstance(scale, float | int | Real):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    number = float(scale)
    if not -math.inf < number < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    return number


def checked_q_offset(q_offset: Any, queries: int) -> int | None:
    if isinstance(q_offset, Tensor):
        if q_offset.is_floating_point() or q_offset.is_complex() or q_offset.dtype == torch.bool:
            raise TypeError(f"a q_offset tensor must hold an integer, got {q_offset.dtype}")
        if q_offset.numel() != 1:
            raise ValueError(f"a q_offset tensor must hold one value, got shape {list(q_offset.shape)}")
        q_offset = q_offset.item()
    if q_offset is None:
        return None
    q_offset = whole_number(q_offset, "q_offset", 0)
    limits.check_tokens(q_offset + queries)
    return q_offset
