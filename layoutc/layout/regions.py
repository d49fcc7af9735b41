"""Serves `last` and a negative `at` from the layouts of a capacity.

The positions that count from the end cut a sequence into a few *segments*. Between one segment of queries and one of
keys, a *region*, each such node allows all pairs or none. What is left of the pattern there holds for any length.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from layoutc import limits
from layoutc.language import nodes
from layoutc.language.inputs import EVERYTHING, NOTHING
from layoutc.language.narrowing import map_parts
from layoutc.language.nodes import Pattern
from layoutc.layout.capacity import all_see_themselves, keys_seen_by_query, length_dependent_node
from layoutc.layout.layout import Layout
from layoutc.lru import LruCache

T = TypeVar("T")

# Each region takes launches of its own.
MOST_SEGMENTS = 6
_MOST_LENGTHS = 16
_SIDES: dict[str, tuple[Literal["rows", "columns"], ...]] = {
    "rows": ("rows",),
    "columns": ("columns",),
    "global": ("rows", "columns"),
}


class Segment(NamedTuple):
    """In blocks, counted back from the sequence's end. By default, all of it."""

    begin: int = -limits.MAX_TOKENS - 1
    end: int = 0


class Region(NamedTuple):
    layout: Layout
    block: int
    queries: Segment
    keys: Segment

    def owned(self, owns_keys: bool) -> Segment:
        return self.keys if owns_keys else self.queries


class Regions(NamedTuple):
    """All of a pattern's pairs, twice. The regions that share a segment of the owned side follow each other."""

    pattern: Pattern
    # That of the pairs before the first cut.
    body: Layout
    by_queries: tuple[Region, ...]
    by_keys: tuple[Region, ...]
    sees_last_key: bool


