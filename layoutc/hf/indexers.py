"""Layers in which an indexer lists each query's keys, as in DeepSeek-V3.2.

Their models never call the mask callback. They give each layer running counts of the real tokens instead, and those
tell where rows start and where the queries lie.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from layoutc.hf.masks import MaskOutline, Reach, outline_of
from layoutc.hf.passes import Pass, Span

COUNTS_KEYWORD = "layoutc_counts"
INDEXED = Reach(causal=True, is_indexed=True)


class Counts(NamedTuple):
    """`before` is [batch, slots + 1]: the real tokens before each token and after the last, flush with the right.

    On their left, a static cache's free slots count up to -1. With `cu_seq_lens_q` there is no batch axis.
    """

    before: Tensor
    is_static: bool


def has_indexer(module: nn.Module) -> bool:
    """A layer that reuses an earlier one's indices has None."""
    return hasattr(module, "indexer")


def send_counts(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A hook before the layer, which puts a dense mask of its indices in the place of the counts."""
    counts = kwargs.get("attention_mask")
    if not isinstance(counts, Tensor) or counts.ndim > 2:
        return args, kwargs
    is_static = any(isinstance(value, Cache) and value.is_compileable for value in kwargs.values())
    return args, kwargs | {COUNTS_KEYWORD: Counts(counts, is_static)}


def outline_counts(counts: Counts, forward: Pass | None, query: Tensor, keys: int) -> MaskOutline:
    (batch, _, queries, _), before = query.shape, counts.before
    if before.ndim == 1:
        return outline_of(batch, queries, INDEXED, Span(keys, 0, 0), None)
    slots, free = before.shape[1] - 1, -before[0, 0]
    span = Span(keys, slots - free - queries if counts.is_static else keys - queries, 0)
    if forward is not None and forward.attention_mask is None:
        return outline_of(batch, queries, INDEXED, span, None)
    slot = torch.arange(keys, device=before.device) + free
    real = (before.diff() > 0)[:, slot.clamp(max=slots - 1)] & (slot < slots)
    return outline_of(batch, queries, INDEXED, span, real)


def checked_indices(module: nn.Module, indices: Tensor | None) -> Tensor:
    """As [batch, heads or 1, queries, k]."""
    if indices is None:
        raise NotImplementedError(
            f"layoutc cannot serve {type(module).__name__}, whose indexer gives attention no `indices`"
        )
    return indices[:, None] if indices.ndim == 3 else indices
