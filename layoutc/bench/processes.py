"""Runs a job in a process of its own, so that a crash or a lack of memory is reported rather than fatal."""

from __future__ import annotations

import multiprocessing
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

Job = Callable[[], Callable[[], Any]]
"""Prepares, and returns the function that measures."""

_KILLED = -9
_SECONDS_TO_LEAVE = 1
_PATIENCE_SECONDS = 15


@dataclass(frozen=True)
class Failure:
    reason: str
    out_of_memory: bool = False
    trace: str = ""
    is_expected: bool = False

    @classmethod
    def after(cls, error: Exception) -> Failure:
        kind, message = type(error).__name__, " ".join(str(error).split())
        # On the CPU, PyTorch raises a plain RuntimeError.
        out_of_memory = kind.endswith("MemoryError") or "DefaultCPUAllocator" in message
        reason = message if kind == "MemoryError" and message else f"{kind}: {message[:200]}"
        return cls(reason, out_of_memory, "".join(traceback.format_exception(error)))


def run_alone(job: Job) -> Any:
    """The job's measurement, however long it takes, or a `Failure`."""
    worker = Worker(job)
    try:
        answer = worker.receive("compiling")
        return answer if isinstance(answer, Failure) else worker.measure()
    finally:
        dismiss([worker])


def dismiss(workers: Collection[Worker]) -> None:
    for worker in workers:
        worker.pipe.close()
    # A process that leaves by itself removes its named semaphores. One that is killed leaks them.
    killed_at = time.time() + _SECONDS_TO_LEAVE
    for worker in workers:
        worker.process.join(max(killed_at - time.time(), 0))
        worker.process.kill()
    for worker in workers:
        worker.process.join(_PATIENCE_SECONDS)


class Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, their_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, their_end), daemon=True)
        self.process.start()
        their_end.close()

    def measure(self) -> Any:
        try:
            self.pipe.send("measure")
        except OSError:
            return self._died("waiting")
        return self.receive("being timed")

    def receive(self, activity: str) -> Any:
        try:
            answer = self.pipe.recv()
        except (EOFError, OSError):
            return self._died(activity)
        if isinstance(answer, Failure):
            self.kill()
        return answer

    def kill(self) -> None:
        self.process.kill()
        self.process.join(_PATIENCE_SECONDS)

    def _died(self, activity: str) -> Failure:
        self.process.join(_PATIENCE_SECONDS)
        code = self.process.exitcode
        if code == _KILLED:
            return Failure(f"its process was killed while {activity}, most likely for lack of memory", True)
        return Failure(f"its process died with exit code {code} while {activity}")


def _serve(job: Job, pipe: Connection) -> None:
    try:
        measure = job()
        pipe.send("ready")
        pipe.recv()
        pipe.send(measure())
    except (EOFError, ConnectionError, KeyboardInterrupt):
        return  # The run has been called off.
    except Exception as error:
        pipe.send(Failure.after(error))
    pipe.poll(None)
