"""Masks as functions of positions, which is how FlexAttention and the reference take them."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from layoutc.compiler.predicate import is_arithmetic
from layoutc.layout.layout import Layout

Index = Tensor | int
MaskMod = Callable[[Index, Index, Tensor, Tensor], Tensor]
"""(batch row, head, query position, key position) -> allowed."""

_LOOKUP_BLOCKS = (128, 64, 32, 16)
_MOST_LOOKUP_ROWS = 4096
_PAIRS_PER_CHUNK = 1 << 24


def exported(layout: Layout, device: torch.device) -> MaskMod:
    """The function of `Layout.to_flex`, which follows the pattern and knows nothing of the layout's plan."""
    return cast(MaskMod, layout.to_flex(device, block=layout.seq_len).mask_mod)


def block_lookup(layout: Layout, causal: bool, device: torch.device) -> MaskMod | None:
    """What a Flex user would write for a pattern of whole blocks that has no one formula: a table of those blocks.

    It is quicker than the two lookups by which `Layout.to_flex` serves any pattern. None for other patterns.
    """
    tokens, predicates = layout.seq_len, set(layout.contents.request.lower()[0])
    if len(predicates) == 1 and all(map(is_arithmetic, predicates)):
        return None
    for block in (size for size in _LOOKUP_BLOCKS if tokens <= size * _MOST_LOOKUP_ROWS):
        sizes = np.diff(np.r_[0:tokens:block, tokens])
        areas = np.outer(sizes, sizes)
        if causal:
            np.fill_diagonal(areas, sizes * (sizes + 1) // 2)
        blocks = layout.block_mask(block)
        # The blocks cover the pattern, so they equal it if they hold no more pairs.
        if sum(areas[head].sum() for head in blocks) == round(layout.density * layout.heads * tokens**2):
            return _looked_up(torch.tensor(blocks, device=device), block, causal)
    return None


def _looked_up(blocks: Tensor, block: int, causal: bool) -> MaskMod:
    if causal:
        return lambda b, h, i, j: blocks[h, i // block, j // block] & (j <= i)
    return lambda b, h, i, j: blocks[h, i // block, j // block]


def token_mask(allowed: MaskMod, tokens: int, device: torch.device, heads: int) -> Tensor:
    """bool [1, heads, tokens, tokens]."""
    positions = torch.arange(tokens, device=device, dtype=torch.int32)
    step = max(_PAIRS_PER_CHUNK // tokens, 1)
    mask = torch.empty(1, heads, tokens, tokens, dtype=torch.bool, device=device)
    for head in range(heads):
        for rows, part in zip(positions.split(step), mask[0, head].split(step), strict=True):
            part.copy_(allowed(0, head, rows[:, None], positions[None]))
    return mask
