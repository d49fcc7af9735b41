"""Masks from a flag or an id for each token."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

import layoutc as lc
from benchmarks.cases import cluster_of_token, document_bounds
from benchmarks.harness.sequences import check_sequences, packed_spans
from benchmarks.inputs import expected
from benchmarks.inputs.sides import PLANNED, SAMPLES, Entry, Judge, Shape, Side, at_run_time, in_turn, planned_ahead
from layoutc.bench.results import OURS


@dataclass(frozen=True)
class GlobalTokens:
    shape: Shape
    radius: int
    count: int

    def entries(self, device: torch.device) -> list[Entry]:
        inputs, window = self.shape.random(device), lc.window(before=self.radius, after=self.radius)
        places = torch.rand(SAMPLES, self.shape.batch, self.shape.tokens, device=device).topk(self.count).indices
        samples = [self._flags(each) for each in places]

        def judge(flags: Tensor) -> Judge:
            return expected.judge(inputs, expected.window_and_global(self.radius, flags.expand(self.shape.batch, -1)))

        def static(node: lc.Pattern, places: Tensor) -> Side:
            return planned_ahead(window | node, None, inputs, judge(self._flags(places[None])))

        scattered, leading = places[0, 0].sort().values, torch.arange(self.count, device=device)
        return [
            Entry(OURS, partial(at_run_time, window | lc.global_(input="flags"), samples, inputs, judge(samples[0]))),
            Entry("static spec, scattered", partial(static, lc.global_(at=scattered.tolist()), scattered)),
            Entry("static spec, leading", partial(static, lc.global_(first=self.count), leading)),
        ]

    def _flags(self, places: Tensor) -> Tensor:
        return places.new_zeros((len(places), self.shape.tokens), dtype=torch.bool).scatter_(1, places, True)


@dataclass(frozen=True)
class SortedGroups:
    """Causal documents. Each sample has the same ones in another order."""

    shape: Shape

    def entries(self, device: torch.device) -> list[Entry]:
        inputs, lengths = self.shape.random(device), np.diff(document_bounds(self.shape.tokens))
        orders = [lengths.tolist(), *(np.roll(lengths[::-1], shift).tolist() for shift in range(SAMPLES - 1))]
        judge = partial(check_sequences, inputs, expected.causal, packed_spans(orders[0]))
        ids = [torch.repeat_interleave(torch.tensor(order))[None].to(device, torch.int32) for order in orders]
        bounds = [torch.tensor([0, *itertools.accumulate(order)], dtype=torch.int32, device=device) for order in orders]
        packed = partial(lc.attention, pattern=lc.causal(), max_seqlen=max(orders[0]))
        return [
            Entry(OURS, partial(at_run_time, lc.groups(input="ids") & lc.causal(), ids, inputs, judge)),
            Entry("cu_seqlens", partial(in_turn, [partial(packed, cu_seqlens=each) for each in bounds], inputs, judge)),
        ]


@dataclass(frozen=True)
class UnsortedGroups:
    """Each sample scatters the same clusters anew."""

    shape: Shape

    def entries(self, device: torch.device) -> list[Entry]:
        inputs, pattern = self.shape.random(device), lc.groups(input="ids")
        clusters = torch.from_numpy(cluster_of_token(self.shape.tokens)).int()
        samples = [clusters[torch.randperm(len(clusters))][None].to(device) for _ in range(SAMPLES)]
        judge = expected.judge(inputs, expected.same_group(samples[0]))
        return [
            Entry(OURS, partial(at_run_time, pattern, samples, inputs, judge)),
            Entry(PLANNED, partial(planned_ahead, pattern, samples[0], inputs, judge)),
        ]
