"""The few typed operations that a backend needs for a score function, and what is known of each one's result."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from layoutc import limits
from layoutc.expression.operations import COMPARISONS, LOGICAL

# Each is the wider of any two. "real" is the precision of the scores. The floats after it round as torch does.
KINDS = ("bool", "int32", "int64", "real", "float32", "float64")
INTEGERS, FLOATS = KINDS[1:3], KINDS[3:]
Span = tuple[int, int]

POSITIONS: Span = (0, limits.MAX_TOKENS)
_INT32: Span = (-(1 << 31), (1 << 31) - 1)
INT64: Span = (-(1 << 63), (1 << 63) - 1)
_TILES = frozenset({"score", "upstream", "bias"})
# In each operand, once the other is fixed.
_MONOTONIC: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lshift", "rshift")},
    "quotient": operator.floordiv,
    "min": min,
    "max": max,
}


class Primitive(NamedTuple):
    """The operands of arithmetic have one kind. A `const` is given at run time, and a `literal` is compiled in."""

    operation: str
    operands: tuple[int, ...]
    value: int | float | None
    kind: str
    # The variables that it depends on.
    varies: frozenset[str]
    # The least and the most that an integer can be, for real tokens.
    span: Span
    # What it gains if both positions grow by 1. None if that is not constant.
    drift: float | None

    @property
    def is_per_pair(self) -> bool:
        return bool(self.varies & _TILES) or self.varies >= {"i", "j"}


class Primitives(list[Primitive]):
    """Each is made once, and known by its number."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def variable(self, name: str) -> int:
        kind = "real" if name in _TILES else "int32"
        return self._place(Primitive(name, (), None, kind, frozenset({name}), POSITIONS, int(name in ("i", "j"))))

    def constant(self, value: float, kind: str | None = None, operation: str = "const") -> int:
        """An integer unless it has a `kind`."""
        if kind in FLOATS:
            with np.errstate(over="ignore"):
                value = float(np.float32(value) if kind == "float32" else value)
            return self._place(Primitive(operation, (), value, str(kind), frozenset(), INT64, 0))
        span = (int(value), int(value))
        return self._place(Primitive(operation, (), int(value), kind or kind_for(span), frozenset(), span, 0))

    def value_of(self, nth: int) -> float | None:
        return self[nth].value if self[nth].operation in ("const", "literal") else None

    def add(self, operation: str, *operands: int, span: Span | None = None, kind: str | None = None) -> int:
        """Converts the operands to `kind`, or to their widest. `span` is for an integer of which more is known."""
        if operation in LOGICAL:
            return self.new(operation, operands, "bool")
        conditions, numbers = operands[: operation == "if"], operands[operation == "if" :]
        kind = kind or self.widest(numbers, "bool" if operation == "if" else "int32")
        if kind in INTEGERS and operation not in COMPARISONS:
            exact = _span_of(operation, [self[each].span for each in numbers])
            kind = max(kind, kind_for(exact), key=KINDS.index)
            span = span or (exact if INT64[0] <= exact[0] and exact[1] <= INT64[1] else INT64)
        converted = (*conditions, *(self.cast(each, kind) for each in numbers))
        return self.new(operation, converted, "bool" if operation in COMPARISONS else kind, span)

    def widest(self, operands: Sequence[int], least: str) -> str:
        return max([least, *(self[each].kind for each in operands)], key=KINDS.index)

    def cast(self, nth: int, kind: str) -> int:
        step = self[nth]
        if step.kind == kind:
            return nth
        if (value := self.value_of(nth)) is not None and (kind in FLOATS or math.isfinite(value)):
            return self.constant(value, kind, step.operation)
        if kind == "real" and self._is_distance(nth):
            # Converting each side's vector spares a conversion for each pair.
            return self.add(step.operation, *step.operands, kind=kind)
        return self.new("cast", (nth,), kind, INT64 if step.kind in FLOATS else step.span)

    def _is_distance(self, nth: int) -> bool:
        step = self[nth]
        if step.operation == "abs":
            return self._is_distance(step.operands[0])
        sides = [self[each] for each in step.operands]
        return step.operation == "sub" and all(each.span == POSITIONS and not each.is_per_pair for each in sides)

    def new(
        self, operation: str, operands: Sequence[int], kind: str, span: Span | None = None, value: int | None = None
    ) -> int:
        """Converts nothing."""
        varies = frozenset[str]().union(*(self[each].varies for each in operands))
        span = (0, 1) if kind == "bool" else span or INT64
        return self._place(
            Primitive(operation, tuple(operands), value, kind, varies, span, self._drift_of(operation, operands))
        )

    def _drift_of(self, operation: str, operands: Sequence[int]) -> float | None:
        drifts = [drift for each in operands if (drift := self[each].drift) is not None]
        if len(drifts) < len(operands):
            return None
        if not any(drifts):
            return 0
        if operation in ("add", "sub", "neg"):
            return _MONOTONIC[operation](*drifts)
        if operation == "cast" and self[operands[0]].kind in INTEGERS:
            return drifts[0]
        factor = next(filter(None, map(self.value_of, operands)), None)
        return sum(drifts) * factor if operation == "mul" and isinstance(factor, int) else None

    def _place(self, step: Primitive) -> int:
        # By its text, since 0.0 and -0.0 are equal, and NaN is not.
        if (key := repr(step[:4])) not in self._numbers:
            self._numbers[key] = len(self)
            self.append(step)
        return self._numbers[key]

    def needed_for(self, *results: int) -> list[int]:
        """Each after its operands, with all that one result needs before the next one's."""
        found: dict[int, None] = {}
        pending = list(reversed(results))
        while pending:
            missing = next((each for each in self[pending[-1]].operands if each not in found), None)
            if missing is None:
                found[pending.pop()] = None
            else:
                pending.append(missing)
        return list(found)


def kind_for(span: Span) -> str:
    return "int32" if _INT32[0] <= span[0] and span[1] <= _INT32[1] else "int64"


def _span_of(operation: str, spans: list[Span]) -> Span:
    least, most = min(span[0] for span in spans), max(span[1] for span in spans)
    if operation in _MONOTONIC:
        corners = [_MONOTONIC[operation](*corner) for corner in itertools.product(*spans)]
        return min(corners), max(corners)
    if operation == "abs":
        return max(least, -most, 0), max(-least, most)
    if operation == "if":
        return least, most
    assert operation in ("bitand", "bitor", "bitxor"), operation
    bound = 1 << max(most, ~least).bit_length()
    return -bound if least < 0 else 0, bound - 1
