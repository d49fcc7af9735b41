"""Lowers all that a call does to its scores, but for bias and dropout, to the primitives that every backend runs."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layoutc.expression import factors
from layoutc.expression.arithmetic import COMPOUND, compound
from layoutc.expression.operations import COMPARISONS, DIVISIONS, LOGICAL
from layoutc.expression.primitives import FLOATS, INT64, POSITIONS, Primitives, kind_for
from layoutc.expression.program import Step
from layoutc.expression.score_function import Captured, Origins, ScoreFunction, alibi, soft_cap

_VARIABLES = ("score", "upstream", "b", "h", "i", "j")
_WITH_JUMPS = (*COMPARISONS, *DIVISIONS, "int64", "floor", "ceil", "round", "trunc", "sign")
_MAY_BE_UNDEFINED = ("read", "div", "sqrt", "exp", "exp2", "log", "log2", "pow")
_MOST_LIGHT_STEPS = 10


class Request(NamedTuple):
    """The variable `score` is yet to be multiplied by `scale`, and the result is wanted times `unit`."""

    score_mod: str | None
    softcap: float | None
    # The batch rows that have slopes of their own: 0 without ALiBi, 1 or more.
    slope_rows: int
    origins: Origins = None
    scale: float = 1.0
    unit: float = 1.0
    # The variable `bias` is added to the result, in its units.
    adds_bias: bool = False


@dataclass(frozen=True, eq=False)
class Scoring:
    """`score` is yet to be multiplied by `factor`. `d_score` is the gradient of the scaled product."""

    steps: Primitives
    score: int
    factor: float
    d_score: int
    # Each read of a learnt tensor, with its gradient.
    gradients: tuple[tuple[int, int], ...]
    # The captured ones, then any slopes, then any origins.
    tensors: tuple[Captured, ...]
    origins: Origins

    @functools.cached_property
    def is_light(self) -> bool:
        """It reads nothing for a token, and keeps few values for a pair, as a cap and ALiBi do."""
        used = [self.steps[nth] for nth in self.steps.needed_for(self.score)]
        reads = any(step.operation == "read" and step.varies - {"b", "h"} for step in used)
        return not reads and sum(step.is_per_pair for step in used) <= _MOST_LIGHT_STEPS

    @property
    def only_adds(self) -> bool:
        return self.steps[self.d_score].operation == "upstream"


@functools.lru_cache(maxsize=1024)
def scoring_for(request: Request) -> Scoring:
    parts = [] if request.softcap is None else [soft_cap(request.softcap)]
    parts += [] if request.score_mod is None else [ScoreFunction.from_text(request.score_mod)]
    parts += [alibi(request.slope_rows > 1)] if request.slope_rows else []
    function = functools.reduce(ScoreFunction.then, parts)
    scoring = _Lowering(function, request._replace(origins=None)).finish()
    results = scoring.score, scoring.d_score, *(each for pair in scoring.gradients for each in pair)
    # A function of the distance alone is the same from any origin.
    if request.origins is None or all(scoring.steps[each].drift == 0 for each in results):
        return scoring
    return _Lowering(function.counted_from(request.origins), request).finish()


class _Lowering:
    def __init__(self, function: ScoreFunction, request: Request) -> None:
        self._function, self._request, self._steps = function, request, Primitives()

    def finish(self) -> Scoring:
        steps, request, numbers = self._steps, self._request, list[int]()
        *listed, results = self._function.steps
        exact = _before_jumps(listed)
        for nth, step in enumerate(listed):
            numbers.append(self._lowered(step, [numbers[each] for each in step.operands], nth in exact))
        score, d_score, *learnt = (numbers[each] for each in results.operands)
        bias = steps.variable("bias") if request.adds_bias else None
        score, factor = factors.in_units(steps, steps.cast(score, "real"), request.unit, bias)
        gradients = tuple(zip(learnt[::2], map(self._zero_where_unweighted, learnt[1::2]), strict=True))
        d_score = self._zero_where_unweighted(d_score)
        return Scoring(steps, score, factor, d_score, gradients, self._function.tensors, request.origins)

    def _lowered(self, step: Step, operands: list[int], is_exact: bool) -> int:
        steps, operation = self._steps, step.operation
        if operation == "score":
            return factors.product(steps, steps.variable(operation), steps.constant(self._request.scale, "real"))
        if operation in _VARIABLES:
            return steps.variable(operation)
        if operation == "const":
            assert step.value is not None
            return steps.constant(step.value, "float64" if isinstance(step.value, float) else None)
        if operation == "read":
            return self._read(int(step.value or 0), operands, is_exact)
        if operation == "position":
            return steps.new("sub", operands, "int32", POSITIONS)
        if operation in ("int64", "float32", "float64"):
            return steps.cast(operands[0], operation if is_exact or operation == "int64" else "real")
        if operation in LOGICAL:
            return steps.add(operation, *operands)
        kind = steps.widest(operands[operation == "if" :], "bool" if operation == "if" else "int32")
        kind = "real" if kind in FLOATS and not is_exact else kind
        if operation in COMPOUND:
            return compound(steps, operation, *(steps.cast(each, kind) for each in operands))
        if kind == "real" and operation in ("mul", "div"):
            gathered = factors.product if operation == "mul" else factors.quotient
            return gathered(steps, *(steps.cast(each, kind) for each in operands))
        return steps.add(operation, *operands, kind=kind)

    def _read(self, slot: int, indices: list[int], is_exact: bool) -> int:
        steps, dtype, span = self._steps, self._function.tensors[slot].dtype, INT64
        if "float" in dtype:
            kind = "real" if not is_exact else "float64" if dtype == "float64" else "float32"
        else:
            span = (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
            kind = kind_for(span)
        whole = [steps.cast(each, steps.widest([each], "int32")) for each in indices]
        return steps.new("read", whole, kind, span, slot)

    def _zero_where_unweighted(self, gradient: int) -> int:
        """A function need have no derivative at a pair that is forbidden."""
        steps, gradient = self._steps, self._steps.cast(gradient, "real")
        used = (steps[nth] for nth in steps.needed_for(gradient))
        if not any(step.operation in _MAY_BE_UNDEFINED and step.varies - {"b", "h"} for step in used):
            return gradient
        zero = steps.constant(0, "real")
        return steps.add("if", steps.add("ne", steps.variable("upstream"), zero), gradient, zero)


def _before_jumps(steps: list[Step]) -> set[int]:
    """These keep torch's dtypes and order, as where a logarithm picks a bucket: a last bit could pick another."""
    on_scores, found = set[int](), set[int]()
    for nth, step in enumerate(steps):
        if step.operation in ("score", "upstream") or on_scores.intersection(step.operands):
            on_scores.add(nth)
    for nth, step in reversed(list(enumerate(steps))):
        if nth not in on_scores and (nth in found or step.operation in _WITH_JUMPS):
            found.update((nth, *step.operands))
    return found
