"""How many heads stand for a pattern when the user names no number."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layoutc.compiler.expressions.features import period_of
from layoutc.expression.operations import Undefined
from layoutc.expression.program import Program
from layoutc.language import nodes
from layoutc.language.binding import named_inputs

# Each distinct head is planned apart, and few models have more.
MOST_HEADS = 128


@dataclass(frozen=True)
class HeadCycle:
    """One whole cycle of a pattern's heads, or its start if it is too long. Random draws are no part of the cycle."""

    heads: int
    is_whole: bool = True
    draws_by_head: bool = False
    # A matrix or an input with several heads compiles for no other number.
    repeats: bool = True

    @classmethod
    def of(cls, pattern: nodes.Pattern, layer: int | None, inputs: object = None) -> HeadCycle:
        """Of one layer, or with None of all."""
        period, draws_by_head, heads_of_inputs, given = 1, False, 1, named_inputs(inputs)
        for node in _nodes(pattern, layer):
            match node:
                case nodes.Matrix(data) if len(data.heads) > 1:
                    return cls(len(data.heads), repeats=False)
                case nodes.Input(name) if getattr(given.get(name), "ndim", 0) > 2:
                    heads_of_inputs = max(heads_of_inputs, given[name].shape[1])
                case nodes.Where(program) if listed := _heads_in_tables(program):
                    return cls(listed, repeats=False)
                case nodes.Where(program):
                    period = math.lcm(period, _period_in_heads(program))
                case nodes.Heads(parts):
                    period = math.lcm(period, len(parts))
                case nodes.Selected(positions=nodes.Every() as chosen):
                    period = math.lcm(period, chosen.every // math.gcd(chosen.every, chosen.shift_per_head))
                case nodes.Random(per_head=True):
                    draws_by_head = True
            period = min(period, MOST_HEADS + 1)
        if heads_of_inputs > 1:
            return cls(heads_of_inputs, repeats=False)
        return cls(min(period, MOST_HEADS), period <= MOST_HEADS, draws_by_head)

    def rounded_up(self, heads: int) -> int:
        """`heads` in whole cycles, as far as the pattern allows."""
        return -(-heads // self.heads) * self.heads if self.repeats else self.heads

    def describe(self) -> str | None:
        """None if the pattern is the same in every head."""
        if not self.is_whole:
            return f"the first {self.heads} heads alone, since the pattern's heads repeat only after more than that"
        if self.heads > 1:
            return f"{self.heads} heads, one whole cycle of the pattern's"
        return "head 0 alone, from which the others differ only in their random draws" if self.draws_by_head else None


def _heads_in_tables(program: Program) -> int | None:
    """The shortest axis that the head indexes."""
    sizes = (
        table.shape[axis]
        for step in program.steps
        if step.operation == "table" and (table := program.table_of(step)) is not None
        for axis, operand in enumerate(step.operands)
        if program.steps[operand].operation == "h"
    )
    return min(sizes, default=None)


def _period_in_heads(program: Program) -> int:
    """That of the values which follow from the head alone, and then meet a position."""
    used = (step.operands for step, read in zip(program.steps, program.variables, strict=True) if read != {"h"})
    period, heads = 1, np.arange(2 * MOST_HEADS)
    for nth in {len(program.steps) - 1, *itertools.chain(*used)}:
        if program.variables[nth] == {"h"}:
            try:
                period = math.lcm(period, period_of(program.up_to(nth).evaluate({"h": heads})) or len(heads))
            except Undefined:
                return len(heads)
    return period


def _nodes(node: nodes.Pattern, layer: int | None) -> Iterator[nodes.Pattern]:
    yield node
    children = node._children()
    if isinstance(node, nodes.Layers) and layer is not None:
        children = (children[layer % len(children)],)
    for child in children:
        yield from _nodes(child, layer)
