"""Which heads and passes go into each launch of a fused kernel, and the records that both kernel families list work in.

An *item* is one program's work in one batch row: tiles that it owns, and one or more *walks* over the other side. A row
that is far longer than the others is cut into *splits*. Their results go to scratch memory, and a second launch
combines them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from layoutc.layout.contents import Contents
from layoutc.layout.passes import Pass
from layoutc.schedule.lookups import Orders, join_orders

# An item with this many times the mean number of steps is heavy: it starts first, and may be split.
HEAVY = 4
# Within a head, items of about the same length stay in order, since neighbours read the same tiles.
_STEPS_OF_A_LENGTH_CLASS = 8


class WalkedHead(NamedTuple):
    """Under the nth pass of a query head's plan. The estimator puts its counts in the place of `part`."""

    head: int
    nth_pass: int
    part: Any


class OwnedHead(NamedTuple):
    head: int
    walked: tuple[WalkedHead, ...]
    size_class: int = 0

    @property
    def passes(self) -> tuple[Any, ...]:
        return tuple(each.part for each in self.walked)


@dataclass(frozen=True)
class Tiling:
    """How a launch sees its passes. Padding is marked in the key orders, so it needs even the natural one listed."""

    height: int
    width: int
    transposed: bool
    has_padding: bool
    is_fitted: bool
    masks_every_tile: bool = False
    inline_runs: bool = False
    rows_per_item: int = 1
    adds_dq: bool = False


@dataclass(frozen=True)
class WorkList:
    """A launch's items head by head, the tiles and size class of each, and its share of `kernels.records.Tables`.

    If it is to be fitted, each listed loop has its `reaches`.
    """

    items: np.ndarray
    tiles: np.ndarray
    size_classes: np.ndarray
    tables: dict[str, np.ndarray | None]
    reaches: tuple[np.ndarray, ...] = ()

    def of_class(self, size_class: int) -> WorkList:
        chosen = self.size_classes == size_class
        return replace(self, items=self.items[chosen], tiles=self.tiles[chosen], size_classes=self.size_classes[chosen])


class Schedule(NamedTuple):
    """The items in the order in which they start, and those of the launch that combines their splits."""

    items: np.ndarray
    heavy_items: int
    combines: np.ndarray
    splits: int


class Load(NamedTuple):
    """What decides how long an item may be."""

    batch: int
    multiprocessors: int

    @classmethod
    def of(cls, batch: int, multiprocessors: int) -> Load:
        """Batch sizes within a factor of two share their schedules."""
        return cls(1 << batch.bit_length() - 1, multiprocessors)


# So much other work that no row is worth splitting.
NEVER_SPLIT = Load(batch=1 << 20, multiprocessors=1)


def launches_of(
    plans: Sequence[Sequence[Any]],
    group: int,
    owns_keys: bool,
    key_order_of: Callable[[Any], Hashable] = lambda part: id(part.key_order),
    size_class: int = 0,
) -> list[list[OwnedHead]]:
    """For each query head's plan, and `group` of them to a KV head.

    Launch n of a kernel that owns queries runs pass n of every head that has one. For the kernel that owns keys, a KV
    head takes one launch for each key order that its query heads use.
    """
    walked: dict[int, dict[Hashable, list[WalkedHead]]] = defaultdict(lambda: defaultdict(list))
    for head, plan in enumerate(plans):
        for nth, part in enumerate(plan):
            if owns_keys:
                walked[head // group][key_order_of(part)].append(WalkedHead(head, nth, part))
            else:
                walked[head][nth].append(WalkedHead(head // group, nth, part))
    launches: dict[int, list[OwnedHead]] = defaultdict(list)
    for head, by_launch in walked.items():
        for nth, walks in enumerate(by_launch.values()):
            launches[nth].append(OwnedHead(head, tuple(walks), size_class))
    return list(launches.values())


def distinct_passes(owned_heads: list[OwnedHead]) -> list[Pass]:
    return list(dict.fromkeys(part for owned in owned_heads for part in owned.passes))


def join_both_orders(passes: list[Pass], contents: Contents, tiling: Tiling) -> tuple[Orders, Orders]:
    """Of the owned side, and of the walked one."""
    tile = max(tiling.height, tiling.width)
    query_orders = join_orders([part.query_order for part in passes], contents.request.seq_len, tile, False)
    key_orders = join_orders([part.key_order for part in passes], contents.request.kv_len, tile, tiling.has_padding)
    return (key_orders, query_orders) if tiling.transposed else (query_orders, key_orders)


def size_classes_of(owned_heads: list[OwnedHead], per_head: list[np.ndarray]) -> np.ndarray:
    return np.repeat([owned.size_class for owned in owned_heads], list(map(len, per_head)))


def longest_first(steps: np.ndarray) -> np.ndarray:
    return np.argsort(-(steps // _STEPS_OF_A_LENGTH_CLASS), kind="stable")


def is_heavy(tiles: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """For items that each stand for `copies` of their like."""
    return tiles * copies.sum() > HEAVY * (tiles @ copies)


def equal_parts(
    begins: np.ndarray, ends: np.ndarray, nth: np.ndarray, count: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The nth of `count` parts of each range."""
    lengths = ends - begins
    return begins + lengths * nth // count, begins + lengths * (nth + 1) // count
