"""Who races in a case of the suite, and which of their mishaps fail it."""

from __future__ import annotations

import gc
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

import layoutc as lc
from benchmarks.cases import SUITE_FOLDER, Case, document_bounds
from benchmarks.harness import block_masks
from benchmarks.harness.reference import Extras, FullReference
from benchmarks.harness.sequences import packed_attention
from benchmarks.masks import mask_mod
from layoutc.bench import flex, masks
from layoutc.bench.contender import Contender
from layoutc.bench.race import DENSE_BACKENDS, Entry, Race
from layoutc.bench.reference import Inputs
from layoutc.bench.results import FLASH_MODES, OURS, flash_version

BASELINE = "layoutc baseline"
PEERS = ("all", "flex-default", "flash", "dense", "none")
_SECONDS_PER_FLEX_SETTING = 20
_SECONDS_FOR_FLASH = 20
_MOST_DENSE_TOKENS = 32768


@dataclass(frozen=True)
class Options:
    device: torch.device
    dtype: torch.dtype
    peers: str
    rounds: int
    backends: tuple[str, ...] = ()
    """Our backends that race beside the default."""

    def dtype_of(self, case: Case) -> torch.dtype:
        return getattr(torch, case.dtype) if case.dtype else self.dtype

    @property
    def flex_settings(self) -> list[str]:
        if self.peers == "all" and self.device.type == "cuda":
            return list(flex.SETTINGS)
        return [flex.DEFAULT] if self.peers in ("all", "flex-default") else []

    @property
    def wants_flash(self) -> bool:
        return self.peers not in ("dense", "none")

    @property
    def races_flash(self) -> bool:
        return self.wants_flash and flash_version() is not None

    def memory_allowance(self, case: Case) -> int:
        """The GPU memory that the case's process is expected to need, its CUDA context included."""
        # FlashAttention-4 may need the four inputs again, in its own memory layout.
        tensors = 14 + 4 * (self.races_flash and not case.tokens_first)
        return (2 << 30) + tensors * math.prod(case.shape[:3]) * max(case.head_dims) * self.dtype_of(case).itemsize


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
    lineup = _Lineup(case, options)
    lineup.enter_all(ready_by)
    lineup.judge()
    # Compiling leaves millions of objects, which would make every later collection slow.
    gc.freeze()
    return lineup.measure


def on_backend(backend: str) -> str:
    """The name under which one of `Options.backends` races."""
    return f"{OURS} {backend}"


class _Lineup:
    def __init__(self, case: Case, options: Options) -> None:
        self.case, self.options = case, options
        self.race = Race(options.device)
        self.outcome = Outcome(case, entries=self.race.entries, notes=[case.note] if case.note else [])

    def enter_all(self, ready_by: float) -> None:
        case, device = self.case, self.options.device
        allowed, inputs, reference = self._workload(case)
        pairs_per_block = block_masks.pairs_per_block(allowed, case.tokens, device, case.heads, case.distinct_heads)
        self.outcome.pairs = int(pairs_per_block.sum()) * case.batch * case.heads // len(pairs_per_block)
        self._enter_ours(OURS, lc.attention, case, inputs, reference)
        for backend in self.options.backends:
            self._enter_ours(on_backend(backend), partial(lc.attention, backend=backend), case, inputs, reference)
        if case.baseline:
            self._enter_ours(BASELINE, lc.attention, case.baseline, *self._workload(case.baseline)[1:])
            return
        if self.options.peers != "none" and case.tokens > _MOST_DENSE_TOKENS:
            self.outcome.notes.append(f"dense SDPA is left out above {_MOST_DENSE_TOKENS:,} tokens")
        elif self.options.peers != "none" and device.type == "cpu" and case.value_dim:
            self.outcome.notes.append("on the CPU, fused SDPA takes no other head size for v")
        elif self.options.peers != "none":
            self.race.enter_dense(inputs, case.causal)
            if not self.race.entries.keys() & DENSE_BACKENDS.keys():
                self.outcome.problems.append("no fused SDPA backend ran")
        if self.options.races_flash:
            self._enter_flash(inputs, reference, ready_by)

        def build_flex(setting: flex.Setting) -> Contender:
            mask = block_masks.block_mask(allowed, pairs_per_block, case.tokens, setting.block)
            return Contender(flex.compiled(setting, mask), inputs, has_backward=device.type == "cuda")

        for name in self.options.flex_settings if case.with_flex else ():
            if time.time() + _SECONDS_PER_FLEX_SETTING > ready_by:
                self.outcome.problems.append(f"{name} was skipped to meet the deadline")
            else:
                self.race.enter_flex(name, partial(build_flex, flex.SETTINGS[name]), reference)

    def _workload(self, case: Case) -> tuple[masks.MaskMod, Inputs, FullReference]:
        allowed = mask_mod(case, self.options.device)
        dtype = self.options.dtype_of(case)
        inputs = Inputs.random(case.shape, dtype, self.options.device, case.kv_heads, case.tokens_first, case.value_dim)
        cap = case.softcap
        extras = Extras(lambda scores, *_: cap * (scores / cap).tanh()) if cap else None
        return allowed, inputs, FullReference(inputs, allowed, extras=extras)

    def _enter_flash(self, inputs: Inputs, reference: FullReference, ready_by: float) -> None:
        if time.time() + _SECONDS_FOR_FLASH > ready_by:
            self.outcome.problems.append("FlashAttention-4 was skipped to meet the deadline")
            return
        case = self.case
        layout = lc.compile(case.pattern(), case.tokens, case.heads)
        if form := self.race.enter_flash(FLASH_MODES, layout, inputs, reference, case.softcap):
            self.outcome.notes.append(f"FlashAttention-4 is given {form}")

    def _enter_ours(
        self, name: str, attention: Callable[..., Tensor], case: Case, inputs: Inputs, reference: FullReference
    ) -> None:
        if case.softcap:
            attention = partial(attention, softcap=case.softcap)

        def build() -> Contender:
            if case.pattern_name == "documents":
                attend = partial(attention, pattern=lc.load(SUITE_FOLDER / "documents.yaml"))
                return Contender(packed_attention(attend, np.diff(document_bounds(case.tokens)), inputs), inputs)
            return Contender(partial(attention, pattern=case.pattern()), inputs)

        self.race.enter(name, build, reference)

    def judge(self) -> None:
        for name, absence in self.race.absences.items():
            if absence.is_expected or (name in DENSE_BACKENDS and not absence.out_of_memory):
                self.outcome.notes.append(f"{name} cannot run here: {absence.reason}")
            else:
                print(absence.trace, file=sys.stderr, flush=True)
                self.outcome.problems.append(f"{name} raised {absence.reason}")
        for name, entry in self.race.entries.items():
            for failure in entry.check.failures if entry.check else ():
                print(f"WRONG RESULT {self.case.name}, {name}: {failure}", flush=True)
                self.outcome.problems.append(f"{name} gave a wrong result: {failure}")

    def measure(self) -> Outcome:
        self.race.measure(self.options.rounds)
        self.outcome.notes += self.race.notes
        for name, entry in self.race.entries.items():
            if entry.timing and entry.timing.waited_for_host:
                self.outcome.notes.append(f"the time of {name} includes waiting for the host")
        return self.outcome
