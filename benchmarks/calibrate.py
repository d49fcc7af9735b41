"""Fits the planner's cost model to a GPU: `python -m benchmarks.calibrate`.

Times forward + backward under several plans for each case, good and bad, and prints the constants that fit them, for
`layoutc/compiler/cost.py`. For each case it also prints how much slower than the quickest plan the one is that each
model picks: the default of `lc.compile`, the family's current one, and the fitted one.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

import layoutc as lc
from benchmarks.arguments import add_deadline
from benchmarks.findings import Findings, answers, default_device, default_dtype
from layoutc.bench import masks
from layoutc.bench.contender import Contender
from layoutc.bench.processes import Failure
from layoutc.bench.reference import TENSOR_NAMES, TOLERANCE, Inputs, dense_head, relative_errors
from layoutc.bench.timing import time_interleaved
from layoutc.compiler.cost import MODELS, CostModel, Family, HeadWork, Kernels, TileCounts
from layoutc.compiler.planner import Planner, work_of
from layoutc.layout.build import build_contents
from layoutc.layout.request import Request
from layoutc.runtime.target import target_of

BATCH, HEADS, TOKENS = 2, 16, 16384
_PLANS_PER_CASE = 4
_ROUNDS = 5
# Each with the least and the most that makes sense.
_FITTED = {
    "row": (0, np.inf),
    "partial_tile": (1, np.inf),
    "half_tile": (0.5, 1),
    "gather": (1, np.inf),
    "wide_row": (0, np.inf),
    "key_share": (0, 1),
    "key_launch": (0, np.inf),
}


class Case(NamedTuple):
    """Every group of heads must have the same masks."""

    pattern: lc.Pattern
    group: int = 1


CASES = {
    "short window": Case(lc.window(last=64)),
    "long window": Case(lc.window(last=2048)),
    "window and globals": Case(lc.window(before=200, after=200) | lc.global_(every=1000)),
    "dilated window": Case(lc.window(before=100, after=100, dilation=3)),
    "window and stride": Case((lc.window(last=200) | lc.stride(48)) & lc.causal()),
    "chunks and columns": Case(lc.chunks(200) | lc.columns(every=100, width=5)),
    "three strides": Case(lc.chunks(256) | (lc.chunks(2048) & lc.stride(8)) | lc.stride(72)),
    "small boxes": Case(lc.neighborhood([128, 128], [7, 7])),
    "large boxes": Case(lc.neighborhood([16, 32, 32], [5, 9, 9])),
    "short window, group 8": Case(lc.window(last=64), 8),
    "dilated window, group 4": Case(lc.window(before=100, after=100, dilation=3), 4),
    "columns by head, group 4": Case(lc.chunks(200) | lc.columns(every=100, width=10, shift_per_head=25), 4),
    "dilations by head, group 4": Case(lc.heads(lc.window(last=128, dilation=step) for step in (1, 2, 3, 4)), 4),
}


@dataclass(frozen=True)
class Task:
    """`picks` gives each head of a group its place among the planner's candidates."""

    case: str
    rank: int
    family: Family
    head_dim: int
    picks: tuple[int, ...]
    work: list[HeadWork]


@dataclass(frozen=True)
class Sample:
    """`work` is that of one group's heads. `heads` counts those of all batch rows."""

    case: str
    rank: int
    family: Family
    heads: int
    work: list[HeadWork]
    milliseconds: float

    @classmethod
    def parse(cls, line: str) -> Sample:
        fields = json.loads(line)
        work = [[(TileCounts(**counts), key_order) for counts, key_order in head] for head in fields["work"]]
        return cls(**fields | {"work": work})

    def cost(self, model: CostModel) -> float:
        """More heads share a launch here than `model` expects."""
        share = 16 / self.heads
        return replace(model, launch=model.launch * share, key_launch=model.key_launch * share).of_group(self.work)


def auto_family(device: torch.device) -> Family:
    return "hopper" if device.type == "cuda" and target_of(device).runs_gluon else "portable"


def request_of(case: str, family: Family) -> Request:
    return Request.checked(CASES[case].pattern, TOKENS, HEADS, None, None, None, Kernels(family, CASES[case].group))


