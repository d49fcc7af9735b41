"""Division, rounding and powers in primitives, so that every backend gives torch's results for negative numbers too."""

from __future__ import annotations

import math

from layoutc.expression.primitives import INTEGERS, Primitives

COMPOUND = ("floordiv", "mod", "truncdiv", "fmod", "lshift", "rshift", "trunc", "round", "sign", "log10", "pow")
_MOST_MULTIPLIED_EXPONENT = 16
# Any larger power of 2 overflows.
_EXPONENT_BITS = 6


def compound(steps: Primitives, operation: str, *operands: int) -> int:
    """The operands have one kind."""
    add, x, y = steps.add, operands[0], operands[-1]
    zero, one = steps.constant(0, operation="literal"), steps.constant(1, operation="literal")
    is_whole = steps[x].kind in INTEGERS
    match operation:
        case "floordiv":
            return _floor_quotient(steps, x, y) if is_whole else add("floor", add("div", x, y))
        case "truncdiv" if is_whole:
            quotient = _floor_quotient(steps, add("abs", x), add("abs", y))
            return add("if", add("ne", add("lt", x, zero), add("lt", y, zero)), add("neg", quotient), quotient)
        case "truncdiv":
            return compound(steps, "trunc", add("div", x, y))
        case "mod" | "fmod":
            quotient = compound(steps, "floordiv" if operation == "mod" else "truncdiv", x, y)
            least, most = steps[y].span
            span = (0, most - 1) if is_whole and least > 0 and operation == "mod" else None
            return add("sub", x, add("mul", quotient, _compiled_in(steps, y)), span=span)
        case "lshift" | "rshift":
            bits = _within(steps, y, 0, 63)
            return add(operation, x, bits, kind="int64" if steps[bits].span[1] > 31 else None)
        case "trunc":
            return add("if", add("lt", x, zero), add("ceil", x), add("floor", x))
        case "round":
            below, half = add("floor", x), steps.constant(0.5, steps[x].kind)
            rest, halved = add("sub", x, below), add("mul", below, half)
            breaks_tie = add("and", add("eq", rest, half), add("ne", halved, add("floor", halved)))
            return add("if", add("or", add("gt", rest, half), breaks_tie), add("add", below, one), below)
        case "sign":
            return steps.cast(add("sub", add("gt", x, zero), add("lt", x, zero)), steps[x].kind)
        case "log10":
            return add("div", add("log", x), steps.constant(math.log(10), steps[x].kind))
    return _power(steps, x, y)


def _compiled_in(steps: Primitives, nth: int) -> int:
    """A compiler turns a division by an integer that it knows into a product or a shift."""
    value = steps.value_of(nth)
    return steps.constant(value, steps[nth].kind, "literal") if isinstance(value, int) else nth


def _within(steps: Primitives, nth: int, least: int, most: int | None = None) -> int:
    """Whatever its span says, which does not hold for the tokens that fill a tile."""
    if (value := steps.value_of(nth)) is not None:
        return steps.constant(max(value if most is None else min(value, most), least), operation="literal")
    nth = steps.add("max", nth, steps.constant(least, operation="literal"))
    return nth if most is None else steps.add("min", nth, steps.constant(most, operation="literal"))


def _floor_quotient(steps: Primitives, x: int, y: int) -> int:
    """Triton's own is right only where neither is negative. A divisor of 0 counts as 1."""
    add, zero = steps.add, steps.constant(0, operation="literal")
    if steps[y].span[0] < 0:
        x, y = add("if", add("lt", y, zero), add("neg", x), x), add("abs", y)
    divisor = _within(steps, y, 1)
    if steps[x].span[0] >= 0:
        return add("quotient", x, divisor)
    # For a negative x, it is the complement of its complement's quotient.
    flip = add("neg", add("lt", x, zero))
    complement = add("bitxor", x, flip, span=(0, max(steps[x].span[1], ~steps[x].span[0])))
    return add("bitxor", add("quotient", complement, divisor), flip)


def _power(steps: Primitives, base: int, exponent: int) -> int:
    add, kind, value = steps.add, steps[base].kind, steps.value_of(exponent)
    result = one = steps.constant(1, kind)
    if value is not None and abs(value) <= _MOST_MULTIPLIED_EXPONENT and value == int(value):
        for nth in range(abs(int(value))):
            result = add("mul", result, base) if nth else base
        if value >= 0 or kind not in INTEGERS:
            return result if value >= 0 else add("div", one, result)
    if kind not in INTEGERS:
        if value in (0.5, -0.5):
            return add("sqrt", base) if value > 0 else add("div", one, add("sqrt", base))
        return add("pow", base, exponent)
    result, square, zero = one, base, steps.constant(0, operation="literal")
    for bit in range(_EXPONENT_BITS):
        is_set = add("ne", add("bitand", exponent, steps.constant(1 << bit, operation="literal")), zero)
        result, square = add("mul", result, add("if", is_set, square, one)), add("mul", square, square)
    return add("if", add("and", add("lt", exponent, zero), add("ne", add("abs", base), one)), zero, result)
