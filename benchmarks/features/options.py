"""Forward + backward with one option of `lc.attention`, against the same call without it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import layoutc as lc
from benchmarks.cases import Case
from benchmarks.findings import Findings, default_dtype, host_mark
from benchmarks.harness.reference import Extras, FullReference
from benchmarks.masks import mask_mod
from layoutc.bench.contender import Contender
from layoutc.bench.masks import MaskMod, token_mask
from layoutc.bench.reference import Inputs, sampled_heads
from layoutc.bench.timing import time_interleaved

DROPOUT_P = 0.1
DROPOUT = f"dropout {DROPOUT_P}"
# Low enough to bend unit-normal scores, so that the check would notice if it were ignored.
_SOFTCAP = 3.0
_SEED = 0


@dataclass(frozen=True)
class Feature:
    """The keywords for `lc.attention`, and what they mean to the reference."""

    keywords: dict[str, Any]
    allowed: MaskMod
    extras: Extras = field(default_factory=Extras)


def _alibi(case: Case, inputs: Inputs, allowed: MaskMod) -> Feature:
    slopes = 2 ** (-8 / case.heads * torch.arange(1, case.heads + 1, device=inputs.q.device))
    return Feature({"alibi_slopes": slopes}, allowed, Extras(lambda x, b, h, i, j: x - slopes[h] * (i - j).abs()))


def _softcap(case: Case, inputs: Inputs, allowed: MaskMod) -> Feature:
    return Feature({"softcap": _SOFTCAP}, allowed, Extras(lambda x, *_: _SOFTCAP * (x / _SOFTCAP).tanh()))


def _padding(case: Case, inputs: Inputs, allowed: MaskMod) -> Feature:
    # Scattered, so that no tile could be skipped.
    ignored = torch.rand(case.batch, case.tokens, device=inputs.q.device) < 0.1
    return Feature({"key_padding_mask": ignored}, lambda b, h, i, j: allowed(b, h, i, j) & ~ignored[b][j])


def _key_bias(case: Case, inputs: Inputs, allowed: MaskMod) -> Feature:
    bias = torch.randn(case.batch, 1, 1, case.tokens, dtype=inputs.q.dtype, device=inputs.q.device)
    return Feature({"bias": bias}, allowed, Extras(lambda x, b, h, i, j: x + bias[b, 0, 0][j]))


def _bias_matrix(case: Case, inputs: Inputs, allowed: MaskMod) -> Feature:
    bias = torch.randn(case.tokens, case.tokens, dtype=inputs.q.dtype, device=inputs.q.device)
    return Feature({"bias": bias}, allowed, Extras(lambda x, b, h, i, j: x + bias[i, j]))


def _dropout(case: Case, inputs: Inputs, allowed: MaskMod) -> Feature:
    kept = _recover_dropout_mask(case, inputs)
    pairs = token_mask(allowed, case.tokens, inputs.q.device, heads=1).count_nonzero().item() * len(kept)
    dropped = 1 - sum(mask.count_nonzero() for mask in kept.values()).item() / pairs
    if abs(dropped - DROPOUT_P) > 0.005:
        raise AssertionError(f"dropout_p={DROPOUT_P} dropped {dropped:.4f} of the weights")
    extras = Extras(weights=lambda x, b, h, i, j: x * kept[b, h][i, j] / (1 - DROPOUT_P))
    return Feature({"dropout_p": DROPOUT_P}, allowed, extras)


def _recover_dropout_mask(case: Case, inputs: Inputs) -> dict[tuple[int, int], Tensor]:
    """Which weights survive under `_SEED`. With one-hot values, the output holds the weights of a few keys."""
    q, k, v = (tensor.detach() for tensor in inputs[:3])
    pattern, one_hot = case.pattern(), torch.zeros_like(v)
    identity = torch.eye(case.head_dim, dtype=v.dtype, device=v.device)
    kept = {head: q.new_empty(case.tokens, case.tokens, dtype=torch.bool) for head in sampled_heads(inputs)}
    for start in range(0, case.tokens, case.head_dim):
        width = min(case.head_dim, case.tokens - start)
        one_hot[:, :, start : start + width] = identity[:width]
        torch.manual_seed(_SEED)
        weights = lc.attention(q, k, one_hot, pattern, dropout_p=DROPOUT_P)
        for (row, head), mask in kept.items():
            mask[:, start : start + width] = weights[row, head, :, :width] != 0
        one_hot[:, :, start : start + width] = 0
    return kept


FEATURES = {
    DROPOUT: _dropout,
    "alibi_slopes": _alibi,
    "softcap": _softcap,
    "key_padding_mask": _padding,
    "bias on keys": _key_bias,
    "bias matrix": _bias_matrix,
}


def prepare(case: Case, name: str, device: torch.device, rounds: int, ready_by: float) -> Callable[[], Findings]:
    torch.manual_seed(_SEED + 1)
    findings, label = Findings(), f"{case.name}, {name}"
    inputs, allowed = Inputs.random(case.shape, default_dtype(device), device), mask_mod(case, device)
    attend = partial(lc.attention, pattern=case.pattern())
    feature = FEATURES[name](case, inputs, allowed)
    bare, with_it = Contender(attend, inputs), Contender(partial(attend, **feature.keywords), inputs)
    torch.manual_seed(_SEED)
    error = findings.record(
        label, FullReference(inputs, feature.allowed, extras=feature.extras).check(with_it.results())
    )
    findings.record(f"{case.name} without {name}", FullReference(inputs, allowed).check(bare.results()))
    del feature
    torch.cuda.empty_cache()

    def measure() -> Findings:
        timings = time_interleaved({"without": bare.phases(), "with": with_it.phases()}, rounds, device)
        row = {"case": case.name, "option": name}
        for heading, timing in timings.items():
            row[heading] = "{:.2f} / {:.2f}".format(*timing.milliseconds) + host_mark(timing)
        row["cost"] = f"{sum(timings['with'].milliseconds) / sum(timings['without'].milliseconds) - 1:+.0%}"
        findings.add("Options, in ms forward / backward. The cost is of their sum", row | {"error": error})
        return findings

    return measure
