"""Recognises features in vectors, each of which holds a value for every position of one side.

They are judged by their values alone, so it does not matter how a function spells its divisions and remainders.
"""

from __future__ import annotations

import numpy as np

from layoutc.compiler.predicate import ALWAYS, NEVER, UNBOUNDED, Chosen, Feature, Lookup, Predicate, Side, negate
from layoutc.compiler.table import TILE


def grain_of(values: np.ndarray) -> int:
    """The largest size of blocks within which they are constant. 0 if they all are equal."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return 1 if len(changes) and changes[0] == 1 else int(np.gcd.reduce(changes))


def period_of(values: np.ndarray) -> int | None:
    """The shortest that comes at least twice."""
    data, size = values.tobytes(), values.itemsize
    shift = data.find(data[: -(-len(values) // 2) * size], size)
    return shift // size if shift > 0 and not shift % size and data[shift:] == data[:-shift] else None


def runs_of(flags: np.ndarray) -> np.ndarray:
    """[runs, 2]: where each stretch of true ones begins and ends."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def feature_of(values: np.ndarray, block: int, label: str) -> Feature:
    """For values from 0 to below UNBOUNDED, one for each `block` of positions."""
    grain = grain_of(values) or len(values)
    values, divisor = values[::grain], min(block * grain, UNBOUNDED)
    if values[0] == 0:
        steps, modulus = np.arange(len(values)), int(values.max()) + 1
        if np.array_equal(values, steps % modulus):
            return Feature(divisor, None if modulus == len(values) else modulus)
    period = period_of(values)
    return Feature(divisor, period, Lookup.of(values[:period]), label)


def chosen(side: Side, flags: np.ndarray, block: int) -> Predicate:
    if not (grain := grain_of(flags)):
        return ALWAYS if flags[0] else NEVER
    flags, divisor = flags[::grain], min(block * grain, UNBOUNDED)
    period = period_of(flags)
    for is_negated, wanted in enumerate((flags[:period], ~flags[:period])):
        if len(runs := runs_of(wanted)) == 1:
            # A range reads best in positions, but one of whole tiles compiles quicker in blocks.
            unit = grain if period is None and divisor % TILE else 1
            begin, end = (int(edge) * unit for edge in runs[0])
            last = UNBOUNDED if period is None and runs[0, 1] == len(flags) else min(end - 1, UNBOUNDED)
            atom = Chosen(side, Feature(max(divisor // unit, 1), period), begin, last)
            return negate(atom) if is_negated else atom
    return Chosen(side, Feature(divisor, period, Lookup.of(flags[:period])), 1, 1)
