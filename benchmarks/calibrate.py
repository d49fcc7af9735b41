"""Fits the planner's cost model to a GPU: `python -m benchmarks.calibrate`.

Times forward + backward under several plans for each pattern, good and bad, and prints the fitted model. For each
pattern it also prints how much slower than the quickest of them the plan is that the current model chooses.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.optimize import least_squares

import layoutc as lc
from benchmarks.arguments import add_deadline
from benchmarks.findings import Findings, answers, default_device, default_dtype
from layoutc.bench import masks
from layoutc.bench.contender import Contender
from layoutc.bench.processes import Failure
from layoutc.bench.reference import Inputs, Reference
from layoutc.bench.timing import time_interleaved
from layoutc.compiler.cost import CostModel, TileCounts
from layoutc.compiler.planner import Plan, Planner
from layoutc.compiler.predicate import Predicate
from layoutc.layout.build import build_contents
from layoutc.layout.request import Request

BATCH, HEADS, TOKENS, HEAD_DIM = 2, 16, 16384, 64
_PLANS_PER_PATTERN = 4
_ROUNDS = 5
_FITTED = ("row", "partial_tile", "half_tile", "gather", "wide_row")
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
Task = tuple[str, int]
"""A pattern, and the rank of one of its plans."""


@dataclass(frozen=True)
class Sample:
    pattern: str
    rank: int
    work: list[TileCounts]
    milliseconds: float


def ranked_plans(pattern: lc.Pattern, tokens: int) -> list[Plan]:
    """The plans that the current model finds cheapest, in its order."""
    request = Request.checked(pattern, tokens, 1, None, None, None)
    return _rank(Planner(request.extent, CostModel()), request.lower()[0][0])


def _rank(planner: Planner, predicate: Predicate) -> list[Plan]:
    return sorted(planner.candidates(predicate), key=planner.cost)[:_PLANS_PER_PATTERN]


def prepare(tasks: Sequence[Task], device: torch.device, ready_by: float) -> Callable[[], list[Sample | str]]:
    """The measurement gives a sample for each task, or the reason why there is none."""
    inputs = Inputs.random((BATCH, HEADS, TOKENS, HEAD_DIM), default_dtype(device), device)
    findings, contenders = Findings(), {}
    for name, rank in tasks:
        with findings.attempt(label := f"{name}, plan {rank}"):
            request = Request.checked(PATTERNS[name], TOKENS, 1, None, None, None)
            layout = lc.Layout(build_contents(request, lambda *given, rank=rank: _rank(*given)[rank]))
            contender = Contender(partial(lc.attention, pattern=layout), inputs)
            check = Reference(inputs, masks.exported(layout, device)).check(contender.results())
            findings.record(label, check)
            if not check.failures:
                contenders[name, rank] = contender

    def sample(name: str, rank: int) -> Sample:
        timing = time_interleaved({name: contenders[name, rank].phases()}, _ROUNDS, device)[name]
        work = [part.work for part in ranked_plans(PATTERNS[name], TOKENS)[rank]]
        return Sample(name, rank, work, sum(timing.milliseconds))

    return lambda: [*(sample(*task) for task in contenders), *findings.failures]


def log_errors(model: CostModel, samples: list[Sample]) -> np.ndarray:
    """Costs have no unit, so their common factor is taken out. More heads share a launch here than `model` expects."""
    shared = replace(model, launch=model.launch * 16 / (BATCH * HEADS))
    errors = np.log([shared.of_plan(sample.work) / sample.milliseconds for sample in samples])
    return errors - errors.mean()


def fit(samples: list[Sample]) -> CostModel:
    def model(values: np.ndarray) -> CostModel:
        return CostModel(**{name: float(value) for name, value in zip(_FITTED, values, strict=True)})

    start = [getattr(CostModel(), name) for name in _FITTED]
    return model(least_squares(lambda values: log_errors(model(values), samples), start, bounds=(0, np.inf)).x)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("--json", type=argparse.FileType("w"), metavar="PATH", help="write each sample here, as a line")
    add_deadline(parser)
    arguments = parser.parse_args(argv)
    device, findings, samples = default_device(), Findings(), []
    tasks = [(name, rank) for name, pattern in PATTERNS.items() for rank in range(len(ranked_plans(pattern, TOKENS)))]
    count = min(os.cpu_count() or 1, len(tasks))
    jobs = {f"job {nth}": partial(prepare, tasks[nth::count], device) for nth in range(count)}
    for job, answer in answers(jobs, device, arguments.deadline):
        for item in [f"{job}: {answer.reason}"] if isinstance(answer, Failure) else answer:
            if isinstance(item, str):
                findings.failures.append(item)
                continue
            samples.append(item)
            print(f"{item.pattern}, plan {item.rank}: {item.milliseconds:.3f} ms", flush=True)
            if arguments.json:
                print(json.dumps(asdict(item), default=float), file=arguments.json, flush=True)

    for name in PATTERNS:
        if times := dict(sorted((sample.rank, sample.milliseconds) for sample in samples if sample.pattern == name)):
            row = {"pattern": name} | {f"plan {rank}": f"{time:.2f}" for rank, time in times.items()}
            if 0 in times:
                row["chosen / best"] = f"{times[0] / min(times.values()):.2f}"
            findings.add("Milliseconds for forward + backward, by predicted rank", row)
    code = findings.report()
    if len(samples) > len(_FITTED):
        for label, model in (("current", CostModel()), ("fitted", fit(samples))):
            print(f"{label}: {model}, typical error {log_errors(model, samples).std():.1%}")
    return code


if __name__ == "__main__":
    sys.exit(main())
