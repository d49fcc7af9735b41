"""The job of one comparison: compiles and checks each side, then times those that are right."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.findings import Findings, host_mark
from benchmarks.harness import block_masks
from benchmarks.harness.trainer import quick_tuning
from benchmarks.lengths.calls import WRONG
from layoutc.bench import flex
from layoutc.bench.contender import Attend, Contender
from layoutc.bench.masks import MaskMod
from layoutc.bench.reference import Check
from layoutc.bench.timing import time_interleaved

TITLE = (
    "In ms, forward / backward, and the worst relative error against float64. The ratios are of the sums. "
    "Flex best takes its quickest setting in each direction"
)
FLEX_BEST = "Flex best"
_LEAST_SECONDS_PER_PEER = 20

Judge = Callable[[Sequence[Tensor]], Check]


class Side(NamedTuple):
    name: str
    build: Callable[[], Contender]
    judge: Judge
    flex_setting: str = ""


Lineup = Callable[[torch.device], list[Side]]
"""Gives the side in question, then its peers."""


def flex_sides(
    allowed: MaskMod,
    q: Tensor,
    contender: Callable[[Attend], Contender],
    judge: Judge,
    score_mod: Callable[..., Tensor] | None = None,
) -> list[Side]:
    """For a mask that all heads share."""
    tokens = q.shape[2]
    pairs = cache(partial(block_masks.pairs_per_block, allowed, tokens, q.device))

    def build(setting: flex.Setting) -> Contender:
        mask = block_masks.block_mask(allowed, pairs(), tokens, setting.block)
        return contender(flex.compiled(setting, mask, score_mod))

    return [Side(FLEX_BEST, partial(build, setting), judge, name) for name, setting in flex.SETTINGS.items()]


def prepare(name: str, lineup: Lineup, device: torch.device, rounds: int, ready_by: float) -> Callable[[], Findings]:
    torch.manual_seed(0)
    duel = _Duel(name, device, lineup(device))
    for side in duel.sides:
        if side.flex_setting and device.type != "cuda":
            duel.untimed[side.name] = "needs a GPU"
        elif side.flex_setting and time.time() + _LEAST_SECONDS_PER_PEER > ready_by:
            duel.findings.failures.append(f"{duel.label(side)}: skipped to meet the deadline")
        else:
            duel.enter(side)
    gc.freeze()
    return partial(duel.measure, rounds)


class _Duel:
    def __init__(self, name: str, device: torch.device, sides: list[Side]) -> None:
        self.name, self.device, self.sides, self.findings = name, device, sides, Findings()
        self.contenders: dict[Side, Contender] = {}
        self.errors: dict[str, str] = {}
        self.untimed = dict.fromkeys((side.name for side in sides), "failed")
        """What stands in place of a time."""

    def label(self, side: Side) -> str:
        return f"{self.name}, {side.flex_setting or side.name}"

    def enter(self, side: Side) -> None:
        with self.findings.attempt(self.label(side)), quick_tuning(side.flex_setting):
            contender = side.build()
            check = side.judge(contender.results())
            error = self.findings.record(self.label(side), check)
            self.errors[side.name] = max(self.errors.get(side.name, error), error, key=float)
            if check.failures:
                self.untimed[side.name] = WRONG
            else:
                self.contenders[side] = contender
        torch.cuda.empty_cache()

    def measure(self, rounds: int) -> Findings:
        phases = {self.label(side): contender.phases() for side, contender in self.contenders.items()}
        timings = time_interleaved(phases, rounds, self.device) if phases else {}
        cells, totals = dict(self.untimed), {}
        for name in cells:
            if own := [timings[self.label(side)] for side in self.contenders if side.name == name]:
                best = list(map(min, zip(*(timing.milliseconds for timing in own), strict=True)))
                cells[name] = "{:.2f} / {:.2f}".format(*best) + max(map(host_mark, own))
                totals[name] = sum(best)
        ours, *peers = cells
        for peer in peers:
            row = {"case": self.name, "ours": ours, "peer": peer, "ours, ms": cells[ours], "peer, ms": cells[peer]}
            for heading, above, below in (("ours / peer", ours, peer), ("peer / ours", peer, ours)):
                row[heading] = f"{totals[above] / totals[below]:.2f}x" if {ours, peer} <= totals.keys() else "-"
            errors = {"our error": self.errors.get(ours, "-"), "peer's error": self.errors.get(peer, "-")}
            self.findings.add(TITLE, row | errors)
        return self.findings
