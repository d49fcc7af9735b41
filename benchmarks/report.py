"""Turns outcomes into the figures that are printed and saved."""

from __future__ import annotations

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
from layoutc.bench.results import FLASH, FLASH_DETERMINISTIC, FLASH_MODES, OURS

FLEX_BEST = "flex best"
DENSE = "dense"
# Forward, then backward: the products as wide as a head of q, and those as wide as a head of v.
_PRODUCTS = ((1, 1), (3, 2))
# Forward reads or writes q, k, v and the output, and backward their gradients as well.
_PASSES = (1, 2)
_RACED = {
    "The suite": cases.SUITE,
    "Further patterns": cases.EXTRA,
    "Other dtypes, heads and shapes": cases.VARIANTS,
    "FlashAttention-4's own masks": cases.FLASH,
    "Latent attention": cases.LATENT,
}
_FOR_THE_DOCS = {
    "The patterns": cases.SUITE | cases.EXTRA,
    "The variants": cases.VARIANTS,
    "Against FlashAttention-4": cases.FLASH | cases.LATENT,
}
_PEER_HEADINGS = {
    flex.DEFAULT: "Flex default",
    FLEX_BEST: "Flex best",
    FLASH: "FA-4",
    FLASH_DETERMINISTIC: "FA-4 deterministic",
    DENSE: "dense",
}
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
        columns |= {mode: timed[mode] for mode in FLASH_MODES if mode in timed}
        if dense := _fastest_dense(outcome):
            columns[DENSE] = timed[dense]
        return columns

    def speedups(self, outcome: Outcome) -> dict[str, float]:
        """Over each peer, for forward + backward."""
        times = self.times(outcome)
        return {
            peer: sum(times[peer]) / sum(times[OURS])
            for peer in (*self.backends, *_PEER_HEADINGS)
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
        compute = [operations / self.ceilings.flops_per_second for operations in _operations(outcome)]
        elements = case.batch * case.tokens * (case.heads + (case.kv_heads or case.heads)) * sum(case.head_dims)
        traffic = elements * self.options.dtype_of(case).itemsize / self.ceilings.bytes_per_second
        return [1e3 * max(seconds, passes * traffic) for seconds, passes in zip(compute, _PASSES, strict=True)]

    def geometric_means(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        """Of the speed-ups over each peer that ran in all the cases, leaving out cases that had a problem."""
        speedups = [self.speedups(outcome) for outcome in outcomes if not outcome.problems]
        peers = [peer for peer in next(iter(speedups), {}) if all(peer in s for s in speedups)]
        return {peer: statistics.geometric_mean(s[peer] for s in speedups) for peer in peers}

    def over_deterministic_flash(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        """The least and the mean speed-up over that mode. Its default stands in on the patterns that it refuses."""
        speedups = [self.speedups(outcome) for outcome in outcomes if not outcome.problems]
        if not speedups or not all(FLASH in each for each in speedups):
            return {}
        ratios = [each.get(FLASH_DETERMINISTIC, each[FLASH]) for each in speedups]
        return {"least": min(ratios), "geometric_mean": statistics.geometric_mean(ratios)}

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
                if group is cases.FLASH and (ratios := self.over_deterministic_flash(members)):
                    figures = "at least {least:.2f}x, geomean {geometric_mean:.2f}x".format_map(ratios)
                    parts.append(f"vs {FLASH_DETERMINISTIC}, or {FLASH} where that does not run: {figures}")
        if members := _within(cases.BASELINED, outcomes):
            parts.append(table("Against our own runs (ms forward / backward)", [self._speed_row(o) for o in members]))
        if growth := self.growth(outcomes):
            parts.append(markdown("Picoseconds forward + backward for each allowed pair", [*map(_growth_row, growth)]))
        for title, group in _FOR_THE_DOCS.items():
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
            "flash_geometric_mean": self.geometric_means(_within(cases.FLASH, outcomes)),
            "flash_over_deterministic": self.over_deterministic_flash(_within(cases.FLASH, outcomes)),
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
        row[f" {_TIMES} ".join(("Batch", "heads", "tokens", "dim"))] = _shape(case, f" {_TIMES} ")
        columns = {name: name for name in (OURS, *self.backends)}
        columns |= {_PEER_HEADINGS[peer]: peer for peer in (FLEX_BEST, *FLASH_MODES)} | {"Dense SDPA": DENSE}
        row |= {heading: _both(times[name], ".2f") for heading, name in columns.items() if name in times}
        for peer, heading in _PEER_HEADINGS.items():
            if peer in speedups:
                cell = f"{speedups[peer]:.2f}{_TIMES}"
                row[f"Over {heading}"] = f"**{cell}**" if peer == FLEX_BEST else cell
        return row | {"Of the floor": f"{sum(self.floor(outcome)) / sum(times[OURS]):.0%}"}

    def _detail_row(self, outcome: Outcome) -> dict[str, str]:
        case, entries = outcome.case, outcome.entries
        row = {"case": _label(outcome), "shape": _shape(case, "x")}
        ours = entries.get(OURS)
        if not (ours and ours.timing and isinstance(ours.check, FullCheck)):
            return row
        times = ours.timing.milliseconds
        rates = [operations / ms / 1e9 for operations, ms in zip(_operations(outcome), times, strict=True)]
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


def _operations(outcome: Outcome) -> list[int]:
    """Forward and backward, on the allowed pairs alone."""
    head_dim, value_dim = outcome.case.head_dims
    return [2 * outcome.pairs * (of_q * head_dim + of_v * value_dim) for of_q, of_v in _PRODUCTS]


def _shape(case: cases.Case, separator: str) -> str:
    return separator.join(map(str, case.shape)) + (f"/{case.value_dim}" if case.value_dim else "")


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
