"""Token orders and blocks from a call's data, in torch ops that never wait for the device.

An order is int32 [parts, batch, heads, ranks, slots], where batch and heads may be 1. Its first part holds each slot's
token, or HOLE. An order by choice has a second, with the block that each slot is there for.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from layoutc.compiler.table import HOLE
from layoutc.schedule.routes import slots_for

# In a map of blocks, the columns before the first take what is no block.
_SPARE_COLUMNS = 16


def as_order(*parts: Tensor, room: int = 0) -> Tensor:
    *leading, count = parts[0].shape
    order = parts[0].new_empty((len(parts), *leading, slots_for(max(count, room))), dtype=torch.int32)
    for nth, part in enumerate(parts):
        order[nth, ..., :count] = part
    if count < order.shape[-1]:
        order[..., count:] = HOLE
    return order


def tokens_at(positions: Tensor, first: int | Tensor, count: int) -> Tensor:
    """Of a side that has `count` tokens, from key `first` on."""
    tokens = positions - (first.view(()) if isinstance(first, Tensor) else first)
    return tokens.where((tokens >= 0) & (tokens < count), HOLE)


def planned(positions: Tensor, first: int | Tensor, count: int) -> Tensor:
    """From the planner's [heads, slots]."""
    return as_order(tokens_at(positions, first, count)[None, :, None])


def by_value(
    values: Tensor, block: int, positions: Tensor | None, first: int | Tensor, count: int, room: int
) -> Tensor:
    """Flagged tokens come first. Equal values keep the planner's order, or without one the natural."""
    are_flags, tokens = values.dtype == torch.bool, None
    values = (values.view(torch.uint8) if are_flags else values)[(slice(None), None) if values.ndim == 2 else ...]
    if positions is None and block == 1 and not isinstance(first, Tensor):
        values = values[..., first : first + count]
    else:
        if positions is None:
            positions = torch.arange(count, device=values.device)[None] + (
                first.view(()) if isinstance(first, Tensor) else first
            )
        heads = torch.arange(max(values.shape[1], len(positions)), device=values.device)[:, None]
        tokens = tokens_at(positions, first, count)
        values = values[:, heads * values.shape[1] // len(heads), (positions // block).clamp(0, values.shape[2] - 1)]
        # Holes go where no pair is.
        values = values.where(tokens != HOLE, 0 if are_flags else -1)
    slots = values.sort(stable=True, descending=are_flags).indices
    return as_order((slots if tokens is None else tokens.expand_as(slots).gather(2, slots))[:, :, None], room=room)


def mapped(listed: Tensor, rows: int, blocks: int) -> Tensor:
    """uint8 [batch, heads, rows, blocks] from [batch, heads, up to `rows`, k]."""
    marks = listed.new_zeros((*listed.shape[:2], rows, blocks + -blocks % 16 + 2 * _SPARE_COLUMNS), dtype=torch.uint8)
    return marks.scatter_(-1, listed.clamp(-1, blocks).long() + _SPARE_COLUMNS, 1).narrow(-1, _SPARE_COLUMNS, blocks)


def in_order(listed: Tensor, rows: int, blocks: int) -> Tensor:
    """int32, ascending, contiguous and not empty. What is no block becomes -1 or `blocks`."""
    if listed.shape[2] < rows or not listed.shape[3]:
        listed = pad(listed, (0, int(not listed.shape[3]), 0, rows - listed.shape[2]), value=-1)
    return listed.clamp(-1, blocks).to(torch.int32).sort().values.contiguous()


def by_choice(listed: Tensor, blocks: int, block: int, count: int, base: Tensor | None, is_ranked: bool) -> Tensor:
    """For lists `in_order`, each of which serves `block` of the `count` slots of the order `base`."""
    is_new = listed > pad(listed[..., :-1], (1, 0), value=-1)
    choices = listed.where(is_new, blocks)
    if block > 1:
        choices = choices[:, :, torch.arange(count, device=listed.device) // block]
    choices, slots = (choices.mT if is_ranked else choices.flatten(2)[:, :, None]).sort(stable=True)
    if not is_ranked:
        slots //= listed.shape[-1]
    return as_order(slots if base is None else base[0].expand(*slots.shape[:3], -1).gather(3, slots), choices)
