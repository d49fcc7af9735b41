"""Refuses the text of a `where` that could overflow or divide by zero, at any length and in any head."""

from __future__ import annotations

from collections.abc import Callable

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.expression.program import Program, Step

Range = tuple[int, int]

_LARGEST = (1 << 63) - 1
_POSITIONS = (0, limits.MAX_TOKENS - 1)
_OF_VARIABLES = {"i": _POSITIONS, "j": _POSITIONS, "h": (0, limits.MAX_PATTERN_NODES), "n": (1, limits.MAX_TOKENS)}


def check_ranges(program: Program) -> None:
    ranges: list[Range] = []
    for step in program.steps:
        if step.operation in ("floordiv", "mod"):
            least, most = ranges[step.operands[1]]
            if program.variables[step.operands[1]] & {"i", "j"}:
                raise SpecError("a divisor depends on i or j", field="where", fix="Multiply the other side instead.")
            if least <= 0 <= most:
                raise SpecError("a divisor may be 0", field="where", fix="Keep it positive, as in max(n // 8, 1).")
        ranges.append(_range_of(step, [ranges[each] for each in step.operands]))
        if max(map(abs, ranges[-1])) > _LARGEST:
            problem = f"a value may overflow 64 bits, with positions of up to {limits.MAX_TOKENS:,}"
            raise SpecError(problem, field="where", fix="Take a remainder first.")


def _range_of(step: Step, operands: list[Range]) -> Range:
    match step.operation, operands:
        case "const", _:
            return (int(step.value or 0),) * 2
        case name, []:
            return _OF_VARIABLES[name]
        case "neg", [(least, most)]:
            return -most, -least
        case "abs", [(least, most)]:
            return max(least, -most, 0), max(-least, most)
        case "mod", [_, (least, most)]:
            return (0, most - 1) if least > 0 else (least + 1, 0)
        case "if", [_, one, other]:
            return min(one[0], other[0]), max(one[1], other[1])
        case name, [left, right] if name in _MONOTONIC:
            corners = [_MONOTONIC[name](x, y) for x in left for y in right]
            return min(corners), max(corners)
    return 0, 1


# In each operand, once the other is fixed.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "sub": int.__sub__,
    "mul": int.__mul__,
    "floordiv": int.__floordiv__,
    "min": min,
    "max": max,
}
