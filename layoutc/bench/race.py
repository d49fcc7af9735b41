"""Contenders on one problem: each is compiled and checked, and later, with the device to themselves, all are timed."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from layoutc.bench import flash, flex
from layoutc.bench.contender import Contender, Unsupported
from layoutc.bench.memory import allocated_bytes
from layoutc.bench.processes import Failure
from layoutc.bench.reference import Check, Inputs, Reference
from layoutc.bench.timing import Timing, time_interleaved
from layoutc.layout.layout import Layout

DENSE_BACKENDS = {
    "sdpa cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa flash": SDPBackend.FLASH_ATTENTION,
    "sdpa efficient": SDPBackend.EFFICIENT_ATTENTION,
}
Build = Callable[[], Contender]


@dataclass
class Entry:
    """What was measured of one contender. Dense SDPA computes something else, and has no check."""

    setup_seconds: float
    resident_bytes: int
    """What stays between calls: our tables, or Flex's block mask."""
    check: Check | None
    timing: Timing | None = None
    peak_bytes: int | None = None


class Race:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.entries: dict[str, Entry] = {}
        self.absences: dict[str, Failure] = {}
        self.notes: list[str] = []
        self._contenders: dict[str, Contender] = {}

    def enter(self, name: str, build: Build, reference: Reference | None) -> None:
        """Builds, runs and checks a contender. If it raises, that goes to `absences`."""
        try:
            self._enter(name, build, reference)
        except Exception as error:
            self.absences[name] = _absence(error)
        self._release_memory()

    def enter_dense(self, inputs: Inputs, causal: bool) -> None:
        """Each of SDPA's fused backends, with no mask."""
        for name in DENSE_BACKENDS if self.device.type == "cuda" else ["sdpa flash"]:
            attend = partial(dense_attention, backend=DENSE_BACKENDS[name], causal=causal)
            with warnings.catch_warnings(action="ignore"):
                self.enter(name, partial(Contender, attend, inputs), None)

    def enter_flex(self, name: str, build: Build, reference: Reference) -> None:
        """`name` is one of `flex.SETTINGS`."""
        setting = flex.SETTINGS[name]
        if setting.kernel_options:
            try:
                with flex.without_duplicate_candidates(setting.block):
                    self._enter(name, build, reference)
                self._release_memory()
                return
            except Exception as error:
                self.notes.append(f"{name} falls back to the full max-autotune after {Failure.after(error).reason}")
        self.enter(name, build, reference)

    def enter_flash(
        self, modes: Collection[str], layout: Layout, inputs: Inputs, reference: Reference, softcap: float | None = None
    ) -> str | None:
        """FlashAttention-4 in some of `FLASH_MODES`. Returns the form in which it is given the pattern, if it is."""
        try:
            # Made before any entry, or its copy of the inputs would count twice in its peak memory.
            problem = flash.Problem.of(layout, inputs, softcap)
        except Exception as error:
            self.absences |= dict.fromkeys(modes, _absence(error))
            return None
        for mode in modes:
            self.enter(mode, partial(problem.contender, mode), reference)
        return str(problem.form)

    def _enter(self, name: str, build: Build, reference: Reference | None) -> None:
        started, allocated_before = time.perf_counter(), allocated_bytes()
        contender = build()
        results = contender.results()
        check = reference.check(results) if reference else None
        del results
        resident_bytes = allocated_bytes() - allocated_before if self.device.type == "cuda" else contender.mask_bytes
        self._contenders[name] = contender
        self.entries[name] = Entry(time.perf_counter() - started, resident_bytes, check)

    def measure(self, rounds: int) -> None:
        """Fills in the entries' times and peak memory."""
        for name, contender in self._contenders.items():
            if contender.has_backward:
                self.entries[name].peak_bytes = contender.step_bytes() + self.entries[name].resident_bytes
        phases = {name: contender.phases() for name, contender in self._contenders.items()}
        dense = {name: phases.pop(name) for name in DENSE_BACKENDS if name in phases}
        if dense:
            # Dense attention is slow enough to take most of the run, so only its fastest backend goes on.
            trial = time_interleaved(dense, 1, self.device)
            fastest = min(trial, key=lambda name: sum(trial[name].milliseconds))
            phases[fastest] = dense[fastest]
        for name, timing in time_interleaved(phases, rounds, self.device).items():
            self.entries[name].timing = timing
        self._release_memory()

    def _release_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def _absence(error: Exception) -> Failure:
    return Failure(str(error), is_expected=True) if isinstance(error, Unsupported) else Failure.after(error)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, *, backend: SDPBackend, causal: bool) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
