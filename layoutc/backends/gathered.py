"""The `torch` backend: gathers each row's key tiles and runs batched matmuls on them, on any device.

It works on a few heads at a time, in float32 or float64, and never holds more than a fixed number of scores.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from layoutc.backends.call import LOG2_E, Call, accumulator_dtype, empty_lse, has_autocast
from layoutc.backends.strips import StripPass, Strips, build_strip_plan
from layoutc.compiler.table import TILE

# Elements in one working tensor. A CPU is quickest while they stay in its cache; other devices want few launches.
_CPU_ELEMENTS_PER_THREAD = 1 << 18
_DEVICE_ELEMENTS = 1 << 23


def forward(call: Call) -> tuple[Tensor, Tensor]:
    out, lse = torch.empty_like(call.q), empty_lse(call.q)
    with _without_autocast(call.q.device):
        for slab in _slabs(call):
            results = (_forward_pass(slab, part) for part in slab.passes)
            slab_out, slab_lse = functools.reduce(lambda old, new: _merge(*old, *new), results)
            out[slab.query_heads] = slab_out.to(out.dtype)
            lse[slab.query_heads] = slab_lse
    return out, lse


def backward(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = accumulator_dtype(call.q)
    is_grouped = call.q.shape[1] != call.k.shape[1]
    dq = torch.empty_like(call.q)
    dk, dv = (torch.zeros_like(x, dtype=dtype) if is_grouped else torch.empty_like(x) for x in (call.k, call.v))
    with _without_autocast(call.q.device):
        for slab in _slabs(call):
            # An empty row's scores are all -inf, and any finite normaliser turns them into zeros.
            slab_lse = lse[slab.query_heads].clamp_(min=torch.finfo(dtype).min)
            d_lse = torch.zeros_like(slab_lse) if grad_lse is None else grad_lse[slab.query_heads] * LOG2_E
            upstream = grad_out[slab.query_heads].to(dtype), slab_lse, d_lse
            row_sums = torch.stack([_sums_of_divided_rows(slab, part, *upstream[:2]) for part in slab.passes]).sum(0)
            results = (_backward_pass(slab, part, *upstream, row_sums) for part in slab.passes)
            slab_dq, slab_dk, slab_dv = functools.reduce(lambda old, new: tuple(map(torch.add, old, new)), results)
            dq[slab.query_heads] = slab_dq.mul_(call.scale).to(dq.dtype)
            for total, share in ((dk, slab_dk.mul_(call.scale)), (dv, slab_dv)):
                if is_grouped:
                    _add_in_turn(total, slab.kv_heads, share)
                else:
                    total[slab.kv_heads] = share.to(total.dtype)
    return dq, dk.to(call.k.dtype), dv.to(call.v.dtype)


@dataclass(frozen=True)
class _Slab:
    """Some (batch row, head) pairs that share a plan, with their inputs as [pairs, tokens, dim]."""

    passes: list[StripPass]
    query_heads: tuple[Tensor, Tensor]
    kv_heads: tuple[Tensor, Tensor]
    q: Tensor
    k: Tensor
    v: Tensor
    padding: Tensor | None
    score_scale: float
    budget: int


def _slabs(call: Call) -> Iterator[_Slab]:
    layout, device, dtype = call.layout, call.q.device, accumulator_dtype(call.q)
    batch, heads, queries, dim = call.q.shape
    budget = _CPU_ELEMENTS_PER_THREAD * torch.get_num_threads() if device.type == "cpu" else _DEVICE_ELEMENTS
    pairs_per_slab = max(budget // (max(queries, layout.kv_len, TILE) * max(dim, TILE)), 1)
    plan_of_head = torch.tensor(layout.contents.head_plans or [0], device="cpu").expand(batch, heads)
    for index, plan in enumerate(layout.contents.plans):
        build = functools.partial(build_strip_plan, plan, queries, layout.kv_len, device)
        passes = layout.derived(("strips", index, device), build).passes
        for pairs in (plan_of_head == index).nonzero().to(device).split(pairs_per_slab):
            row, head = pairs.unbind(1)
            kv_heads = row, head // (heads // call.k.shape[1])
            k, v = call.k[kv_heads].to(dtype), call.v[kv_heads].to(dtype)
            padding = None if call.key_padding_mask is None else call.key_padding_mask[row]
            if padding is not None:
                k.masked_fill_(padding[..., None], 0)
                v.masked_fill_(padding[..., None], 0)
            q = call.q[row, head].to(dtype)
            yield _Slab(passes, (row, head), kv_heads, q, k, v, padding, call.scale * LOG2_E, budget)


class _Tiles:
    """A slab's inputs in the orders of one pass, as [pairs, tiles, tile, dim]."""

    def __init__(self, slab: _Slab, part: StripPass) -> None:
        self.slab, self.part = slab, part
        self.q = part.queries.arrange(slab.q, part.height)
        self.k, self.v = part.keys.arrange(slab.k, TILE), part.keys.arrange(slab.v, TILE)
        self.padding = None if slab.padding is None else part.keys.arrange(slab.padding, TILE)

    def batches(self) -> Iterator[Strips]:
        pairs, _, height, dim = self.q.shape
        for strips in self.part.strips:
            elements_per_row = pairs * strips.columns.shape[1] * TILE * max(height, dim)
            yield from strips.split(max(self.slab.budget // elements_per_row, 1))

    def scores(self, q: Tensor, k: Tensor, strips: Strips) -> Tensor:
        """In base-2 units, and -inf where a pair is not allowed."""
        scores = (q @ k.mT).mul_(self.slab.score_scale)
        if masked_keys := strips.mask_ids.shape[1] * TILE:
            scores[..., -masked_keys:].masked_fill_(self.part.blocked(strips.mask_ids), -math.inf)
        if self.padding is not None:
            scores.masked_fill_(_gather(self.padding, strips.columns)[:, :, None], -math.inf)
        return scores


def _forward_pass(slab: _Slab, part: StripPass) -> tuple[Tensor, Tensor]:
    tiles = _Tiles(slab, part)
    out, lse = torch.zeros_like(tiles.q), tiles.q.new_full(tiles.q.shape[:3], -math.inf)
    limits = torch.finfo(out.dtype)
    for strips in tiles.batches():
        scores = tiles.scores(tiles.q.index_select(1, strips.rows), _gather(tiles.k, strips.columns), strips)
        peak = scores.amax(-1, keepdim=True).clamp_(min=limits.min)
        weights = scores.sub_(peak).exp2_()
        total = weights.sum(-1, keepdim=True)
        result = (weights @ _gather(tiles.v, strips.columns)).div_(total.clamp(min=limits.tiny))
        result_lse = total.log2_().add_(peak).squeeze(-1)
        if strips.continues:
            result, result_lse = _merge(out[:, strips.rows], lse[:, strips.rows], result, result_lse)
        out.index_copy_(1, strips.rows, result)
        lse.index_copy_(1, strips.rows, result_lse)
    return part.queries.restore(out), part.queries.restore(lse)


def _sums_of_divided_rows(slab: _Slab, part: StripPass, d_out: Tensor, lse: Tensor) -> Tensor:
    """[pairs, queries, 2]: this pass's share of `_row_sums`, for the rows that no single strip holds whole."""
    if all(strips.is_whole for strips in part.strips):
        return lse.new_zeros((*lse.shape, 2))
    tiles = _Tiles(slab, part)
    per_query = [tiles.q, *(part.queries.arrange(values, part.height) for values in (d_out, lse))]
    sums = lse.new_zeros((*tiles.q.shape[:3], 2))
    for strips in tiles.batches():
        if not strips.is_whole:
            q, d_rows, row_lse = (values.index_select(1, strips.rows) for values in per_query)
            weights = tiles.scores(q, _gather(tiles.k, strips.columns), strips).sub_(row_lse[..., None]).exp2_()
            products = (d_rows @ _gather(tiles.v, strips.columns).mT).mul_(weights)
            sums.index_add_(1, strips.rows, _row_sums(weights, products))
    return part.queries.restore(sums)


def _row_sums(weights: Tensor, products: Tensor) -> Tensor:
    """Softmax's backward needs sum(p * dp). Taking it from the recomputed p, and dividing by their own sum, makes
    its terms cancel as they should: sum(out * d_out) and a rounded lse would be float32's largest errors."""
    return torch.stack([weights.sum(-1), products.sum(-1)], dim=-1)


def _backward_pass(
    slab: _Slab, part: StripPass, d_out: Tensor, lse: Tensor, d_lse: Tensor, divided_sums: Tensor
) -> tuple[Tensor, ...]:
    tiles = _Tiles(slab, part)
    per_query = [tiles.q, *(part.queries.arrange(values, part.height) for values in (d_out, lse, d_lse, divided_sums))]
    dq, dk, dv = (tile.new_zeros(tile.shape) for tile in (tiles.q, tiles.k, tiles.v))
    for strips in tiles.batches():
        q, d_rows, row_lse, row_d_lse, sums = (values.index_select(1, strips.rows) for values in per_query)
        k, v = _gather(tiles.k, strips.columns), _gather(tiles.v, strips.columns)
        weights = tiles.scores(q, k, strips).sub_(row_lse[..., None]).exp2_()
        products = (d_rows @ v.mT).mul_(weights)
        weight_sum, product_sum = (_row_sums(weights, products) if strips.is_whole else sums).split(1, dim=-1)
        divisor = weight_sum.masked_fill(weight_sum == 0, 1)
        _scatter_add(dv, strips.columns, weights.mT @ (d_rows / divisor))
        d_scores = products.addcmul_(weights, row_d_lse[..., None] - product_sum / divisor)
        _scatter_add(dk, strips.columns, d_scores.mT @ (q / divisor))
        dq.index_add_(1, strips.rows, (d_scores @ k).div_(divisor))
    return part.queries.restore(dq), part.keys.restore(dk), part.keys.restore(dv)


def _merge(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over the union of two disjoint sets of keys."""
    merged_lse = torch.logaddexp2(lse, other_lse)
    other_share = torch.sigmoid((other_lse - lse.clamp(min=torch.finfo(lse.dtype).min)) / LOG2_E)
    return out.lerp(other_out, other_share[..., None]), merged_lse


def _gather(tiles: Tensor, columns: Tensor) -> Tensor:
    """[pairs, tiles, TILE, ...] to [pairs, rows, keys of each row, ...]."""
    return tiles.index_select(1, columns.flatten()).reshape(len(tiles), len(columns), -1, *tiles.shape[3:])


def _scatter_add(tiles: Tensor, columns: Tensor, values: Tensor) -> None:
    values = values.reshape(len(tiles), columns.numel(), *tiles.shape[2:])
    if tiles.device.type == "cpu":
        tiles.index_add_(1, columns.flatten(), values)
    else:
        _add_in_turn(tiles.transpose(0, 1), (columns.flatten(),), values.transpose(0, 1))


def _add_in_turn(total: Tensor, where: tuple[Tensor, ...], values: Tensor) -> None:
    """total[where] += values, with repeated indices added in a fixed order. Each device has its own op for that."""
    if total.device.type != "cpu":
        total.index_put_(where, values, accumulate=True)
        return
    for *index, value in zip(*(indices.tolist() for indices in where), values, strict=True):
        total[tuple(index)] += value


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if has_autocast(device.type) else contextlib.nullcontext()
