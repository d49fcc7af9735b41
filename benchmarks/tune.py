"""Times each fused kernel under many launch settings: `python -m benchmarks.tune [CASE ...]`. Needs a GPU.

Its winners are recorded in `layoutc.backends.settings`. Workers compile and check side by side, then time in turn.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from triton.runtime.errors import OutOfResources, PTXASError

import layoutc as lc
from benchmarks.cases import CASES, SUITE
from benchmarks.tune_grid import settings_to_try
from layoutc.backends import fused, gathered
from layoutc.backends.call import Call
from layoutc.backends.settings import Kernel, Settings, recorded_settings
from layoutc.backends.target import target_of

KERNELS: dict[str, Kernel] = {
    "attention_forward": "forward",
    "attention_backward_q": "dq",
    "attention_backward_kv": "dkv",
}
_MOST_ERROR = 1e-2
_REPLAYS = 4
_LONGEST_WAIT_SECONDS = 600


@dataclass(frozen=True)
class Task:
    """A case is a name of the suite, with `:N` after it for another head size."""

    case: str
    kernel: Kernel
    dtype: str


class Bench:
    """One case's inputs, and its results by the `torch` backend on the last batch row."""

    def __init__(self, task: Task) -> None:
        name, _, head_dim = task.case.partition(":")
        case = replace(CASES[name], head_dim=int(head_dim or CASES[name].head_dim))
        q, k, v, self.grad_out = torch.randn(4, *case.shape, dtype=getattr(torch, task.dtype), device="cuda")
        self.call = Call(q, k, v, None, lc.compile(case.pattern(), case.tokens, case.heads), case.head_dim**-0.5)
        last_row = replace(self.call, q=q[-1:], k=k[-1:], v=v[-1:])
        out, lse = gathered.forward(last_row)
        self.expected = (out, *gathered.backward(last_row, out, lse, self.grad_out[-1:], None))

    def run(self, kernel: Kernel, settings: Settings) -> tuple[float, list[Callable[[], None]]]:
        """The worst relative error with `kernel` under `settings`, and that kernel's launches, to replay."""
        real, replays, current = target_of(self.call.q.device), [], [kernel]

        def launch(function: Any, programs: int, arguments: dict[str, Any]) -> None:
            current[0] = KERNELS.get(function.__name__, current[0])
            if current[0] == kernel:
                replays.append(lambda: real.launch(function, programs, arguments))
            real.launch(function, programs, arguments)

        def choose(asked: Kernel, *card_and_shape: int) -> tuple[Settings, ...]:
            return (settings,) if asked == kernel else recorded_settings(asked, *card_and_shape)

        target = replace(real, settings=choose, launch=launch)
        out, lse = fused.forward(self.call, target)
        results = (out, *fused.backward(self.call, out, lse, self.grad_out, None, target))
        errors = [
            (got[-1:] - want).float().norm() / want.float().norm()
            for got, want in zip(results, self.expected, strict=True)
        ]
        for result in results:
            result.fill_(torch.nan)  # The next run reuses this memory, and must not find the right answer in it.
        return float(torch.stack(errors).max()), replays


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


def work(tasks: list[Task], compiled: Any, gpu_turn: Any, report: Path) -> None:
    torch.set_num_threads(1)
    sound: dict[Task, list[Settings]] = {task: [] for task in tasks}
    try:
        for task in tasks:
            bench = Bench(task)
            for settings in settings_to_try(task.kernel, bench.call.q.shape[3], bench.call.q.element_size()):
                try:
                    error = bench.run(task.kernel, settings)[0]
                except (OutOfResources, PTXASError):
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
            bench = Bench(task)
            times = {settings: milliseconds(bench.run(task.kernel, settings)[1]) for settings in candidates}
            for settings, time in times.items():
                lines.write(json.dumps(asdict(task) | asdict(settings) | {"ms": time}) + "\n")
            best = min(times, key=times.__getitem__)
            print(f"{task.case:14} {task.kernel:8} {times[best]:.3f} ms  {tuple(asdict(best).values())}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=list(SUITE), help="names of cases, each with an optional :HEAD_SIZE"
    )
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--report", type=Path, required=True, help="every timing is appended here, as JSON lines")
    options = parser.parse_args()
    tasks = [Task(case, kernel, options.dtype) for kernel in KERNELS.values() for case in options.cases]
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
