"""Checks and normalises the arguments of the ops, before anything is launched."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from layoutc import limits
from layoutc.backends.bounds import read_offset
from layoutc.backends.dtypes import has_autocast
from layoutc.language.inputs import refuse_unused
from layoutc.language.nodes import Pattern

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_strided(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a plain strided tensor, got a nested or sparse one ({tensor.layout})")


def check_operand(name: str, tensor: Any) -> None:
    check_strided(name, tensor)
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device_type = "cuda" if tensor.is_cuda else tensor.device.type
    is_enabled = has_autocast(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_enabled else None


def is_autocast(tensor: Tensor) -> bool:
    return torch._C._is_any_autocast_enabled() and autocast_dtype(tensor) not in (None, tensor.dtype)


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Tensors of one device, as autocast would hand them to a matrix product."""
    if (dtype := autocast_dtype(tensors[0])) is None:
        return tensors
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
    elif k.shape[:-1] != v.shape[:-1]:
        problem = "k and v must have the same shape, but for the head size"
    elif q.shape[0] != k.shape[0]:
        problem = "q and k must have the same batch size"
    elif q.shape[-1] != k.shape[-1]:
        problem = "q and k must have the same head size"
    elif not (1 <= q.shape[-1] <= limits.MAX_HEAD_DIM and 1 <= v.shape[-1] <= limits.MAX_HEAD_DIM):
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


def finite_number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, float | int | Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return number


def checked_scale(scale: Any) -> float | None:
    return None if scale is None else finite_number(scale, "scale")


def checked_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    if (number := finite_number(softcap, "softcap")) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    return number


def checked_dropout(dropout_p: Any) -> float:
    if not 0 <= (number := finite_number(dropout_p, "dropout_p")) <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    return number


def checked_q_offset(q_offset: Any, q: Tensor) -> int | None:
    """Reads a tensor on the host."""
    if isinstance(q_offset, Tensor):
        check_q_offset_tensor(q_offset)
    return None if q_offset is None else read_offset(q_offset, q)


def check_q_offset_tensor(q_offset: Tensor) -> None:
    if q_offset.is_floating_point() or q_offset.is_complex() or q_offset.dtype == torch.bool:
        raise TypeError(f"a q_offset tensor must hold an integer, got {q_offset.dtype}")
    if q_offset.numel() != 1:
        raise ValueError(f"a q_offset tensor must hold one value, or be [batch]; got shape {list(q_offset.shape)}")


def checked_row_offsets(q_offset: Tensor, q: Tensor) -> Tensor:
    return _checked_indices("a q_offset for each row", q_offset.to(q.device), q)


