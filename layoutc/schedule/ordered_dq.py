"""The order in which the Hopper dK/dV kernel adds to dQ, and the layouts on which that beats a kernel for dQ alone.

A tile of dQ takes its adds in the order in which the CTAs start. CTAs walk upwards, and those that begin highest start
first. Under a band or causality, each then finds that the one before it has already moved on. Among scattered tiles
they would keep waiting for each other.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from layoutc.compiler.arrays import expand_ranges
from layoutc.compiler.table import HOLE, TILE, triples
from layoutc.layout.passes import Pass
from layoutc.schedule.launches import HEAVY, Load
from layoutc.schedule.settings import HopperSettings

# Its list has no runs. This many tiles take half a second to list.
MOST_ORDERED_TILES = 1 << 20
# Its longest item may start last, and must take no more than this share of the launch.
LONGEST_TAIL = 1 / 6
# From a CTA's first tile to its last, its consumers must have this share of the tiles.
LEAST_FILLING = 0.9
# As a share of the steps. The two products that are spared are worth 10 to 20%.
MOST_WAITING = 0.1
# In steps: from one CTA's add until the next one's may begin.
_ADD_LATENCY = 1.0


class Tiled(Protocol):
    """A layout's pass, or the estimator's counts of one."""

    @property
    def is_gathered(self) -> bool: ...


Part = TypeVar("Part", bound=Tiled)


def spans_of(part: Pass) -> np.ndarray:
    """[n, 3]: a tile of keys, and the begin and end of a range of the tiles of queries that see it."""
    table = part.tiles(TILE, TILE, True)
    row, column, _ = table.partials.T
    return np.concatenate([table.runs, triples(row, column, column + 1)])


def suits(
    plans: Sequence[Sequence[Part]],
    tiles_per_row: Callable[[Part], np.ndarray],
    spans: Callable[[Part], np.ndarray],
    group: int,
    settings: HopperSettings,
    load: Load,
) -> bool:
    """Given each head's passes, and for a pass the lengths of its rows of keys and what `spans_of` would give."""
    if any(len(plan) != 1 or plan[0].is_gathered for plan in plans):
        return False
    heads = Counter(plan[0] for plan in plans)
    lengths = {part: tiles_per_row(part) for part in heads}
    rows = np.concatenate(list(lengths.values()))
    # No row may need splits.
    if not 0 < rows.sum() <= MOST_ORDERED_TILES or rows.max() > HEAVY * rows.mean():
        return False
    if not settings.fewest_steps:
        return True
    steps = sum(lengths[part].sum() * count for part, count in heads.items()) / settings.consumers
    has_short_tail = rows.max() * group <= LONGEST_TAIL * load.batch * steps / load.multiprocessors
    if rows.mean() < settings.fewest_steps or not has_short_tail:
        return False
    walked, waits = np.dot(list(heads.values()), [_walk(spans(part), settings, load) for part in heads])
    return bool(steps >= LEAST_FILLING * walked and waits <= MOST_WAITING * walked)


def _walk(spans: np.ndarray, settings: HopperSettings, load: Load) -> np.ndarray:
    """How many steps one head's CTAs take if each has no gap, and for how many more they wait."""
    ctas, cta = np.unique(spans[:, 0] // settings.consumers, return_inverse=True)
    begin, end = np.full(len(ctas), HOLE), np.zeros(len(ctas), np.int64)
    np.minimum.at(begin, cta, spans[:, 1])
    np.maximum.at(end, cta, spans[:, 2])
    order = _starting(begin)
    begin, steps = begin[order], (end - begin)[order]
    # A CTA leads the next by the tiles between their beginnings, and by the time until another multiprocessor is free.
    leads = -np.diff(begin) + steps[1:] / load.multiprocessors
    # Each waits as long as the one before it, and as much more as that one's lead falls short.
    shortfall = np.r_[0, (_ADD_LATENCY - leads).cumsum()]
    return np.array([steps.sum(), (shortfall - np.minimum.accumulate(shortfall)).sum()])


def _starting(lowest_columns: np.ndarray) -> np.ndarray:
    return np.argsort(lowest_columns, kind="stable")[::-1]


def order_adds(columns: np.ndarray, walks: list[np.ndarray], places: np.ndarray) -> np.ndarray:
    """The order in which a head's CTAs start. Each of its `walks` has every CTA's first step, and then the end.

    Sets `places` for those steps: how many others add to the same tile before each.
    """
    order = _starting(np.min([np.where(np.diff(firsts) > 0, columns[firsts[:-1]], HOLE) for firsts in walks], 0))
    for firsts in walks:
        _, steps = expand_ranges(firsts[:-1][order], firsts[1:][order])
        steps = steps[np.argsort(columns[steps], kind="stable")]
        places[steps] = np.arange(len(steps)) - np.searchsorted(columns[steps], columns[steps])
    return order
