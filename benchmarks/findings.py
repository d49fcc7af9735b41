"""Tables and failures from jobs that compile side by side and are timed in turn. One that fails loses no other."""

from __future__ import annotations

import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.harness.jobs import Job, run_jobs
from benchmarks.table import markdown
from layoutc.bench.processes import Failure
from layoutc.bench.reference import Check
from layoutc.bench.timing import Timing, device_name


@dataclass
class Findings:
    tables: dict[str, list[dict[str, str]]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def add(self, title: str, row: dict[str, str]) -> None:
        self.tables.setdefault(title, []).append(row)

    def record(self, label: str, check: Check) -> str:
        """Keeps the check's failures, and returns its worst error as a cell."""
        self.failures += [f"{label}: {failure}" for failure in check.failures]
        return f"{max(check.errors.values()):.1e}"

    def require(self, label: str, error: float, limit: float) -> str:
        """Likewise, for a relative error."""
        if not error <= limit:
            self.failures.append(f"{label}: off by {error:.1e}, over the limit of {limit:.1e}")
        return f"{error:.1e}"

    @contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """Turns an exception into a failure, and goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{label}: {Failure.after(error).reason}")

    def take(self, name: str, answer: Findings | Failure) -> None:
        """Adds a job's answer, and prints it at once in case the run is cut off."""
        found = Findings(failures=[f"{name}: {answer.reason}"]) if isinstance(answer, Failure) else answer
        for title, rows in found.tables.items():
            for row in rows:
                self.add(title, row)
                print(", ".join(f"{heading} {cell}" for heading, cell in row.items()), flush=True)
        self.failures += found.failures
        for failure in found.failures:
            print(f"FAILED {failure}", flush=True)

    def join_rows(self, title: str, headings: Sequence[str]) -> None:
        """Makes one row of those that agree under the first heading, with its cells in the order of `headings`."""
        joined: dict[str, dict[str, str]] = {}
        for row in self.tables.get(title, []):
            joined.setdefault(row[headings[0]], dict.fromkeys(headings, "-")).update(row)
        if joined:
            self.tables[title] = list(joined.values())

    def report(self) -> int:
        """Prints everything, and returns the exit code."""
        tables = [markdown(title, rows) for title, rows in self.tables.items()]
        print("\n".join([*tables, "", *(f"FAILED {failure}" for failure in self.failures)]), flush=True)
        return int(bool(self.failures))


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def share_cores(device: torch.device) -> None:
    """The jobs fill the cores between them. Pools of threads or compile workers in each would only compete."""
    if device.type == "cuda":
        os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")


def answers(jobs: Mapping[str, Job], device: torch.device, seconds: float) -> Iterable[tuple[str, Any]]:
    """Each job's name, with its measurement or a `Failure`."""
    dtype = str(default_dtype(device)).removeprefix("torch.")
    print(f"{device_name(device)}, torch {torch.__version__}, {dtype}", flush=True)
    share_cores(device)
    return run_jobs(jobs, os.cpu_count() or 1, time.time() + seconds)


def gather(
    jobs: Mapping[str, Callable[[float], Callable[[], Findings]]], device: torch.device, seconds: float
) -> Findings:
    findings = Findings()
    for name, answer in answers(jobs, device, seconds):
        findings.take(name, answer)
    return findings


def host_mark(timing: Timing) -> str:
    """Follows a time that is not the GPU's alone."""
    return " (with host time)" * timing.waited_for_host
