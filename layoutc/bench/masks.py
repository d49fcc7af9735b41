"""Masks as functions of positions, which is how FlexAttention and the reference take them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Index = Tensor | int
MaskMod = Callable[[Index, Index, Tensor, Tensor], Tensor]
"""(batch row, head, query position, key position) -> allowed."""

COUNT_BLOCK = 64
_PAIRS_PER_CHUNK = 1 << 24


def pairs_per_block(allowed: MaskMod, tokens: int, device: torch.device, heads: int = 1, period: int = 1) -> Tensor:
    """Allowed pairs in each block of `COUNT_BLOCK`, as [1 or heads, rows, columns]. Heads repeat after `period`."""
    positions = torch.arange(tokens, device=device, dtype=torch.int32)
    chunks = positions.split(max(_PAIRS_PER_CHUNK // tokens // COUNT_BLOCK, 1) * COUNT_BLOCK)
    counts = [
        torch.cat([sum_blocks(allowed(0, head, rows[:, None], positions[None]), COUNT_BLOCK) for rows in chunks])
        for head in range(period)
    ]
    return torch.stack(counts if period == 1 else [counts[head % period] for head in range(heads)])


def sum_blocks(values: Tensor, block: int) -> Tensor:
    """Sums square blocks of the last two axes. Blocks at the edges may be short."""
    rows, columns = values.shape[-2:]
    padded = torch.nn.functional.pad(values, (0, -columns % block, 0, -rows % block))
    return padded.unflatten(-1, (-1, block)).unflatten(-3, (-1, block)).sum((-3, -1), dtype=torch.int32)
