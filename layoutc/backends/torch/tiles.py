"""Gathers each row's key tiles, and runs batched matmuls on them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from layoutc.backends.call import LOG2_E, Call, Upstream
from layoutc.backends.dtypes import empty_lse, empty_out, without_autocast
from layoutc.backends.torch.scoring import Pairs
from layoutc.backends.torch.slabs import Origin, Slab, assign, dtype_of_slabs, scatter_add, select, slabs
from layoutc.backends.torch.strips import StripPass, Strips
from layoutc.compiler.table import TILE

# Smaller scales are applied at once: dividing a normaliser by one could overflow.
_SMALLEST_LATE_SCALE = 1e-12


def forward(call: Call, origin: Origin | None = None) -> tuple[Tensor, Tensor]:
    out, lse = empty_out(call.q, call.v), empty_lse(call.q)
    with without_autocast(call.q.device):
        for slab in slabs(call, origin):
            results = (_forward_pass(_Tiles(slab, nth)) for nth in range(len(slab.passes)))
            slab_out, slab_lse = functools.reduce(lambda old, new: combine(*old, *new), results)
            slab.heads.write(out, slab_out)
            slab.heads.write(lse, slab_lse)
    return out, lse


def backward(call: Call, upstream: Upstream, origin: Origin | None = None) -> tuple[Tensor, Tensor, Tensor]:
    dtype, scale, grad_lse = dtype_of_slabs(call), call.given.actual_scale, upstream.grad_lse
    is_grouped = call.q.shape[1] != call.k.shape[1]
    dq = torch.empty_like(call.q)
    dk, dv = (torch.zeros_like(x, dtype=dtype) if is_grouped else torch.empty_like(x) for x in (call.k, call.v))
    with without_autocast(call.q.device):
        for slab in slabs(call, origin):
            d_out = slab.heads.read("d_out", upstream.grad_out)
            slab_lse = slab.heads.read("lse", upstream.lse)
            d_lse = torch.zeros_like(slab_lse) if grad_lse is None else slab.heads.read("d_lse", grad_lse) * LOG2_E
            passes = [_Tiles(slab, nth) for nth in range(len(slab.passes))]
            row_sums = torch.stack([_sums_of_divided_rows(tiles, d_out, slab_lse) for tiles in passes]).sum(0)
            results = (_backward_pass(tiles, d_out, slab_lse, d_lse, row_sums) for tiles in passes)
            slab_dq, slab_dk, slab_dv = functools.reduce(lambda old, new: tuple(map(Tensor.add_, old, new)), results)
            slab.heads.write(dq, slab_dq.mul_(scale))
            deliver = slab.kv_heads.add if is_grouped else slab.kv_heads.write
            deliver(dk, slab_dk.mul_(scale))
            deliver(dv, slab_dv)
    return dq, dk.to(call.k.dtype), dv.to(call.v.dtype)


class _Recomputed(NamedTuple):
    """A strip's softmax weights p, and p * dp."""

    weights: Tensor
    products: Tensor
    pairs: Pairs | None


