"""Traces FlexAttention's score functions. Autograd runs on the stand-ins too, so the derivatives are torch's own."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.expression.program import Step
from layoutc.expression.score_function import Captured, ScoreFunction
from layoutc.tracing.closures import Copies, Fact, Source, Wanted
from layoutc.tracing.tensors import Traced, is_users, steps_of
from layoutc.tracing.views import ScoreBuilder, View

_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


class Outcome(NamedTuple):
    """Either more facts are `wanted`, or there is a function's text, with the number of each tensor's fact."""

    wanted: tuple[Source, ...] = ()
    text: str = ""
    tensors: tuple[int, ...] = ()


def trace_score_mod(facts: Sequence[Fact]) -> Outcome:
    """Of the function that the first fact describes. Needs a thread in which no mode or transform of torch is on."""
    try:
        outcome = _traced(facts)
        if _traced(facts) != outcome:
            raise SpecError("it gives another result each time", fix="Draw random numbers outside it, into a tensor.")
    except Wanted as wanted:
        return Outcome(wanted.sources)
    except Exception as error:
        if isinstance(error, SpecError) and error.file is not None:
            raise
        raise _placed(error, facts) from error
    return outcome


def _traced(facts: Sequence[Fact]) -> Outcome:
    builder, forms = ScoreBuilder(), dict[int, Captured]()

    def stand_in(nth: int, shape: tuple[int, ...], dtype: torch.dtype, is_learnt: bool) -> Tensor:
        forms[nth] = Captured(shape, str(dtype).removeprefix("torch."), is_learnt)
        return Traced.part(builder, View.of(nth, shape), [], dtype, is_learnt)

    score = Traced.of(builder, builder.add("score"), torch.float32).requires_grad_()
    positions = (Traced.of(builder, builder.add(name), torch.int64) for name in "bhij")
    result = Copies(facts, stand_in)[0](score.clone(), *positions)
    if not isinstance(result, Tensor | float | int) or (isinstance(result, Tensor) and result.numel() != 1):
        found = f"a tensor of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise SpecError(f"it must return one score for each pair, got {found}")

    d_score, *gradients = _gradients(builder, result, [score, *builder.leaves])
    by_read: dict[int, int] = {}
    for leaf, gradient in zip(builder.leaves, gradients, strict=True):
        for read, step in (
            () if gradient is None else zip(_steps(builder, leaf), _steps(builder, gradient), strict=True)
        ):
            by_read[read] = builder.add("add", by_read[read], step) if read in by_read else step
    results = *_steps(builder, result), *_steps(builder, 0.0 if d_score is None else d_score)
    learnt = [step for pair in by_read.items() for step in pair]
    return _with_used_tensors(ScoreFunction.of(builder, results[0], results[1], learnt, ()).steps, forms)


def _steps(builder: ScoreBuilder, value: Any) -> list[int]:
    steps = steps_of(builder, value)
    assert steps is not None
    return steps.ravel().tolist()


def _gradients(builder: ScoreBuilder, result: Any, leaves: list[Tensor]) -> Sequence[Tensor | None]:
    if not (isinstance(result, Tensor) and result.requires_grad):
        return [None] * len(leaves)
    upstream = Traced.of(builder, builder.add("upstream"), result.dtype)
    try:
        # The one mode that all threads share. It would ask for the values.
        with torch.autograd.set_detect_anomaly(False):
            return torch.autograd.grad(result.reshape(()), leaves, upstream, allow_unused=True)
    except SpecError as error:
        raise SpecError(f"{error.problem} in its derivative", fix=error.fix) from None


def _with_used_tensors(steps: Sequence[Step], forms: dict[int, Captured]) -> Outcome:
    """Numbered as they come, so that equal functions have the same text."""
    used = list(dict.fromkeys(int(step.value or 0) for step in steps if step.operation == "read"))
    if len(used) > limits.MAX_CAPTURED_TENSORS:
        problem = f"it reads {len(used)} tensors, over the limit of {limits.MAX_CAPTURED_TENSORS}"
        raise SpecError(problem, fix="Stack some of them.")
    for form in (forms[nth] for nth in used):
        if form.dtype not in _DTYPES or 0 in form.shape:
            raise SpecError(f"it reads a tensor {'that is empty' if 0 in form.shape else f'of {form.dtype}'}")
    steps = [
        step._replace(value=used.index(int(step.value or 0))) if step.operation == "read" else step for step in steps
    ]
    return Outcome((), ScoreFunction(tuple(steps), tuple(forms[nth] for nth in used)).as_text(), tuple(used))


def _placed(error: Exception, facts: Sequence[Fact]) -> SpecError:
    """At the user's line that raised it, or else at the function's first."""
    problem, fix = f"cannot trace it: {type(error).__name__}: {error}".rstrip("."), None
    if isinstance(error, SpecError):
        problem, fix = error.problem, error.fix
    places = [
        (each.name, each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__) if is_users(each)
    ]
    codes = (fact[4] for fact in reversed(facts) if fact[3] == "function")
    places[:0] = ((code.co_name, code.co_filename, code.co_firstlineno) for code in codes)
    name, file, line = places[-1] if places else ("score_mod", None, None)
    return SpecError(problem, field=name, fix=fix, file=file, line=line)
