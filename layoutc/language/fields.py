"""Checks on the values that the pattern constructors are given."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from layoutc.errors import SpecError
from layoutc.language.flex_advice import advice_for_flex
from layoutc.language.nodes import Pattern

_LARGEST = (1 << 63) - 1


def integer(value: object, field: str, least: int = -_LARGEST, most: int = _LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise SpecError(f"expected a whole number, got {reprlib.repr(value)}", field=field)
    number = int(value)
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        # Python refuses to print integers of thousands of digits.
        raise SpecError(f"must be {bound}" + (f", got {number}" if number.bit_length() < 256 else ""), field=field)
    return number


def integers(values: Any, field: str, least: int = -_LARGEST) -> tuple[int, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        fix = f"Write [{reprlib.repr(values)}]." if isinstance(values, Integral) else None
        raise SpecError(f"expected a list of whole numbers, got {reprlib.repr(values)}", field=field, fix=fix)
    return tuple(integer(value, field, least) for value in values)


def boolean(value: object, field: str) -> bool:
    if not isinstance(value, bool):
        raise SpecError(f"expected true or false, got {reprlib.repr(value)}", field=field)
    return value


def choice(value: object, field: str, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        raise SpecError(f"expected {' or '.join(map(repr, options))}, got {reprlib.repr(value)}", field=field)
    return str(value)


def input_name(value: object) -> str:
    if not isinstance(value, str) or not value.isidentifier():
        fix = "Name it here, and pass the tensor to the call, as in inputs={name: tensor}."
        problem = f"expected a name of letters, digits and underscores, got {reprlib.repr(value)}"
        raise SpecError(problem, field="input", fix=fix if hasattr(value, "shape") else None)
    # A spec's scalars are all text, so `input: true` arrives as a name.
    if value.lower() in ("true", "false"):
        raise SpecError(f"expected a name, got {value}", field="input", fix="Name the tensor, as in `input: flags`.")
    return str(value)


def pattern(value: object, field: str) -> Pattern:
    if not isinstance(value, Pattern):
        fix = "Call it, as in lc.causal()." if callable(value) else "Wrap data in lc.matrix(...)."
        raise SpecError(
            f"expected a pattern, got {type(value).__name__}", field=field, fix=advice_for_flex(value) or fix
        )
    return value


def patterns(values: tuple[Any, ...], field: str) -> tuple[Pattern, ...]:
    """Takes f(a, b) and f([a, b]) alike."""
    if len(values) == 1 and isinstance(values[0], Iterable):
        values = tuple(values[0])
    if not values:
        raise SpecError("needs at least one pattern", field=field)
    return tuple(pattern(value, field) for value in values)
