"""The staged ops in plain PyTorch, for any device. Each fills `out`; `ops.staged_library` says with what."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from layoutc.backends.call import accumulator_dtype, without_autocast
from layoutc.backends.packing import cut_into_blocks, pack, places_on, upload
from layoutc.backends.slabs import scatter_add
from layoutc.layout.blocks import Blocks

_GATHERED_VALUES = 1 << 22


def sampled_product(blocks: Blocks, left: Tensor, right: Tensor, out: Tensor) -> None:
    head, row, column = places_on(blocks, out.device)
    left, right = _by_block(blocks, left), _by_block(blocks, right)
    with without_autocast(out.device):
        for part in _batches_of_slots(blocks, left):
            out[:, part] = left[:, head[part], row[part]] @ right[:, head[part], column[part]].mT


def sparse_product(blocks: Blocks, packed: Tensor, dense: Tensor, transposed: bool, out: Tensor) -> None:
    head, row, column = places_on(blocks, out.device)
    if transposed:
        packed, row, column = packed.mT, column, row
    heads, rows = blocks.grid[0], blocks.grid[2 if transposed else 1]
    dense = _by_block(blocks, dense)
    totals = dense.new_zeros(len(dense), heads * rows, *dense.shape[3:])
    with without_autocast(out.device):
        for part in _batches_of_slots(blocks, dense):
            products = packed[:, part].to(dense.dtype) @ dense[:, head[part], column[part]]
            scatter_add(totals, head[part] * rows + row[part], products)
    out.copy_(totals.unflatten(1, (heads, rows)).flatten(2, 3)[:, :, : out.shape[2]])


def softmax(blocks: Blocks, x: Tensor, terms: Sequence[tuple[Tensor, bool]], scale: float, out: Tensor) -> None:
    scores = x.to(accumulator_dtype(x)) * scale
    for term, forbids in sorted(terms, key=lambda term: term[1]):
        if forbids:
            scores.masked_fill_(pack(blocks, term) == 0, -math.inf)
        else:
            scores += pack(blocks, term)
    if (masks := blocks.masks) is not None and (ids := blocks.mask_ids) is not None:
        scores.masked_fill_(blocks.derived(("forbidden", x.device), lambda: upload(~masks[ids], x.device)), -math.inf)
    row, per_row = _rows(blocks, scores)
    peaks = per_row.scatter_reduce_(
        1, row[:, None].expand(scores.shape[:3]), scores.amax(3), "amax", include_self=False
    )
    weights = scores.sub_(peaks.masked_fill_(peaks == -math.inf, 0)[:, row, :, None]).exp_()
    totals = _line_sums(blocks, weights)
    out.copy_(weights.div_(totals.masked_fill_(totals == 0, 1)))


def softmax_backward(blocks: Blocks, y: Tensor, d_y: Tensor, scale: float, out: Tensor) -> None:
    weights = y.to(accumulator_dtype(y))
    d_weights = d_y.to(weights.dtype).masked_fill(weights == 0, 0)
    out.copy_(d_weights.sub_(_line_sums(blocks, weights * d_weights)).mul_(weights).mul_(scale))


def _rows(blocks: Blocks, packed: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's row of blocks, counted over all heads, and zeros for every line of every such row."""
    head, row, _ = places_on(blocks, packed.device)
    heads, rows, _ = blocks.grid
    return head * rows + row, packed.new_zeros(len(packed), heads * rows, blocks.size)


def _line_sums(blocks: Blocks, packed: Tensor) -> Tensor:
    """[batch, slots, size, 1]: the sum of the whole line of the matrix that each line of a block is part of."""
    # Blocks are added one after another, so float32 would lose accuracy on a long row. MPS has nothing wider.
    parts = packed.sum(3).to(packed.dtype if packed.device.type == "mps" else torch.float64)
    row, sums = _rows(blocks, parts)
    scatter_add(sums, row, parts)
    return sums.to(packed.dtype)[:, row, :, None]


def _by_block(blocks: Blocks, dense: Tensor) -> Tensor:
    return cut_into_blocks(dense.to(accumulator_dtype(dense)), 2, blocks.size)


def _batches_of_slots(blocks: Blocks, dense: Tensor) -> Iterator[slice]:
    step = max(_GATHERED_VALUES // (len(dense) * blocks.size * max(dense.shape[-1], blocks.size)), 1)
    return (slice(start, start + step) for start in range(0, blocks.slots, step))
