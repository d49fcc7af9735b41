"""One case of `layoutc bench`: any pattern against the peers, in a process of its own."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import layoutc as lc
from layoutc.bench import flex, masked, masks
from layoutc.bench.contender import Contender
from layoutc.bench.processes import Failure, run_alone
from layoutc.bench.race import DENSE_BACKENDS, Race
from layoutc.bench.reference import Inputs, Reference
from layoutc.bench.results import FLASH_MODES, OURS, Case, Result


@dataclass(frozen=True)
class Comparison:
    pattern: lc.Pattern
    layer: int | None
    case: Case
    device: torch.device
    rounds: int

    def run(self, peers: Sequence[str]) -> list[Result]:
        """layoutc's result, then each peer's."""
        results = self._run_together([OURS, *peers])
        return [result.over(results[0]) for result in results]

    def _run_together(self, names: Sequence[str]) -> list[Result]:
        answer = run_alone(partial(self.prepare, names))
        if not isinstance(answer, Failure):
            return list(answer)
        if len(names) == 1:
            return [Result(names[0], "out of memory" if answer.out_of_memory else "cannot run", note=answer.reason)]
        # One of them took the process down. Apart, it fails alone.
        return [result for name in names for result in self._run_together([name])]

    def prepare(self, names: Sequence[str]) -> Callable[[], list[Result]]:
        """A job for `processes`."""
        # What PyTorch says of a peer's settings is not the user's to act on, and ours are known from the figures.
        warnings.simplefilter("ignore")
        race, variants = self._enter(names)
        gc.freeze()

        def measure() -> list[Result]:
            race.measure(self.rounds)
            return [_result(race, name, variants.get(name, [name])) for name in names]

        return measure

    def _enter(self, names: Sequence[str]) -> tuple[Race, dict[str, Collection[str]]]:
        """The race, and the entries of each peer that runs in several ways."""
        case, on_gpu = self.case, self.device.type == "cuda"
        layout = self._compile(self.pattern)
        allowed = masks.exported(layout, self.device)
        mask_heads = 1 if len(layout.contents.plans) == 1 else case.heads
        causal = self._compile(self.pattern - lc.causal()).density == 0
        torch.manual_seed(0)
        shape = case.batch, case.heads, case.seq_len, case.head_dim
        inputs = Inputs.random(shape, getattr(torch, case.dtype), self.device)
        reference = Reference(inputs, allowed)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return lc.attention(q, k, v, layout)

        def build_flex(setting: flex.Setting) -> Contender:
            mask = layout.to_flex(self.device, block=setting.block)
            mask.mask_mod = masks.block_lookup(layout, causal, self.device) or mask.mask_mod
            return Contender(flex.compiled(setting, mask), inputs, has_backward=on_gpu)

        builds = {
            OURS: partial(Contender, attend, inputs, mask_bytes=layout.contents.nbytes),
            "naive": partial(masked.naive, inputs, allowed, mask_heads),
            "sdpa": partial(masked.sdpa, inputs, allowed, mask_heads),
        }
        flex_settings = list(flex.SETTINGS) if on_gpu else [flex.DEFAULT]
        race = Race(self.device)
        for name in names:
            if name == "dense":
                race.enter_dense(inputs, causal)
            elif name == "flex":
                for setting in flex_settings:
                    race.enter_flex(setting, partial(build_flex, flex.SETTINGS[setting]), reference)
            elif name not in FLASH_MODES:
                race.enter(name, builds[name], reference)
        if modes := [name for name in names if name in FLASH_MODES]:
            race.enter_flash(modes, layout, inputs, reference)
        return race, {"dense": DENSE_BACKENDS, "flex": flex_settings}

    def _compile(self, pattern: lc.Pattern) -> lc.Layout:
        return lc.compile(pattern, self.case.seq_len, self.case.heads, layer=self.layer)


def _result(race: Race, name: str, variants: Collection[str]) -> Result:
    """The best figures among the variants that gave the right answer. A wrong answer gets no figures."""
    entries = [entry for variant, entry in race.entries.items() if variant in variants]
    if not entries:
        absence = next(absence for variant, absence in race.absences.items() if variant in variants)
        return Result(name, "out of memory" if absence.out_of_memory else "cannot run", note=absence.reason)
    checks = [entry.check for entry in entries if entry.check]
    right = [entry for entry in entries if not (entry.check and entry.check.failures)]
    if not right:
        return Result(name, "wrong result", note="; ".join(checks[0].failures))

    timings = [entry.timing for entry in right if entry.timing]
    forward, *backward = map(min, zip(*(timing.milliseconds for timing in timings), strict=True))
    notes = [] if backward else ["it has no backward pass on the CPU"]
    if any(timing.waited_for_host for timing in timings):
        notes.append("the times include waiting for the host")
    if name == "flex" and len(right) < len(variants):
        notes.append(f"only {len(right)} of its {len(variants)} settings ran and gave the right answer")
    return Result(
        name,
        "ok",
        forward_ms=forward,
        backward_ms=backward[0] if backward else None,
        peak_bytes=min((entry.peak_bytes for entry in right if entry.peak_bytes), default=None),
        error=max((max(check.errors.values()) for check in checks if not check.failures), default=None),
        note="; ".join(notes),
    )
