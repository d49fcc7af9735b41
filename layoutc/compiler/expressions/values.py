"""Runs a program's steps on all pairs at once, through values that are made of one vector for each side."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from layoutc.compiler.expressions.differences import Difference, Vector, by_rank
from layoutc.compiler.expressions.features import chosen
from layoutc.compiler.predicate import ALWAYS, NEVER, And, Or, Predicate, Side, conjoin, disjoin, negate
from layoutc.expression.operations import COMPARISONS, LOGICAL, Undefined, apply

# Sums of such numbers cannot overflow.
_LARGEST_TERM = 1 << 52
_MOST_PIECES, _MOST_PIECES_IN_A_STEP = 32, 128
_MOST_ATOMS, _MOST_LEVELS = 256, 32
_SPARE_VALUES = 1 << 16
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_OPPOSITES = {"lt": "ge", "gt": "le", "ne": "eq"}


class Inseparable(Exception):
    """Only evaluating each pair can tell this value."""


@dataclass(frozen=True, eq=False)
class OneSided:
    side: Side
    vector: Vector


@dataclass(frozen=True, eq=False)
class Linear:
    """scale * difference + offset."""

    difference: Difference
    scale: int
    offset: int

    @cached_property
    def values(self) -> np.ndarray:
        return np.arange(self.difference.least, self.difference.most + 1) * self.scale + self.offset


@dataclass(frozen=True, eq=False)
class Mapped:
    """Any function of one difference, as its values from the least to the most."""

    difference: Difference
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Truth:
    predicate: Predicate


@dataclass(frozen=True, eq=False)
class Pieces:
    """The predicates are disjoint, and cover every pair."""

    pieces: tuple[tuple[Predicate, Value], ...]


# An array without axes is a constant.
Value: TypeAlias = np.ndarray | OneSided | Linear | Mapped | Truth | Pieces


class StepOnPairs:
    """One step, in `block`s of positions. It tries the forms from the simplest on, and then splits an operand."""

    def __init__(self, operation: str, table: np.ndarray | None, block: int, label: str = "") -> None:
        self._operation, self._table, self._block, self._label = operation, table, block, label
        self._pieces_left = _MOST_PIECES_IN_A_STEP

    def __call__(self, operands: Sequence[Value]) -> Value:
        for attempt in (self._on_one_side, self._on_truths, self._on_sums, self._on_a_difference, self._as_a_choice):
            if (found := attempt(operands)) is not None:
                return found
        self._label = ""
        # One-sided values split into the least useful pieces, so they go last.
        for nth in sorted(range(len(operands)), key=lambda nth: isinstance(operands[nth], OneSided)):
            if pieces := list(self._pieces_of(operands[nth])):
                if (left := self._pieces_left - len(pieces)) < 0:
                    break
                self._pieces_left = left
                return self._joined(
                    [(where, self([*operands[:nth], each, *operands[nth + 1 :]])) for where, each in pieces]
                )
        raise Inseparable

    def _on_one_side(self, operands: Sequence[Value]) -> Value | None:
        varying = [each for each in operands if not isinstance(each, np.ndarray)]
        sides = {each.side if isinstance(each, OneSided) else None for each in varying}
        if len(sides) > 1 or None in sides:
            return None
        arrays: list[Any] = [each.vector.values if isinstance(each, OneSided) else each for each in operands]
        values = np.asarray(apply(self._operation, arrays, self._table))
        if (side := next(iter(sides), None)) is None or (values == values[0]).all():
            return np.asarray(values.flat[0])
        if (
            self._operation in ("add", "sub")
            and isinstance(first := operands[0], OneSided)
            and _is_whole_constant(operands[1])
        ):
            amount = int(arrays[1]) if self._operation == "add" else -int(arrays[1])
            return OneSided(side, Vector(values, first.vector.formula, first.vector.shift + amount))
        return OneSided(side, Vector(values, self._label))

    def _on_truths(self, operands: Sequence[Value]) -> Value | None:
        if self._operation not in LOGICAL:
            return None
        parts = [predicate_of(each, self._block) for each in operands]
        return truth(negate(parts[0]) if len(parts) == 1 else (conjoin if self._operation == "and" else disjoin)(parts))

    def _on_sums(self, operands: Sequence[Value]) -> Value | None:
        operation = self._operation
        if operation in ("add", "sub", "neg") or operation in COMPARISONS:
            signs = (-1,) if operation == "neg" else (1, 1 if operation == "add" else -1)
            total = _sum_of(list(zip(signs, operands, strict=True)), self._block)
        elif operation == "mul" and (factors := [each for each in operands if _is_whole_constant(each)]):
            total = _sum_of(
                [(int(np.asarray(factors[0])), each) for each in operands if each is not factors[0]], self._block
            )
        else:
            return None
        if operation not in COMPARISONS:
            return total
        if total is None:
            return self._by_rank(*operands)
        if not isinstance(total, Linear):
            return StepOnPairs(operation, None, self._block)([total, np.asarray(0)])
        return truth(_compared(total, operation))

    def _by_rank(self, left: Value, right: Value) -> Value | None:
        if not (isinstance(left, OneSided) and isinstance(right, OneSided)):
            return None
        if any(np.isnan(each.vector.values).any() for each in (left, right)):
            return None
        operation = self._operation if left.side == "query" else _MIRRORED[self._operation]
        query, key = (left, right) if left.side == "query" else (right, left)
        found = by_rank(_OPPOSITES.get(operation, operation), query.vector, key.vector, self._block)
        return truth(negate(found) if operation in _OPPOSITES else found)

    def _on_a_difference(self, operands: Sequence[Value]) -> Value | None:
        varying = [each for each in operands if not isinstance(each, np.ndarray)]
        differences = [each.difference for each in varying if isinstance(each, Linear | Mapped)]
        if len(differences) < len(varying) or not (difference := differences[0]).fits_features:
            return None
        positions = len(difference.query.values) + len(difference.key.values)
        is_one = all(each.fits_features and each.features == difference.features for each in differences)
        if not is_one or difference.most - difference.least > 2 * positions + _SPARE_VALUES:
            return None
        try:
            arrays = [each.values if isinstance(each, Linear | Mapped) else each for each in operands]
            values = apply(self._operation, arrays, self._table)
        except Undefined:
            return None  # Perhaps only for a difference that no pair has.
        predicate = difference.among(values) if values.dtype == bool else None
        return Mapped(difference, values) if predicate is None else truth(predicate)

    def _as_a_choice(self, operands: Sequence[Value]) -> Value | None:
        if self._operation == "if":
            condition, first, second = operands
        elif self._operation in ("min", "max", "abs"):
            first, second = operands[0], operands[-1]
            if self._operation == "abs":
                second = StepOnPairs("neg", None, self._block)([first])
            condition = StepOnPairs("le" if self._operation == "min" else "ge", None, self._block)([first, second])
        else:
            return None
        holds = predicate_of(condition, self._block)
        return self._joined([(holds, first), (negate(holds), second)])

    def _pieces_of(self, value: Value) -> Iterator[tuple[Predicate, Value]]:
        """None if it would take many."""
        match value:
            case Pieces(pieces):
                yield from pieces
            case Truth(predicate):
                yield from ((predicate, np.asarray(True)), (negate(predicate), np.asarray(False)))
            case Mapped():
                yield from _pieces_of_function(value)
            case OneSided(side, Vector(values)) if len(distinct := np.unique(values)) <= _MOST_PIECES:
                if not np.isnan(distinct).any():
                    yield from ((chosen(side, values == each, self._block), np.asarray(each)) for each in distinct)

    def _joined(self, pieces: list[tuple[Predicate, Value]]) -> Value:
        flat = [
            (both, value)
            for where, each in pieces
            for inner, value in (each.pieces if isinstance(each, Pieces) else [(ALWAYS, each)])
            if (both := conjoin([where, inner])) != NEVER
        ]
        if all(_is_truth(value) for _, value in flat):
            return truth(disjoin(conjoin([where, predicate_of(value, self._block)]) for where, value in flat))
        if len(flat) > _MOST_PIECES_IN_A_STEP:
            raise Inseparable
        return flat[0][1] if len(flat) == 1 else Pieces(tuple((truth_of_size(where), value) for where, value in flat))


def truth(predicate: Predicate) -> Value:
    return np.asarray(predicate == ALWAYS) if predicate in (ALWAYS, NEVER) else Truth(truth_of_size(predicate))


def truth_of_size(predicate: Predicate) -> Predicate:
    """A value that is used twice doubles its predicate, so a short program can ask for a vast one."""
    level, count = [predicate], 0
    for _ in range(_MOST_LEVELS):
        level = [part for each in level if isinstance(each, And | Or) for part in each.parts]
        if (count := count + len(level)) > _MOST_ATOMS:
            break
        if not level:
            return predicate
    raise Inseparable


def predicate_of(value: Value, block: int) -> Predicate:
    match value:
        case np.ndarray():
            return ALWAYS if value else NEVER
        case OneSided(side, Vector(values)):
            return chosen(side, values != 0, block)
        case Truth(predicate):
            return predicate
    raise Inseparable


def _is_truth(value: Value) -> bool:
    if isinstance(value, OneSided | np.ndarray):
        return bool((value.vector.values if isinstance(value, OneSided) else value).dtype == bool)
    return isinstance(value, Truth)


def _is_whole_constant(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "bi"


def _sum_of(terms: list[tuple[int, Value]], block: int) -> Value | None:
    """Of whole numbers, each times its factor. None if a term is no sum of one-sided values, or is too large."""
    constant, by_side = 0, dict[Side, list[tuple[int, Vector]]](query=[], key=[])
    for factor, term in terms:
        if _is_whole_constant(term):
            constant += factor * int(term)  # type: ignore[arg-type]
        elif isinstance(term, OneSided) and term.vector.values.dtype.kind in "bi":
            by_side[term.side].append((factor if term.side == "query" else -factor, term.vector))
        elif isinstance(term, Linear):
            constant += factor * term.offset
            by_side["query"].append((factor * term.scale, term.difference.query))
            by_side["key"].append((factor * term.scale, term.difference.key))
        else:
            return None
    sizes = [
        abs(factor) * max(-int(each.values.min()), int(each.values.max()), 1)
        for side in by_side.values()
        for factor, each in side
    ]
    if max([abs(constant), *sizes]) > _LARGEST_TERM:
        return None
    varying = [term for _, term in terms if not isinstance(term, np.ndarray)]
    if len(varying) == 1 and isinstance(only := varying[0], Linear) and (scale := by_side["key"][0][0]):
        return Linear(only.difference, scale, constant)
    # Comparing key with query negates both, which must not cost them their labels.
    sign = -1 if all(factor < 0 for side in by_side.values() for factor, _ in side) else 1
    query, key = (_weighted([(sign * factor, each) for factor, each in side]) for side in by_side.values())
    if np.ptp(query.values) and np.ptp(key.values):
        difference, scale, offset = Difference.within(query, key, block)
        return Linear(difference, sign * scale, sign * offset + constant)
    if np.ptp(query.values):
        return OneSided("query", Vector(sign * (query.values - key.values[0]) + constant))
    values = sign * (query.values[0] - key.values) + constant
    return OneSided("key", Vector(values)) if np.ptp(values) else np.asarray(values[0])


def _weighted(terms: list[tuple[int, Vector]]) -> Vector:
    total = sum((factor * each.values.astype(np.int64) for factor, each in terms), np.zeros(1, np.int64))
    return replace(terms[0][1], values=total) if [factor for factor, _ in terms] == [1] else Vector(total)


def _compared(value: Linear, comparison: str) -> Predicate:
    """With 0."""
    if value.scale < 0:
        return _compared(Linear(value.difference, -value.scale, -value.offset), _MIRRORED[comparison])
    least_not_below, most_not_above = -(value.offset // value.scale), -value.offset // value.scale
    low, high = {
        "lt": (-math.inf, least_not_below - 1),
        "le": (-math.inf, most_not_above),
        "gt": (most_not_above + 1, math.inf),
        "ge": (least_not_below, math.inf),
    }.get(comparison, (least_not_below, most_not_above))
    band = value.difference.between(low, high)
    return negate(band) if comparison == "ne" else band


def _pieces_of_function(value: Mapped) -> list[tuple[Predicate, Value]]:
    """Its few values, or else its few straight stretches."""
    difference, values = value.difference, value.values
    if len(distinct := np.unique(values)) <= _MOST_PIECES and not np.isnan(distinct).any():
        found = [(difference.among(values == each), np.asarray(each)) for each in distinct]
        if len(kept := [(where, each) for where, each in found if where is not None]) == len(found):
            return list(kept)
    if values.dtype.kind != "i" or max(-int(values.min()), int(values.max())) > _LARGEST_TERM // len(values):
        return []
    pieces, begin = list[tuple[Predicate, Value]](), 0
    while begin < len(values) and len(pieces) < _MOST_PIECES:
        steps = np.diff(values[begin:])
        end, slope = begin + 1 + int(np.argmax(np.append(steps != steps[:1], True))), int(steps[0]) if len(steps) else 0
        first = begin + difference.least
        where = difference.between(
            first if begin else -math.inf, end - 1 + difference.least if end < len(values) else math.inf
        )
        offset = int(values[begin]) - slope * first
        pieces.append((where, Linear(difference, slope, offset) if slope else np.asarray(offset)))
        begin = end
    return pieces if begin == len(values) else []
