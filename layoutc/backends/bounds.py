"""Reads and checks the bounds of sequences on the host, which waits for their device."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from layoutc import limits
from layoutc.backends.call import Sequences
from layoutc.layout.request import whole_number
from layoutc.runtime.tables import is_capturing


class HostBounds(NamedTuple):
    # For each row.
    cu_seqlens: list[list[int]] | None
    starts: list[int]
    q_offsets: list[int]


def refuse_capture(device: torch.device, reader: str, fix: str) -> None:
    """A graph would hold what the host read, or the capture would end in an error that names no cause."""
    if is_capturing(device):
        raise RuntimeError(f"layoutc cannot be captured in a CUDA graph here: {reader} on the host. {fix}")


def read_offset(q_offset: Tensor | int, q: Tensor) -> int:
    if isinstance(q_offset, Tensor):
        fix = "Pass an int. A tensor must be on the GPU, with a fused backend and a pattern for any length."
        refuse_capture(q.device, "it would read q_offset", fix)
        q_offset = int(q_offset)
    offset = whole_number(q_offset, "q_offset", 0)
    limits.check_tokens(offset + q.shape[-2])
    return offset


def read_bounds(sequences: Sequences, q: Tensor, keys: int) -> HostBounds:
    refuse_capture(q.device, "its 'torch' backend plans decoding and sequences", "The fused backends do not.")
    batch, _, queries, _ = q.shape
    q_offsets = torch.as_tensor(sequences.q_offset).flatten().expand(batch).tolist()
    for q_offset in q_offsets:
        check_offset(q_offset, queries, keys)
    starts = [0] * batch if sequences.starts is None else sequences.starts.tolist()
    for row, start in enumerate(starts):
        if not 0 <= start <= keys:
            raise ValueError(f"starts must lie between 0 and the {keys} keys, got starts[{row}] = {start}")
    if sequences.cu_seqlens is None:
        return HostBounds(None, starts, q_offsets)
    return HostBounds(read_boundaries(sequences.cu_seqlens, keys, sequences.longest), starts, q_offsets)


def check_offset(q_offset: int, queries: int, keys: int) -> None:
    if not 0 <= q_offset <= keys - queries:
        raise ValueError(
            "with `starts`, or a q_offset on a GPU or for each row, every query must have its own key: "
            f"got {queries} queries from q_offset {q_offset}, and {keys} keys"
        )


def read_boundaries(cu_seqlens: Tensor, tokens: int, max_seqlen: int) -> list[list[int]]:
    rows: list[list[int]] = torch.atleast_2d(cu_seqlens).tolist()
    for boundaries in rows:
        if boundaries[0] != 0:
            raise ValueError(f"cu_seqlens must begin with 0, got {boundaries[0]}")
        for nth, (begin, end) in enumerate(itertools.pairwise(boundaries), 1):
            if end < begin:
                raise ValueError(f"cu_seqlens must not decrease, got cu_seqlens[{nth}] = {end} after {begin}")
            if end > tokens:
                raise ValueError(f"cu_seqlens[{nth}] = {end} is past the {tokens} tokens")
            if (length := end - begin) > max_seqlen:
                raise ValueError(f"document {nth - 1} of cu_seqlens has {length} tokens, over max_seqlen={max_seqlen}")
    return rows


def longest_document(cu_seqlens: Tensor, tokens: int) -> int:
    refuse_capture(cu_seqlens.device, "without max_seqlen, it reads cu_seqlens", "Pass max_seqlen.")
    rows = read_boundaries(cu_seqlens, tokens, tokens)
    return max([1, *(end - begin for boundaries in rows for begin, end in itertools.pairwise(boundaries))])
