"""A function of positions as a list of steps. Equal functions of one form have the same steps and the same digest."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.expression.operations import COMPARISONS, DIVISIONS, LOGICAL, LOOKUPS, VARIABLES, apply

# Some second operands give these no value.
_PARTIAL = (*DIVISIONS, "pow")


class Step(NamedTuple):
    """`operands` are earlier steps. `value` is a constant's own, or the number of a table."""

    operation: str
    operands: tuple[int, ...] = ()
    value: int | float | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """The last step is the result. Tables are read-only, of bool, int64, float32 or float64."""

    steps: tuple[Step, ...]
    tables: tuple[np.ndarray, ...] = field(repr=False)
    digest: str = field(repr=False)

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables)

    @cached_property
    def variables(self) -> list[frozenset[str]]:
        """Those that each step depends on."""
        found: list[frozenset[str]] = []
        for operation, operands, _ in self.steps:
            found.append(frozenset({operation} & set(VARIABLES)).union(*(found[each] for each in operands)))
        return found

    @cached_property
    def last_uses(self) -> dict[int, int]:
        return {operand: nth for nth, step in enumerate(self.steps) for operand in step.operands}

    def reads(self, variable: str) -> bool:
        return variable in self.variables[-1]

    @cached_property
    def may_end(self) -> bool:
        """Whether it may have a value for early positions, and none for later ones."""
        return any(
            self.variables[operand] - {"h"}
            for operation, operands, _ in self.steps
            for operand in (operands if operation == "table" else operands[1:] if operation in _PARTIAL else ())
        )

    def table_of(self, step: Step) -> np.ndarray | None:
        return self.tables[int(step.value or 0)] if step.operation in LOOKUPS else None

    def evaluate(self, variables: Mapping[str, Any]) -> Any:
        """Arrays of positions broadcast against each other."""
        values: dict[int, Any] = {}
        for nth, step in enumerate(self.steps):
            if step.operands:
                values[nth] = apply(step.operation, [values[each] for each in step.operands], self.table_of(step))
            else:
                values[nth] = np.asarray(step.value if step.operation == "const" else variables[step.operation])
            for each in set(step.operands):
                if self.last_uses[each] == nth:
                    del values[each]
        return values[len(self.steps) - 1]

    def up_to(self, nth: int) -> Program:
        builder = Builder()
        return builder.finish(builder.include(self)[nth])


class Builder:
    """Each step is made once, and known by its number."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._numbers: dict[str, int] = {}
        self._truths: set[int] = set()
        self._tables: list[tuple[str, np.ndarray]] = []

    def add(self, operation: str, *operands: int, value: int | float | None = None) -> int:
        # By its text, since 1, 1.0 and True are equal.
        if (key := repr(step := Step(operation, operands, value))) not in self._numbers:
            if len(self.steps) == limits.MAX_EXPRESSION_STEPS:
                raise SpecError(f"it has more operations than the limit of {len(self.steps):,}", field="where")
            self._numbers[key] = len(self.steps)
            self.steps.append(step)
            if self._gives_truth(step):
                self._truths.add(self._numbers[key])
        return self._numbers[key]

    def _gives_truth(self, step: Step) -> bool:
        if step.operation == "table":
            return bool(self._tables[int(step.value or 0)][1].dtype == bool)
        if step.operation == "if":
            return self._truths.issuperset(step.operands[1:])
        return step.operation in COMPARISONS or step.operation in LOGICAL

    def is_truth(self, nth: int) -> bool:
        return nth in self._truths

    def constant(self, value: bool | int | float) -> int:
        if isinstance(value, bool):
            return self.add("eq" if value else "ne", self.constant(0), self.constant(0))
        return self.add("const", value=value)

    def truth(self, nth: int) -> int:
        return nth if self.is_truth(nth) else self.add("ne", nth, self.constant(0))

    def table(self, values: np.ndarray) -> int:
        """The number of a copy."""
        kind = values.dtype.kind
        copy = np.array(values, bool if kind == "b" else np.int64 if kind in "iu" else values.dtype, order="C")
        copy.flags.writeable = False
        return self._place(
            hashlib.sha256(repr((copy.dtype.name, copy.shape)).encode() + copy.tobytes()).hexdigest(), copy
        )

    def _place(self, digest: str, table: np.ndarray) -> int:
        if digest not in (digests := [each for each, _ in self._tables]):
            self._tables.append((digest, table))
        return digests.index(digest) if digest in digests else len(digests)

    def include(self, program: Program, variables: Mapping[str, int] | None = None) -> list[int]:
        """Each of its steps' numbers here. `variables` puts steps in place of some."""
        numbers, tables = list[int](), list(map(self.table, program.tables))
        for operation, operands, value in program.steps:
            if variables and operation in variables:
                numbers.append(variables[operation])
            else:
                value = tables[int(value or 0)] if operation in LOOKUPS else value
                numbers.append(self.add(operation, *(numbers[each] for each in operands), value=value))
        return numbers

    def finish(self, result: int) -> Program:
        """With only what `result` needs, in an order that follows from its form alone."""
        kept, pending = Builder(), [result]
        numbers: dict[int, int] = {}
        while pending:
            operation, operands, value = self.steps[pending[-1]]
            if missing := [each for each in operands if each not in numbers]:
                pending.append(missing[0])
                continue
            value = kept._place(*self._tables[int(value or 0)]) if operation in LOOKUPS else value
            numbers[pending.pop()] = kept.add(operation, *(numbers[each] for each in operands), value=value)
        digest = hashlib.sha256(repr((kept.steps, [each for each, _ in kept._tables])).encode()).hexdigest()
        return Program(tuple(kept.steps), tuple(table for _, table in kept._tables), digest)
