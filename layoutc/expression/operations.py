"""What each step of a program does, on NumPy arrays of bool, int64, float32 or float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# The query's and the key's position, the head, the number of keys, and the query's place among the call's own.
VARIABLES = ("i", "j", "h", "n", "row")
COMPARISONS: dict[str, Any] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
LOGICAL: dict[str, Any] = {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}
DIVISIONS = ("floordiv", "mod", "truncdiv", "fmod")
FLOAT_FUNCTIONS = (
    "floor",
    "ceil",
    "round",
    "trunc",
    "sqrt",
    "exp",
    "exp2",
    "log",
    "log2",
    "log10",
    "sin",
    "cos",
    "tanh",
)
# These read the table that is their step's value.
LOOKUPS = ("table", "search_left", "search_right")

_UNARY: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    **{name: getattr(np, name) for name in FLOAT_FUNCTIONS},
    **{name: (lambda x, name=name: x.astype(name)) for name in ("int64", "float32", "float64")},
}
_BINARY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "truncdiv": lambda x, y: (x - np.fmod(x, y)) // y,
    "fmod": np.fmod,
    "div": np.true_divide,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
# How many operands each takes. A table takes one for each of its axes.
OPERANDS = {
    **dict.fromkeys((*VARIABLES, "const"), 0),
    **dict.fromkeys((*_UNARY, "not", "search_left", "search_right"), 1),
    **dict.fromkeys((*_BINARY, *COMPARISONS, "and", "or"), 2),
    "if": 3,
}


class Undefined(ValueError):
    """A step has no value for some of its operands."""


def apply(operation: str, operands: Sequence[Any], table: np.ndarray | None = None) -> Any:
    """Integers wrap, as torch's do, and booleans count as 0 and 1 in arithmetic."""
    if operation == "if":
        return np.where(*operands)
    if function := COMPARISONS.get(operation) or LOGICAL.get(operation):
        return function(*operands)
    numbers = [each.astype(np.int64) if each.dtype == bool else each for each in operands]
    if operation in DIVISIONS and numbers[1].dtype.kind == "i" and not numbers[1].all():
        raise Undefined("it divides by zero")
    try:
        with np.errstate(all="ignore"):
            if table is not None:
                return _look_up(operation, table, numbers)
            return (_UNARY.get(operation) or _BINARY[operation])(*numbers)
    except IndexError as error:
        raise Undefined(f"a captured tensor is too small: {error}") from None
    except (TypeError, ValueError) as error:
        raise Undefined(f"its `{operation}` fails: {error}") from None


def _look_up(operation: str, table: np.ndarray, indices: Sequence[np.ndarray]) -> Any:
    if operation == "table":
        return table[tuple(indices)]
    return np.searchsorted(table, indices[0], "left" if operation == "search_left" else "right")
