"""Checks the bounds of sequences on the device, and writes the results of the *slack*: the tokens outside them all."""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.online_softmax import MINUS_INFINITY
from layoutc.kernels.records import Bounds, Strided
from layoutc.kernels.tiles import Tokens, head_of, store_tile
from layoutc.kernels.work import head_index

TOKENS_PER_PROGRAM = tl.constexpr(1024)
_BOUNDS_AT_ONCE = tl.constexpr(1024)
_TOKENS_AT_ONCE = tl.constexpr(32)


class Vectors(NamedTuple):
    """The fields of `Variant` that a store needs. One slice covers the head size."""

    head_dim: tl.constexpr
    slice_dim: tl.constexpr
    alignment: tl.constexpr


@triton.jit
def start_and_offset(
    bounds: Bounds, batch: tl.tensor, q_offset: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's first real key, its first query's place among the keys, and whether either was out of range."""
    start = tl.zeros([], tl.int32) if bounds.starts is None else tl.load(bounds.starts + batch)
    if bounds.q_offset is not None:
        q_offset = tl.load(bounds.q_offset)
    if bounds.row_offsets is not None:
        q_offset = tl.load(bounds.row_offsets + batch)
    is_bad = (start < 0) | (start > keys) | (q_offset < 0) | (q_offset > keys - queries)
    return tl.where(is_bad, keys, start).to(tl.int32), tl.where(is_bad, 0, q_offset).to(tl.int32), is_bad


@triton.jit
def _are_bad(cu_seqlens: tl.tensor, count: tl.tensor, keys: tl.tensor, longest: tl.tensor) -> tl.tensor:
    is_bad = tl.load(cu_seqlens) != 0
    for first in tl.range(1, count, _BOUNDS_AT_ONCE):
        nth = first + tl.arange(0, _BOUNDS_AT_ONCE)
        begin, end = (
            tl.load(cu_seqlens + nth - 1, nth < count, other=0),
            tl.load(cu_seqlens + nth, nth < count, other=0),
        )
        is_bad |= tl.max(((end < begin) | (end > keys) | (end - begin > longest)).to(tl.int32)) > 0
    return is_bad


@triton.jit
def _most_keys_seen(keys_seen: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """By the queries at these positions."""
    most = tl.zeros([_BOUNDS_AT_ONCE], tl.int32)
    for first in tl.range(begin, end, _BOUNDS_AT_ONCE):
        position = first + tl.arange(0, _BOUNDS_AT_ONCE)
        most = tl.maximum(most, tl.load(keys_seen + position, position < end, other=0))
    return tl.max(most)


class Share(NamedTuple):
    """The tokens of one head that a program looks at, and what it writes to their slack."""

    batch: tl.tensor
    head: tl.tensor
    first: tl.tensor
    value: tl.tensor


@triton.jit
def _clear(tensor: Strided, lse: tl.tensor, share: Share, begin: tl.tensor, end: tl.tensor, V: tl.constexpr) -> None:
    head, end = head_of(tensor, share.batch, share.head, V), tl.minimum(end, share.first + TOKENS_PER_PROGRAM)
    for first in tl.range(tl.maximum(begin, share.first), end, _TOKENS_AT_ONCE):
        index = first + tl.arange(0, _TOKENS_AT_ONCE)
        tile = tl.zeros([_TOKENS_AT_ONCE, V.slice_dim], tl.float32) + share.value
        store_tile(head, Tokens(first, index, index < end, index), 0, tile, V)
        if lse is not None:
            tl.store(lse + index, share.value + MINUS_INFINITY, index < end)


@triton.jit(
    do_not_specialize=["heads", "kv_heads", "programs_per_head", "cut_count", "longest", "queries", "keys", "q_offset"]
)
def clear_slack(
    by_query: Strided,
    lse: tl.tensor,
    dk: Strided,
    dv: Strided,
    bounds: Bounds,
    keys_seen: tl.tensor,
    ends: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    programs_per_head: tl.tensor,
    cut_count: tl.tensor,
    longest: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
    V: tl.constexpr,
    FOR_VALUES: tl.constexpr,
) -> None:
    """For the output and `lse`, or for the three gradients. `ends` gets the end of the keys that each row may read.

    A kernel cannot raise. So bad bounds make the whole row slack, its results NaN, and its end -1.
    """
    program, nth = tl.program_id(0) // programs_per_head, tl.program_id(0) % programs_per_head
    batch, head = program // heads, program % heads
    start, q_offset, is_bad = start_and_offset(bounds, batch, q_offset, queries, keys)
    end, queries_end = keys, queries
    if keys_seen is not None:
        seen = _most_keys_seen(keys_seen, tl.maximum(q_offset - start, 0), q_offset + queries - start)
        end = tl.minimum(start + seen, keys)
    if bounds.row_offsets is not None:
        end = tl.maximum(tl.minimum(end, q_offset + queries), start)
    if bounds.cu_seqlens is not None:
        cu_seqlens = bounds.cu_seqlens + batch.to(tl.int64) * cut_count
        is_bad = _are_bad(cu_seqlens, cut_count, keys, longest)
        end = tl.where(is_bad, 0, tl.load(cu_seqlens + cut_count - 1)).to(tl.int32)
        queries_end = end
    tl.store(ends + batch, tl.where(is_bad, -1, end), (head == 0) & (nth == 0))

    share = Share(batch, head, nth * TOKENS_PER_PROGRAM, tl.where(is_bad, float("nan"), 0.0))
    if lse is not None:
        lse += head_index(batch, head, heads) * queries
    _clear(by_query, lse, share, 0, tl.minimum(start - q_offset, queries), V if lse is None else FOR_VALUES)
    _clear(by_query, lse, share, queries_end, queries, V if lse is None else FOR_VALUES)
    if dk is not None and head < kv_heads:
        _clear(dk, None, share, 0, start, V)
        _clear(dv, None, share, 0, start, FOR_VALUES)
        _clear(dk, None, share, end, keys, V)
        _clear(dv, None, share, end, keys, FOR_VALUES)
