"""What a case is made of: layoutc's side and its peers, each with a step to time and a check."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import layoutc as lc
from benchmarks.findings import default_dtype
from benchmarks.lengths.calls import forward_and_backward
from layoutc.bench.contender import Attend, Contender
from layoutc.bench.race import dense_attention
from layoutc.bench.reference import Check, Inputs

SAMPLES = 4
"""So many masks take turns. The first is the one that is checked, and planned ahead."""
PLANNED = "planned ahead"
Judge = Callable[[Sequence[Tensor]], Check]
"""Takes the output and the gradients."""


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    tokens: int
    head_dim: int
    kv_heads: int | None = None
    tokens_first: bool = False

    def random(self, device: torch.device) -> Inputs:
        size = self.batch, self.heads, self.tokens, self.head_dim
        return Inputs.random(size, default_dtype(device), device, self.kv_heads, self.tokens_first)

    def __str__(self) -> str:
        heads = f"{self.heads} on {self.kv_heads}" if self.kv_heads else self.heads
        return f"{self.batch} x {heads} x {self.tokens:,} x {self.head_dim}"


@dataclass(frozen=True)
class Side:
    step: Callable[[], None]
    """Forward and backward, on the next data."""
    check: Callable[[], list[Check]]
    warm_up_steps: int = SAMPLES
    retune: Callable[[], None] | None = None
    """For kernels that tune themselves by the clock, which they must do again once the GPU is theirs alone."""


class Absent(Exception):
    """A peer cannot run here, which is no failure."""


class Entry(NamedTuple):
    name: str
    build: Callable[[], Side]
    setting: str = ""
    """Of the entries with one name, the quickest is reported."""
    is_layoutc: bool = True


class Case(Protocol):
    @property
    def shape(self) -> Shape: ...

    def entries(self, device: torch.device) -> list[Entry]:
        """The call in question, then its peers."""


def in_turn(attends: Sequence[Attend], inputs: Inputs, judge: Judge) -> Side:
    """`judge` is for the first of `attends`."""
    calls = [Contender(attend, inputs) for attend in attends]
    # The call that is checked neither comes first nor follows itself, so anything kept from other data shows.
    turns = itertools.cycle(calls[::-1])

    def check() -> list[Check]:
        forward_and_backward(calls[-1])
        return [judge(calls[0].results())]

    return Side(lambda: forward_and_backward(next(turns)), check)


def at_run_time(pattern: lc.Pattern, samples: Sequence[Tensor], inputs: Inputs, judge: Judge) -> Side:
    (name,) = pattern.inputs
    return in_turn([partial(lc.attention, pattern=pattern, inputs={name: each}) for each in samples], inputs, judge)


def planned_ahead(pattern: lc.Pattern, sample: Tensor | None, inputs: Inputs, judge: Judge) -> Side:
    layout = exact_layout(pattern, inputs, sample)
    return in_turn([partial(lc.attention, pattern=layout)], inputs, judge)


def exact_layout(pattern: lc.Pattern, inputs: Inputs, sample: Tensor | None = None) -> lc.Layout:
    _, heads, tokens, _ = inputs.q.shape
    return lc.compile(pattern, tokens, heads, kv_heads=inputs.k.shape[1], inputs=dict.fromkeys(pattern.inputs, sample))


def dense_causal(inputs: Inputs) -> Entry:
    """It computes something else, so it is not checked. On an H100, cuDNN is the quickest of SDPA's backends."""
    backend = SDPBackend.CUDNN_ATTENTION if inputs.q.is_cuda else SDPBackend.FLASH_ATTENTION
    call = Contender(partial(dense_attention, backend=backend, causal=True), inputs)
    side = Side(partial(forward_and_backward, call), check=list, warm_up_steps=1)
    return Entry("dense causal SDPA", lambda: side, backend.name.lower(), is_layoutc=False)
