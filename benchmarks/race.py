"""One case: compiles and checks every contender, and later, with the device to itself, times them."""

from __future__ import annotations

import gc
import math
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import layoutc as lc
from benchmarks import flex, masks
from benchmarks.cases import Case
from benchmarks.contender import Contender, allocated_bytes
from benchmarks.reference import Check, Inputs, Reference
from benchmarks.timing import Timing, time_interleaved

OURS = "layoutc"
BASELINE = "layoutc baseline"
DENSE_BACKENDS = {
    "sdpa cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa flash": SDPBackend.FLASH_ATTENTION,
    "sdpa efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PEERS = ("all", "flex-default", "dense", "none")
_SECONDS_PER_FLEX_SETTING = 20


@dataclass(frozen=True)
class Options:
    device: torch.device
    dtype: torch.dtype
    peers: str
    rounds: int

    @property
    def flex_settings(self) -> list[str]:
        if self.peers == "all" and self.device.type == "cuda":
            return list(flex.SETTINGS)
        return [flex.DEFAULT] if self.peers in ("all", "flex-default") else []

    def memory_allowance(self, case: Case) -> int:
        """The GPU memory that the case's process is expected to need, its CUDA context included."""
        return (2 << 30) + 14 * math.prod(case.shape) * self.dtype.itemsize


@dataclass
class Entry:
    """What was measured of one contender. Dense SDPA computes something else, and has no check."""

    setup_seconds: float
    resident_bytes: int
    """What stays on the GPU between calls: our tables, or Flex's block mask."""
    check: Check | None
    timing: Timing | None = None
    peak_bytes: int | None = None


@dataclass
class Outcome:
    case: Case
    pairs: int = 0
    entries: dict[str, Entry] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def prepare(case: Case, options: Options, ready_by: float) -> Callable[[], Outcome]:
    """Does everything that may share the machine, and returns the part that may not. `ready_by` is a `time.time()`."""
    if options.device.type == "cuda":
        # A case that runs away must fail alone, rather than starve the processes beside it.
        total = torch.cuda.get_device_properties(options.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(2 * options.memory_allowance(case) / total, 1.0))
    race = Race(case, options)
    race.enter_all(ready_by)
    # Compiling leaves millions of objects, which would make every later collection slow.
    gc.freeze()
    return race.measure


class Race:
    def __init__(self, case: Case, options: Options) -> None:
        self.case, self.options = case, options
        self.outcome = Outcome(case, notes=[case.note] if case.note else [])
        self.contenders: dict[str, Contender] = {}

    def enter_all(self, ready_by: float) -> None:
        case, device = self.case, self.options.device
        allowed, inputs, reference = self._workload(case)
        pairs_per_block = masks.pairs_per_block(case, allowed, device)
        self.outcome.pairs = int(pairs_per_block.sum()) * case.batch * case.heads // len(pairs_per_block)
        self._enter_ours(OURS, case, inputs, reference)
        if case.baseline:
            self._enter_ours(BASELINE, case.baseline, *self._workload(case.baseline)[1:])
            return
        if self.options.peers != "none":
            self._enter_dense(inputs)

        def build_flex(setting: flex.Setting) -> Contender:
            attend = flex.compiled(setting, allowed, pairs_per_block, case.tokens)
            return Contender(attend, inputs, has_backward=device.type == "cuda")

        for name in self.options.flex_settings:
            if time.time() + _SECONDS_PER_FLEX_SETTING > ready_by:
                self.outcome.problems.append(f"{name} was skipped to meet the deadline")
            else:
                self._enter_flex(name, partial(build_flex, flex.SETTINGS[name]), reference)

    def _workload(self, case: Case) -> tuple[masks.MaskMod, Inputs, Reference]:
        allowed = masks.mask_mod(case, self.options.device)
        inputs = Inputs.random(case.shape, self.options.dtype, self.options.device)
        return allowed, inputs, Reference(inputs, allowed)

    def _enter_ours(self, name: str, case: Case, inputs: Inputs, reference: Reference) -> None:
        pattern = case.pattern()
        self._enter_or_report(
            name, lambda: Contender(lambda q, k, v: lc.attention(q, k, v, pattern), inputs), reference
        )

    def _enter_dense(self, inputs: Inputs) -> None:
        for name in DENSE_BACKENDS if self.options.device.type == "cuda" else ["sdpa flash"]:
            attend = partial(dense_attention, backend=DENSE_BACKENDS[name], causal=self.case.causal)
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._enter(name, partial(Contender, attend, inputs), None)
            except torch.OutOfMemoryError:
                self.outcome.problems.append(f"{name} ran out of memory")
            except RuntimeError as error:
                self.outcome.notes.append(f"{name} cannot run here: {_brief(error)}")
        if not self.contenders.keys() & DENSE_BACKENDS.keys():
            self.outcome.problems.append("no fused SDPA backend ran")

    def _enter_flex(self, name: str, build: Callable[[], Contender], reference: Reference) -> None:
        setting = flex.SETTINGS[name]
        if setting.kernel_options:
            try:
                with flex.without_duplicate_candidates(setting.block):
                    self._enter(name, build, reference)
                return
            except Exception as error:
                note = f"{name} falls back to the full, slow max-autotune after {_brief(error)}"
                print(f"WARNING {self.case.name}: {note}", flush=True)
                self.outcome.notes.append(note)
        self._enter_or_report(name, build, reference)

    def _enter_or_report(self, name: str, build: Callable[[], Contender], reference: Reference) -> None:
        try:
            self._enter(name, build, reference)
        except Exception as error:
            traceback.print_exc()
            self.outcome.problems.append(f"{name} raised {_brief(error)}")

    def _enter(self, name: str, build: Callable[[], Contender], reference: Reference | None) -> None:
        started, allocated_before = time.perf_counter(), allocated_bytes()
        contender = build()
        results = contender.results()
        check = reference.check(results) if reference else None
        del results
        resident_bytes = allocated_bytes() - allocated_before
        self._release_memory()
        self.contenders[name] = contender
        self.outcome.entries[name] = Entry(time.perf_counter() - started, resident_bytes, check)
        for failure in check.failures if check else ():
            print(f"WRONG RESULT {self.case.name}, {name}: {failure}", flush=True)
            self.outcome.problems.append(f"{name} gave a wrong result: {failure}")

    def measure(self) -> Outcome:
        device, entries = self.options.device, self.outcome.entries
        if device.type == "cuda":
            for name, contender in self.contenders.items():
                entries[name].peak_bytes = contender.step_bytes() + entries[name].resident_bytes
        phases = {name: contender.phases() for name, contender in self.contenders.items()}
        dense = {name: phases.pop(name) for name in DENSE_BACKENDS if name in phases}
        if dense:
            # Dense attention is slow enough to take most of the run, so only its fastest backend goes on.
            trial = time_interleaved(dense, 1, device)
            fastest = min(trial, key=lambda name: sum(trial[name].milliseconds))
            phases[fastest] = dense[fastest]
        for name, timing in time_interleaved(phases, self.options.rounds, device).items():
            entries[name].timing = timing
            if timing.waited_for_host:
                self.outcome.notes.append(f"the time of {name} includes waiting for the host")
        self._release_memory()
        return self.outcome

    def _release_memory(self) -> None:
        if self.options.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def dense_attention(q: Tensor, k: Tensor, v: Tensor, *, backend: SDPBackend, causal: bool) -> Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
