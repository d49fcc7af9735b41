"""Gathers the factors that a tile's pairs share, so that each pair is multiplied once, or not at all.

A soft cap of c is then tanh(product * (scale / c)), whose last factor the exponential takes, and in whose derivative c
cancels. However it is spelled, it compiles to the same instructions.
"""

from __future__ import annotations

import functools
import math

from layoutc.expression.primitives import Primitives

# Moving any other constant could overflow.
_SMALLEST, _LARGEST = 1e-15, 1e15
_MOST_SUMS_OPENED = 3


def product(steps: Primitives, *operands: int) -> int:
    """Of reals."""
    factors = [factor for each in operands for factor in _factors_of(steps, each)]
    numbers = {nth: value for nth in factors if _is_moderate(value := steps.value_of(nth))}
    number = math.prod(numbers[nth] or 1 for nth in factors if nth in numbers)
    if not _is_moderate(number):
        return functools.reduce(functools.partial(steps.add, "mul"), operands)
    others = [nth for nth in factors if nth not in numbers]
    if not others or not math.isclose(number, 1, rel_tol=1e-14):
        others.insert(0, steps.constant(number, "real"))
    shared, own = ([nth for nth in others if steps[nth].is_per_pair == each] for each in (False, True))
    multiplied = functools.partial(functools.reduce, functools.partial(steps.add, "mul"))
    return multiplied([multiplied(each) for each in (shared, own) if each])


def quotient(steps: Primitives, dividend: int, divisor: int) -> int:
    if _is_moderate(value := steps.value_of(divisor)):
        return product(steps, dividend, steps.constant(1 / (value or 1), "real"))
    if steps[dividend].is_per_pair and not steps[divisor].is_per_pair:
        return product(steps, dividend, steps.add("div", steps.constant(1, "real"), divisor))
    return steps.add("div", dividend, divisor)


def _is_moderate(value: float | None) -> bool:
    return value is not None and _SMALLEST < abs(value) < _LARGEST


def _factors_of(steps: Primitives, nth: int) -> tuple[int, ...]:
    """Itself, unless it is a product with a shared factor."""
    step = steps[nth]
    if step.operation == "neg":
        return steps.constant(-1, "real"), *_factors_of(steps, step.operands[0])
    is_split = step.operation == "mul" and not all(steps[each].is_per_pair for each in step.operands)
    return step.operands if is_split else (nth,)


def in_units(steps: Primitives, score: int, unit: float, added: int | None) -> tuple[int, float]:
    """`score` * `unit` + `added`, as a step and a positive factor that is yet to be applied."""
    terms = _terms_of(steps, score, unit, _MOST_SUMS_OPENED) + ([] if added is None else [added])
    if len(terms) == 1 and steps[terms[0]].operation == "mul":
        first, rest = steps[terms[0]].operands
        # Applied late, a factor rounds differently for the peak, which only moderate scores can afford.
        if _is_moderate(factor := steps.value_of(first)) and factor and factor > 0:  # noqa: SIM102
            if steps[rest].operation in ("score", "tanh"):
                return rest, factor
    # Spelled out so that every kernel rounds alike.
    total, *others = sorted(terms, key=lambda nth: (steps[nth].operation == "mul", steps[nth].is_per_pair))
    for nth in others:
        is_product = steps[nth].operation == "mul" and steps[nth].is_per_pair
        total = steps.add("fma", *steps[nth].operands, total) if is_product else steps.add("add", total, nth)
    return total, 1.0


def _terms_of(steps: Primitives, nth: int, factor: float, depth: int) -> list[int]:
    step = steps[nth]
    # Opening a difference of positions would round each of them.
    if depth and step.operation in ("add", "sub") and "score" in step.varies:
        factors = factor, factor if step.operation == "add" else -factor
        return [
            term for each in zip(step.operands, factors, strict=True) for term in _terms_of(steps, *each, depth - 1)
        ]
    return [product(steps, nth, steps.constant(factor, "real"))]
