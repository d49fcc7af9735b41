"""Turns outcomes into the figures that are printed and saved."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks import cases
from benchmarks.harness.reference import FullCheck
from benchmarks.harness.timing import Ceilings
from benchmarks.lineup import BASELINE, Options, Outcome, on_backend
from benchmarks.table import markdown, table
from layoutc.bench import flex
from layoutc.bench.race import DENSE_BACKENDS
from layoutc.bench.results import OURS

FLEX_BEST = "flex best"
DENSE = "dense"
# Forward, then backward: operations per allowed pair and head dimension, and tensors read or written once.
_OPERATIONS = (4, 10)
_TENSORS = (4, 8)
_RACED = {"The suite": cases.SUITE, "Further patterns": cases.EXTRA, "Other dtypes, heads and shapes": cases.VARIANTS}
_TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Report:
    options: Options
    ceilings: Ceilings

    @property
    def backends(self) -> list[str]:
        return [on_backend(backend) for backend in self.options.backends]

    def times(self, outcome: Outcome) -> dict[str, list[float]]:
        """Milliseconds by column: forward, then backward where there is one."""
        timed = {name: entry.timing.milliseconds for name, entry in outcome.entries.items() if entry.timing}
        columns = {name: timed[name] for name in (OURS, *self.backends, BASELINE, flex.DEFAULT) if name in timed}
        if flex.SETTINGS.keys() <= timed.keys():
            columns[FLEX_BEST] = [min(phase) for phase in zip(*map(timed.get, flex.SETTINGS), strict=True)]
        if dense := _fastest_dense(outcome):
            columns[DENSE] = timed[dense]
        return columns

    def speedups(self, outcome: Outcome) -> dict[str, float]:
        """Over each peer, for forward + backward."""
        times = self.times(outcome)
        return {
            peer: sum(times[peer]) / sum(times[OURS])
            for peer in (*self.backends, flex.DEFAULT, FLEX_BEST, DENSE)
            if OURS in times and len(times.get(peer, ())) == 2
        }

    def over_baseline(self, outcome: Outcome) -> float | None:
        """Time per token of forward + backward, over that of the case's baseline."""
        case, times = outcome.case, self.times(outcome)
        if not (case.baseline and OURS in times and BASELINE in times):
            return None
        return sum(times[OURS]) / sum(times[BASELINE]) * case.baseline.batch / case.batch

    def floor(self, outcome: Outcome) -> list[float]:
        """Milliseconds for the arithmetic on allowed pairs or for one pass over the tensors, whichever is longer."""
        case = outcome.case
        compute = outcome.pairs * case.head_dim / self.ceilings.flops_per_second
        # Half of the tensors have the query's heads, and half the key's.
        elements = math.prod(case.shape) * (1 + (case.kv_heads or case.heads) / case.heads) / 2
        traffic = elements * self.options.dtype_of(case).itemsize / self.ceilings.bytes_per_second
        return [1e3 * max(n * compute, m * traffic) for n, m in zip(_OPERATIONS, _TENSORS, strict=True)]

    def geometric_means(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        """Of the speed-ups over each peer that ran in all the cases, leaving out cases that had a problem."""
        speedups = [self.speedups(outcome) for outcome in outcomes if not outcome.problems]
        peers = [peer for peer in next(iter(speedups), {}) if all(peer in s for s in speedups)]
        return {peer: statistics.geometric_mean(s[peer] for s in speedups) for peer in peers}

    def growth(self, outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
        """Forward + backward for each allowed pair, of the patterns that ran at several lengths and otherwise alike."""
        by_pattern: dict[str, list[Outcome]] = {}
        for outcome in sorted(outcomes, key=lambda outcome: outcome.case.tokens):
            if not (outcome.problems or outcome.case.condition or outcome.case.baseline):
                by_pattern.setdefault(outcome.case.pattern_name, []).append(outcome)
        return [
            {
                "case": outcome.case.name,
                "tokens": outcome.case.tokens,
                "density": _density(outcome),
                "picoseconds_per_pair": {
                    name: 1e9 * sum(times) / outcome.pairs
                    for name, times in self.times(outcome).items()
                    if len(times) == 2
                },
            }
            for members in by_pattern.values()
            if members[0].case.tokens < members[-1].case.tokens
            for outcome in members
        ]

    def line(self, outcome: Outcome) -> str:
        cells = self._speed_row(outcome)
        name = cells.pop("case")
        return f"{name}: " + ", ".join([*(f"{heading} {cell}" for heading, cell in cells.items()), *outcome.problems])

    def tables(self, outcomes: Sequence[Outcome]) -> str:
        units = "ms forward / backward; speed-ups are of their sum"
        parts = [table("Efficiency, memory and error of layoutc", [self._detail_row(o) for o in outcomes])]
        for title, group in _RACED.items():
            if members := _within(group, outcomes):
                rows = [self._speed_row(outcome) for outcome in members]
                if means := self.geometric_means(members):
                    sound = sum(not outcome.problems for outcome in members)
                    rows.append({"case": f"geomean, {sound} of {len(group)}"} | _speedup_cells(means))
                parts.append(table(f"{title} ({units})", rows))
        if members := _within(cases.BASELINED, outcomes):
            parts.append(table("Against our own runs (ms forward / backward)", [self._speed_row(o) for o in members]))
        if growth := self.growth(outcomes):
            parts.append(markdown("Picoseconds forward + backward for each allowed pair", [*map(_growth_row, growth)]))
        for title, group in (("The patterns", cases.SUITE | cases.EXTRA), ("The variants", cases.VARIANTS)):
            if members := [outcome for outcome in _within(group, outcomes) if OURS in self.times(outcome)]:
                parts.append(markdown(f"{title}, for the docs", [self._docs_row(outcome) for outcome in members]))
        parts.append("")
        parts += [f"note, {outcome.case.name}: {note}" for outcome in outcomes for note in outcome.notes]
        parts += [f"FAILED {outcome.case.name}: {problem}" for outcome in outcomes for problem in outcome.problems]
        return "\n".join(parts)

    def as_json(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        return {
            "ceilings": asdict(self.ceilings),
            "suite_geometric_mean": self.geometric_means(_within(cases.SUITE, outcomes)),
            "extra_geometric_mean": self.geometric_means(_within(cases.EXTRA, outcomes)),
            "variants_geometric_mean": self.geometric_means(_within(cases.VARIANTS, outcomes)),
            "growth": self.growth(outcomes),
            "cases": [
                asdict(outcome)
                | {
                    "milliseconds": self.times(outcome),
                    "floor_milliseconds": self.floor(outcome) if outcome.pairs else None,
                    "speedups": self.speedups(outcome),
                    "over_baseline": self.over_baseline(outcome),
                }
                for outcome in outcomes
            ],
        }

    def _speed_row(self, outcome: Outcome) -> dict[str, str]:
        row = {"case": _label(outcome)}
        row |= {column: _both(times, ".2f") for column, times in self.times(outcome).items()}
        row |= _speedup_cells(self.speedups(outcome))
        if (baseline := outcome.case.baseline) and (ratio := self.over_baseline(outcome)):
            row["baseline"] = f"{baseline.name}, batch {baseline.batch}, {baseline.heads} heads"
            row["time per token"] = f"{ratio:.2f}x"
        return row

    def _docs_row(self, outcome: Outcome) -> dict[str, str]:
        case, times, speedups = outcome.case, self.times(outcome), self.speedups(outcome)
        row = {"Case": f"`{case.name}`" + " FAILED" * bool(outcome.problems)}
        row[f" {_TIMES} ".join(("Batch", "heads", "tokens", "dim"))] = f" {_TIMES} ".join(map(str, case.shape))
        columns = {name: name for name in (OURS, *self.backends)} | {"Flex best": FLEX_BEST, "Dense SDPA": DENSE}
        row |= {heading: _both(times[name], ".2f") for heading, name in columns.items() if name in times}
        for peer in (flex.DEFAULT, FLEX_BEST, DENSE):
            if peer in speedups:
                cell = f"{speedups[peer]:.2f}{_TIMES}"
                row[f"Over {peer.replace('flex', 'Flex')}"] = f"**{cell}**" if peer == FLEX_BEST else cell
        return row | {"Of the floor": f"{sum(self.floor(outcome)) / sum(times[OURS]):.0%}"}

    def _detail_row(self, outcome: Outcome) -> dict[str, str]:
        case, entries = outcome.case, outcome.entries
        row = {"case": _label(outcome), "shape": "x".join(map(str, case.shape))}
        ours = entries.get(OURS)
        if not (ours and ours.timing and isinstance(ours.check, FullCheck)):
            return row
        times = ours.timing.milliseconds
        rates = [n * outcome.pairs * case.head_dim / ms / 1e9 for n, ms in zip(_OPERATIONS, times, strict=True)]
        row["density"] = f"{_density(outcome):.1%}"
        row["TFLOP/s"] = _both(rates, ".0f" if min(rates) >= 10 else ".3f")
        row["of floor"] = f"{sum(self.floor(outcome)) / sum(times):.0%}"
        row["spread"] = f"{ours.timing.spread:.0%}"
        row["error"] = f"{max(ours.check.errors.values()):.1e}"
        row["over plain"] = f"{ours.check.over_plain:.2f}x"
        peaks = {name: entry.peak_bytes for name, entry in entries.items() if entry.peak_bytes}
        dense = [name for name in DENSE_BACKENDS if name in entries]
        if peaks:
            row["peak MiB"] = f"{peaks[OURS] / 2**20:.0f}"
        if peaks and dense:
            smallest = min(dense, key=peaks.__getitem__)
            row["over least dense"] = f"{peaks[OURS] / peaks[smallest]:.3f}x {smallest.removeprefix('sdpa ')}"
        if fastest := _fastest_dense(outcome):
            row["fastest dense"] = fastest.removeprefix("sdpa ")
        return row


def _density(outcome: Outcome) -> float:
    return outcome.pairs / (outcome.case.batch * outcome.case.heads * outcome.case.tokens**2)


def _growth_row(figures: dict[str, Any]) -> dict[str, str]:
    row = {"Case": f"`{figures['case']}`", "Tokens": f"{figures['tokens']:,}", "Density": f"{figures['density']:.1%}"}
    return row | {name: f"{picoseconds:,.2f}" for name, picoseconds in figures["picoseconds_per_pair"].items()}


def _fastest_dense(outcome: Outcome) -> str | None:
    """The only dense backend that was timed to the end."""
    return next((name for name, entry in outcome.entries.items() if name in DENSE_BACKENDS and entry.timing), None)


def _within(group: dict[str, cases.Case], outcomes: Sequence[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.case.name in group]


def _label(outcome: Outcome) -> str:
    return outcome.case.name + (" FAILED" if outcome.problems else "")


def _both(values: Sequence[float], style: str) -> str:
    return " / ".join([*(format(value, style) for value in values), "none"][:2])


def _speedup_cells(speedups: dict[str, float]) -> dict[str, str]:
    return {f"vs {peer.split()[-1]}": f"{speedup:.2f}x" for peer, speedup in speedups.items()}
