"""Finds the reads of a row whose gradients are alike but for their last index, as those of a dot product are.

Triton takes minutes to compile a hundred sums and atomics, and seconds for a loop over them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from layoutc.expression.scoring import Scoring


class Run(NamedTuple):
    """The first read and its gradient. For each further one, their last index grows by 1, and `changing` follow."""

    read: int
    gradient: int
    length: int
    changing: frozenset[int]


def runs_of(scoring: Scoring, gradients: Iterable[tuple[int, int]]) -> list[Run]:
    runs, expected = list[Run](), None
    for read, gradient in gradients:
        entry, form, changing = _form_of(scoring, read, gradient)
        if entry is not None and (entry, form) == expected:
            runs[-1] = runs[-1]._replace(length=runs[-1].length + 1)
        else:
            runs.append(Run(read, gradient, 1, changing))
        expected = None if entry is None else (entry + 1, form)
    return runs


def _form_of(scoring: Scoring, read: int, gradient: int) -> tuple[int | None, Hashable, frozenset[int]]:
    """The last index, if it is a constant within the tensor; all that follows from it; and those steps."""
    steps, (*others, last) = scoring.steps, scoring.steps[read].operands or (read,)
    entry, shape = steps.value_of(last), scoring.tensors[int(steps[read].value or 0)].shape
    if not isinstance(entry, int) or not 0 <= entry < (shape[-1] or 0) or last in steps.needed_for(*others):
        return None, None, frozenset()
    forms: dict[int, Hashable] = {last: "entry"}
    found: list[Hashable] = []
    for nth in steps.needed_for(read, gradient):
        if forms.keys() & (step := steps[nth]).operands:
            found.append((step.operation, step.value, step.kind, *(forms.get(each, each) for each in step.operands)))
            forms[nth] = f"changing {len(found)}"
    return entry, (*found, forms.get(gradient, gradient)), frozenset(forms)
