"""Binds a program to lengths and a head, which leaves a predicate."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from layoutc.compiler.expressions.differences import Vector
from layoutc.compiler.expressions.evaluated import Evaluated, entries_of
from layoutc.compiler.expressions.features import grain_of
from layoutc.compiler.expressions.values import Inseparable, OneSided, StepOnPairs, Truth, Value, predicate_of
from layoutc.compiler.predicate import UNBOUNDED, And, Band, Entries, Feature, Or, Predicate, conjoin, disjoin
from layoutc.expression.operations import Undefined
from layoutc.expression.program import Builder, Program
from layoutc.expression.writing import LOOSER_THAN_PRODUCTS, written_steps

# The error for a program that has no value for some pair. Pairs that are evaluated raise it only when they are tiled.
Misfit = Callable[[Undefined], Exception]

_MOST_PARTS_OF_A_LABEL = 16
# So many blocks or stored pairs take about a second to list, after which the planner can cluster them.
_MOST_LISTED = 1 << 24
_CELLS_SAMPLED = 5


@dataclass(frozen=True)
class Binding:
    """Queries and keys are counted in blocks of `block` tokens."""

    queries: range
    keys: int
    head: int
    block: int

    def variables(self, queries: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
        numbers = {"i": queries, "j": keys, "h": self.head, "n": self.keys, "row": queries - self.queries.start}
        return {name: np.asarray(value, np.int64) for name, value in numbers.items()}


def lower_program(program: Program, binding: Binding, misfit: Misfit) -> Predicate:
    # Features are recognised from position 0 on, where a program for later queries need not be defined.
    queries = np.arange(binding.queries.stop)
    for first in dict.fromkeys((0, binding.queries.start)):
        try:
            predicate = _separated(program, binding, np.maximum(queries, first), misfit)
            return _with_grid_axes(predicate, np.arange(binding.keys) * binding.block)
        except Undefined as error:
            refusal = misfit(error)
    raise refusal


def _separated(program: Program, binding: Binding, queries: np.ndarray, misfit: Misfit) -> Predicate:
    variables, builder = binding.variables(queries, np.arange(binding.keys)), Builder()
    is_truth = list(map(builder.is_truth, builder.include(program)))
    position = Feature(binding.block).written("@")
    labels = written_steps(
        program, _MOST_PARTS_OF_A_LABEL, dict.fromkeys("ij", position if binding.block == 1 else f"({position})")
    )
    # A step that has no entry is inseparable. The grain of a value is the size of the blocks that it is constant in.
    values, grains = dict[int, Value](), dict[int, int]()

    def grain_at(nth: int) -> int:
        if isinstance(value := values.get(nth), OneSided):
            return grain_of(value.vector.values)
        return grains.get(nth, 0)

    for nth, step in enumerate(program.steps):
        label = labels[nth] or ""
        label = f"({label})" if label and step.operation in LOOSER_THAN_PRODUCTS else label
        if not step.operands:
            array = np.asarray(step.value if step.operation == "const" else variables[step.operation])
            is_constant = not array.ndim or array[0] == array[-1]
            side = "key" if step.operation == "j" else "query"
            values[nth] = np.asarray(array.flat[0]) if is_constant else OneSided(side, Vector(array, label))  # type: ignore[arg-type]
            continue
        try:
            if not all(each in values for each in step.operands):
                raise Inseparable
            on_pairs = StepOnPairs(step.operation, program.table_of(step), binding.block, label)
            value = on_pairs([values[each] for each in step.operands])
            if is_truth[nth] and not isinstance(value, OneSided | np.ndarray | Truth):
                raise Inseparable
            values[nth] = value
        except Inseparable:
            pass
        if not isinstance(values.get(nth), OneSided | np.ndarray):
            grains[nth] = math.gcd(*map(grain_at, step.operands))
        if nth not in values and is_truth[nth]:
            values[nth] = Truth(_pair_by_pair(program.up_to(nth), binding, grains[nth] or 1, misfit))
        for each in step.operands:
            if program.last_uses[each] == nth:
                values.pop(each, None)
    return predicate_of(values[len(program.steps) - 1], binding.block)


def _pair_by_pair(program: Program, binding: Binding, grain: int, misfit: Misfit) -> Entries:
    binding = binding if program.reads("h") else replace(binding, head=0)
    rows = range(binding.queries.start // grain, (binding.queries.stop - 1) // grain + 1)
    columns, block = -(-binding.keys // grain), min(binding.block * grain, UNBOUNDED)

    def holds(row: np.ndarray, column: np.ndarray) -> np.ndarray:
        queries = np.maximum(row * grain, binding.queries.start)
        try:
            allowed = program.evaluate(binding.variables(queries, column * grain))
        except Undefined as error:
            raise misfit(error) from None
        return np.broadcast_to(allowed, np.broadcast_shapes(row.shape, column.shape))

    def make() -> sparse.csr_array:
        return entries_of(holds, rows, columns)

    name = f"{program.digest} {binding} in {grain}"
    if (grain > 1 or program.tables) and len(rows) * columns <= _MOST_LISTED:
        matrix = make()
        return Entries(name, block, rows.start, False, lambda: matrix)
    words = written_steps(program, 4 * _MOST_PARTS_OF_A_LABEL)[-1] or "f(i, j)"
    return Evaluated(name, block, rows.start, False, make, holds=holds, words=words)


def _with_grid_axes(predicate: Predicate, keys: np.ndarray) -> Predicate:
    """Two or more narrow bands on coordinates of their own are a box on a grid."""
    if not isinstance(predicate, And | Or):
        return predicate
    parts = [_with_grid_axes(part, keys) for part in predicate.parts]
    if isinstance(predicate, Or):
        return disjoin(parts)
    bands = [part for part in parts if isinstance(part, Band) and part.key != Feature()]
    axes = [band for band in bands if -UNBOUNDED < band.low < band.high < UNBOUNDED]
    if len(axes) < 2:
        return conjoin(parts)
    coordinates = np.stack([band.key(keys) for band in axes])
    # Equal residues are sorted by first, so only the tokens that share those count towards a cell.
    labels = np.stack([*coordinates, *(band.key(keys) for band in bands if band.low == band.high)])
    sampled = np.linspace(0, len(keys), _CELLS_SAMPLED + 2).astype(np.int64)[1:-1]
    cell = int(np.median([(labels == labels[:, [key]]).all(0).sum() for key in sampled])) * int(
        keys[-1] // max(len(keys) - 1, 1)
    )
    marked = {
        band: replace(band, grid_length=int(values.max()) + 1, grid_step=1 if nth else max(cell, 1))
        for nth, (band, values) in enumerate(zip(axes, coordinates, strict=True))
    }
    return conjoin(marked.get(part, part) if isinstance(part, Band) else part for part in parts)
