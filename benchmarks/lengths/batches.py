"""What a data loader gives: seeded lengths with a heavy tail, and their text, packed into one row or padded."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.harness.gpt import NO_TARGET, Batch, Shape
from benchmarks.harness.sequences import Span, packed_spans


@dataclass(frozen=True)
class Padding:
    on_the_left: bool = False
    multiple: int = 1
    """Rows are padded to the longest, rounded up to this."""


@dataclass(frozen=True)
class Placement:
    """Where the sequences of a batch lie, as the host knows it."""

    spans: list[Span]
    rows: int
    tokens: int

    @property
    def lengths(self) -> list[int]:
        return [span.end - span.start for span in self.spans]


@dataclass(frozen=True)
class Task:
    """A model and its data. Lengths are log-normal, from `shortest` to the model's `tokens`."""

    shape: Shape
    shortest: int
    median: int
    sigma: float
    padded_rows: int | None = None
    """Without it, documents fill one row of the model's `tokens`, and attention is causal."""

    @property
    def is_packed(self) -> bool:
        return self.padded_rows is None

    def draw(self, count: int) -> list[list[int]]:
        """The lengths in each batch. No two batches have the same boundaries or, if padded, the same longest row."""
        lengths = self._lengths()
        batches: dict[object, list[int]] = {}
        for _ in range(100 * count):
            batch = self._fill_row(lengths) if self.is_packed else list(itertools.islice(lengths, self.padded_rows))
            if min(batch) >= self.shortest:
                batches.setdefault(tuple(batch) if self.is_packed else max(batch), batch)
            if len(batches) == count:
                return list(batches.values())
        raise ValueError(f"{self.shape.tokens} tokens do not give {count} different batches")

    def _lengths(self) -> Iterator[int]:
        generator = np.random.default_rng(0)
        drawn = (round(generator.lognormal(math.log(self.median), self.sigma)) for _ in itertools.count())
        return (length for length in drawn if self.shortest <= length <= self.shape.tokens)

    def _fill_row(self, lengths: Iterator[int]) -> list[int]:
        """The last document is cut to fit."""
        row: list[int] = []
        while room := self.shape.tokens - sum(row):
            row.append(min(next(lengths), room))
        return row

    def place(self, lengths: list[int], padding: Padding) -> Placement:
        if self.is_packed:
            return Placement(packed_spans(lengths), 1, sum(lengths))
        tokens = math.ceil(max(lengths) / padding.multiple) * padding.multiple
        bounds = [(tokens - length, tokens) if padding.on_the_left else (0, length) for length in lengths]
        return Placement([Span(row, *each) for row, each in enumerate(bounds)], len(lengths), tokens)


def random_batch(placement: Placement, vocabulary: int, device: torch.device) -> Batch:
    """The same lengths give the same text and targets, wherever the padding is."""
    generator = np.random.default_rng(placement.lengths)
    text, targets, positions = arrays = np.zeros((3, placement.rows, placement.tokens), np.int64)
    targets[:] = NO_TARGET
    for row, start, end in placement.spans:
        drawn = generator.integers(vocabulary, size=end - start + 1)
        arrays[:, row, start:end] = drawn[:-1], drawn[1:], np.arange(end - start)
    return Batch(*(torch.from_numpy(array).to(device) for array in (text, targets, positions)))
