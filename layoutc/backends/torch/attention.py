"""The `torch` backend's front: it cuts a call on sequences into ordinary calls, and hands on any other.

Sequences of about one length are gathered into one padded batch. It reads their bounds on the host.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from layoutc.backends.bounds import read_bounds
from layoutc.backends.call import LOG2_E, Call, Upstream
from layoutc.backends.dtypes import empty_lse, empty_out, precise_dtype, without_autocast
from layoutc.backends.paging import Lookup, gather
from layoutc.backends.torch import tiles
from layoutc.backends.torch.decoding import decode
from layoutc.backends.torch.slabs import Origin
from layoutc.backends.torch.terms import TermTiles
from layoutc.layout.build import compile
from layoutc.layout.capacity import keys_seen_in, layout_for
from layoutc.layout.layout import Layout

# Bounds the gathered copies of q, k and v, unless one sequence alone is larger.
_MOST_ELEMENTS = 1 << 23


class _Sequence(NamedTuple):
    row: int
    first_query: int
    queries: int
    first_key: int
    keys: int


@dataclass(frozen=True)
class _Side:
    """The queries or keys of a batch of sequences. `rows` is [sequences, 1], and the others [sequences, slots]."""

    rows: Tensor
    tokens: Tensor
    is_real: Tensor

    def gather(self, tensor: Tensor, filler: float = 0) -> Tensor:
        values = tensor.transpose(1, 2)[self.rows, self.tokens]
        values[~self.is_real] = filler
        return values.transpose(1, 2)

    def scatter(self, tensor: Tensor, values: Tensor) -> None:
        rows, tokens = self.rows.expand_as(self.tokens)[self.is_real], self.tokens[self.is_real]
        tensor.transpose(1, 2)[rows, tokens] = values.transpose(1, 2)[self.is_real]


def forward(call: Call) -> tuple[Tensor, Tensor]:
    if call.decodes:
        return decode(call)
    if call.stored is not None:
        call = _in_order(call)
    if call.terms is not None:
        return _forward_with_terms(call)
    if call.sequences is None:
        return tiles.forward(call)
    out, lse = empty_out(call.q, call.v).zero_(), empty_lse(call.q).fill_(-math.inf)
    for part, origin, queries, _ in _batches(call):
        for whole, values in zip((out, lse), tiles.forward(part, origin), strict=True):
            queries.scatter(whole, values)
    return out, lse


def backward(call: Call, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    if call.terms is not None:
        return _backward_with_terms(call, upstream)
    if call.sequences is None:
        return tiles.backward(call, upstream)
    dq, dk, dv = torch.zeros_like(call.q), torch.zeros_like(call.k), torch.zeros_like(call.v)
    for part, origin, queries, keys in _batches(call):
        # An infinite normaliser leaves the filling queries no weights.
        lse, grad_out = queries.gather(upstream.lse, math.inf), queries.gather(upstream.grad_out)
        grad_lse = None if upstream.grad_lse is None else queries.gather(upstream.grad_lse)
        gradients = tiles.backward(part, upstream._replace(grad_out=grad_out, grad_lse=grad_lse, lse=lse), origin)
        for side, whole, values in zip((queries, keys, keys), (dq, dk, dv), gradients, strict=True):
            side.scatter(whole, values)
    return dq, dk, dv


def _in_order(call: Call) -> Call:
    """With a copy of the stored keys and values, as far as any row's last query."""
    assert call.sequences is not None
    (batch, kv_heads, keys, _), count = call.k.shape, functools.partial(torch.arange, device=call.q.device)
    starts, offsets = (
        torch.tensor(each, device=call.q.device)[:, None, None]
        for each in read_bounds(call.sequences, call.q, keys)[1:]
    )
    ends = offsets + call.q.shape[2]
    # Inputs are checked against all the keys.
    index = count(keys if call.terms else int(ends.max()))
    lookup = Lookup(count(batch)[:, None, None], count(kv_heads)[:, None], index, starts)
    k, v = gather(call, lookup, (starts <= index) & (index < ends))
    sequences = call.sequences._replace(starts=starts.flatten().clamp(max=len(index)))
    return replace(call, given=call.given._replace(k=k, v=v), sequences=sequences, stored=None)


def _static_part(call: Call) -> Call:
    """In the dtype of sums, since its results are added to."""
    q, k, v = (tensor.to(precise_dtype(tensor)) for tensor in (call.q, call.k, call.v))
    return replace(call, given=call.given._replace(q=q, k=k, v=v), terms=None)