def tasks_of(case: str, family: Family, head_dim: int) -> list[Task]:
    """The plan that the current model picks, that of the default model, and then the next cheapest."""
    request = request_of(case, family)
    predicates, depends_on_head = request.lower()
    planner = Planner(request.extent, request.kernels, predicates)
    group = predicates[: request.kernels.group] if depends_on_head else predicates * request.kernels.group
    found = {predicate: planner.candidates(predicate) for predicate in set(group)}

    def ranked(cost: Callable[..., float]) -> list[list[int]]:
        return [np.argsort(list(map(cost, found[predicate])), kind="stable").tolist() for predicate in group]

    current = tuple(list(map(work_of, found[each])).index(work_of(planner.plan(each))) for each in group)
    default = tuple(ranks[0] for ranks in ranked(lambda plan: Kernels().model.of_group([work_of(plan)])))
    others = [tuple(ranks[: nth + 1][-1] for ranks in ranked(planner.cost)) for nth in range(_PLANS_PER_CASE)]
    tasks = []
    for rank, picks in enumerate(list(dict.fromkeys([current, default, *others]))[:_PLANS_PER_CASE]):
        plans = [work_of(found[predicate][pick]) for predicate, pick in zip(group, picks, strict=True)]
        orders = [order for plan in plans for _, order in plan]
        work: list[HeadWork] = [[(counts, orders.index(order)) for counts, order in plan] for plan in plans]
        tasks.append(Task(case, rank, family, head_dim, picks, work))
    return tasks


def layout_of(task: Task) -> lc.Layout:
    request = request_of(task.case, task.family)
    picks = dict(zip(request.lower()[0], task.picks, strict=False))
    return lc.Layout(build_contents(request, lambda planner, each: planner.candidates(each)[picks[each]]))


def errors_in_first_group(contender: Contender, layout: lc.Layout, group: int) -> list[float]:
    """Of the output and each gradient. All jobs check at once on one GPU, so they leave out the other heads."""
    q, k, v, grad_out = (tensor[0] for tensor in contender.inputs)
    allowed = masks.exported(layout, q.device)
    heads = [dense_head([q[h], k[0], v[0], grad_out[h]], partial(allowed, 0, h), torch.float32) for h in range(group)]
    out, dq, dk, dv = map(torch.stack, zip(*heads, strict=True))
    pairs = zip(contender.results(), (out, dq, dk.sum(0, keepdim=True), dv.sum(0, keepdim=True)), strict=True)
    return [relative_errors(result[0, : len(expected)], expected.double())[0] for result, expected in pairs]


