"""Times each portable and Hopper kernel under many settings: `python -m benchmarks.tune [CASE ...]`. Needs a GPU.

Its winners are recorded in `layoutc.schedule.settings`. Workers compile and check side by side, then time in turn.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import math
import multiprocessing
import os
import threading
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources, PTXASError

import layoutc as lc
from benchmarks.cases import CASES, SUITE, Case
from benchmarks.tune_grid import ctas_to_try, settings_to_try
from layoutc.backends.call import Arguments, Call, Upstream
from layoutc.backends.dispatch import fused_backward, fused_forward
from layoutc.backends.hopper.plans import adds_dq, unserved
from layoutc.backends.torch import attention as torch_backend
from layoutc.bench.reference import Inputs
from layoutc.limits import MAX_HEAD_DIM
from layoutc.runtime.target import Target, target_of
from layoutc.schedule.settings import (
    HopperKernel,
    HopperSettings,
    Kernel,
    Settings,
    recorded_hopper_settings,
    recorded_settings,
)

KERNELS: dict[str, Kernel] = {
    f"{path}_{name}": kernel
    for path in ("attention", "hopper")
    for name, kernel in (("forward", "forward"), ("backward_q", "dq"), ("backward_kv", "dkv"))
} | {"begin_dq_totals": "dkv"}
Candidate = Settings | HopperSettings
_MOST_ERROR = 1e-2
_REPLAYS = 4
_LONGEST_WAIT_SECONDS = 600


@dataclass(frozen=True)
class Task:
    """A case is a name of the suite, with `:N` after it for another head size."""

    case: str
    kernel: Kernel
    dtype: str


def case_for(name: str, dtype: str | None) -> Case:
    """`dtype` is the command's, if it was given one."""
    origin, colon, head_dim = name.partition(":")
    if origin not in CASES:
        raise ValueError(f"there is no case {origin!r}. The cases are {', '.join(CASES)}")
    if colon and not (head_dim.isdecimal() and 1 <= int(head_dim) <= MAX_HEAD_DIM):
        raise ValueError(f"{name}: a head size is a whole number from 1 to {MAX_HEAD_DIM}")
    case = CASES[origin]
    if case.softcap or case.value_dim:
        raise ValueError(f"{origin} has a soft cap or a head size of its own for v, and only plain calls are tuned")
    if dtype and case.dtype not in (None, dtype):
        raise ValueError(f"{origin} is in {case.dtype}, but --dtype is {dtype}")
    return replace(case, head_dim=int(head_dim or case.head_dim), dtype=case.dtype or dtype or "bfloat16")


def backend_of(settings: Candidate) -> str:
    return "hopper" if isinstance(settings, HopperSettings) else "triton"


class Bench:
    """One case's inputs."""

    def __init__(self, case: Case, device: torch.device, target: Target) -> None:
        inputs = Inputs.random(case.shape, getattr(torch, str(case.dtype)), device, case.kv_heads, case.tokens_first)
        q, k, v, self.grad_out = (tensor.detach() for tensor in inputs)
        self.call = Call(Arguments(q, k, v), lc.compile(case.pattern(), case.tokens, case.heads))
        self.target = target

    @classmethod
    def on_gpu(cls, task: Task) -> Bench:
        device = torch.device("cuda", torch.cuda.current_device())
        return cls(case_for(task.case, task.dtype), device, target_of(device))

    def candidates(self, kernel: Kernel) -> list[Candidate]:
        q, has_ctas = self.call.q, self.target.runs_gluon and not unserved(self.call)
        ctas = ctas_to_try(kernel, q.shape[3]) if has_ctas else []
        ctas = [cta for cta in ctas if not cta.adds_dq or adds_dq(self.call, self._with_only(cta))]
        return [*settings_to_try(kernel, q.shape[3], q.element_size()), *ctas]

    def _with_only(self, cta: HopperSettings) -> Target:
        return replace(self.target, hopper_settings=lambda *_: cta)

    def run(self, kernel: Kernel, settings: Candidate) -> tuple[tuple[Tensor, ...], list[Callable[[], None]]]:
        """The output and the gradients with `kernel` under `settings`, and that kernel's launches, to replay."""
        replays: list[Callable[[], None]] = []
        current = kernel

        def launch(function: Any, programs: int, arguments: dict[str, Any]) -> None:
            nonlocal current
            current = KERNELS.get(function.__name__, current)
            if current == kernel:
                replays.append(partial(self._launch_again, function, programs, arguments))
            self.target.launch(function, programs, arguments)

        def choose(asked: Kernel, *card_and_shape: int) -> tuple[Settings, ...]:
            is_tried = asked == kernel and isinstance(settings, Settings)
            return (settings,) if is_tried else recorded_settings(asked, *card_and_shape)

        def choose_cta(asked: HopperKernel, width: int) -> HopperSettings:
            if isinstance(settings, HopperSettings) and asked == ("dqkv" if settings.adds_dq else kernel):
                return settings
            return replace(recorded_hopper_settings(asked, width), fewest_steps=math.inf)

        call = replace(self.call, given=self.call.given._replace(backend=backend_of(settings)))
        target = replace(self.target, settings=choose, hopper_settings=choose_cta, launch=launch)
        out, lse = fused_forward(call, target)
        return (out, *fused_backward(call, Upstream(self.grad_out, None, lse, out), target)), replays

    def error(self, kernel: Kernel, settings: Candidate) -> float:
        """The worst relative one, against the `torch` backend on the last batch row."""
        results, _ = self.run(kernel, settings)
        errors = [
            (got[-1:] - want).float().norm() / want.float().norm()
            for got, want in zip(results, self._expected, strict=True)
        ]
        for result in results:
            result.fill_(torch.nan)  # The next run reuses this memory, and must not find the right answer in it.
        return float(torch.stack(errors).max())

    @cached_property
    def _expected(self) -> tuple[Tensor, ...]:
        call = replace(self.call, given=Arguments(self.call.q[-1:], self.call.k[-1:], self.call.v[-1:]))
        out, lse = torch_backend.forward(call)
        return out, *torch_backend.backward(call, Upstream(self.grad_out[-1:], None, lse, out))

    def _launch_again(self, function: Any, programs: int, arguments: dict[str, Any]) -> None:
        if "tickets_taken" in arguments:
            arguments["tickets_taken"].zero_()  # Or the CTAs find all their work done.
        self.target.launch(function, programs, arguments)