def _forward_with_terms(call: Call) -> tuple[Tensor, Tensor]:
    with without_autocast(call.q.device):
        out, lse = TermTiles(call).forward()
    if call.has_static_pairs:
        out, lse = tiles.combine(out, lse, *(each.to(out.dtype) for each in forward(_static_part(call))))
    return empty_out(call.q, call.v).copy_(out), empty_lse(call.q).copy_(lse)


def _backward_with_terms(call: Call, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    """The static pairs take part as one key would: its weight is their share, and its value their own output."""
    with without_autocast(call.q.device):
        terms = TermTiles(call)
        d_out = upstream.grad_out.to(terms.dtype)
        weight_sum, product_sum = terms.row_sums(d_out, upstream.lse).split(1, dim=-1)
        if call.has_static_pairs:
            out, lse = forward(static := _static_part(call))
            is_empty = (lse == -math.inf)[..., None]
            weight = (lse - upstream.lse).to(terms.dtype)[..., None].clamp_(max=1).exp2_().masked_fill_(is_empty, 0)
            d_weight = (d_out * out).sum(-1, keepdim=True).masked_fill_(is_empty, 0)
            weight_sum, product_sum = weight_sum + weight, product_sum + weight * d_weight
        divisor = weight_sum.masked_fill(weight_sum == 0, 1)
        d_lse = 0 if upstream.grad_lse is None else upstream.grad_lse[..., None] * LOG2_E
        delta = product_sum / divisor - d_lse
        gradients = terms.backward(d_out, upstream.lse, divisor, delta)
    if call.has_static_pairs:
        share = weight / divisor
        grad_lse = (share * (d_weight - delta) / LOG2_E).masked_fill_(is_empty, 0).squeeze(-1)
        own = upstream._replace(
            grad_out=(d_out * share).to(out.dtype), grad_lse=grad_lse.to(lse.dtype), lse=lse, kept=out
        )
        gradients = list(map(Tensor.add_, gradients, backward(static, own)))
    dq, dk, dv = (torch.empty_like(x).copy_(d) for x, d in zip((call.q, call.k, call.v), gradients, strict=True))
    return dq, dk, dv


def _batches(call: Call) -> Iterator[tuple[Call, Origin, _Side, _Side]]:
    assert call.sequences is not None
    (_, heads, queries, _), keys, device = call.q.shape, call.k.shape[2], call.q.device
    boundaries, starts, offsets = read_bounds(call.sequences, call.q, keys)
    ends = [offset + queries if call.given.has_row_offsets else keys for offset in offsets]
    extents = list(zip(itertools.count(), starts, ends))
    if boundaries is not None:
        extents = [(row, *pair) for row, listed in enumerate(boundaries) for pair in itertools.pairwise(listed)]

    pattern = (call.regions or call.layout).pattern
    by_layout: dict[Layout, list[_Sequence]] = defaultdict(list)
    for row, begin, end in extents:
        q_offset = offsets[row]
        first_query, first_position = max(begin - q_offset, 0), max(q_offset - begin, 0)
        count = min(end - q_offset, queries) - first_query
        if count <= 0:
            continue
        length, keys_seen = end - begin, None
        if first_position == 0 and call.regions is None:
            layout = layout_for(pattern, length, heads)
            keys_seen = keys_seen_in(layout, 0, count, length) if boundaries is None else length
        if keys_seen is None:
            layout, keys_seen = compile(pattern, count, heads, length, first_position), length
        by_layout[layout].append(_Sequence(row, first_query, count, begin, keys_seen))

    for layout, sequences in by_layout.items():
        at_once = max(_MOST_ELEMENTS // (heads * layout.kv_len * call.widest_dim), 1)
        for fields in torch.tensor(sequences, device=device).split(at_once):
            rows, first_queries, query_counts, first_keys, key_counts = fields.split(1, dim=1)
            own = _side(rows, first_queries, query_counts, layout.seq_len)
            seen = _side(rows, first_keys, key_counts, layout.kv_len)
            padding = ~seen.is_real
            if call.given.key_padding_mask is not None:
                padding |= call.given.key_padding_mask[rows, seen.tokens]
            q, k, v = own.gather(call.q), seen.gather(call.k), seen.gather(call.v)
            given = call.given._replace(q=q, k=k, v=v, key_padding_mask=padding)
            part = Call(given, layout, bias_gradients=call.bias_gradients, captured_gradients=call.captured_gradients)
            yield part, Origin(rows[:, 0], own.tokens, seen.tokens, torch.tensor(offsets, device=device)), own, seen


def _side(rows: Tensor, firsts: Tensor, counts: Tensor, slots: int) -> _Side:
    positions = torch.arange(slots, device=rows.device)
    return _Side(rows, firsts + positions.minimum(counts - 1), positions < counts)
