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
# These cards multiply float64 as quickly as float32, so exact float32 products are taken in it and rounded once.
FLOAT64_TENSOR_CORES = (80, 90)


@dataclass(frozen=True)
class Dropout:
    """A pair is dropped if the 32-bit product of its query's word and its key's word is at most `threshold`.

    The words are odd and random, so the products along any row or column are independent and uniform. That costs one
    multiplication for each pair, and no tiling or token order can change it. Stored seeds depend on these bits.
    """

    probability: float
    query_words: Tensor
    key_words: Tensor

    @property
    def threshold(self) -> int:
        return min(round(self.probability * (1 << 32)) - (1 << 31), (1 << 31) - 1)

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.probability) if self.probability < 1 else 1.0


@dataclass(frozen=True)
class Scoring:
    """What stands between a pair's product and its share of the output, in order.

    Each axis of each tensor is 1 or as in [batch, heads, queries, keys]. A backward pass adds to `bias_gradients`,
    which are zeros in the shapes of `bias`, or None.
    """

    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    bias: tuple[Tensor, ...] = ()
    dropout: Dropout | None = None
    bias_gradients: tuple[Tensor | None, ...] = ()


@dataclass(frozen=True)
class Sequences:
    """Where the sequences lie, each with positions from 0. What is on a GPU has not been checked.

    Either `cu_seqlens` packs them, or each row holds one from its entry of `starts` (by default 0) on. Query r stands
    beside key r + `q_offset`. `cu_seqlens` is [documents + 1] for one row, or under vmap [batch, documents + 1].
    """

    cu_seqlens: Tensor | None
    starts: Tensor | None
    q_offset: int | Tensor
    longest: int


@dataclass(frozen=True)
class Call:
    """Checked, non-empty inputs: q is [batch, heads, queries, dim], and k and v [batch, kv_heads, keys, dim].

    With `sequences`, the layout is square and holds the longest. But for `Backend.decode`, it is in natural order.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    key_padding_mask: Tensor | None
    layout: Layout
    scale: float
    scoring: Scoring | None = None
    sequences: Sequences | None = None
    # The name that the user gave. The fused launcher serves "auto", "hopper" and "triton".
    backend: str = "triton"

    @property
    def keys_seen(self) -> int:
        """The keys from this one on are never read. For sequences, the work lists narrow it further."""
        return self.layout.keys_seen if self.sequences is None else self.k.shape[2]


class Backend(Protocol):
    """`lse` [batch, heads, queries] is the base-2 log of each query's normaliser. It is -inf for an empty row."""

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        """The output and `lse`."""

    def decode(self, call: Call) -> tuple[Tensor, Tensor]:
        """As `forward`, for a few queries of unpacked `sequences`. Reads only the keys that they may see."""

    def backward(
        self, call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of q, k and v."""


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def is_exact_float32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"


def working_dtype(tensor: Tensor) -> torch.dtype:
    """What plain PyTorch ops compute in."""
    return (
        torch.float64 if is_exact_float32(tensor) and _has_quick_float64(tensor.device) else accumulator_dtype(tensor)
    )


def _has_quick_float64(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return major * 10 + minor in FLOAT64_TENSOR_CORES


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=accumulator_dtype(q))


def has_autocast(device_type: str) -> bool:
    # torch 2.11 cannot trace the general query, so the usual devices are named first.
    return device_type in ("cuda", "cpu") or torch.amp.is_autocast_available(device_type)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if has_autocast(device.type) else contextlib.nullcontext()