def milliseconds(replays: list[Callable[[], None]]) -> float:
    """The median of a few replays, queued behind a delay so that launching them does not count."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 2)]
    torch.cuda._sleep(1 << 22)
    events[0].record()
    for event in events[1:]:
        for replay in replays:
            replay()
        event.record()
    torch.cuda.synchronize()
    return sorted(start.elapsed_time(end) for start, end in itertools.pairwise(events))[_REPLAYS // 2]


def summary(task: Task, times: dict[Candidate, float]) -> str:
    """The best portable settings, and then every CTA beside them, the quickest first."""
    ranked = sorted(times, key=times.__getitem__)
    portable = [settings for settings in ranked if isinstance(settings, Settings)][:1]
    lines = []
    for settings in portable + [cta for cta in ranked if isinstance(cta, HopperSettings)]:
        timing = f"{backend_of(settings):7} {times[settings]:.3f} ms" + " with dQ" * getattr(settings, "adds_dq", False)
        beside = "".join(f"  {times[best] / times[settings]:.2f}x portable" for best in portable)
        lines.append(f"{task.case:14} {task.kernel:8} {timing}{beside}  {astuple(settings)}")
    return "\n".join(lines) or f"{task.case:14} {task.kernel:8} no settings gave right results"


def work(tasks: list[Task], compiled: Any, gpu_turn: Any, report: Path) -> None:
    torch.set_num_threads(1)
    sound: dict[Task, list[Candidate]] = {task: [] for task in tasks}
    try:
        for task in tasks:
            bench = Bench.on_gpu(task)
            for settings in bench.candidates(task.kernel):
                try:
                    error = bench.error(task.kernel, settings)
                except (OutOfResources, PTXASError) as refusal:
                    print(f"SKIPPED: {task} {settings}: {type(refusal).__name__}", flush=True)
                    continue
                if error < _MOST_ERROR:
                    sound[task].append(settings)
                else:
                    print(f"WRONG: {task} {settings} has error {error}", flush=True)
        del bench
        torch.cuda.empty_cache()
    finally:
        with contextlib.suppress(threading.BrokenBarrierError):
            compiled.wait(_LONGEST_WAIT_SECONDS)
    for task, candidates in sound.items():
        with gpu_turn, report.open("a") as lines:
            bench = Bench.on_gpu(task)
            times = {settings: milliseconds(bench.run(task.kernel, settings)[1]) for settings in candidates}
            for settings, time in times.items():
                record = asdict(task) | {"backend": backend_of(settings)} | asdict(settings) | {"ms": time}
                lines.write(json.dumps(record) + "\n")
            print(summary(task, times), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=list(SUITE), help="names of cases, each with an optional :HEAD_SIZE")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: the case's own, or else bfloat16")
    add("--report", type=Path, required=True, help="every timing is appended here, as JSON lines")
    options = parser.parse_args()
    try:
        dtypes = {name: str(case_for(name, options.dtype).dtype) for name in options.cases}
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")
    tasks = [Task(name, kernel, dtype) for kernel in get_args(Kernel) for name, dtype in dtypes.items()]
    jobs = min(len(os.sched_getaffinity(0)), len(tasks))
    context = multiprocessing.get_context("spawn")
    shared = (context.Barrier(jobs), context.Lock(), options.report)
    workers = [context.Process(target=work, args=(tasks[nth::jobs], *shared)) for nth in range(jobs)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