class _Tiles:
    """A slab's inputs in the orders of one pass, as [pairs, tiles, tile, dim]."""

    def __init__(self, slab: Slab, nth_pass: int) -> None:
        self.part: StripPass = slab.passes[nth_pass]
        self.workspace, self._scale, self._nth_pass = slab.workspace, slab.call.given.actual_scale, nth_pass
        # Scaling after the peak is subtracted spares the largest scores a rounding.
        self._scales_late = slab.origin is None and self._scale > _SMALLEST_LATE_SCALE
        self.to_base_2 = LOG2_E * (self._scale if self._scales_late else 1)
        self.q = self.by_query(slab.q)
        self._call, self._origin, self._heads = slab.call, slab.origin, slab.heads.indices
        if slab.origin is not None:
            self._queries, self._keys = (
                self.by_query(slab.origin.queries),
                self.part.keys.arrange(slab.origin.keys, TILE),
            )
        self.k, self.v = self.part.keys.arrange(slab.k, TILE), self.part.keys.arrange(slab.v, TILE)
        self._padding = None if slab.padding is None else self.part.keys.arrange(slab.padding, TILE, True)

    def by_query(self, values: Tensor) -> Tensor:
        return self.part.queries.arrange(values, self.part.height)

    def zeros(self, name: str, *shape: int) -> Tensor:
        # The first pass's results hold the running total, and later ones can share a buffer.
        return self.workspace.take(f"{name} {min(self._nth_pass, 1)}", *shape).zero_()

    def batches(self) -> Iterator[Strips]:
        pairs, _, height, dim = self.q.shape
        for strips in self.part.strips:
            elements_per_row = pairs * strips.columns.shape[1] * TILE * max(height, dim, self.v.shape[3])
            yield from strips.split(max(self.workspace.budget // elements_per_row, 1))

    def keys_and_values(self, strips: Strips) -> tuple[Tensor, Tensor]:
        """[pairs, rows, the keys of each row, dim]."""
        return self._keys_of("strip keys", self.k, strips), self._keys_of("strip values", self.v, strips)

    def _keys_of(self, name: str, tiles: Tensor, strips: Strips) -> Tensor:
        rows, width = len(strips.rows), strips.columns.shape[1] * TILE
        # A view costs a matmul for each pair, which only a CPU launches more cheaply than it copies.
        if strips.band_start is not None and rows >= len(tiles) and tiles.device.type == "cpu":
            return tiles.flatten(1, 2).unfold(1, width, TILE).narrow(1, strips.band_start, rows).mT
        return self.workspace.select(name, tiles, strips.columns.flatten()).view(len(tiles), rows, width, -1)

    def pairs(self, strips: Strips) -> Pairs | None:
        if self._origin is None:
            return None
        rows, count = self._origin.rows, len(self._origin.rows)
        heads = self._heads.repeat(count // len(self._heads))
        queries = self._queries.index_select(1, strips.rows)[..., None]
        keys = self._keys.index_select(1, strips.columns.flatten()).view(count, len(strips.rows), 1, -1)
        indices = rows.view(-1, 1, 1, 1), heads.view(-1, 1, 1, 1), queries, keys
        return Pairs(self._call, indices, self._origin.q_offset)

    def scores(self, q: Tensor, k: Tensor, strips: Strips, pairs: Pairs | None) -> Tensor:
        """Still to be multiplied by `to_base_2`, and -inf where a pair is not allowed."""
        scores = self.workspace.matmul("scores", q, k.mT)
        if not self._scales_late:
            scores.mul_(self._scale)
        if pairs is not None:
            pairs.score(scores)
        if strips.masked:
            ceilings = self.part.ceilings(strips.mask_ids).split([len(run) * TILE for run in strips.masked], dim=-1)
            for run, ceiling in zip(strips.masked, ceilings, strict=True):
                masked = scores[..., run.start * TILE : run.stop * TILE]
                if pairs is None:
                    masked.clamp_(max=ceiling)
                else:
                    # Slower, but a bias may be NaN where it does not count.
                    masked.masked_fill_(ceiling < 0, -math.inf)
        if self._padding is not None:
            padding = self._padding.index_select(1, strips.columns.flatten())
            scores.masked_fill_(padding.reshape(*scores.shape[:2], 1, -1), -math.inf)
        return scores

    def recompute(self, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, lse: Tensor, strips: Strips) -> _Recomputed:
        pairs = self.pairs(strips)
        scores = self.scores(q, k, strips, pairs)
        # An empty row's scores are all -inf, and any finite normaliser turns them into zeros.
        exponents = scores.sub_((lse / self.to_base_2).clamp_(min=torch.finfo(lse.dtype).min)[..., None])
        if pairs is not None:
            exponents.clamp_(max=1)  # Beside a huge bias, the normaliser's rounding alone could overflow.
        if self._call.given.score_mod is not None:
            exponents.masked_fill_(lse[..., None] == math.inf, -math.inf)  # It may be NaN for the filling queries.
        weights = exponents.mul_(self.to_base_2).exp2_()
        products = self.workspace.matmul("products", d_out, v.mT).mul_(weights)
        return _Recomputed(weights, products if pairs is None else pairs.drop(products), pairs)


def weigh(scores: Tensor, to_base_2: float, pairs: Pairs | None) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrites `scores` with the kept weights. Also returns what to divide their rows by, and the log-normaliser."""
    limits = torch.finfo(scores.dtype)
    peak = scores.amax(-1, keepdim=True).clamp_(min=limits.min)
    weights = scores.sub_(peak).mul_(to_base_2).exp2_()
    total = weights.sum(-1, keepdim=True)
    lse = total.log2().add_(peak, alpha=to_base_2).squeeze(-1)
    return weights if pairs is None else pairs.drop(weights), total.clamp_(min=limits.tiny), lse


def _forward_pass(tiles: _Tiles) -> tuple[Tensor, Tensor]:
    out, lse = tiles.zeros("out", *tiles.q.shape[:3], tiles.v.shape[3]), tiles.q.new_full(tiles.q.shape[:3], -math.inf)
    for strips in tiles.batches():
        (k, v), pairs = tiles.keys_and_values(strips), tiles.pairs(strips)
        scores = tiles.scores(select(tiles.q, strips.rows), k, strips, pairs)
        weights, total, result_lse = weigh(scores, tiles.to_base_2, pairs)
        result = tiles.workspace.matmul("result", weights, v).div_(total)
        if strips.continues:
            result, result_lse = combine(out[:, strips.rows], lse[:, strips.rows], result, result_lse)
        assign(out, strips.rows, result)
        lse.index_copy_(1, strips.rows, result_lse)
    return tiles.part.queries.restore(out), tiles.part.queries.restore(lse)


def combine(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over the union of two disjoint sets of keys. Overwrites `out`."""
    other_share = torch.sigmoid((other_lse - lse.clamp(min=torch.finfo(lse.dtype).min)) / LOG2_E)
    return out.lerp_(other_out, other_share[..., None]), torch.logaddexp2(lse, other_lse)


def _row_sums(weights: Tensor, products: Tensor) -> Tensor:
    """Softmax's backward needs sum(p * dp). Taking it from the recomputed p, and dividing by their own sum, makes
    its terms cancel as they should: sum(out * d_out) and a rounded lse would be float32's largest errors."""
    return torch.stack([weights.sum(-1), products.sum(-1)], dim=-1)


def _sums_of_divided_rows(tiles: _Tiles, d_out: Tensor, lse: Tensor) -> Tensor:
    """[pairs, queries, 2]: this pass's share of `_row_sums`, for the rows that no single strip holds whole."""
    sums = lse.new_zeros((*tiles.q.shape[:3], 2))
    if not all(strips.is_whole for strips in tiles.part.strips):
        per_query = [tiles.q, tiles.by_query(d_out), tiles.by_query(lse)]
        for strips in tiles.batches():
            if not strips.is_whole:
                q, d_rows, row_lse = (select(values, strips.rows) for values in per_query)
                terms = tiles.recompute(q, *tiles.keys_and_values(strips), d_rows, row_lse, strips)
                sums.index_add_(1, strips.rows, _row_sums(terms.weights, terms.products))
    return tiles.part.queries.restore(sums)


def _backward_pass(
    tiles: _Tiles, d_out: Tensor, lse: Tensor, d_lse: Tensor, divided_sums: Tensor
) -> tuple[Tensor, ...]:
    """dQ and dK are still to be multiplied by the scale."""
    per_query = [tiles.q, tiles.by_query(d_out), tiles.by_query(torch.dstack([lse, d_lse, divided_sums]))]
    dq, dk, dv = tiles.zeros("dq", *tiles.q.shape), tiles.zeros("dk", *tiles.k.shape), tiles.zeros("dv", *tiles.v.shape)
    matmul = functools.partial(tiles.workspace.matmul, "result")
    for strips in tiles.batches():
        q, d_rows, scalars = (select(values, strips.rows) for values in per_query)
        row_lse, row_d_lse, sums = scalars[..., 0], scalars[..., 1:2], scalars[..., 2:]
        k, v = tiles.keys_and_values(strips)
        weights, products, pairs = tiles.recompute(q, k, v, d_rows, row_lse, strips)
        weight_sum, product_sum = (_row_sums(weights, products) if strips.is_whole else sums).split(1, dim=-1)
        divisor = weight_sum.masked_fill(weight_sum == 0, 1)
        d_scores = products.addcmul_(weights, row_d_lse - product_sum / divisor)
        if pairs is not None:
            pairs.drop(weights)
            pairs.unscore(d_scores, divisor)
        scatter_add(dv, strips.columns, matmul(weights.mT, d_rows.div_(divisor)))
        scatter_add(dk, strips.columns, matmul(d_scores.mT, q.div_(divisor)))
        dq.index_add_(1, strips.rows, matmul(d_scores, k).div_(divisor))
    return tiles.part.queries.restore(dq), tiles.part.keys.restore(dk), tiles.part.keys.restore(dv)