class Tail:
    """How a pattern counts from the end. `obstacle` names what keeps it from the layouts of a capacity, if anything."""

    def __init__(self, pattern: Pattern, counted: list[tuple[int, Sequence[int]]]) -> None:
        blocks = {block for block, _ in counted}
        edges = {edge for _, listed in counted for edge in _edges(listed)}
        self._block, cuts = min(*blocks, limits.MAX_TOKENS), sorted({*edges, *Segment()})
        self._segments = list(itertools.starmap(Segment, itertools.pairwise(cuts)))
        self._at_lengths = LruCache(_MOST_LENGTHS)
        self.obstacle = length_dependent_node(_between(pattern, Segment(), Segment()))
        if len(blocks) > 1:
            self.obstacle = "`last` or a negative `at` under blocks of different sizes"
        elif len(self._segments) > MOST_SEGMENTS:
            self.obstacle = f"`last` or a negative `at` that cuts a sequence into more than {MOST_SEGMENTS} segments"
        if self.obstacle is None:
            self._patterns = [[_between(pattern, down, across) for across in self._segments] for down in self._segments]

    def counted_from_start(self, pattern: Pattern, keys: int) -> Pattern:
        """The same pairs for just so many keys."""
        length = -(-keys // self._block)

        def count(node: nodes.Selected, from_end: Sequence[int]) -> Pattern:
            if isinstance(from_end, range):
                ends = nodes.First(length), nodes.First(max(length + from_end.start, 0))
                sides = (replace(node, axis=axis) for axis in _SIDES[node.axis])
                return nodes.AnyOf.join(
                    tuple(replace(each, positions=ends[0]) - replace(each, positions=ends[1]) for each in sides)
                )
            counted = {at + length for at in from_end if at >= -length}
            return _selecting(node, tuple(sorted(counted.union(_from_the_start(node)))))

        return self._at_lengths.get(length, lambda: _rewritten(pattern, count))

    def regions(self, pattern: Pattern, layout_of: Callable[[Pattern], Layout]) -> Regions:
        layouts = {each: layout_of(each) for each in dict.fromkeys(itertools.chain(*self._patterns))}
        sides = [
            tuple(region for region in self._joined(layouts, owns_keys) if _may_have_work(region))
            for owns_keys in (False, True)
        ]
        first, last = (layouts[self._patterns[nth][nth]] for nth in (0, -1))
        return Regions(pattern, first, sides[0], sides[1], all_see_themselves(last))

    def _joined(self, layouts: dict[Pattern, Layout], owns_keys: bool) -> Iterator[Region]:
        rows = list(zip(*self._patterns, strict=True)) if owns_keys else self._patterns
        for owned, row in _join_equal(self._segments, rows):
            # Each launch rounds the sum so far, which costs least if the short segments go first.
            for walked, pattern in reversed(list(_join_equal(self._segments, row))):
                yield Region(layouts[pattern], self._block, *((walked, owned) if owns_keys else (owned, walked)))


def tail_of(pattern: Pattern) -> Tail | None:
    """None if nothing counts from the end. It lives as long as `pattern`, which has no `layers`."""
    if "_tail" not in vars(pattern):
        counted = list(_counted_from_the_end(pattern, 1))
        vars(pattern)["_tail"] = Tail(pattern, counted) if counted else None
    return vars(pattern)["_tail"]


def obstacle_to_any_length(pattern: Pattern) -> str | None:
    """What keeps a pattern without `layers` from the layouts of a capacity, even in regions."""
    return length_dependent_node(pattern) if (tail := tail_of(pattern)) is None else tail.obstacle


def _from_the_end(node: nodes.Selected) -> Sequence[int] | None:
    """Its negative positions, as far back as any sequence reaches. None if it has none at all."""
    match node.positions:
        case nodes.Last(count) if count:
            return range(-min(count, limits.MAX_TOKENS), 0)
        case nodes.At(listed) if min(listed, default=0) < 0:
            return [at for at in listed if -limits.MAX_TOKENS <= at < 0]
    return None


def _from_the_start(node: nodes.Selected) -> tuple[int, ...]:
    return tuple(at for at in node.positions.at if at >= 0) if isinstance(node.positions, nodes.At) else ()


def _edges(listed: Sequence[int]) -> set[int]:
    """Where its runs begin and end."""
    return {listed.start, listed.stop} if isinstance(listed, range) else set(listed) ^ {at + 1 for at in listed}


def _counted_from_the_end(node: Pattern, block: int) -> Iterator[tuple[int, Sequence[int]]]:
    match node:
        case nodes.Selected() if (from_end := _from_the_end(node)) is not None:
            yield block, from_end
        case nodes.Not() | nodes.Block():
            yield from _counted_from_the_end(node.part, block * node.size if isinstance(node, nodes.Block) else block)
        case nodes.Group():
            for part in node.parts:
                yield from _counted_from_the_end(part, block)


def _between(pattern: Pattern, queries: Segment, keys: Segment) -> Pattern:
    def settle(node: nodes.Selected, listed: Sequence[int]) -> Pattern:
        sides = (queries if axis == "rows" else keys for axis in _SIDES[node.axis])
        is_chosen = any(side.begin in listed for side in sides if side.begin != Segment().begin)
        return EVERYTHING if is_chosen else _selecting(node, _from_the_start(node))

    return _rewritten(pattern, settle)


def _selecting(node: nodes.Selected, listed: tuple[int, ...]) -> Pattern:
    return replace(node, positions=nodes.At(listed)) if listed else NOTHING


def _rewritten(node: Pattern, change: Callable[[nodes.Selected, Sequence[int]], Pattern]) -> Pattern:
    """Constants are folded, so that regions with the same pairs have equal patterns."""
    if isinstance(node, nodes.Within):
        return node  # What lies under it counts from its own end.
    match node := map_parts(node, lambda part: _rewritten(part, change)):
        case nodes.Selected() if (from_end := _from_the_end(node)) is not None:
            return change(node, from_end)
        case nodes.Not() if node.part == NOTHING:
            return EVERYTHING
        case nodes.Block() if node.part in (EVERYTHING, NOTHING):
            return node.part
        case nodes.SetOperation():
            deciding, neutral = (EVERYTHING, NOTHING) if isinstance(node, nodes.AnyOf) else (NOTHING, EVERYTHING)
            parts = tuple(part for part in node.parts if part != neutral)
            return deciding if deciding in parts else node.join(parts or (neutral,))
    return node


def _join_equal(segments: list[Segment], values: Sequence[T]) -> Iterator[tuple[Segment, T]]:
    for value, group in itertools.groupby(zip(segments, values, strict=True), lambda pair: pair[1]):
        joined = [segment for segment, _ in group]
        yield Segment(joined[0].begin, joined[-1].end), value


def _may_have_work(region: Region) -> bool:
    """One on the diagonal always has, so that every token's result is written."""
    layout, is_ahead = region.layout, region.keys.begin >= region.queries.end
    if not is_ahead and region.queries.begin < region.keys.end:
        return True

    def looks_ahead() -> bool:
        return bool((keys_seen_by_query(layout) > np.arange(1, layout.seq_len + 1)).any())

    return layout.pattern != NOTHING and (not is_ahead or layout.derived("looks ahead", looks_ahead))
