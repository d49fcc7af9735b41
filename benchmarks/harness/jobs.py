"""Prepares jobs side by side, each in its own process, then measures them one at a time."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from layoutc.bench.processes import Failure, Worker, dismiss

Job = Callable[[float], Callable[[], Any]]
"""Takes the `time.time()` by which it must be ready, prepares, and returns the function that measures."""

_SECONDS_TO_MEASURE = 3
_PATIENCE_SECONDS = 15


def run_jobs(jobs: Mapping[str, Job], at_once: int, deadline: float) -> Iterator[tuple[str, Any]]:
    """Yields each job's name with its measurement, or with a `Failure` if it raised, died or ran out of time."""
    names = list(jobs)
    waves = math.ceil(len(names) / at_once)
    for wave in range(waves):
        share = (deadline - time.time()) / (waves - wave)
        members = names[wave * at_once : (wave + 1) * at_once]
        for name, answer in _run_wave({name: jobs[name] for name in members}, time.time() + share):
            if isinstance(answer, Failure):
                print(answer.trace, end="", file=sys.stderr, flush=True)
            yield name, answer


def _run_wave(jobs: Mapping[str, Job], deadline: float) -> Iterator[tuple[str, Any]]:
    started = time.time()
    ready_by = deadline - min(_SECONDS_TO_MEASURE * len(jobs), (deadline - started) / 2)
    workers = {name: _HurriedWorker(partial(job, ready_by)) for name, job in jobs.items()}
    try:
        preparing: dict[Any, str] = {worker.pipe: name for name, worker in workers.items()}
        ready = set()
        while preparing:
            # Once time is up, nothing has answered, and all that remain are collected as failures.
            for pipe in wait(list(preparing), max(ready_by - time.time(), 0)) or list(preparing):
                name = preparing.pop(pipe)
                answer = workers[name].receive("compiling")
                if isinstance(answer, Failure):
                    yield name, answer
                else:
                    ready.add(name)
                    print(f"{name} is compiled after {time.time() - started:.0f} s", flush=True)
        for name in (name for name in jobs if name in ready):
            ready.remove(name)
            left = max(deadline - time.time(), 0)
            workers[name].seconds_to_answer = max(left - _SECONDS_TO_MEASURE * len(ready), min(left, _PATIENCE_SECONDS))
            yield name, workers[name].measure()
    finally:
        # Not sooner: tearing down a CUDA context would disturb the job being timed.
        dismiss(workers.values())


class _HurriedWorker(Worker):
    seconds_to_answer = 0.0

    def receive(self, activity: str) -> Any:
        if wait([self.pipe], self.seconds_to_answer):
            return super().receive(activity)
        self.kill()
        return Failure(f"ran out of time while {activity}")
