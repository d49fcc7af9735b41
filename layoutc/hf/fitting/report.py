"""Loss and recall on text that the fit did not see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from layoutc.hf.fitting.samples import Sample, spread
from layoutc.hf.fitting.subject import Subject
from layoutc.hf.layers import Layer
from layoutc.text import counted

_MOST_POSITIONS = 1024


class Score(NamedTuple):
    """`cache` is a share of the dense one. `loss` is on plain text and `recall` on the repeat, both in nats."""

    attention: str
    cache: float
    loss: float
    recall: float


class Report(NamedTuple):
    """The repeats came from `distance` tokens before. The scores are dense attention's, one window's and the fit's."""

    rows: int
    tokens: int
    distance: int
    scores: tuple[Score, ...]

    def __str__(self) -> str:
        width, dense = max(len(score.attention) for score in self.scores), self.scores[0].loss
        lines = [
            f"Loss in nats on {counted(self.rows, 'held-back row')} of {self.tokens:,} tokens. "
            f"Recall is the loss on a passage repeated from {self.distance:,} tokens before.",
            f"{'attention':<{width}}   cache     loss  over dense   recall",
        ]
        for name, cache, loss, recall in self.scores:
            lines.append(f"{name:<{width}}  {cache:6.3f}  {loss:7.3f}  {loss - dense:+10.3f}  {recall:7.3f}")
        return "\n".join(lines)


def losses(subject: Subject, sample: Sample, layers: Sequence[Layer]) -> tuple[float, float]:
    """On the plain text, and on the repeat."""
    plain, recalled = spread(sample.plain, _MOST_POSITIONS), spread(sample.recalled, _MOST_POSITIONS)
    positions = torch.cat([plain, recalled])
    predicted = subject.log_probabilities(sample.ids, positions, layers)
    nats = -predicted.gather(1, sample.ids[positions + 1, None].to(predicted.device))
    return nats[: len(plain)].mean().item(), nats[len(plain) :].mean().item()
