"""The forms in which FlashAttention-4 takes a pattern, and which of them suits a layout."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from layoutc.bench import masks
from layoutc.layout.layout import Layout
from layoutc.layout.masks import pairs_per_block

_PAIRS_PER_CHUNK = 1 << 24
_LARGE_BLOCK, _SMALL_BLOCK = 128, 64
# On Hopper a block must be as wide as the kernel's tile, and the tiles of wider heads are narrower than a large block.
_WIDEST_HEAD_FOR_LARGE_BLOCKS = 128
# Halving the block halves the masked area along any edge. A pattern that gains far more is made of small blocks.
_GAIN_FOR_SMALL_BLOCKS = 4


@dataclass(frozen=True)
class Window:
    """So many keys before and after each query, or all of them for None, within the query's document."""

    before: int | None
    after: int | None
    bounds: tuple[int, ...]
    """Of the documents, from 0 to the length."""

    @property
    def is_causal(self) -> bool:
        return self.before is None and self.after == 0

    @property
    def is_packed(self) -> bool:
        return len(self.bounds) > 2

    def __str__(self) -> str:
        before, after = ("all" if side is None else side for side in (self.before, self.after))
        kind = f"a window of {before} keys before and {after} after"
        kind = "a causal mask" if self.is_causal else "no mask" if before == after == "all" else kind
        return kind + f" in {len(self.bounds) - 1} packed documents" * self.is_packed


@dataclass(frozen=True, eq=False)
class Blocks:
    size: int
    whole: np.ndarray
    """bool [1 or heads, query blocks, key blocks]."""
    partial: np.ndarray

    @property
    def masked_area(self) -> int:
        return int(self.partial.sum()) * self.size**2

    def __str__(self) -> str:
        share = self.partial.sum() / max((self.partial | self.whole).sum(), 1)
        return f"blocks of {self.size}, " + (f"{share:.0%} of them through its mask function" if share else "all whole")


def best_form(layout: Layout, head_dim: int, device: torch.device) -> Window | Blocks:
    """Goes by the allowed pairs, so how the pattern was written makes no difference."""
    if window := _as_window(layout, device):
        return window
    small, large = _as_blocks(layout, _SMALL_BLOCK), _as_blocks(layout, _LARGE_BLOCK)
    if head_dim > _WIDEST_HEAD_FOR_LARGE_BLOCKS or small.masked_area * _GAIN_FOR_SMALL_BLOCKS < large.masked_area:
        return small
    return large


def _as_window(layout: Layout, device: torch.device) -> Window | None:
    runs = _run_of_each_query(layout, device)
    if runs is None:
        return None
    first, last = runs
    tokens, query = layout.seq_len, np.arange(layout.seq_len)
    before, after = int((query - first).max()), int((last - query).max())
    # FlashAttention reads a negative side as no limit.
    if min(before, after) < 0:
        return None
    uncrossed = np.flatnonzero((last[:-1] == query[:-1]) & (first[1:] == query[1:])) + 1
    for bounds in (np.r_[0, tokens], np.r_[0, uncrossed, tokens]):
        lengths = np.diff(bounds)
        start, end = bounds[:-1].repeat(lengths), bounds[1:].repeat(lengths)
        if np.array_equal(runs, [np.maximum(query - before, start), np.minimum(query + after, end - 1)]):
            limits = [None if side >= lengths.max() - 1 else side for side in (before, after)]
            return Window(limits[0], limits[1], tuple(bounds.tolist()))
    return None


def _run_of_each_query(layout: Layout, device: torch.device) -> np.ndarray | None:
    """[2, tokens]: its first and last key, if all heads are alike and each query sees one unbroken run of keys."""
    if len(layout.contents.plans) > 1:
        return None
    allowed, tokens = masks.exported(layout, device), layout.seq_len
    positions = torch.arange(tokens, device=device, dtype=torch.int32)
    chunks = []
    for queries in positions.split(max(_PAIRS_PER_CHUNK // tokens, 1)):
        seen = allowed(0, 0, queries[:, None], positions[None]).expand(len(queries), tokens).byte()
        first, last = seen.argmax(1), tokens - 1 - seen.flip(1).argmax(1)
        if not torch.equal(seen.sum(1), last - first + 1):
            return None
        chunks.append(torch.stack([first, last]))
    return torch.cat(chunks, 1).cpu().numpy()


def _as_blocks(layout: Layout, size: int) -> Blocks:
    contents, tokens = layout.contents, layout.seq_len
    pairs = np.stack([pairs_per_block(plan, tokens, tokens, size).toarray() for plan in contents.plans])
    # A short last block can be whole: the kernels mask what lies past the end.
    sides = np.diff(np.r_[0:tokens:size, tokens])
    whole = pairs == np.outer(sides, sides)
    head_plans = list(contents.head_plans or [0])
    return Blocks(size, whole[head_plans], ((pairs > 0) & ~whole)[head_plans])
