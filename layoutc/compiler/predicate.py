"""What every pattern lowers to for one head: a boolean formula over three kinds of atom.

Atoms compare *features*, non-negative integers computed from one position. Nothing here knows of token orders
or tiles, and no `//` or `%` ever sees a difference of positions, which GPUs and Python round differently.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import and_, invert, or_
from typing import Any, Literal, TypeAlias

import numpy as np
from scipy import sparse

from layoutc.limits import MAX_TOKENS

# No position reaches this, so larger constants can be cut down to it, and then fit int32.
UNBOUNDED = MAX_TOKENS

Side = Literal["query", "key"]


@dataclass(frozen=True)
class Lookup:
    """An int32 vector that compares by value."""

    digest: str
    values: np.ndarray = field(compare=False, repr=False)

    @classmethod
    def of(cls, values: np.ndarray) -> Lookup:
        values = np.ascontiguousarray(values, np.int32)
        return cls(hashlib.sha256(values.data).hexdigest(), values)


@dataclass(frozen=True)
class Feature:
    """lookup[position // divisor % modulus]. A position past the lookup's end reads its last entry."""

    divisor: int = 1
    modulus: int | None = None
    lookup: Lookup | None = None
    # What a lookup stands for, with @ for the position. One of flags has none.
    label: str = field(default="", compare=False)

    def written(self, position: str) -> str:
        """For people. Without a label, the lookup is left out."""
        if self.label:
            return self.label.replace("@", position)
        divided = position if self.divisor == 1 else f"{position} // {self.divisor}"
        return divided if self.modulus is None else f"{divided} % {self.modulus}"

    @property
    def period(self) -> int | None:
        """After how many positions it repeats, if it does."""
        return None if self.modulus is None else min(self.divisor * self.modulus, UNBOUNDED)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        values = positions if self.divisor == 1 else positions // self.divisor
        if self.modulus is not None:
            values = values - values // self.modulus * self.modulus  # NumPy vectorises // but not %.
        return values if self.lookup is None else self.lookup.values.take(values, mode="clip")


@dataclass(frozen=True)
class Band:
    """low <= query(i) - key(j) <= high.

    `grid_length` is set when the features are coordinates on a grid's axis, each for `grid_step` tokens along it.
    """

    query: Feature
    key: Feature
    low: int
    high: int
    grid_length: int | None = None
    grid_step: int = 1

    @property
    def is_congruence(self) -> bool:
        """Whether it asks only that query and key leave the same remainder."""
        is_residue = self.key.modulus is not None and self.key.lookup is None
        return is_residue and self.low == self.high == 0 and self.query == self.key


@dataclass(frozen=True)
class Chosen:
    """low <= feature(i) <= high, or the same of j: whole rows or whole columns."""

    side: Side
    feature: Feature
    low: int
    high: int

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        values = self.feature(positions)
        return (values >= self.low) & (values <= self.high)


@dataclass(frozen=True)
class Entries:
    """matrix[i // block - first_row, j // block]. `name` stands for the matrix, which `make` gives on first use."""

    name: str
    block: int
    first_row: int
    is_random: bool
    make: Callable[[], sparse.csr_array] = field(compare=False, repr=False)

    @property
    def shows_structure(self) -> bool:
        """Whether the planner learns anything from listing its entries."""
        return not self.is_random

    @cached_property
    def matrix(self) -> sparse.csr_array:
        return self.make()

    @cached_property
    def codes(self) -> np.ndarray:
        """Ascending: -1, and then row * columns + column for each entry."""
        rows, columns = self.matrix.tocoo().coords
        return np.sort(np.r_[-1, rows.astype(np.int64) * self.matrix.shape[1] + columns])


Atom: TypeAlias = Band | Chosen | Entries


@dataclass(frozen=True)
class Not:
    atom: Atom


@dataclass(frozen=True)
class And:
    parts: tuple[Predicate, ...]


@dataclass(frozen=True)
class Or:
    parts: tuple[Predicate, ...]


Predicate: TypeAlias = Atom | Not | And | Or

ALWAYS = And(())
NEVER = Or(())


def conjoin(parts: Iterable[Predicate]) -> Predicate:
    merged: dict[object, Predicate] = {}
    for part in _flatten(And, parts):
        slot = replace(part, low=0, high=0) if isinstance(part, Band | Chosen) else part
        twin = merged.get(slot)
        if isinstance(part, Band | Chosen) and isinstance(twin, Band | Chosen):
            part = replace(part, low=max(part.low, twin.low), high=min(part.high, twin.high))
        if part == NEVER or (isinstance(part, Band | Chosen) and part.low > part.high):
            return NEVER
        merged[slot] = part
    kept = dict.fromkeys(merged.values())
    if any(isinstance(part, Not) and part.atom in kept for part in kept):
        return NEVER
    return next(iter(kept)) if len(kept) == 1 else And(tuple(kept))


def disjoin(parts: Iterable[Predicate]) -> Predicate:
    kept = dict.fromkeys(_flatten(Or, parts))
    if ALWAYS in kept:
        return ALWAYS
    return next(iter(kept)) if len(kept) == 1 else Or(tuple(kept))


def negate(predicate: Predicate) -> Predicate:
    match predicate:
        case Not(atom):
            return atom
        case Chosen(low=0):
            return replace(predicate, low=predicate.high + 1, high=UNBOUNDED)
        case And(parts):
            return disjoin(map(negate, parts))
        case Or(parts):
            return conjoin(map(negate, parts))
    return Not(predicate)


def _flatten(kind: type[And | Or], parts: Iterable[Predicate]) -> Iterator[Predicate]:
    for part in parts:
        yield from part.parts if isinstance(part, kind) else (part,)


def factors(predicate: Predicate) -> tuple[Predicate, ...]:
    return predicate.parts if isinstance(predicate, And) else (predicate,)


def atoms(predicate: Predicate) -> Iterator[Atom]:
    if isinstance(predicate, And | Or):
        for part in predicate.parts:
            yield from atoms(part)
    else:
        yield predicate.atom if isinstance(predicate, Not) else predicate


@dataclass(slots=True)
class Verdict:
    """Whether some pair of a region may be allowed, and whether every pair surely is. Boolean arrays or tensors."""

    some: Any
    every: Any

    def __and__(self, other: Verdict) -> Verdict:
        return Verdict(self.some & other.some, self.every & other.every)

    def __or__(self, other: Verdict) -> Verdict:
        return Verdict(self.some | other.some, self.every | other.every)

    def __invert__(self) -> Verdict:
        return Verdict(~self.every, ~self.some)

    @property
    def undecided(self) -> np.ndarray:
        return np.asarray(self.some > self.every)


def evaluate(
    predicate: Predicate, value_of: Callable[[Atom], Any], true: Any, negate: Callable[[Any], Any] = invert
) -> Any:
    """Folds the formula over any values that have `&`, `|` and `~`. `true` is the value of ALWAYS."""
    if isinstance(predicate, Not):
        return negate(value_of(predicate.atom))
    if not isinstance(predicate, And | Or):
        return value_of(predicate)
    if not predicate.parts:
        return true if isinstance(predicate, And) else negate(true)
    values = (evaluate(part, value_of, true, negate) for part in predicate.parts)
    return reduce(and_ if isinstance(predicate, And) else or_, values)


def is_arithmetic(predicate: Predicate) -> bool:
    """Whether the predicate reads no data, and so holds nothing that depends on the lengths."""
    return all(
        (isinstance(atom, Band) and atom.query.lookup is None and atom.key.lookup is None)
        or (isinstance(atom, Chosen) and atom.feature.lookup is None)
        for atom in atoms(predicate)
    )
