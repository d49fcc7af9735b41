"""The censuses of calls that run on the plans of size classes: packed documents, and most lengths of a plain call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from layoutc.compiler.cost import TileCounts
from layoutc.compiler.table import TILE
from layoutc.estimator.census import Census, CountedWork
from layoutc.estimator.cutting import cut_work
from layoutc.language.drawing import drawn_on_device
from layoutc.layout.capacity import capacity_for, length_dependent_node
from layoutc.layout.regions import obstacle_to_any_length
from layoutc.layout.request import Request
from layoutc.schedule.policy import MOST_DECODING_QUERIES

# Where each length is planned apart, so many stand for those of a size class.
_MOST_LENGTHS = 12


def plain_census(request: Request) -> Census:
    """Of a call that is given the pattern. It has the pairs of its own lengths, but may hold its class's tables."""
    census, queries, keys = Census(request, request.heads), request.seq_len, request.kv_len
    decodes = queries <= MOST_DECODING_QUERIES and queries < keys
    suits_a_class = queries <= keys and queries != capacity_for(keys) and not decodes
    has_corners = length_dependent_node(request.without_layer().pattern) is None
    # The class's tables must also tell the last key that is read.
    if suits_a_class and has_corners and (census.sees_last_key or census.is_causal):
        census.classes = [census.resized(capacity_for(keys))]
    return census


class PackedCensus(Census):
    """Sums over documents, which all run in the same launches. `request` is that of the longest."""

    def __init__(self, request: Request, documents: Sequence[int]) -> None:
        super().__init__(replace(request, seq_len=max(documents), kv_len=max(documents)), request.heads)
        pattern = request.without_layer().pattern
        self._has_corners = length_dependent_node(pattern) is None
        if node := obstacle_to_any_length(drawn_on_device(pattern)):
            raise ValueError(
                f"documents have their own lengths, but the pattern has {node}, which depends on the length"
            )
        self._lengths, self._copies = np.unique([length for length in documents if length], return_counts=True)
        self._rows = -(-self._lengths // TILE)
        doublings = (capacity_for(max(documents)) // TILE).bit_length()
        self.classes = [self.resized(TILE << nth, share_of_budget=1 / 4) for nth in range(doublings)]

    @cached_property
    def work(self) -> list[CountedWork]:
        parts: list[list[CountedWork]] = []
        for census in reversed(self.classes):
            capacity = census.request.kv_len
            chosen = (self._lengths <= capacity) & ((self._lengths > capacity // 2) | (capacity == TILE))
            if chosen.any():
                count = self._count_cut if self._has_corners else self._count_apart
                parts += count(census, self._lengths[chosen], self._copies[chosen])
        by_head = list(zip(*parts, strict=True))
        joined = {plans: _join(plans) for plans in set(by_head)}
        return [joined[plans] for plans in by_head]

    @cached_property
    def grid_pairs(self) -> int:
        return int(self._lengths**2 @ self._copies)

    @cached_property
    def grid_tiles(self) -> int:
        return int(self._rows**2 @ self._copies)

    @cached_property
    def grid_rows(self) -> int:
        return int(self._rows @ self._copies)

    @cached_property
    def causal_share(self) -> float:
        return (self.grid_tiles + self.grid_rows) / 2 / self.grid_tiles

    def _count_cut(self, census: Census, lengths: np.ndarray, copies: np.ndarray) -> Iterator[list[CountedWork]]:
        counted = {
            plan: tuple(
                (cut_work(part.planned, part.tiles, lengths, copies), part.key_order) for part in plan if part.planned
            )
            for plan in set(census.plans)
        }
        yield [counted[plan] for plan in census.plans]

    def _count_apart(self, census: Census, lengths: np.ndarray, copies: np.ndarray) -> Iterator[list[CountedWork]]:
        """A negative `at`, or `random` among all keys, makes no length a corner of another."""
        for alike in np.array_split(np.arange(len(lengths)), min(len(lengths), _MOST_LENGTHS)):
            tokens = int(lengths[alike] @ copies[alike])
            typical = round(tokens / copies[alike].sum())
            self._has_stand_ins |= len(alike) > 1
            yield [
                tuple((_total([work], tokens / typical), key_order) for work, key_order in plan)
                for plan in self.resized(typical, share_of_budget=1 / _MOST_LENGTHS).work
            ]


def _join(plans: Sequence[CountedWork]) -> CountedWork:
    """Launch n runs pass n of each plan. The first plan that has one stands for the key orders of the others."""
    launches = [list(filter(None, passes)) for passes in itertools.zip_longest(*plans)]
    return tuple((_total([work for work, _ in passes]), passes[0][1]) for passes in launches)


def _total(works: Sequence[TileCounts], times: float = 1) -> TileCounts:
    """If any pass of a launch has an order, its kernel looks up the tokens of all."""
    counts: dict[str, Any] = {name: sum(vars(work)[name] for work in works) * times for name in vars(works[0])}
    return replace(TileCounts(**counts), is_gathered=any(work.is_gathered for work in works))
