"""Decoding on the `torch` backend: lists a query's keys on the host, and gathers just those."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from layoutc.backends.bounds import read_bounds
from layoutc.backends.call import LOG2_E, Call
from layoutc.backends.dtypes import empty_lse, empty_out, without_autocast, working_dtype
from layoutc.backends.paging import Lookup, gather
from layoutc.backends.torch.scoring import Pairs
from layoutc.backends.torch.tiles import combine, weigh
from layoutc.compiler.table import TILE
from layoutc.schedule.decoding import bundle_size, keys_of_row

_MOST_GATHERED_ELEMENTS = 1 << 22


def decode(call: Call) -> tuple[Tensor, Tensor]:
    assert call.sequences is not None
    (_, heads, queries, _), keys, device = call.q.shape, call.k.shape[2], call.q.device
    _, starts, offsets = read_bounds(call.sequences, call.q, keys)
    contents = call.layout.contents
    bundle = bundle_size(contents, heads, heads // call.k.shape[1])
    rows_by_bounds, bundles_by_plan = defaultdict(list), defaultdict(list)
    for row, bounds in enumerate(zip(starts, offsets, strict=True)):
        rows_by_bounds[bounds].append(row)
    for first in range(0, heads, bundle):
        bundles_by_plan[contents.plan_of(first)].append(range(first, first + bundle))

    out, lse = empty_out(call.q, call.v).zero_(), empty_lse(call.q).fill_(-math.inf)
    with without_autocast(device):
        for ((start, q_offset), listed_rows), (plan, bundles) in itertools.product(
            rows_by_bounds.items(), bundles_by_plan.items()
        ):
            end = q_offset + queries if call.given.has_row_offsets else keys
            rows, own_heads = torch.tensor(listed_rows, device=device), torch.tensor(bundles, device=device)
            keys_at_once = max(_MOST_GATHERED_ELEMENTS // (len(rows) * len(bundles) * call.widest_dim), TILE)
            for query in range(max(start - q_offset, 0), queries):
                seen = start + np.concatenate(
                    [keys_of_row(call.layout, part, query + q_offset - start) for part in plan]
                )
                if len(seen := seen[seen < end]) == 0:
                    continue
                chunks = torch.tensor(seen, device=device).split(keys_at_once)
                results = (_attend(call, rows, own_heads, query, chunk, start, q_offset) for chunk in chunks)
                result, result_lse = functools.reduce(lambda old, new: combine(*old, *new), results)
                out[rows[:, None, None], own_heads, query] = result.to(out.dtype)
                lse[rows[:, None, None], own_heads, query] = result_lse.to(lse.dtype)
    return out, lse


def _attend(
    call: Call, rows: Tensor, heads: Tensor, query: int, keys: Tensor, start: int, q_offset: int
) -> tuple[Tensor, Tensor]:
    """[rows, bundles, heads of a bundle, ...], for `heads` [bundles, heads of a bundle]."""
    dtype, rows = working_dtype(call.q), rows[:, None, None]
    kv_heads = heads[:, :1] // (call.q.shape[1] // call.k.shape[1])
    k, v = (each.to(dtype) for each in gather(call, Lookup(rows, kv_heads, keys, start)))
    scores = (call.q[rows, heads, query].to(dtype) @ k.mT).mul_(call.given.actual_scale)
    pairs = None
    if call.scoring_options:
        indices = rows[..., None], heads[None, ..., None], keys.new_full((1, 1, 1, 1), query), keys[None, None, None]
        pairs = Pairs(call, indices, q_offset)
        pairs.score(scores)
    if call.given.key_padding_mask is not None:
        padding = call.given.key_padding_mask[rows, keys]
        scores.masked_fill_(padding[:, :, None], -math.inf)
        v.masked_fill_(padding[..., None], 0)
    weights, total, lse = weigh(scores, LOG2_E, pairs)
    return (weights @ v).div_(total), lse
