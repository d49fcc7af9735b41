"""The job of one case: compiles and checks each side, then times those that are right."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.findings import Findings
from benchmarks.harness.timing import time_on_the_clock
from benchmarks.harness.trainer import quick_tuning
from benchmarks.inputs.kernel_times import kernel_times
from benchmarks.inputs.sides import SAMPLES, Absent, Case, Entry, Side
from benchmarks.lengths.calls import WRONG

TITLE = (
    "Forward + backward with new data at each step: wall time in ms, and the worst relative error against float64. "
    "Shapes are batch x heads x tokens x head size. "
    "One by one is peer / ours if the host waits after each step, and so cannot build a mask during the one before"
)
_FAILED, _SKIPPED = "failed", "skipped"
_LEAST_SECONDS_PER_PEER = 20


def prepare(
    name: str, case: Case, cache: Path, device: torch.device, rounds: int, profiles: bool, ready_by: float
) -> Callable[[], Findings]:
    """`cache` is an empty folder, so that no call finds a layout that an earlier run planned."""
    os.environ["LAYOUTC_CACHE_DIR"] = str(cache)
    torch.manual_seed(0)
    race = _Race(name, case, device)
    for entry in race.entries:
        # A job that is still compiling at the deadline would lose its other sides too.
        if race.sides and time.time() + _LEAST_SECONDS_PER_PEER > ready_by:
            race.findings.failures.append(f"{race.label(entry)}: skipped to meet the deadline")
            race.untimed[entry] = _SKIPPED
        else:
            race.enter(entry)
    gc.freeze()
    return lambda: race.measure(rounds, profiles)


class _Race:
    def __init__(self, name: str, case: Case, device: torch.device) -> None:
        self.name, self.shape, self.device, self.findings = name, case.shape, device, Findings()
        self.entries = case.entries(device)
        self.sides: dict[Entry, Side] = {}
        self.errors: dict[Entry, str] = {}
        self.untimed: dict[Entry, str] = dict.fromkeys(self.entries, _FAILED)
        """What stands in place of a time."""

    def label(self, entry: Entry) -> str:
        return ", ".join(filter(None, (self.name, entry.name, entry.setting)))

    def enter(self, entry: Entry) -> None:
        started = time.time()
        with self.findings.attempt(self.label(entry)), quick_tuning(entry.setting):
            try:
                self._admit(entry, entry.build())
            except Absent as reason:
                self.untimed[entry] = str(reason)
        torch.cuda.empty_cache()
        state = "ready" if entry in self.sides else self.untimed[entry]
        print(f"{self.label(entry)}: {state} ({time.time() - started:.0f} s)", flush=True)

    def _admit(self, entry: Entry, side: Side) -> None:
        for _ in range(side.warm_up_steps):
            side.step()
        checks = side.check()
        if checks:
            # One fault tends to spoil them all, so only the worst is described.
            worst = max(checks, key=lambda check: (bool(check.failures), max(check.errors.values())))
            self.errors[entry] = self.findings.record(self.label(entry), worst)
        if any(check.failures for check in checks):
            self.untimed[entry] = WRONG
        else:
            self.sides[entry] = side

    def measure(self, rounds: int, profiles: bool) -> Findings:
        for entry, side in list(self.sides.items()):
            if side.retune:
                del self.sides[entry]
                with self.findings.attempt(self.label(entry)):
                    side.retune()
                    self._admit(entry, side)
        steps = {self.label(entry): side.step for entry, side in self.sides.items()}
        queued, waited = (time_on_the_clock(steps, calls, rounds, self.device).values() for calls in (SAMPLES, 1))
        self._report(dict(zip(self.sides, queued, strict=True)), dict(zip(self.sides, waited, strict=True)))
        # Last, because the profiler slows later launches.
        for entry in (entry for entry in self.sides if profiles and entry.is_layoutc):
            with self.findings.attempt(f"{self.label(entry)}, the profile"):
                rows = kernel_times(self.sides[entry].step, self.device)
                self.findings.tables[f"Kernels in one step of {self.label(entry)}"] = rows
        torch.cuda.empty_cache()
        return self.findings

    def _report(self, times: dict[Entry, float], waited: dict[Entry, float]) -> None:
        ours, *peers = self.entries
        for name in dict.fromkeys(peer.name for peer in peers):
            settings = [peer for peer in peers if peer.name == name]
            peer = min(settings, key=lambda entry: times.get(entry, float("inf")))
            shown = f"{name} ({peer.setting})" if peer.setting and peer in times else name
            row = {"case": self.name, "shape": str(self.shape), "peer": shown}
            for heading, entry in (("ours, ms", ours), ("peer, ms", peer)):
                row[heading] = f"{times[entry]:.2f}" if entry in times else self.untimed[entry]
            ratios = {
                "ours / peer": (times, ours, peer),
                "peer / ours": (times, peer, ours),
                "one by one": (waited, peer, ours),
            }
            for heading, (taken, above, below) in ratios.items():
                row[heading] = f"{taken[above] / taken[below]:.2f}x" if ours in taken and peer in taken else "-"
            row |= {"our error": self.errors.get(ours, "-"), "peer's error": self.errors.get(peer, "-")}
            self.findings.add(TITLE, row)