def prepare(tasks: Sequence[Task], device: torch.device, ready_by: float) -> Callable[[], list[Sample | str]]:
    """The measurement gives a sample for each task, or the reason why there is none."""
    findings, ready, dtype = Findings(), [], default_dtype(device)
    for task in tasks:
        with findings.attempt(label := f"{task.case}, plan {task.rank}"):
            layout, group, failures = layout_of(task), len(task.picks), len(findings.failures)
            inputs = Inputs.random((BATCH, HEADS, TOKENS, task.head_dim), dtype, device, HEADS // group)
            # Under `auto` the Hopper family borrows the portable dQ where that is quicker, as it does for users.
            backend = "auto" if task.family == auto_family(device) else "triton"
            contender = Contender(partial(lc.attention, pattern=layout, backend=backend), inputs)
            for name, error in zip(TENSOR_NAMES, errors_in_first_group(contender, layout, group), strict=True):
                findings.require(f"{label}, {name}", error, TOLERANCE[dtype])
            if len(findings.failures) == failures:
                ready.append((task, contender))

    def sample(task: Task, contender: Contender) -> Sample:
        timing = time_interleaved({task.case: contender.phases()}, _ROUNDS, device)[task.case]
        return Sample(task.case, task.rank, task.family, BATCH * HEADS, task.work, sum(timing.milliseconds))

    return lambda: [*(sample(*each) for each in ready), *findings.failures]


def measure(arguments: argparse.Namespace, device: torch.device, findings: Findings) -> list[Sample]:
    family, samples = arguments.family or auto_family(device), []
    tasks = [task for case in CASES for task in tasks_of(case, family, arguments.head_dim or 64)]
    # Dealt out by their number of passes, since each needs kernels of its own.
    tasks.sort(key=lambda task: -max(map(len, task.work)))
    count = min(os.cpu_count() or 1, len(tasks))
    jobs = {f"job {nth}": partial(prepare, tasks[nth::count], device) for nth in range(count)}
    for job, answer in answers(jobs, device, arguments.deadline):
        for item in [f"{job}: {answer.reason}"] if isinstance(answer, Failure) else answer:
            if isinstance(item, str):
                findings.failures.append(item)
                continue
            samples.append(item)
            print(f"{item.case}, plan {item.rank}: {item.milliseconds:.3f} ms", flush=True)
            if arguments.json:
                with arguments.json.open("a") as file:
                    print(json.dumps(asdict(item), default=float), file=file)
    return samples


def log_errors(model: CostModel, samples: list[Sample]) -> np.ndarray:
    """Costs have no unit, so their common factor is taken out."""
    errors = np.log([sample.cost(model) / sample.milliseconds for sample in samples])
    return errors - errors.mean()


def fit(start: CostModel, samples: list[Sample]) -> CostModel:
    names = [name for name in _FITTED if getattr(start, name) is not None]
    (least, most), first = np.transpose([_FITTED[name] for name in names]), [getattr(start, name) for name in names]

    def model(values: Sequence[float]) -> CostModel:
        return replace(start, **dict(zip(names, map(float, values), strict=True)))

    # The solver cannot leave a bound that it starts on.
    inside = np.clip(first, least + 0.01, most - 0.01)
    found = least_squares(
        lambda values: log_errors(model(values), samples), inside, bounds=(least, most), x_scale=inside
    )
    return model(found.x.round(3))


def report(samples: list[Sample], findings: Findings) -> int:
    if not samples:
        return findings.report()
    models = {"default": Kernels().model, "current": MODELS[samples[0].family]}
    if len(samples) > len(_FITTED):
        models["fitted"] = fit(models["current"], samples)
    for case in sorted({sample.case for sample in samples}):
        plans = [sample for sample in samples if sample.case == case]
        times = {sample.rank: f"{sample.milliseconds:.2f}" for sample in plans}
        row = {"case": case} | {f"plan {rank}": times.get(rank, "-") for rank in range(_PLANS_PER_CASE)}
        for label, model in models.items():
            # The default model knows nothing of groups.
            costs = [
                sum(model.of_group([head]) for head in each.work) if label == "default" else model.of_group(each.work)
                for each in plans
            ]
            picked = plans[int(np.argmin(costs))].milliseconds
            row[f"{label} / best"] = f"{picked / min(each.milliseconds for each in plans):.2f}"
        findings.add(f"Milliseconds for forward + backward on the {samples[0].family} kernels", row)
    code = findings.report()
    for label, model in models.items():
        print(f"{label}: {model}, typical error {log_errors(model, samples).std():.1%}")
    return code


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("--family", choices=list(MODELS), help="of kernels (default: the one that `auto` runs here)")
    parser.add_argument("--head-dim", type=int, choices=(64, 128), help="(default: 64)")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write each sample here, as a line")
    parser.add_argument("--refit", type=Path, metavar="PATH", help="fit what --json wrote, which needs no GPU")
    add_deadline(parser)
    arguments, findings = parser.parse_args(argv), Findings()
    if arguments.refit:
        if arguments.family or arguments.head_dim or arguments.json:
            parser.error("--refit measures nothing, so it takes no --family, --head-dim or --json")
        return report(list(map(Sample.parse, arguments.refit.read_text().splitlines())), findings)
    if arguments.family == "hopper" and auto_family(default_device()) != "hopper":
        parser.error("the Hopper kernels need an sm_90 card")
    if arguments.json:
        arguments.json.write_text("")
    return report(measure(arguments, default_device(), findings), findings)


if __name__ == "__main__":
    sys.exit(main())
