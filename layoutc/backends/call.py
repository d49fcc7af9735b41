"""What every backend is given."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from layoutc.compiler.table import TILE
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
    """`lse` is the base-2 log of each query's normaliser, as `empty_lse` lays it out. It is -inf for an empty row."""

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        """The output and `lse`."""

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of q, k and v."""


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def empty_lse(q: Tensor) -> Tensor:
    """One value per query. Rows are padded to whole tiles, so that they are aligned at any length."""
    batch, heads, queries, _ = q.shape
    return q.new_empty((batch, heads, (queries + TILE - 1) // TILE * TILE), dtype=accumulator_dtype(q))
