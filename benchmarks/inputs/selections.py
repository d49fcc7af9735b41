"""Causal attention to the top blocks of keys, for each block of queries or for each query."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import layoutc as lc
from benchmarks.inputs import expected, fla_peer, flex_peer
from benchmarks.inputs.sides import (
    PLANNED,
    SAMPLES,
    Entry,
    Judge,
    Shape,
    at_run_time,
    dense_causal,
    planned_ahead,
)
from layoutc.bench.reference import Inputs
from layoutc.bench.results import OURS

_SCORES_PER_CHUNK = 1 << 25


@dataclass(frozen=True)
class Selection:
    shape: Shape
    queries: int
    keys: int
    top: int
    first: int = 0
    """So many of the first blocks are always among the top."""
    nearest: int = 1
    """Likewise the query's own block, and those just before it."""

    @property
    def pattern(self) -> lc.Pattern:
        return lc.selected(input="top", queries=self.queries, keys=self.keys) & lc.causal()

    def draw(self, device: torch.device) -> Tensor:
        """The rest are drawn evenly from the past, for each KV head. They are unsorted, as a selector gives them."""
        shape, heads = self.shape, self.shape.kv_heads or self.shape.heads
        blocks = torch.arange(shape.tokens // self.keys, device=device)
        own_blocks = torch.arange(0, shape.tokens, self.queries, device=device)[:, None] // self.keys
        chunks = []
        for own in own_blocks.split(max(_SCORES_PER_CHUNK // (shape.batch * heads * len(blocks)), 1)):
            scores = torch.rand(shape.batch, heads, len(own), len(blocks), device=device)
            scores.masked_fill_((blocks < self.first) | (blocks > own - self.nearest), 2)
            best = scores.masked_fill_(blocks > own, -1).topk(self.top).indices
            chunks.append(best.where(best <= own, -1).int())
        return torch.cat(chunks, 2)

    def entries(self, device: torch.device) -> list[Entry]:
        inputs, samples = self.shape.random(device), [self.draw(device) for _ in range(SAMPLES)]
        judge = expected.judge(inputs, expected.selected(samples[0], self.queries, self.keys, self.shape.heads))
        ours = Entry(OURS, partial(at_run_time, self.pattern, samples, inputs, judge))
        return [ours, *self.peers(samples, inputs, judge)]

    def peers(self, samples: list[Tensor], inputs: Inputs, judge: Judge) -> list[Entry]:
        return [dense_causal(inputs)]


class BlockSelection(Selection):
    def peers(self, samples: list[Tensor], inputs: Inputs, judge: Judge) -> list[Entry]:
        planned = Entry(PLANNED, partial(planned_ahead, self.pattern, samples[0], inputs, judge))
        return [planned, *flex_peer.entries(self.keys, samples, inputs, judge)]


class NsaSelection(Selection):
    def peers(self, samples: list[Tensor], inputs: Inputs, judge: Judge) -> list[Entry]:
        fla = Entry("fla", partial(fla_peer.side, self.keys, samples, inputs, judge), is_layoutc=False)
        return [dense_causal(inputs), fla]
