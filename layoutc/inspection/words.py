"""Predicates and lists of positions, written for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from layoutc.compiler.expressions.evaluated import Evaluated
from layoutc.compiler.predicate import UNBOUNDED, And, Band, Chosen, Entries, Feature, Not, Or, Predicate

_MOST_LISTED = 16


class Phrase(Entries):
    """An atom that is described by its name."""


def describe_predicate(predicate: Predicate) -> str:
    """In Python's notation, with i for the query's position and j for the key's."""
    match predicate:
        case And(()):
            return "True"
        case Or(()):
            return "False"
        case And(parts) | Or(parts):
            terms = (
                f"({describe_predicate(part)})" if isinstance(part, And | Or) else describe_predicate(part)
                for part in parts
            )
            return (" and " if isinstance(predicate, And) else " or ").join(sorted(terms, key=len))
        case Not(atom):
            return f"not ({describe_predicate(atom)})"
        case Band():
            return _band(predicate)
        case Chosen():
            return _chosen(predicate)
        case Phrase():
            return predicate.name
        case Evaluated(block=block):
            return f"each pair{f' of blocks of {block}' * (block > 1)} by itself ({predicate.words})"
        case Entries(block=block):
            row, column = Feature(block).written("i"), Feature(block).written("j")
            return f"{column} in random({row})" if predicate.is_random else f"matrix[{row}, {column}]"
    raise TypeError(f"cannot describe a {type(predicate).__name__}")


def _band(band: Band) -> str:
    query, key = band.query.written("i"), band.key.written("j")
    if band.low == band.high == 0:
        return f"{query} == {key}"
    if band.low == 0 and band.high >= UNBOUNDED:
        return f"{key} <= {query}"
    return _between(f"{query} - {key}", band.low, band.high, -UNBOUNDED)


def _chosen(chosen: Chosen) -> str:
    value = chosen.feature.written("i" if chosen.side == "query" else "j")
    if chosen.feature.lookup is None or chosen.feature.label:
        return _between(value, chosen.low, chosen.high, 0)
    listed = np.flatnonzero(chosen.feature.lookup.values)
    more = f", ... {len(listed) - _MOST_LISTED:,} more" if len(listed) > _MOST_LISTED else ""
    return f"{value} in {{{', '.join(map(str, listed[:_MOST_LISTED]))}{more}}}"


def _between(value: str, low: int, high: int, least: int) -> str:
    if low == high:
        return f"{value} == {low}"
    if high >= UNBOUNDED:
        return f"{value} >= {low}"
    return f"{value} < {high + 1}" if low <= least else f"{low} <= {value} <= {high}"


def progressions(numbers: Sequence[int] | np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Ascending numbers as Python ranges: (start, stop, step)."""
    numbers = np.asarray(numbers, np.int64)
    if not len(numbers):
        return
    steps = np.diff(numbers)
    # For each step, the last number that is reached by repeating it.
    ends = np.r_[np.flatnonzero(np.diff(steps)) + 1, len(steps)]
    end_of = np.repeat(ends, np.diff(ends, prepend=0))
    first = 0
    while first < len(steps):
        last, step = int(end_of[first]), int(steps[first])
        # A number that begins a run of neighbours reads best as part of that run.
        if step > 1 and last < len(steps) and steps[last] == 1:
            last -= 1
        if step > 1 and last - first < 3:
            last, step = first, 1
        yield int(numbers[first]), int(numbers[last]) + 1, step
        first = last + 1
    if first == len(steps):
        yield int(numbers[-1]), int(numbers[-1]) + 1, 1


def describe_ranges(ranges: Sequence[Sequence[int]], most: int = 8) -> str:
    """Such as "0-3, 128-896 every 128, 1000". Of too many, the first and the last are given."""
    if len(ranges) > most:
        return f"{describe_ranges(ranges[: most // 2], most)}, ..., {describe_ranges(ranges[-(most // 2) :], most)}"
    return ", ".join(
        str(start) + (f"-{stop - 1}" if stop - start > 1 else "") + (f" every {step}" if step > 1 else "")
        for start, stop, step in ranges
    )


def describe_numbers(numbers: Sequence[int] | np.ndarray, most: int = 8) -> str:
    return describe_ranges(list(progressions(numbers)), most)
