"""ATen's operations on single numbers, as the steps of a program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from layoutc.expression.operations import COMPARISONS, FLOAT_FUNCTIONS
from layoutc.expression.program import Builder

_SAME = (*COMPARISONS, *FLOAT_FUNCTIONS, "mul", "neg", "abs", "sign", "fmod", "pow", "min", "max")
_RENAMED = {
    **{name: name for name in _SAME},
    **dict.fromkeys(("minimum", "clamp_max"), "min"),
    **dict.fromkeys(("maximum", "clamp_min"), "max"),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__", "__ilshift__"), "lshift"),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__", "__irshift__"), "rshift"),
    **{f"bitwise_{name}": f"bit{name}" for name in ("and", "or", "xor")},
    "sgn": "sign",
    "remainder": "mod",
    "floor_divide": "floordiv",
}
_ON_TRUTHS = {"add": "or", "mul": "and", "min": "and", "max": "or", "bitand": "and", "bitor": "or", "bitxor": "ne"}
_LOGICAL = {"logical_and": "and", "logical_or": "or", "logical_xor": "ne", "logical_not": "not"}
_ROUNDINGS = {None: "div", "floor": "floordiv", "trunc": "truncdiv"}
_ROUNDING_FUNCTIONS = ("floor", "ceil", "round", "trunc")


class Arithmetic:
    """In one dtype. Half precision is worked in float32, as compiled FlexAttention does."""

    def __init__(self, builder: Builder, dtype: torch.dtype) -> None:
        self._builder, self._dtype = builder, dtype

    def converted(self, step: int, dtype: torch.dtype | None = None) -> int:
        """From `dtype`, if that is known."""
        if self._dtype == torch.bool:
            return self._builder.truth(step)
        if self._dtype.is_floating_point:
            return self._builder.add("float64" if self._dtype == torch.float64 else "float32", step)
        return self._wrapped(self._builder.add("int64", step) if dtype and dtype.is_floating_point else step)

    def _wrapped(self, step: int) -> int:
        """Positions are int32 in compiled Flex and int64 in eager, so no function can count on those wrapping."""
        if self._dtype == torch.bool or self._dtype.is_floating_point or self._dtype.itemsize > 2:
            return step
        add, constant, info = self._builder.add, self._builder.constant, torch.iinfo(self._dtype)
        return add(
            "add", add("mod", add("sub", step, constant(info.min)), constant(1 << info.bits)), constant(info.min)
        )

    def step(self, operation: str, *operands: int) -> int:
        if self._dtype.is_floating_point:
            operands = tuple(map(self.converted, operands))
        elif operation in _ROUNDING_FUNCTIONS:
            return operands[0]
        elif self._dtype == torch.bool and operation in _ON_TRUTHS:
            return self._builder.add(_ON_TRUTHS[operation], *map(self._builder.truth, operands))
        found = self._builder.add(operation, *operands)
        return found if operation in COMPARISONS else self._wrapped(found)

    def rule(self, name: str, keywords: dict[str, Any]) -> Callable[..., int] | None:
        """What makes the step of an ATen operation from those of its positional arguments. Some may be None."""
        builder, step, alpha = self._builder, self.step, keywords.get("alpha", 1)

        def scaled(operand: int, factor: int | None) -> int:
            factor = builder.constant(alpha) if factor is None and alpha != 1 else factor
            return operand if factor is None else step("mul", operand, factor)

        def clamped(operand: int, least: int | None = None, most: int | None = None) -> int:
            operand = operand if least is None else step("max", operand, least)
            return operand if most is None else step("min", operand, most)

        def chosen(condition: int, first: int, second: int) -> int:
            return builder.add("if", builder.truth(condition), self.converted(first), self.converted(second))

        if name in _RENAMED and not keywords:
            return lambda *operands: step(_RENAMED[name], *operands)
        if name in _LOGICAL:
            return lambda *operands: builder.add(_LOGICAL[name], *map(builder.truth, operands))
        rules: dict[str, Callable[..., int]] = {
            "add": lambda x, y, factor=None: step("add", x, scaled(y, factor)),
            "sub": lambda x, y, factor=None: step("sub", x, scaled(y, factor)),
            "rsub": lambda x, y, factor=None: step("sub", y, scaled(x, factor)),
            "div": lambda x, y: step(_ROUNDINGS[keywords.get("rounding_mode")], x, y),
            "reciprocal": lambda x: step("div", builder.constant(1), x),
            "bitwise_not": lambda x: (
                builder.add("not", x) if self._dtype == torch.bool else step("sub", builder.constant(-1), x)
            ),
            "clamp": clamped,
            "where": chosen,
            "masked_fill": lambda x, mask, value: chosen(mask, value, x),
        }
        return rules.get(name)
