"""Score functions: a soft cap against the option, and a learnt table against FlexAttention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import layoutc as lc
from benchmarks.cases import Case
from benchmarks.findings import default_dtype
from benchmarks.functions.duel import Judge, Side, flex_sides
from benchmarks.harness.reference import Extras, FullReference
from benchmarks.masks import mask_mod
from layoutc.bench.contender import Contender
from layoutc.bench.masks import Index, MaskMod
from layoutc.bench.reference import TOLERANCE, Check, Inputs, dense_head, masked_softmax

# Low enough to bend unit-normal scores, so that the check would notice if it were ignored.
_CAP = 3.0
_DISTANCES = 1024


def soft_cap(case: Case, device: torch.device) -> list[Side]:
    def score_mod(score: Tensor, b: Index, h: Index, i: Tensor, j: Tensor) -> Tensor:
        return _CAP * torch.tanh(score / _CAP)

    inputs = Inputs.random(case.shape, default_dtype(device), device)
    judge = FullReference(inputs, mask_mod(case, device), extras=Extras(score_mod)).check
    return [
        Side(name, partial(Contender, partial(lc.attention, pattern=case.pattern(), **{name: value}), inputs), judge)
        for name, value in (("score_mod", score_mod), ("softcap", _CAP))
    ]


@dataclass(frozen=True, kw_only=True)
class Learning(Contender):
    table: Tensor

    def backward(self, out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, (*self.inputs[:3], self.table), self.inputs.grad_out)


def learnt_table(case: Case, device: torch.device) -> list[Side]:
    inputs, allowed = Inputs.random(case.shape, default_dtype(device), device), mask_mod(case, device)
    table = torch.randn(case.heads, _DISTANCES, device=device, requires_grad=True)
    score_mod, contender = _adding(table), partial(Learning, inputs=inputs, table=table)
    judge = _table_judge(inputs, allowed, table.detach())
    ours = partial(lc.attention, pattern=case.pattern(), score_mod=score_mod)
    return [
        Side("score_mod", partial(contender, ours), judge),
        *flex_sides(allowed, inputs.q, contender, judge, score_mod),
    ]


def _entry(i: Tensor, j: Tensor) -> Tensor:
    # Flex also reads it for the pairs of a partial block that are forbidden.
    return (i - j).clamp(0, _DISTANCES - 1)


def _adding(table: Tensor) -> Callable[..., Tensor]:
    return lambda score, b, h, i, j: score + table[h, _entry(i, j)]


def _table_judge(inputs: Inputs, allowed: MaskMod, table: Tensor) -> Judge:
    reference, heads = FullReference(inputs, allowed, extras=Extras(_adding(table))), [0, len(table) - 1]
    expected = torch.stack([_table_gradient(inputs, allowed, table, head) for head in heads])
    limit = TOLERANCE[inputs.q.dtype]

    def judge(results: Sequence[Tensor]) -> Check:
        check = reference.check(results[:4])
        if len(results) == 1:
            return check
        error = ((results[4][heads] - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        is_right = error <= limit and results[4].isfinite().all()
        failures = [] if is_right else [f"the table's gradient is off by {error:.1e}, over the limit of {limit:.1e}"]
        return Check(check.errors | {"table": error}, check.failures + failures)

    return judge


def _table_gradient(inputs: Inputs, allowed: MaskMod, table: Tensor, head: int) -> Tensor:
    """Of one head's entries, over the whole batch, in float64."""
    entries = table[head].double()
    total = torch.zeros_like(entries)

    def weigh(scores: Tensor, mask: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        def add(gradient: Tensor) -> None:
            total.index_add_(0, index[mask], gradient[mask])

        index = _entry(queries, keys)
        (scores := scores + entries[index]).register_hook(add)
        return masked_softmax(scores, mask)

    for row in range(len(inputs.q)):
        dense_head([tensor[row, head] for tensor in inputs], partial(allowed, row, head), torch.float64, weigh)
    return total
