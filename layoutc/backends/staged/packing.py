"""Moves values between dense [batch, heads, queries, keys] tensors and packed ones, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from layoutc.backends.dtypes import accumulator_dtype
from layoutc.backends.torch.slabs import scatter_add
from layoutc.layout.blocks import Blocks
from layoutc.runtime.tables import tables_for


def places_on(blocks: Blocks, device: torch.device) -> Tensor:
    """int64 [3, slots]: each slot's head, row and column."""
    return tables_for(blocks, "places", device, lambda owner: owner.upload(blocks.places.T.astype(np.int64, order="C")))


def cut_into_blocks(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Splits `axis`, which counts from the front, into [blocks, size]. Zeros fill the last block up."""
    if overhang := -tensor.shape[axis] % size:
        tensor = torch.nn.functional.pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + (0, overhang))
    return tensor.unflatten(axis, (tensor.shape[axis] // size, size))


def pack(blocks: Blocks, dense: Tensor) -> Tensor:
    """[batch, slots, size or 1, size or 1]. An axis of `dense` that broadcasts is never spelt out."""
    _, sides, (head, row, column) = _blocks_within(blocks, dense.shape, dense.device)
    height, width = dense.shape[2:]
    if height % sides[0] == 0 and width % sides[1] == 0:
        by_block = cut_into_blocks(cut_into_blocks(dense, 3, sides[1]), 2, sides[0])
        return by_block.transpose(3, 4)[:, head, row, column].contiguous()
    # Padding would copy all of `dense`, which may be a view of far fewer values.
    queries = (row[:, None] * sides[0] + torch.arange(sides[0], device=dense.device))[:, :, None]
    keys = (column[:, None] * sides[1] + torch.arange(sides[1], device=dense.device))[:, None, :]
    packed = dense[:, head[:, None, None], queries.clamp(max=height - 1), keys.clamp(max=width - 1)]
    return packed.contiguous().masked_fill_((queries >= height) | (keys >= width), 0)


def unpack(blocks: Blocks, packed: Tensor, shape: Sequence[int]) -> Tensor:
    """The dense tensor, summed along each axis that is 1 in `shape`, and never built at any larger size."""
    grid, sides, (head, row, column) = _blocks_within(blocks, shape, packed.device)
    is_summed = tuple(shape) != (len(packed), *blocks.shape)
    values = packed.to(accumulator_dtype(packed)) if is_summed else packed
    totals = values.new_zeros(shape[0], grid[0] * grid[1] * grid[2], *sides)
    scatter_add(totals, (head * grid[1] + row) * grid[2] + column, values.sum_to_size(shape[0], blocks.slots, *sides))
    dense = totals.unflatten(1, grid).transpose(3, 4).flatten(4).flatten(2, 3)
    return dense[:, :, : shape[2], : shape[3]].to(packed.dtype).contiguous()


def _blocks_within(
    blocks: Blocks, shape: Sequence[int], device: torch.device
) -> tuple[list[int], list[int], list[Tensor]]:
    """For a tensor that broadcasts to the matrix: its grid of blocks, their sides, and where each slot falls."""
    broadcasts = [given != whole for given, whole in zip(shape[1:], blocks.shape, strict=True)]
    grid = [1 if is_one else count for is_one, count in zip(broadcasts, blocks.grid, strict=True)]
    sides = [1 if is_one else blocks.size for is_one in broadcasts[1:]]
    return grid, sides, [place % count for place, count in zip(places_on(blocks, device), grid, strict=True)]
