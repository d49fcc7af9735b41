"""A program as named arrays, for one that no text can stand for. Reading them runs nothing and trusts nothing."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np

from layoutc.expression.operations import LOOKUPS, OPERANDS
from layoutc.expression.program import Builder, Program

_DTYPES = ("bool", "int64", "float32", "float64")


def to_arrays(program: Program) -> dict[str, np.ndarray]:
    steps = np.frombuffer(json.dumps(program.steps).encode(), np.uint8)
    return {"steps": steps, **{f"table{nth}": table for nth, table in enumerate(program.tables)}}


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Program:
    """Raises ValueError, TypeError or LookupError for what `to_arrays` cannot have made."""
    builder, numbers = Builder(), list[int]()
    tables = [arrays[f"table{nth}"] for nth in range(len(arrays) - 1)]
    if any(table.dtype.name not in _DTYPES for table in tables):
        raise ValueError(f"a table is none of {', '.join(_DTYPES)}")
    places = list(map(builder.table, tables))
    for operation, operands, value in json.loads(arrays["steps"].tobytes()):
        wanted = tables[value].ndim if operation == "table" else OPERANDS[operation]
        is_number = type(value) is float or (type(value) is int and value.bit_length() < 64)
        has_value = operation == "const" or operation in LOOKUPS
        if (
            len(operands) != wanted
            or (not is_number if has_value else value is not None)
            or (operation == "table" and not wanted)
        ):
            raise ValueError(f"step {len(numbers)} is malformed")
        value = places[value] if operation in LOOKUPS else value
        numbers.append(builder.add(operation, *(numbers[each] for each in operands), value=value))
    return builder.finish(builder.truth(numbers[-1]))
