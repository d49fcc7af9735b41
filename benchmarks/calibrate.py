"""Fits the planner's cost model to a GPU: `python -m benchmarks.calibrate`.

Times forward + backward under several plans for each pattern, good and bad, and prints the fitted model. For each
pattern it also prints how much slower than the quickest of them the plan is that the current model chooses.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import least_squares

import layoutc as lc
from benchmarks.table import table
from layoutc.bench.timing import time_interleaved
from layoutc.compiler.cost import CostModel, Work
from layoutc.compiler.planner import Plan, Planner
from layoutc.compiler.predicate import Predicate
from layoutc.layout.build import build_contents
from layoutc.layout.request import Request

BATCH, HEADS, TOKENS, HEAD_DIM = 2, 16, 16384, 64
_PLANS_PER_PATTERN = 4
_FITTED = ("row", "partial_tile", "half_tile", "gather")
PATTERNS = {
    "short window": lc.window(last=64),
    "long window": lc.window(last=2048),
    "window and globals": lc.window(before=200, after=200) | lc.global_(every=1000),
    "dilated window": lc.window(before=100, after=100, dilation=3),
    "window and stride": (lc.window(last=200) | lc.stride(48)) & lc.causal(),
    "chunks and columns": lc.chunks(200) | lc.columns(every=100, width=5),
    "three strides": lc.chunks(256) | (lc.chunks(2048) & lc.stride(8)) | lc.stride(72),
    "small boxes": lc.neighborhood([128, 128], [7, 7]),
    "large boxes": lc.neighborhood([16, 32, 32], [5, 9, 9]),
}


@dataclass(frozen=True)
class Sample:
    pattern: str
    work: list[Work]
    milliseconds: float


def nth_cheapest(pattern: lc.Pattern, nth: int) -> tuple[lc.Layout, list[Work]] | None:
    """The pattern under the plan that the current model ranks nth, if there are that many."""
    chosen: list[Plan] = []

    def choose(planner: Planner, predicate: Predicate) -> Plan:
        ranked = sorted(planner.candidates(predicate), key=planner.cost)
        chosen.extend(ranked[nth : nth + 1])
        return chosen[0] if chosen else ranked[0]

    layout = lc.Layout(build_contents(Request.checked(pattern, TOKENS, 1, None, None, None), choose))
    return (layout, [part.work for part in chosen[0]]) if chosen else None


def measure(name: str) -> list[Sample]:
    inputs = [torch.randn(BATCH, HEADS, TOKENS, HEAD_DIM, dtype=torch.bfloat16, device="cuda") for _ in range(4)]
    grad_out, qkv = inputs[0], [tensor.requires_grad_() for tensor in inputs[1:]]

    def step(layout: lc.Layout) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(lc.attention(*qkv, layout), qkv, grad_out)

    plans = [plan for nth in range(_PLANS_PER_PATTERN) if (plan := nth_cheapest(PATTERNS[name], nth))]
    expected = torch.stack(step(plans[0][0])).float()
    for layout, _ in plans[1:]:
        error = float((torch.stack(step(layout)) - expected).norm() / expected.norm())
        if not error < 1e-2:
            raise SystemExit(f"{name}: the gradients under two plans differ by {error}")
    contenders = {str(nth): [functools.partial(step, layout)] for nth, (layout, _) in enumerate(plans)}
    timings = time_interleaved(contenders, 5, grad_out.device)
    return [Sample(name, work, timings[str(nth)].milliseconds[0]) for nth, (_, work) in enumerate(plans)]


def log_errors(model: CostModel, samples: list[Sample]) -> np.ndarray:
    """Costs have no unit, so their common factor is taken out. More heads share a launch here than `model` expects."""
    shared = replace(model, launch=model.launch * 16 / (BATCH * HEADS))
    errors = np.log([sum(map(shared, sample.work)) / sample.milliseconds for sample in samples])
    return errors - errors.mean()


def fit(samples: list[Sample]) -> CostModel:
    def model(values: np.ndarray) -> CostModel:
        return CostModel(**{name: float(value) for name, value in zip(_FITTED, values, strict=True)})

    start = [getattr(CostModel(), name) for name in _FITTED]
    return model(least_squares(lambda values: log_errors(model(values), samples), start, bounds=(0, np.inf)).x)


def main() -> None:
    samples, rows = [], []
    for name in PATTERNS:
        measured = measure(name)
        times = [sample.milliseconds for sample in measured]
        samples += measured
        listed = " ".join(f"{time:.2f}" for time in times)
        rows.append({"pattern": name, "ms, by predicted rank": listed, "chosen / best": f"{times[0] / min(times):.2f}"})
    print(table(f"Forward + backward on {torch.cuda.get_device_name()}", rows))
    for label, model in (("current", CostModel()), ("fitted", fit(samples))):
        print(f"{label}: {model}, typical error {log_errors(model, samples).std():.1%}")


if __name__ == "__main__":
    main()
