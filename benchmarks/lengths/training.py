"""Training where every step has new boundaries or a new longest row. A step includes building its masks."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, median

import torch

from benchmarks.cases import Case
from benchmarks.findings import Findings, default_dtype
from benchmarks.harness.gpt import Batch, Shape, split_heads
from benchmarks.harness.sequences import check_sequences
from benchmarks.harness.timing import time_steps
from benchmarks.harness.trainer import MOST_DIFFERENCE, Trainer, autocast, quick_tuning
from benchmarks.lengths.batches import Placement, Task, random_batch
from benchmarks.lengths.contenders import DENSE, MASKED, PLANNERS, Flex, Ours, Planner, Problem
from layoutc.bench import flex
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Inputs
from layoutc.bench.results import OURS

_SMALL = Shape(tokens=16384, layers=4, heads=16, head_dim=64, vocabulary=4096)
_TINY = Shape(tokens=384, layers=1, heads=4, head_dim=16, vocabulary=64)
FULL = {
    "GPT": Task(_SMALL, shortest=64, median=1024, sigma=1.5),
    "encoder": Task(replace(_SMALL, tokens=8192), shortest=512, median=3072, sigma=0.7, padded_rows=4),
}
TOY = {
    "GPT": Task(_TINY, shortest=20, median=100, sigma=1.0),
    "encoder": Task(_TINY, shortest=50, median=250, sigma=0.5, padded_rows=2),
}
DETAILS = "Each contender's steps, in ms. The differences are from layoutc"
_SUMMARIES = {"mean": fmean, "median": median, "slowest": max}
_LEAST_SECONDS_PER_FLEX_SETTING = 10
_RESERVED_BYTES = 16 << 30


def prepare(
    task: Task, case: Case, flex_settings: Sequence[str], steps: int, device: torch.device, ready_by: float
) -> Callable[[], Findings]:
    race = _Race(task, Problem(replace(case, heads=task.shape.heads), task.is_packed, device), steps)
    race.enter(OURS)
    race.enter(DENSE)
    race.warm_up_model()
    seconds = float(_LEAST_SECONDS_PER_FLEX_SETTING)
    for name in flex_settings if device.type == "cuda" else [MASKED]:
        # A job that is still compiling at the deadline would lose its other contenders too.
        if name in flex.SETTINGS and time.time() + seconds > ready_by:
            race.findings.failures.append(f"{race.label}, {name}: skipped to meet the deadline")
        else:
            seconds = max(seconds, race.enter(name))
    # Compiling leaves millions of objects, which would make every later collection slow.
    gc.freeze()
    return race.measure


class _Race:
    def __init__(self, task: Task, problem: Problem, steps: int) -> None:
        self.task, self.problem, self.device, self.findings = task, problem, problem.device, Findings()
        self.label = f"{'GPT' if task.is_packed else 'encoder'}, {problem.case.name}"
        batches = task.draw(2 * steps)
        self.timed, self.rehearsed = batches[:steps], batches[steps:]
        self.planners: dict[str, Planner] = {}
        self.errors: dict[str, str] = {}

    def warm_up_model(self) -> None:
        """Loads the model's other kernels for every timed size. Or the first contender to meet a size would pay."""
        shape = replace(self.task.shape, layers=1)
        placements = [self.task.place(lengths, each.padding) for lengths in self.timed for each in (Ours, Flex)]
        by_size = {placement.tokens: placement for placement in placements}
        with self.findings.attempt(f"{self.label}, the model's warm-up"):
            trainer = Trainer(shape, self.device)
            # The longest goes first, so that its memory serves the rest.
            for tokens in sorted(by_size, reverse=True):
                trainer.step(random_batch(by_size[tokens], shape.vocabulary, self.device), lambda q, k, v: q + k + v)
            del trainer
        torch.cuda.empty_cache()

    def enter(self, name: str) -> float:
        """Compiles and checks a contender, and returns the seconds that this took."""
        started = time.time()
        with self.findings.attempt(label := f"{self.label}, {name}"), quick_tuning(name):
            planner = PLANNERS[name](self.problem)
            if self._rehearse(name, planner):
                self.planners[name] = planner
                print(f"{label} is ready after {time.time() - started:.0f} s", flush=True)
        torch.cuda.empty_cache()
        return time.time() - started

    def _rehearse(self, name: str, planner: Planner) -> bool:
        """Runs attention on other batches than the timed ones, and says whether it is right on the last."""
        # Flex keeps nothing from a batch, so it may see the timed ones too: then it cannot recompile on the clock.
        for lengths in self.rehearsed + (self.timed if name in flex.SETTINGS else []):
            call, placement = self._one_layer(planner, lengths)
            call.backward(call.forward())
        if name == DENSE:
            return True
        check = check_sequences(call.inputs, self.problem.within_sequence(), placement.spans, call.results())
        self.errors[name] = self.findings.record(f"{self.label}, {name}", check)
        return not check.failures

    def _one_layer(self, planner: Planner, lengths: list[int]) -> tuple[Contender, Placement]:
        """Attention alone, with the strides and the autocast of the model, so that it needs the same kernels."""
        shape, placement = self.task.shape, self.task.place(lengths, planner.padding)
        random = partial(
            torch.randn, placement.rows, placement.tokens, dtype=default_dtype(self.device), device=self.device
        )
        qkv = split_heads(random(3 * shape.width, requires_grad=True), shape.heads)
        inputs = Inputs(*qkv, random(shape.heads, shape.head_dim).transpose(1, 2))
        return Contender(autocast(self.device)(planner.plan(placement)), inputs), placement

    def measure(self) -> Findings:
        trainers = {name: Trainer(self.task.shape, self.device) for name in self.planners}
        if self.device.type == "cuda":
            # Freed at once, this is what the steps are cut from. Or the first to meet a longer batch would pay for it.
            torch.empty(min(_RESERVED_BYTES, torch.cuda.mem_get_info()[0] // 2), dtype=torch.uint8, device=self.device)
        steps = {name: self._steps(name, trainers) for name in trainers}
        times = time_steps(steps, len(self.timed), self.device)
        self._report(times, trainers)
        del steps
        trainers.clear()
        torch.cuda.empty_cache()
        return self.findings

    def _steps(self, name: str, trainers: dict[str, Trainer]) -> Iterator[Callable[[], None]]:
        """A contender that raises leaves `trainers`."""
        planner = self.planners[name]

        def step(batch: Batch, placement: Placement) -> None:
            with self.findings.attempt(f"{self.label}, {name}"):
                trainer = trainers.pop(name)
                trainer.step(batch, planner.plan(placement))
                trainers[name] = trainer

        for lengths in [self.rehearsed[0], *self.timed]:
            if name in trainers:
                placement = self.task.place(lengths, planner.padding)
                yield partial(step, random_batch(placement, self.task.shape.vocabulary, self.device), placement)

    def _disagreements(self, name: str, trainers: dict[str, Trainer]) -> dict[str, str]:
        if name in (OURS, DENSE) or OURS not in trainers:
            return {}
        limits, label = MOST_DIFFERENCE[self.device.type], f"{self.label}, {{}} against {name}"
        return {
            f"{what} differs by": self.findings.require(label.format(what), difference, limits[what])
            for what, difference in trainers[OURS].history().differences(trainers[name].history()).items()
        }

    def _report(self, times: dict[str, list[float]], trainers: dict[str, Trainer]) -> None:
        means, details = {}, []
        for name in (name for name in self.planners if name in trainers):
            failures = len(self.findings.failures)
            row = {"case": self.label, "attention": name}
            row |= {heading: f"{of(times[name]):.1f}" for heading, of in _SUMMARIES.items()}
            row |= {"last loss": f"{trainers[name].history().losses[-1]:.4f}", "error": self.errors.get(name, "-")}
            details.append(row | self._disagreements(name, trainers))
            if len(self.findings.failures) == failures:
                means[name] = fmean(times[name])
        self.findings.add(_title(self.task), {"pattern": self.problem.case.name} | _comparison(means))
        self.findings.tables |= {DETAILS: details} if details else {}


def _comparison(means: dict[str, float]) -> dict[str, str]:
    settings = [name for name in means if name in flex.SETTINGS]
    shown = {name: mean for name, mean in means.items() if name not in settings}
    row = {}
    if settings:
        best = min(settings, key=means.__getitem__)
        shown["Flex best"], row["Flex's setting"] = means[best], f"{best}, of {len(settings)}"
    ratios = {f"over {name}": f"{shown[name] / shown[OURS]:.2f}x" for name in shown if name != OURS and OURS in shown}
    return {name: f"{mean:.1f}" for name, mean in shown.items()} | ratios | row


def _title(task: Task) -> str:
    shape = task.shape
    data = (
        f"A GPT on {shape.tokens:,} packed tokens"
        if task.is_packed
        else f"An encoder on {task.padded_rows} padded rows"
    )
    return (
        f"{data}, in sequences of {task.shortest} to {shape.tokens:,}: mean wall time of a step in ms, with "
        f"{shape.layers} layers and {shape.heads} heads of size {shape.head_dim}"
    )
