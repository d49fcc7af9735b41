"""Reads and checks the bounds of sequences on the host, which waits for their device."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from torch import Tensor

from layoutc.backends.call import Sequences


class HostBounds(NamedTuple):
    cu_seqlens: list[int] | None
    starts: list[int]
    q_offset: int


def read_bounds(sequences: Sequences, batch: int, queries: int, keys: int) -> HostBounds:
    q_offset = int(sequences.q_offset)
    check_offset(q_offset, queries, keys)
    starts = [0] * batch if sequences.starts is None else sequences.starts.tolist()
    for row, start in enumerate(starts):
        if not 0 <= start <= keys:
            raise ValueError(f"starts must lie between 0 and the {keys} keys, got starts[{row}] = {start}")
    if sequences.cu_seqlens is None:
        return HostBounds(None, starts, q_offset)
    return HostBounds(read_boundaries(sequences.cu_seqlens, keys, sequences.longest), starts, q_offset)


def check_offset(q_offset: int, queries: int, keys: int) -> None:
    if not 0 <= q_offset <= keys - queries:
        raise ValueError(
            "with `starts`, or a q_offset on a GPU, every query must have its own key: "
            f"got {queries} queries from q_offset {q_offset}, and {keys} keys"
        )


def read_boundaries(cu_seqlens: Tensor, tokens: int, max_seqlen: int) -> list[int]:
    boundaries: list[int] = cu_seqlens.tolist()
    if boundaries[0] != 0:
        raise ValueError(f"cu_seqlens must begin with 0, got {boundaries[0]}")
    for nth, (begin, end) in enumerate(itertools.pairwise(boundaries), 1):
        if end < begin:
            raise ValueError(f"cu_seqlens must not decrease, got cu_seqlens[{nth}] = {end} after {begin}")
        if end > tokens:
            raise ValueError(f"cu_seqlens[{nth}] = {end} is past the {tokens} tokens")
        if end - begin > max_seqlen:
            raise ValueError(f"document {nth - 1} of cu_seqlens has {end - begin} tokens, over max_seqlen={max_seqlen}")
    return boundaries


def longest_document(cu_seqlens: Tensor, tokens: int) -> int:
    return max([1, *(end - begin for begin, end in itertools.pairwise(read_boundaries(cu_seqlens, tokens, tokens)))])
