"""`fit`, from the arguments to the pattern."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from layoutc.hf.fitting.budget import SINKS, Budget, checked_share, streaming
from layoutc.hf.fitting.harm import harm_in
from layoutc.hf.fitting.report import Report, Score, losses
from layoutc.hf.fitting.samples import FEWEST_TOKENS, checked_rows, far_distance, with_repeat, with_repeats
from layoutc.hf.fitting.subject import Form, Subject, borrowed, check_length, vocabulary_of
from layoutc.language.constructors import full
from layoutc.language.nodes import Pattern

_Step = TypeVar("_Step")

# For each round, the part of the remaining budget that it spends, and the gates of its passes. The first settles the
# plain cases. The second then sees what the model still lacks, which the loss of those heads had drowned.
_ROUNDS = ((0.4, (0.7, 0.3, 0.85)), (1.0, (0.5, 0.3, 0.7)))


def fit(
    model: nn.Module,
    batches: Iterable[Tensor],
    budget: float = 0.25,
    *,
    report: Callable[[Report], object] | None = None,
) -> Pattern:
    """Chooses a window with sinks, or dense attention, for each KV head. Returns `layers` of `heads` for `apply`.

    The model is left as it was. A progress bar shows if stderr is a terminal.

    Args:
        model: a causal language model.
        batches: token ids [batch, tokens] of one length, without padding. Each row costs a forward and backward pass.
        budget: the share of the dense cache, at that length, that a `Cache` may take.
        report: if given, the last third of the rows is held back, and this gets the losses on them. Try `print`.
    """
    share = checked_share(budget)
    if report is not None and not callable(report):
        raise TypeError(f"report must be a function such as print, got {type(report).__name__}")
    vocabulary = vocabulary_of(model)
    with torch.inference_mode(False), torch.no_grad():
        rows = checked_rows(batches, vocabulary)
        check_length(model, tokens := len(rows[0]))
        if report is not None and len(rows) < 2:
            raise ValueError("a report needs at least 2 rows of text, so that one can be held back")
        used = len(rows) if report is None else len(rows) - max(len(rows) // 3, 1)
        with borrowed(model) as subject:
            forms = subject.forms(rows[0][:FEWEST_TOKENS])
            allowance = Budget(share, forms, tokens)
            pattern = _choose(subject, forms, allowance, rows[:used])
            if report is None:
                return pattern
            findings = _compare(subject, pattern, allowance, rows[used:])
    report(findings)
    return pattern


def _choose(subject: Subject, forms: Sequence[Form], allowance: Budget, rows: Sequence[Tensor]) -> Pattern:
    choices, chosen = allowance.choices(), np.zeros(sum(form.kv_heads for form in forms), int)
    for nth, (part, gates) in enumerate(_ROUNDS):
        # Few rows serve again, so that each gate has its pass.
        turns = range(nth, max(len(rows), len(gates) * len(_ROUNDS)), len(_ROUNDS))
        samples = with_repeats([rows[turn % len(rows)] for turn in turns])
        passes = _tracked(list(zip(samples, itertools.cycle(gates))), f"Fitting, round {nth + 1} of {len(_ROUNDS)}")
        so_far = allowance.pattern_of(choices, chosen)
        harms = [harm_in(subject, sample, so_far, choices, forms, gate) for sample, gate in passes]
        chosen = allowance.spend(choices, chosen, np.sum(harms, axis=0), part)
    return allowance.pattern_of(choices, chosen)


def _compare(subject: Subject, fitted: Pattern, allowance: Budget, rows: Sequence[Tensor]) -> Report:
    tokens, keys = len(rows[0]), allowance.widest_window()
    samples = [with_repeat(row, far_distance(tokens)) for row in rows]
    patterns = {"dense": full(), f"last {keys:,} keys and {SINKS} sinks": streaming(keys), "fitted": fitted}
    layers = {name: subject.layers_under(pattern) for name, pattern in patterns.items()}
    steps = list(itertools.product(patterns, samples))
    found = [losses(subject, sample, layers[name]) for name, sample in _tracked(steps, "Scoring")]
    means = np.reshape(found, (len(patterns), len(rows), 2)).mean(1).tolist()
    shares = (min(allowance.size(pattern) / allowance.dense, 1.0) for pattern in patterns.values())
    scores = (Score(name, share, *mean) for name, share, mean in zip(patterns, shares, means, strict=True))
    return Report(len(rows), tokens, far_distance(tokens), tuple(scores))


def _tracked(steps: Sequence[_Step], description: str) -> Iterable[_Step]:
    stderr = Console(stderr=True)
    return track(steps, description, console=stderr, transient=True) if stderr.is_terminal else steps