def check_pages(q: Any, k: Any, v: Any, page_table: Any) -> None:
    """All that the usual checks cannot see on stand-ins for k and v."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_operand(name, tensor)
    _check_indices("page_table", page_table, q)
    problem = None
    if not q.ndim == k.ndim == v.ndim == 4 or k.shape[:3] != v.shape[:3]:
        problem = "q must be [batch, heads, queries, dim], and k and v [pages, kv_heads, page size, dim]"
    elif page_table.ndim != 2 or len(page_table) != len(q):
        problem = "the table must be [batch, pages of a row]"
    elif q.shape[2] > page_table.shape[1] * k.shape[2]:
        problem = "a row's pages must hold the keys of its queries"
    elif not len(k) or not k.shape[2] or k.shape[2] % limits.PAGE_MULTIPLE:
        problem = f"there must be pages, and their size a multiple of {limits.PAGE_MULTIPLE}"
    elif len(k) * k.shape[2] >= 1 << 31:
        problem = "the pages must hold fewer than 2**31 tokens"
    elif k.dtype != v.dtype:
        problem = f"k and v must have one dtype, not {k.dtype} and {v.dtype}"
    if problem is not None:
        shapes = f"q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)} and page_table {list(page_table.shape)}"
        raise ValueError(f"with a page_table, {problem}; got {shapes}")


def _check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name} must be on {q.device}, as q is, got {tensor.device}")


def checked_bias(bias: Any, q: Tensor, k: Tensor, has_heads: bool = True) -> tuple[Tensor, ...]:
    """The terms, with four axes each. Without `has_heads`, a term of three is [batch, queries, keys]."""
    terms = () if bias is None else tuple(bias) if isinstance(bias, list | tuple) else (bias,)
    if len(terms) > limits.MAX_BIAS_TERMS:
        raise ValueError(f"bias has {len(terms)} terms, over the limit of {limits.MAX_BIAS_TERMS}")
    shape, checked = (*q.shape[:3], k.shape[2]), []
    for given in terms:
        check_strided("bias", given)
        if given.dtype not in _DTYPES:
            raise TypeError(
                f"bias is added to the scores, so it must be floating-point, got {given.dtype}. "
                "For a mask in which True allows a pair, pass `torch.where(mask, 0.0, -math.inf)`."
            )
        _check_device("bias", given, q)
        term = given.unsqueeze(1) if given.ndim == 3 and not has_heads else given[(None,) * (4 - given.ndim)]
        if term.ndim > 4 or any(size != 1 and size != full for size, full in zip(term.shape, shape, strict=True)):
            raise ValueError(
                f"bias must broadcast to [batch, heads, queries, keys] = {list(shape)}, got {list(given.shape)}"
            )
        checked.append(term)
    return tuple(checked)


def checked_slopes(slopes: Any, q: Tensor) -> Tensor:
    """As [batch or 1, heads, 1, 1]."""
    check_operand("alibi_slopes", slopes)
    _check_device("alibi_slopes", slopes, q)
    if slopes.shape != q.shape[1:2] and slopes.shape != q.shape[:2]:
        raise ValueError(
            f"alibi_slopes must be [heads] or [batch, heads] = {list(q.shape[:2])}, got {list(slopes.shape)}"
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("alibi_slopes gets no gradient. Detach it, or pass a learned term as `bias`.")
    return slopes[None, :, None, None] if slopes.ndim == 1 else slopes[:, :, None, None]


def check_captured(tensor: Tensor, q: Tensor) -> None:
    check_strided("a tensor that score_mod reads", tensor)
    _check_device("a tensor that score_mod reads", tensor, q)


def checked_inputs(inputs: Any, pattern: Pattern | None, q: Tensor) -> dict[str, Any]:
    """As fields of `Arguments`. Their shapes depend on the layer, and are checked within the op."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict of tensors by name, got {type(inputs).__name__}")
    if pattern is None:
        for name in inputs:
            raise ValueError(f"inputs[{name!r}] is not used: a Layout is compiled for one mask. Pass its pattern.")
        return {}
    refuse_unused(pattern, inputs)
    for name, tensor in inputs.items():
        check_strided(f"inputs[{name!r}]", tensor)
        _check_device(f"inputs[{name!r}]", tensor, q)
    return {f"inputs_{nth}": inputs.get(name) for nth, name in enumerate(pattern.inputs)}


def _checked_indices(name: str, indices: Any, q: Tensor) -> Tensor:
    _check_indices(name, indices, q)
    return indices.contiguous()


def _check_indices(name: str, indices: Any, q: Tensor) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        came = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise TypeError(f"{name} must be an int32 or int64 tensor, got {came}")
    _check_device(name, indices, q)


def checked_starts(starts: Any, q: Tensor) -> Tensor:
    starts = _checked_indices("starts", starts, q)
    if starts.shape != q.shape[:1]:
        raise ValueError(f"starts must be [batch] = {list(q.shape[:1])}, got {list(starts.shape)}")
    return starts


def checked_cu_seqlens(cu_seqlens: Any, q: Tensor, k: Tensor) -> Tensor:
    cu_seqlens = _checked_indices("cu_seqlens", cu_seqlens, q)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must be [documents + 1], got {list(cu_seqlens.shape)}")
    if q.shape[0] != 1 or q.shape[2] != k.shape[2]:
        raise ValueError(
            "cu_seqlens needs a batch of 1, with as many queries as keys; "
            f"got a batch of {q.shape[0]}, {q.shape[2]} queries and {k.shape[2]} keys"
        )
    return cu_seqlens
