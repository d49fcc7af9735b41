"""The rows that `fit` reads: the user's text, with a passage from far back repeated at its end.

Ordinary text seldom looks far back, so a fit to it alone gives up recall for next to nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FEWEST_TOKENS = 32


class Sample(NamedTuple):
    """`plain` and `recalled` are the positions that predict ordinary text, and those that predict the repeat."""

    ids: Tensor
    plain: Tensor
    recalled: Tensor


def checked_rows(batches: Iterable[Tensor] | Tensor, vocabulary: int) -> list[Tensor]:
    """Each row of each batch. One tensor counts as one batch."""
    if isinstance(batches, str | bytes) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be tensors of token ids [batch, tokens], got {type(batches).__name__}")
    rows: list[Tensor] = []
    for batch in [batches] if isinstance(batches, Tensor) else batches:
        if not isinstance(batch, Tensor):
            raise TypeError(
                f"each batch must be a tensor of token ids [batch, tokens] without padding, got {type(batch).__name__}"
            )
        if batch.ndim != 2 or batch.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"each batch must be integers [batch, tokens], got {batch.dtype} {list(batch.shape)}")
        rows += batch.to("cpu", torch.int64)
    if not rows:
        raise ValueError("batches holds no text")
    if len(lengths := sorted({len(row) for row in rows})) > 1:
        raise ValueError(f"the budget is for one length, but batches has rows of {lengths[0]} to {lengths[-1]} tokens")
    if lengths[0] < FEWEST_TOKENS:
        raise ValueError(f"rows of {lengths[0]} tokens are too short to fit on: it takes at least {FEWEST_TOKENS}")
    lowest, highest = map(int, torch.stack(rows).aminmax())
    if lowest < 0 or highest >= vocabulary:
        raise ValueError(f"token ids must lie between 0 and {vocabulary - 1}, got {lowest} to {highest}")
    return rows


def passage_length(tokens: int) -> int:
    return tokens // 8


def far_distance(tokens: int) -> int:
    """Beyond any window but the whole row, and with the passage clear of the sinks."""
    return tokens * 25 // 32


def with_repeat(row: Tensor, distance: int) -> Sample:
    """The row's end gives way to the passage that lies `distance` tokens before it."""
    tokens, length = len(row), passage_length(len(row))
    first = tokens - length
    ids = torch.cat([row[:first], row[first - distance : tokens - distance]])
    # Nothing announces the repeat, so its first tokens are only the cue.
    cue = max(length // 16, 1)
    return Sample(ids, torch.arange(first - 1), torch.arange(first + cue - 1, tokens - 1))


def with_repeats(rows: Sequence[Tensor]) -> list[Sample]:
    """From distances spread over half the row and more, lest the fit learn a single one."""
    tokens = len(rows[0])
    farthest, nearest = tokens * 27 // 32, tokens * 9 // 16
    return [with_repeat(row, farthest - (farthest - nearest) * nth // len(rows)) for nth, row in enumerate(rows)]


def spread(positions: Tensor, most: int) -> Tensor:
    """All of them, or so many at even steps."""
    return positions if len(positions) <= most else positions[torch.arange(most) * len(positions) // most]
