"""What `replay` shares with the ops, which must work without Triton."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from layoutc.backends.recording import Replay

# Triton specialises a kernel on whether each pointer is a multiple of this.
_ALIGNMENT = 16


def form_of(x: Tensor) -> Hashable:
    """All that a launcher may know of a tensor."""
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % _ALIGNMENT


class Run(NamedTuple):
    """`replay.run(*inputs)` gives the like of `results`."""

    replay: Replay
    inputs: Sequence[Tensor]
    results: Sequence[Tensor]


_runs: ContextVar[list[Run] | None] = ContextVar("runs", default=None)


@contextlib.contextmanager
def collected_runs() -> Iterator[list[Run]]:
    """The replays that this thread records or runs meanwhile."""
    runs: list[Run] = []
    token = _runs.set(runs)
    try:
        yield runs
    finally:
        _runs.reset(token)


def report(run: Run) -> None:
    if (runs := _runs.get()) is not None:
        runs.append(run)
