"""Calls on packed documents and on padded rows, each against the plain calls that do the same work."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

import layoutc as lc
from benchmarks.cases import Case
from benchmarks.findings import Findings, default_dtype
from benchmarks.harness.sequences import Span, check_sequences, packed_attention, packed_spans
from benchmarks.harness.timing import time_on_the_clock
from benchmarks.masks import mask_mod
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Inputs, Reference

WRONG = "wrong"
_CALLS_IN_A_ROW = 4


@dataclass(frozen=True)
class Sizes:
    rows: int
    longest: int
    """The length of a row, and of the longest document. Packed documents hold about as many tokens as the rows."""
    heads: int
    head_dim: int
    short_documents: tuple[int, int]
    new_lengths: int

    def fit(self, case: Case) -> Case:
        return replace(case, batch=self.rows, heads=self.heads, tokens=self.longest, head_dim=self.head_dim)

    def documents(self, shortest: int, longest: int) -> list[int]:
        """Drawn evenly from that range, as many as come nearest to the tokens of the rows."""
        tokens = self.rows * self.longest
        lengths = np.random.default_rng(0).integers(shortest, longest, tokens // shortest, endpoint=True)
        return lengths[: np.abs(lengths.cumsum() - tokens).argmin() + 1].tolist()

    @property
    def title(self) -> str:
        return (
            f"Forward + backward on about {self.rows * self.longest:,} tokens, with {self.heads} heads of size "
            f"{self.head_dim}: the ratio to plain calls (and the wall time of each, in ms)"
        )


FULL = Sizes(rows=4, longest=16384, heads=16, head_dim=64, short_documents=(50, 500), new_lengths=200)
TOY = Sizes(rows=2, longest=448, heads=4, head_dim=16, short_documents=(50, 200), new_lengths=4)


class Calls:
    """Makes the calls of one column, and checks each as it is made."""

    def __init__(self, case: Case, column: str, device: torch.device, findings: Findings) -> None:
        self.case, self.device, self.findings, self.label = case, device, findings, f"{case.name}, {column}"
        self.attend, self.allowed = partial(lc.attention, pattern=case.pattern()), mask_mod(case, device)
        self.is_wrong = False

    def inputs(self, rows: int, tokens: int) -> Inputs:
        shape = (rows, self.case.heads, tokens, self.case.head_dim)
        return Inputs.random(shape, default_dtype(self.device), self.device)

    def plain(self, inputs: Inputs) -> Contender:
        return self._checked(Contender(self.attend, inputs))

    def packed(self, lengths: Sequence[int]) -> Contender:
        inputs = self.inputs(1, sum(lengths))
        return self._checked(Contender(packed_attention(self.attend, lengths, inputs), inputs), packed_spans(lengths))

    def padded(self, inputs: Inputs, starts: Sequence[int]) -> Contender:
        attend = partial(self.attend, starts=torch.tensor(starts, dtype=torch.int32, device=self.device))
        spans = [Span(row, start, inputs.q.shape[2]) for row, start in enumerate(starts)]
        return self._checked(Contender(attend, inputs), spans)

    def _checked(self, contender: Contender, spans: Sequence[Span] = ()) -> Contender:
        inputs, results = contender.inputs, contender.results()
        if spans:
            check = check_sequences(inputs, self.allowed, spans, results)
        else:
            check = Reference(inputs, self.allowed).check(results)
        self.findings.record(self.label, check)
        self.is_wrong |= bool(check.failures)
        return contender


Sides = list[list[Contender]]
"""The call in question, then the calls that it is compared with, if any."""


def _long_documents(calls: Calls, sizes: Sizes) -> Sides:
    lengths = sizes.documents(sizes.longest // 8, sizes.longest)
    return [[calls.packed(lengths)], [calls.plain(calls.inputs(1, length)) for length in lengths]]


def _short_documents(calls: Calls, sizes: Sizes) -> Sides:
    return [[calls.packed(sizes.documents(*sizes.short_documents))]]


def _one_long_among_short(calls: Calls, sizes: Sizes) -> Sides:
    short = sizes.documents(*sizes.short_documents)
    mixed = [*short[: len(short) // 2], sizes.longest, *short[len(short) // 2 :]]
    return [[calls.packed(mixed)], [calls.packed(short), calls.plain(calls.inputs(1, sizes.longest))]]


def _left_padding(calls: Calls, sizes: Sizes) -> Sides:
    inputs = calls.inputs(sizes.rows, sizes.longest)
    starts = np.random.default_rng(0).integers(sizes.longest // 2, size=sizes.rows, endpoint=True)
    return [[calls.padded(inputs, starts.tolist())], [calls.plain(inputs)]]


COLUMNS = {
    "long documents": _long_documents,
    "short documents, ms": _short_documents,
    "one long among short": _one_long_among_short,
    "left padding": _left_padding,
}
# Columns that need the same kernels share a process, so that all patterns compile at once on 16 cores.
COLUMNS_OF_JOB = {
    "long sequences": ("long documents", "left padding"),
    "short documents": ("short documents, ms", "one long among short"),
}


def forward_and_backward(*contenders: Contender) -> None:
    for contender in contenders:
        contender.backward(contender.forward())


def ratio_cell(milliseconds: float, baseline: float | None = None) -> str:
    if baseline is None:
        return f"{milliseconds:.2f}"
    return f"{milliseconds / baseline:.2f}x ({milliseconds:.2f} / {baseline:.2f})"


def prepare(
    case: Case, sizes: Sizes, columns: Sequence[str], device: torch.device, rounds: int, ready_by: float
) -> Callable[[], Findings]:
    torch.manual_seed(0)
    findings, row, ready = Findings(), {"pattern": case.name}, {}
    for column in columns:
        calls = Calls(case, column, device, findings)
        with findings.attempt(calls.label):
            sides = COLUMNS[column](calls, sizes)
            if calls.is_wrong:
                row[column] = WRONG
            else:
                ready[column] = {str(n): partial(forward_and_backward, *side) for n, side in enumerate(sides)}
        torch.cuda.empty_cache()
    gc.freeze()

    def measure() -> Findings:
        for column, sides in ready.items():
            with findings.attempt(f"{case.name}, {column}"):
                row[column] = ratio_cell(*time_on_the_clock(sides, _CALLS_IN_A_ROW, rounds, device).values())
        torch.cuda.empty_cache()
        findings.add(sizes.title, row)
        return findings

    return measure
