"""Turns a call's `score_mod` into its steps, which are traced once, and the tensors that it now captures."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from layoutc.backends.call import ScoreMod
from layoutc.ops import checks
from layoutc.ops.tracing import is_transformed
from layoutc.runtime.threads import in_thread
from layoutc.tracing import closures
from layoutc.tracing.scores import Outcome, trace_score_mod


def checked_score_mod(score_mod: Any, q: Tensor) -> ScoreMod:
    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function of (score, b, h, q_idx, kv_idx), got {type(score_mod).__name__}")
    reader: Any = closures
    outcome_of: Any = _outcome_of
    if torch.compiler.is_dynamo_compiling():
        from layoutc.tracing import dynamo

        reader, outcome_of = dynamo, functools.partial(dynamo.once, _plain_outcome_of)
    # Under a transform, a tensor does not tell whether an outer level wants its gradient.
    may_all_learn = is_transformed()
    values, facts = [score_mod], [(*closures.ROOT, *reader.describe(score_mod, may_all_learn))]
    while True:
        wanted, text, used = outcome_of(tuple(facts))
        if not wanted:
            break
        for parent, how, key in wanted:
            values.append(reader.fetch(values[parent], how, key))
            facts.append((parent, how, key, *reader.describe(values[-1], may_all_learn)))
    for nth in used:
        checks.check_captured(values[nth], q)
    return ScoreMod(text, tuple([values[nth] for nth in used]))


@functools.lru_cache(maxsize=4096)
def _outcome_of(facts: tuple[closures.Fact, ...]) -> Outcome:
    # Torch keeps its modes, transforms and hooks for each thread, so a new one has none.
    return in_thread(trace_score_mod, facts).result()


def _plain_outcome_of(facts: tuple[closures.Fact, ...]) -> tuple[Any, ...]:
    return tuple(_outcome_of(facts))
