"""Prepares jobs side by side, each in its own process, then measures them one at a time."""

from __future__ import annotations

import math
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

Job = Callable[[float], Callable[[], Any]]
"""Takes the `time.time()` by which it must be ready, prepares, and returns the function that measures."""

_SECONDS_TO_MEASURE = 3
_KILLED = -9
_SECONDS_TO_LEAVE = 1
_PATIENCE_SECONDS = 15


@dataclass(frozen=True)
class Failure:
    reason: str
    out_of_memory: bool = False
    trace: str = ""

    @classmethod
    def after(cls, error: Exception) -> Failure:
        kind, message = type(error).__name__, " ".join(str(error).split())
        # On the CPU, PyTorch raises a plain RuntimeError.
        out_of_memory = kind.endswith("MemoryError") or "DefaultCPUAllocator" in message
        reason = message if kind == "MemoryError" and message else f"{kind}: {message[:200]}"
        return cls(reason, out_of_memory, "".join(traceback.format_exception(error)))


def run_alone(job: Job) -> Any:
    """The job's measurement, however long it takes, or a `Failure`."""
    worker = _Worker(job, math.inf)
    try:
        answer = worker.receive(None, "compiling")
        return answer if isinstance(answer, Failure) else worker.measure(None)
    finally:
        _dismiss([worker])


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
    workers = {name: _Worker(job, ready_by) for name, job in jobs.items()}
    try:
        preparing: dict[Any, str] = {worker.pipe: name for name, worker in workers.items()}
        ready = set()
        while preparing:
            # Once time is up, nothing has answered, and all that remain are collected as failures.
            for pipe in wait(list(preparing), max(ready_by - time.time(), 0)) or list(preparing):
                name = preparing.pop(pipe)
                answer = workers[name].receive(0, "compiling")
                if isinstance(answer, Failure):
                    yield name, answer
                else:
                    ready.add(name)
                    print(f"{name} is compiled after {time.time() - started:.0f} s", flush=True)
        for name in (name for name in jobs if name in ready):
            ready.remove(name)
            left = max(deadline - time.time(), 0)
            seconds = max(left - _SECONDS_TO_MEASURE * len(ready), min(left, _PATIENCE_SECONDS))
            yield name, workers[name].measure(seconds)
    finally:
        # Not sooner: tearing down a CUDA context would disturb the job being timed.
        _dismiss(workers.values())


def _dismiss(workers: Collection[_Worker]) -> None:
    for worker in workers:
        worker.pipe.close()
    # A process that leaves by itself removes its named semaphores. One that is killed leaks them.
    killed_at = time.time() + _SECONDS_TO_LEAVE
    for worker in workers:
        worker.process.join(max(killed_at - time.time(), 0))
        worker.process.kill()
    for worker in workers:
        worker.process.join(_PATIENCE_SECONDS)


class _Worker:
    def __init__(self, job: Job, ready_by: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, their_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, ready_by, their_end), daemon=True)
        self.process.start()
        their_end.close()

    def measure(self, seconds: float | None) -> Any:
        try:
            self.pipe.send("measure")
        except OSError:
            return self._died("waiting")
        return self.receive(seconds, "being timed")

    def receive(self, seconds: float | None, activity: str) -> Any:
        try:
            answer = self.pipe.recv() if self.pipe.poll(seconds) else Failure(f"ran out of time while {activity}")
        except (EOFError, OSError):
            return self._died(activity)
        if isinstance(answer, Failure):
            self.process.kill()
            self.process.join(_PATIENCE_SECONDS)
        return answer

    def _died(self, activity: str) -> Failure:
        self.process.join(_PATIENCE_SECONDS)
        code = self.process.exitcode
        if code == _KILLED:
            return Failure(f"its process was killed while {activity}, most likely for lack of memory", True)
        return Failure(f"its process died with exit code {code} while {activity}")


def _serve(job: Job, ready_by: float, pipe: Connection) -> None:
    try:
        measure = job(ready_by)
        pipe.send("ready")
        pipe.recv()
        pipe.send(measure())
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return  # The run has been called off.
    except Exception as error:
        pipe.send(Failure.after(error))
    pipe.poll(None)
