"""Which dtypes a call computes in, and the tensors of its results."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

# These cards multiply float64 as quickly as float32, so exact float32 products are taken in it and rounded once.
FLOAT64_TENSOR_CORES = (80, 90)


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def is_exact_float32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"


def working_dtype(tensor: Tensor) -> torch.dtype:
    """What plain PyTorch ops compute in."""
    return (
        torch.float64 if is_exact_float32(tensor) and _has_quick_float64(tensor.device) else accumulator_dtype(tensor)
    )


def precise_dtype(tensor: Tensor) -> torch.dtype:
    """The same, where float32 would be less accurate than dense attention, and a CPU can afford float64."""
    return torch.float64 if tensor.is_cpu and tensor.dtype == torch.float32 else working_dtype(tensor)


def _has_quick_float64(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return major * 10 + minor in FLOAT64_TENSOR_CORES


def empty_out(q: Tensor, v: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """With the head size of v, and its heads and tokens in the order that q has them in memory."""
    (batch, heads, queries, head_dim), value_dim = q.shape, v.shape[3]
    if value_dim == head_dim:
        return torch.empty_like(q, dtype=dtype)
    if heads > 1 and queries > 1 and q.stride(1) < q.stride(2):
        return torch.empty_permuted(
            (batch, heads, queries, value_dim), (0, 2, 1, 3), dtype=dtype or q.dtype, device=q.device
        )
    return q.new_empty((batch, heads, queries, value_dim), dtype=dtype)


def empty_lse(q: Tensor) -> Tensor:
    batch, heads, queries, _ = q.shape  # Torch parses separate numbers in half the time.
    return q.new_empty(batch, heads, queries, dtype=accumulator_dtype(q))


def has_autocast(device_type: str) -> bool:
    # torch 2.11 cannot trace the general query, so the usual devices are named first.
    return device_type in ("cuda", "cpu") or torch.amp.is_autocast_available(device_type)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if has_autocast(device.type) else contextlib.nullcontext()
