"""The staged ops in plain PyTorch, for any device. Each fills `out`, and none is given an empty tensor.

`right` and `dense` may have fewer heads than the blocks. Each then serves several in turn, as a KV head does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from layoutc.backends.dtypes import without_autocast, working_dtype
from layoutc.backends.staged.packing import cut_into_blocks, pack, places_on
from layoutc.backends.torch.slabs import scatter_add
from layoutc.layout.blocks import Blocks
from layoutc.runtime.tables import tables_for

_GATHERED_VALUES = 1 << 22


def sampled_product(blocks: Blocks, left: Tensor, right: Tensor, out: Tensor) -> None:
    """The stored blocks of left @ right.mT."""
    head, row, column = places_on(blocks, out.device)
    right_head = head // (blocks.shape[0] // right.shape[1])
    left, right = _by_block(blocks, left), _by_block(blocks, right)
    with without_autocast(out.device):
        for part in _batches_of_slots(blocks, left):
            out[:, part] = left[:, head[part], row[part]] @ right[:, right_head[part], column[part]].mT


def sparse_product(blocks: Blocks, packed: Tensor, dense: Tensor, transposed: bool, out: Tensor) -> None:
    """packed @ dense, with the packed matrix transposed first on request."""
    head, row, column = places_on(blocks, out.device)
    if transposed:
        packed, row, column = packed.mT, column, row
    heads, rows = blocks.grid[0], blocks.grid[2 if transposed else 1]
    dense_head = head // (heads // dense.shape[1])
    dense = _by_block(blocks, dense.to(_widest_dtype(dense)) if dense.dtype == torch.float32 else dense)
    totals = dense.new_zeros(len(dense), heads * rows, *dense.shape[3:])
    with without_autocast(out.device):
        for part in _batches_of_slots(blocks, dense):
            products = packed[:, part].to(dense.dtype) @ dense[:, dense_head[part], column[part]]
            scatter_add(totals, head[part] * rows + row[part], products)
    out.copy_(totals.unflatten(1, (heads, rows)).flatten(2, 3)[:, :, : out.shape[2]])


def softmax(
    blocks: Blocks,
    x: Tensor,
    terms: Sequence[tuple[Tensor, bool]],
    scale: float,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    """softmax(scale * x + terms). A 4-D term broadcasts, and is added unless its flag says that its zeros forbid pairs.

    `lse` [batch, heads, queries] comes filled with -inf, and gets the natural log of each line's normaliser.
    """
    scores = x.to(working_dtype(x)) * scale
    for term, forbids in sorted(terms, key=lambda term: term[1]):
        if forbids:
            scores.masked_fill_(pack(blocks, term) == 0, -math.inf)
        else:
            scores += pack(blocks, term)
    if (masks := blocks.masks) is not None and (ids := blocks.mask_ids) is not None:
        scores.masked_fill_(
            tables_for(blocks, "forbidden", x.device, lambda owner: owner.upload(~masks[ids])), -math.inf
        )
    row, per_row = _rows(blocks, scores)
    peaks = per_row.scatter_reduce_(
        1, row[:, None].expand(scores.shape[:3]), scores.amax(3), "amax", include_self=False
    )
    weights = scores.sub_(peaks.masked_fill_(peaks == -math.inf, 0)[:, row, :, None]).exp_()
    totals = _line_sums(weights, row, peaks)
    if lse is not None:
        lse.copy_((peaks + totals.log()).reshape(*lse.shape[:2], -1)[:, :, : lse.shape[2]])
    out.copy_(weights.div_(totals.masked_fill_(totals == 0, 1).to(weights.dtype)[:, row, :, None]))


def softmax_backward(
    blocks: Blocks, y: Tensor, d_y: Tensor, scale: float, out: Tensor, d_lse: Tensor | None = None
) -> None:
    """The gradient of x, from the result y of `softmax`."""
    weights = y.to(working_dtype(y))
    d_weights = d_y.to(weights.dtype).masked_fill(weights == 0, 0)
    row, per_row = _rows(blocks, weights)
    deltas = _line_sums(weights * d_weights, row, per_row)
    if d_lse is not None:
        deltas -= cut_into_blocks(d_lse, 2, blocks.size).flatten(1, 2)
    out.copy_(d_weights.sub_(deltas.to(weights.dtype)[:, row, :, None]).mul_(weights).mul_(scale))


def _rows(blocks: Blocks, packed: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's row of blocks, counted over all heads, and zeros for every line of every such row."""
    head, row, _ = places_on(blocks, packed.device)
    heads, rows, _ = blocks.grid
    return head * rows + row, packed.new_zeros(len(packed), heads * rows, blocks.size)


def _line_sums(packed: Tensor, row: Tensor, per_row: Tensor) -> Tensor:
    """The sum of each line of the matrix, in the shape of `per_row`."""
    sums = torch.zeros_like(per_row, dtype=_widest_dtype(packed))
    scatter_add(sums, row, packed.sum(3).to(sums.dtype))
    return sums


def _widest_dtype(tensor: Tensor) -> torch.dtype:
    """Blocks are added one after another, so float32 would lose accuracy on a long row. MPS has nothing wider."""
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def _by_block(blocks: Blocks, dense: Tensor) -> Tensor:
    return cut_into_blocks(dense.to(working_dtype(dense)), 2, blocks.size)


def _batches_of_slots(blocks: Blocks, dense: Tensor) -> Iterator[slice]:
    step = max(_GATHERED_VALUES // (len(dense) * blocks.size * max(dense.shape[-1], blocks.size)), 1)
    return (slice(start, start + step) for start in range(0, blocks.slots, step))
