"""A case's mask as a FlexAttention user would write it, imported, against the case's own spec."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

import layoutc as lc
from benchmarks.cases import Case
from benchmarks.findings import default_dtype
from benchmarks.functions.duel import Side
from benchmarks.masks import mask_mod
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Inputs, Reference


def imported(case: Case, device: torch.device) -> list[Side]:
    inputs, allowed = Inputs.random(case.shape, default_dtype(device), device), mask_mod(case, device)
    judge = Reference(inputs, allowed).check

    def under(make_pattern: Callable[[], lc.Pattern]) -> Callable[[], Contender]:
        return lambda: Contender(partial(lc.attention, pattern=make_pattern()), inputs)

    return [
        Side("from_mask_mod", under(partial(lc.from_mask_mod, allowed)), judge),
        Side("spec", under(case.pattern), judge),
    ]
