"""From a tensor of blocks to the pattern and the staged ops that mean the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from layoutc.compat.ops import BaseMatMul, Softmax
from layoutc.language import constructors
from layoutc.language.nodes import Pattern
from layoutc.lru import LruCache

Ops = tuple[BaseMatMul, BaseMatMul, Softmax]
MOST_LENGTHS = 64


class BlockLayout:
    """A layout at one length. `blocks` is [heads, rows, columns] on the CPU, and must not change."""

    def __init__(self, blocks: Tensor, block: int) -> None:
        self.blocks, self.block = blocks.bool(), block
        # A matrix cannot be empty, and without tokens any pattern will do.
        self._pattern = constructors.full()
        if blocks.numel():
            self._pattern = constructors.block(block, constructors.matrix(self.blocks))
        self._causal_pattern = self._pattern & constructors.causal()
        self._ops: Ops | None = None
        self.nbytes = self.blocks.nbytes + self._pattern.data_bytes

    def pattern(self, heads: int, length: int, causal: bool) -> Pattern:
        layout_heads, rows, columns = self.blocks.shape
        if heads != layout_heads:
            raise ValueError(f"the input has {heads} heads, but the layout has {layout_heads}")
        if not length == rows * self.block == columns * self.block:
            raise ValueError(
                f"the input has {length} tokens, but the layout covers {rows * self.block} x {columns * self.block} "
                f"in blocks of {self.block}"
            )
        return self._causal_pattern if causal else self._pattern

    def ops(self, matmul: type[BaseMatMul]) -> Ops:
        if self._ops is None:
            layout, block = self.blocks.long(), self.block
            self._ops = matmul(layout, block, "sdd", trans_b=True), matmul(layout, block, "dsd"), Softmax(layout, block)
        return self._ops


class _Reading(NamedTuple):
    tensor: Tensor
    stamp: tuple[int, int] | None
    blocks: Tensor
    by_length: LruCache


class LayoutWatch:
    """Follows a layout tensor that its owner may edit or replace, and reads it only when it may have changed."""

    def __init__(self) -> None:
        self._last: _Reading | None = None

    def __reduce__(self) -> tuple[type[LayoutWatch], tuple[()]]:
        # A copy of a tensor counts its versions afresh, so a copy of its watch must start afresh too.
        return LayoutWatch, ()

    def doubt(self) -> None:
        """For writes that torch does not count: through `.data`, NumPy or a collective."""
        if self._last is not None:
            self._last = self._last._replace(stamp=None)

    def whole(self, tensor: Tensor, block: int) -> BlockLayout:
        return self.at(tensor, 0, block, lambda blocks: blocks if blocks.ndim == 3 else blocks[None])

    def at(self, tensor: Tensor, length: int, block: int, cut: Callable[[Tensor], Tensor]) -> BlockLayout:
        """`cut` takes the tensor's blocks, as booleans on the CPU, to those for this length."""
        stamp = None if tensor.is_inference() else (tensor._version, tensor.data_ptr())
        last = self._last
        if last is None or stamp is None or last.stamp != stamp or last.tensor is not tensor:
            blocks = (tensor != 0).cpu()
            # DistributedDataParallel rewrites every buffer on every step, with the values it already has.
            is_unchanged = last is not None and torch.equal(blocks, last.blocks)
            if not is_unchanged:
                check_layout(tensor)
            by_length = last.by_length if last is not None and is_unchanged else LruCache(MOST_LENGTHS)
            last = self._last = _Reading(tensor, stamp, blocks, by_length)
        return last.by_length.get((length, block), lambda: BlockLayout(cut(last.blocks), block))


def check_layout(layout: Tensor) -> None:
    if layout.ndim not in (2, 3):
        raise ValueError(f"a layout must be [heads, rows, columns], got {list(layout.shape)}")
    if len(others := layout[(layout != 0) & (layout != 1)]):
        raise ValueError(f"a layout must hold only 0 and 1, got {others[0].item()}")
