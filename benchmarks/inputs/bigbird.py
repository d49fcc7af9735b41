"""BigBird where its draws, which depend on the length, have to be made at run time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

import layoutc as lc
from benchmarks.cases import CASES
from benchmarks.harness.sequences import packed_spans
from benchmarks.inputs import expected
from benchmarks.inputs.sides import SAMPLES, Entry, Shape, Side, exact_layout
from benchmarks.lengths import calls
from benchmarks.lengths.calls import forward_and_backward
from benchmarks.lengths.new_lengths import shortened
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Check, Inputs, Reference
from layoutc.bench.results import OURS

PATTERN = CASES["bigbird"].pattern()
# At a spacing of 16 tokens, so many lengths meet whole tiles and every kind of ragged one.
_WARM_UP_LENGTHS = 16


@dataclass(frozen=True)
class PackedDocuments:
    """Documents of up to the shape's tokens, which fill about its batch. Each step has them in another order."""

    shape: Shape

    def entries(self, device: torch.device) -> list[Entry]:
        sizes = replace(calls.FULL, rows=self.shape.batch, longest=self.shape.tokens)
        lengths = sizes.documents(sizes.longest // 8, sizes.longest)
        alone = [replace(self.shape, batch=1, tokens=length) for length in lengths]
        return [
            Entry(OURS, partial(self._packed, lengths, device)),
            Entry("each document's exact layout", partial(_exact, alone, device)),
        ]

    def _packed(self, lengths: list[int], device: torch.device) -> Side:
        inputs = replace(self.shape, batch=1, tokens=sum(lengths)).random(device)

        def call(order: list[int]) -> Contender:
            bounds = torch.tensor([0, *itertools.accumulate(order)], dtype=torch.int32, device=device)
            return Contender(partial(lc.attention, pattern=PATTERN, cu_seqlens=bounds, max_seqlen=max(order)), inputs)

        turns = itertools.cycle([call(np.roll(lengths[::-1], shift).tolist()) for shift in range(SAMPLES)])

        def check() -> list[Check]:
            results = call(lengths).results()
            return [_check(Inputs(*map(span.of, inputs)), [*map(span.of, results)]) for span in packed_spans(lengths)]

        return Side(lambda: forward_and_backward(next(turns)), check)


@dataclass(frozen=True)
class ChangingLengths:
    """No length comes twice. They lie above and below the shape's by turns, so that their mean is the peer's."""

    shape: Shape
    spacing: int

    def entries(self, device: torch.device) -> list[Entry]:
        return [
            Entry(OURS, partial(self._changing, device)),
            Entry("exact layout", partial(_exact, [self.shape], device)),
        ]

    def _changing(self, device: torch.device) -> Side:
        reach = self.shape.tokens // 4
        memory = replace(self.shape, tokens=self.shape.tokens + reach).random(device)

        def new_calls() -> Iterator[Contender]:
            for distance, sign in itertools.product(range(self.spacing, reach, self.spacing), (1, -1)):
                inputs = shortened(memory, self.shape.tokens + sign * distance)
                yield Contender(partial(lc.attention, pattern=PATTERN), inputs)

        # Cutting the views takes the host as long as a small call, so it is done beforehand.
        unused = list(new_calls())

        def take() -> Contender:
            if not unused:
                raise ValueError("there are too few new lengths for so many rounds")
            return unused.pop(0)

        return Side(lambda: forward_and_backward(take()), lambda: _check_calls([take()]), _WARM_UP_LENGTHS)


def _exact(shapes: Sequence[Shape], device: torch.device) -> Side:
    tensors = [shape.random(device) for shape in shapes]
    exact = [Contender(partial(lc.attention, pattern=exact_layout(PATTERN, inputs)), inputs) for inputs in tensors]
    return Side(partial(forward_and_backward, *exact), partial(_check_calls, exact))


def _check_calls(contenders: Sequence[Contender]) -> list[Check]:
    return [_check(call.inputs, call.results()) for call in contenders]


def _check(inputs: Inputs, results: Sequence[Tensor]) -> Check:
    return Reference(inputs, expected.bigbird(inputs.q.shape[2], inputs.q.device)).check(results)
