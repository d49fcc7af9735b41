"""Calls on several sequences, packed or padded, and their check against the reference of each sequence alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layoutc.bench.contender import Attend
from layoutc.bench.masks import Index, MaskMod
from layoutc.bench.reference import TENSOR_NAMES, Check, Inputs, Reference

_DOCUMENT_ORDERS = 8
# Documents that start within so many tokens share a reference: each check waits for a GPU that other jobs are using.
_TOKENS_PER_REFERENCE = 4096


class Span(NamedTuple):
    """Where a sequence lies."""

    row: int
    start: int
    end: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.detach()[self.row : self.row + 1, :, self.start : self.end]


def packed_spans(lengths: Sequence[int]) -> list[Span]:
    return [Span(0, *bounds) for bounds in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def packed_attention(attention: Callable[..., Tensor], lengths: Sequence[int] | np.ndarray, inputs: Inputs) -> Attend:
    """Each call gets the same documents in another order. The next call gets that of `lengths`."""
    orders = [np.roll(lengths, shift) for shift in range(-1, min(len(lengths), _DOCUMENT_ORDERS) - 1)]
    bounds = itertools.cycle(
        [torch.tensor([0, *order.cumsum()], dtype=torch.int32, device=inputs.q.device) for order in orders]
    )
    longest = int(max(lengths))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, cu_seqlens=next(bounds), max_seqlen=longest)

    # The call that is checked comes second, so that it would show anything kept from other boundaries.
    attend(*inputs[:3])
    return attend


def positions_in_documents(lengths: Sequence[int]) -> np.ndarray:
    return np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])


def within_documents(allowed: MaskMod, positions: Tensor) -> MaskMod:
    """The predicate in each packed document alone, given each token's position in its own."""

    def packed(b: Index, h: Index, i: Tensor, j: Tensor) -> Tensor:
        query, key = positions[i], positions[j]
        return (i - query == j - key) & allowed(b, h, query, key)

    return packed


def check_sequences(inputs: Inputs, allowed: MaskMod, spans: Sequence[Span], results: Sequence[Tensor]) -> Check:
    """Each span must give what it would alone, and padding zeros. Spans in one row must follow each other directly."""
    checks = {}
    for (row, _), (*group,) in itertools.groupby(spans, lambda span: (span.row, span.start // _TOKENS_PER_REFERENCE)):
        whole = Span(row, group[0].start, group[-1].end)
        positions = torch.from_numpy(positions_in_documents([span.end - span.start for span in group]))
        reference = Reference(Inputs(*map(whole.of, inputs)), within_documents(allowed, positions.to(inputs.q.device)))
        checks[whole] = reference.check([*map(whole.of, results)])
    # One fault tends to spoil them all, so only the first is described.
    failures = next(
        ([f"{failure}, in {span}" for failure in check.failures] for span, check in checks.items() if check.failures),
        [],
    )
    is_padding = torch.ones_like(inputs.q[:, :1, :, 0], dtype=torch.bool)
    for span in spans:
        span.of(is_padding).fill_(False)
    for name, result in zip(TENSOR_NAMES, results, strict=True):
        if (result.any(-1) & is_padding).any():
            failures.append(f"{name} is not zero in the padding")
    return Check({name: max(check.errors[name] for check in checks.values()) for name in TENSOR_NAMES}, failures)
