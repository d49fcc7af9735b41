"""What every backend is given."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from layoutc.layout.layout import Layout

LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Call:
    """Checked, non-empty inputs: q is [batch, heads, queries, dim], and k and v [batch, kv_heads, keys, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    key_padding_mask: Tensor | None
    layout: Layout
    scale: float


class Backend(Protocol):
    """`lse` [batch, heads, queries] is the base-2 log of each query's normaliser. It is -inf for an empty row."""

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        """The output and `lse`."""

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of q, k and v."""


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=accumulator_dtype(q))


def has_autocast(device_type: str) -> bool:
    # torch 2.11 cannot trace the general query, so the usual devices are named first.
    return device_type in ("cuda", "cpu") or torch.amp.is_autocast_available(device_type)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if has_autocast(device.type) else contextlib.nullcontext()
