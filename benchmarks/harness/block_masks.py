"""FlexAttention's block mask for a predicate, from counts of the pairs in each block."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from layoutc.bench.masks import MaskMod

COUNT_BLOCK = 64
_PAIRS_PER_CHUNK = 1 << 24


def pairs_per_block(allowed: MaskMod, tokens: int, device: torch.device, heads: int = 1, period: int = 1) -> Tensor:
    """Allowed pairs in each block of `COUNT_BLOCK`, as [1 or heads, rows, columns]. Heads repeat after `period`."""
    positions = torch.arange(tokens, device=device, dtype=torch.int32)
    chunks = positions.split(max(_PAIRS_PER_CHUNK // tokens // COUNT_BLOCK, 1) * COUNT_BLOCK)
    counts = [
        torch.cat([_sum_blocks(allowed(0, head, rows[:, None], positions[None]), COUNT_BLOCK) for rows in chunks])
        for head in range(period)
    ]
    return torch.stack(counts if period == 1 else [counts[head % period] for head in range(heads)])


def block_mask(allowed: MaskMod, pairs_per_block: Tensor, tokens: int, block: int) -> BlockMask:
    """What `create_block_mask` returns, without the tokens x tokens tensors that it would need."""
    counts = _sum_blocks(pairs_per_block, block // COUNT_BLOCK)[None]
    full = counts == block * block
    partial = (counts > 0) & ~full
    return BlockMask.from_kv_blocks(
        *_listed(partial), *_listed(full), BLOCK_SIZE=block, mask_mod=allowed, seq_lengths=(tokens, tokens)
    )


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    flags = blocks.int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


def _sum_blocks(values: Tensor, block: int) -> Tensor:
    """Sums square blocks of the last two axes. Blocks at the edges may be short."""
    rows, columns = values.shape[-2:]
    padded = torch.nn.functional.pad(values, (0, -columns % block, 0, -rows % block))
    return padded.unflatten(-1, (-1, block)).unflatten(-3, (-1, block)).sum((-3, -1), dtype=torch.int32)
