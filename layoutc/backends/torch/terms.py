"""The terms of a pattern with inputs on the `torch` backend: lists their tiles, and runs batched matmuls on those."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from layoutc.backends.bounds import refuse_capture
from layoutc.backends.call import LOG2_E, Call
from layoutc.backends.dtypes import precise_dtype
from layoutc.backends.terms.inputs import check_indices
from layoutc.backends.terms.operands import Operands
from layoutc.backends.torch.draws import HostDraws
from layoutc.backends.torch.features import Slots, TermList
from layoutc.backends.torch.scoring import Pairs
from layoutc.backends.torch.slabs import scatter_add
from layoutc.compiler.table import TILE
from layoutc.layout.reads import Picked
from layoutc.schedule.routes import Route, Way, count_lists

_MOST_ELEMENTS = 1 << 20


class _Batch(NamedTuple):
    """Tiles of some heads of one batch row. Tensors of tokens are [heads, tiles, TILE, dim]."""

    row: int
    heads: Tensor
    kv_heads: Tensor
    queries: Slots
    keys: Slots
    pairs: Pairs
    scores: Tensor
    q: Tensor
    k: Tensor

    def by_query(self, tensor: Tensor) -> Tensor:
        return _gather(tensor[self.row], self.heads, self.queries)

    def by_key(self, tensor: Tensor) -> Tensor:
        return _gather(tensor[self.row], self.kv_heads, self.keys)

    def add_to_queries(self, total: Tensor, values: Tensor) -> None:
        _add(total[self.row], self.heads, self.queries, values)

    def add_to_keys(self, total: Tensor, values: Tensor) -> None:
        _add(total[self.row], self.kv_heads, self.keys, values)


def _gather(tensor: Tensor, heads: Tensor, slots: Slots) -> Tensor:
    """What lies outside the sequences may hold NaN."""
    return tensor[heads[:, None, None], slots.tokens].masked_fill_(~slots.is_real[..., None], 0)


def _flat(total: Tensor, heads: Tensor, slots: Slots) -> Tensor:
    return (heads[:, None, None] * total.shape[1] + slots.tokens).flatten()


def _add(total: Tensor, heads: Tensor, slots: Slots, values: Tensor) -> None:
    scatter_add(total.flatten(0, 1)[None], _flat(total, heads, slots), values)


class TermTiles:
    def __init__(self, call: Call) -> None:
        assert call.terms is not None
        refuse_capture(call.q.device, "its 'torch' backend lists the tiles of inputs", "The fused backends do not.")
        self._call, operands = call, Operands(call, HostDraws(call))
        # Sums are built up tile by tile, which in float32 would round more often than dense attention does.
        self.dtype = precise_dtype(call.q)
        self._lists, heads = list[TermList](), call.q.shape[1]
        for term in call.terms.by_queries:
            lists = count_lists(term, heads, operands.heads_of)
            way = Way.BY_CHOICE if isinstance(term.driver, Picked) and not term.driver.is_mapped else Way.TILES
            route = Route(term, way, False, lists, heads // lists, heads // lists)
            places = itertools.product(range(len(call.q)), range(0, heads, route.head_step))
            self._lists += [TermList(operands, route, row, head) for row, head in places]

    def _batches(self) -> Iterator[_Batch]:
        call, all_heads, dim = self._call, self._call.q.shape[1], self._call.widest_dim
        for listed in self._lists:
            heads = torch.arange(listed.head, listed.head + listed.route.head_step, device=call.q.device)
            kv_heads, row = heads // (all_heads // call.k.shape[1]), listed.row
            for queries, keys, allowed in listed.tiles(max(_MOST_ELEMENTS // (len(heads) * TILE * max(dim, TILE)), 1)):
                q = _gather(call.q[row], heads, queries).to(self.dtype)
                k = _gather(call.k[row], kv_heads, keys).to(self.dtype)
                indices = heads.new_full((1, 1, 1, 1), row), heads.view(-1, 1, 1, 1)
                pairs = Pairs(
                    call, (*indices, queries.tokens[None, :, :, None], keys.tokens[None, :, None]), listed.offset
                )
                pairs.score(scores := (q @ k.mT).mul_(call.given.actual_scale))
                yield _Batch(row, heads, kv_heads, queries, keys, pairs, scores.masked_fill_(~allowed, -math.inf), q, k)

    def _zeros(self, like: Tensor, dim: int | None = None) -> Tensor:
        return like.new_zeros((*like.shape[:3], dim or like.shape[3]), dtype=self.dtype)

    def forward(self) -> tuple[Tensor, Tensor]:
        if not self._call.q.is_cpu:
            check_indices(self._call.given)  # On a CPU, `dispatch` does so for every backend.
        q, value_dim, limits = self._call.q, self._call.v.shape[3], torch.finfo(self.dtype)
        peaks, totals, out = self._zeros(q, 1).fill_(limits.min), self._zeros(q, 1), self._zeros(q, value_dim)
        for batch in self._batches():
            index = _flat(peaks[batch.row], batch.heads, batch.queries)
            peaks[batch.row].view(-1).scatter_reduce_(0, index, batch.scores.amax(-1).flatten(), "amax")
        for batch in self._batches():
            weights = batch.scores.sub_(batch.by_query(peaks)).exp_()
            batch.add_to_queries(totals, weights.sum(-1, keepdim=True))
            batch.add_to_queries(out, batch.pairs.drop(weights) @ batch.by_key(self._call.v).to(self.dtype))
        lse = totals.log2().add_(peaks, alpha=LOG2_E).squeeze(-1)
        return out.div_(totals.clamp_(min=limits.tiny)), lse

    def _recomputed(self, d_out: Tensor, lse: Tensor) -> Iterator[tuple[_Batch, Tensor, Tensor, Tensor]]:
        """With each batch, its rows of `d_out`, its weights p, and p * dp."""
        # An empty row's scores are all -inf, and any finite normaliser turns them into zeros.
        natural = (lse.to(self.dtype) / LOG2_E).clamp_(min=torch.finfo(self.dtype).min)[..., None]
        for batch in self._batches():
            # Beside a huge bias, the normaliser's rounding alone could overflow.
            weights = batch.scores.sub_(batch.by_query(natural)).clamp_(max=1).exp_()
            d_rows = batch.by_query(d_out).to(self.dtype)
            products = (d_rows @ batch.by_key(self._call.v).to(self.dtype).mT).mul_(weights)
            yield batch, d_rows, weights, batch.pairs.drop(products)

    def row_sums(self, d_out: Tensor, lse: Tensor) -> Tensor:
        """[batch, heads, queries, 2]: the sums of p and of p * dp."""
        sums = self._zeros(self._call.q, 2)
        for batch, _, weights, products in self._recomputed(d_out, lse):
            batch.add_to_queries(sums, torch.stack([weights.sum(-1), products.sum(-1)], -1))
        return sums

    def backward(self, d_out: Tensor, lse: Tensor, divisor: Tensor, delta: Tensor) -> list[Tensor]:
        """`divisor` is what a query's weights add up to, over all its keys."""
        call = self._call
        dq, dk, dv = map(self._zeros, (call.q, call.k, call.v))
        for batch, d_rows, weights, products in self._recomputed(d_out, lse):
            row_divisor = batch.by_query(divisor).masked_fill_(~batch.queries.is_real[..., None], 1)
            d_scores = products.addcmul_(weights, batch.by_query(delta), value=-1)
            batch.pairs.unscore(d_scores, row_divisor)
            d_scores.div_(row_divisor)
            batch.add_to_keys(dv, batch.pairs.drop(weights).mT @ d_rows.div_(row_divisor))
            batch.add_to_keys(dk, d_scores.mT @ batch.q)
            batch.add_to_queries(dq, d_scores @ batch.k)
        return [dq.mul_(call.given.actual_scale), dk.mul_(call.given.actual_scale), dv]
