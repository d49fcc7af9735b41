"""What `estimate` returns, and how it reads."""

from __future__ import annotations

import itertools
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from layoutc.compiler.table import TILE
from layoutc.estimator.advice import MARGIN, TRIVIAL_SECONDS, dense_name, readable_seconds
from layoutc.estimator.generation import Cache, cache_of
from layoutc.estimator.ranks import EXCHANGES, Ranks
from layoutc.estimator.workload import Workload
from layoutc.language.nodes import Pattern
from layoutc.text import counted, percent, readable_bytes

# Beyond these, a report's table and dict leave the cache out. A few queries say little of the tables of them all.
_MOST_BYTES_OF_QUICK_TABLES, _LONGEST_QUICK_CACHE = 1 << 24, 1 << 17


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """docs/estimator.md describes each attribute. Bytes and seconds are those of one device."""

    density: float
    tile_density: float
    head_density: tuple[float, ...]
    head_tile_density: tuple[float, ...]
    block: int | None
    block_density: float | None
    causal: bool
    exact: bool
    memory: dict[str, dict[str, dict[str, int]]]
    seconds: dict[str, float]
    break_even: dict[str, float]
    ranks: Ranks | None
    _workload: Workload
    _pattern: Pattern = field(compare=False)
    _heads_taken: str | None = field(compare=False)
    _warnings: dict[str, list[Warning]] = field(compare=False)

    @property
    def peak_bytes(self) -> dict[str, int]:
        return self._peaks("training" if self._workload.training else "inference")

    @cached_property
    def cache(self) -> Cache | None:
        """Unlike the other figures, it takes the pattern's tables. They are built when it is first read."""
        return cache_of(self._pattern, self._workload)

    @property
    def _shown_cache(self) -> Cache | None:
        is_quick = self.memory["inference"]["fused"]["tables"] <= _MOST_BYTES_OF_QUICK_TABLES
        is_square = self._workload.seq_len == self._workload.kv_len or self._workload.kv_len <= _LONGEST_QUICK_CACHE
        return self.cache if not self._workload.training and is_quick and is_square else None

    @property
    def speedup(self) -> dict[str, float]:
        return {path: self.seconds["dense_fused"] / self.seconds[path] for path in self._warnings}

    @property
    def warnings(self) -> list[Warning]:
        return self.warnings_for("fused")

    def warnings_for(self, path: str) -> list[Warning]:
        if path == "staged" and path not in self._warnings:
            raise ValueError("the staged path takes no packed documents, so there are no figures for it")
        if path not in self._warnings:
            raise ValueError(f"path must be 'fused' or 'staged', got {path!r}")
        return list(self._warnings[path])

    @property
    def verdict(self) -> str:
        fused, *staged = (
            f"{_pace(self.speedup[path])} and needs {self.peak_bytes[path] / self.peak_bytes['dense_fused']:,.2f} "
            "times the memory"
            for path in self.speedup
        )
        verdict = f"Against {dense_name(self.causal)}, the fused path is {fused}."
        if staged:
            verdict += f" The staged path is {staged[0]}."
        if max(self.seconds["fused"], self.seconds["dense_fused"]) < TRIVIAL_SECONDS:
            verdict += " At this size, launching from Python takes longer than either kernel."
        return verdict

    def to_dict(self) -> dict[str, Any]:
        """Everything, as JSON's types."""
        return asdict(self._workload) | {
            "documents": self._workload.documents and list(self._workload.documents),
            "density": self.density,
            "tile_density": self.tile_density,
            "head_density": list(self.head_density),
            "head_tile_density": list(self.head_tile_density),
            "block": self.block,
            "block_density": self.block_density,
            "causal": self.causal,
            "exact": self.exact,
            "peak_bytes": self.peak_bytes,
            "memory": {mode: {path: dict(paths[path]) for path in paths} for mode, paths in self.memory.items()},
            "seconds": dict(self.seconds),
            "speedup": self.speedup,
            "break_even": dict(self.break_even),
            "ranks": None if self.ranks is None else self.ranks.to_dict(),
            "cache": None if self._shown_cache is None else asdict(self._shown_cache),
            "verdict": self.verdict,
            "warnings": {
                path: [{"category": type(warning).__name__, "message": str(warning)} for warning in found]
                for path, found in self._warnings.items()
            },
        }

    def __repr__(self) -> str:
        return (
            f"Report(density={percent(self.density)}, tile_density={percent(self.tile_density)}, "
            f"speedup={self.speedup['fused']:.2f}, warnings={len(self.warnings)})"
        )

    def __str__(self) -> str:
        facts = [f"{label:<15}{value}" for label, value in facts_of(self)]
        ranks = [] if self.ranks is None else ["", *_aligned(table_of_ranks(self.ranks)), "", summary_of(self.ranks)]
        warnings = [f"{type(warning).__name__}: {warning}" for warning in self.warnings]
        return "\n".join([*facts, "", *_aligned(table_of(self)), "", self.verdict, *ranks, *warnings])

    def _peaks(self, mode: str) -> dict[str, int]:
        return {path: sum(items.values()) for path, items in self.memory[mode].items()}


def facts_of(report: Report) -> list[tuple[str, str]]:
    call, even = report._workload, {name: percent(share) for name, share in report.break_even.items()}
    q, k = (
        [call.batch, heads, tokens, call.head_dim]
        for heads, tokens in ((call.heads, call.seq_len), (call.kv_heads, call.kv_len))
    )
    mode = "training" if call.training else "inference"
    keys = f"k and v {k}" if call.value_dim == call.head_dim else f"k {k}, v {[*k[:3], call.value_dim]}"
    facts = [
        ("call", f"q {q}, {keys}, {call.dtype}, {mode}"),
        *([("packed", _describe(call.documents))] if call.documents else []),
        *([("taken for", report._heads_taken)] if report._heads_taken else []),
        ("pair density", _with_range(report.density, report.head_density)),
        ("tile density", f"{_with_range(report.tile_density, report.head_tile_density)}, of {TILE} x {TILE} tiles"),
        ("break-even", f"fused: faster below {even['fused_time']} of tiles"),
    ]
    if report.block_density is not None:
        blocks = f"of the staged path's {report.block} x {report.block} blocks"
        facts.insert(-1, ("block density", f"{percent(report.block_density)}, {blocks}"))
        facts += [("", f"staged: faster below {even['staged_time']} of blocks, smaller below {even['staged_memory']}")]
    if cache := report._shown_cache:
        held, step = readable_bytes(cache.bytes), readable_seconds(cache.step_seconds)
        facts.append(("KV cache", f"{held} for a layer, against {readable_bytes(cache.dense_bytes)} with every key"))
        facts.append(("decoding step", f"{step} on an H100, against {readable_seconds(cache.dense_step_seconds)}"))
    return facts if report.exact else [*facts, ("counts", "from a sample")]


def table_of(report: Report) -> list[list[str]]:
    """The headings, then the rows."""
    mode, other = ("training", "inference") if report._workload.training else ("inference", "training")
    paths = list(report.memory[mode])

    def sizes(label: str, by_path: dict[str, int]) -> list[str]:
        return [label, *(readable_bytes(by_path[path]) if by_path[path] else "-" for path in paths)]

    items = report.memory[mode]
    return [
        ["", *(path.replace("_", " ") for path in paths)],
        *(
            sizes(f"  {item}", {path: items[path][item] for path in paths})
            for item in items["fused"]
            if any(items[path][item] for path in paths)
        ),
        sizes(f"peak, {mode}", report._peaks(mode)),
        sizes(f"peak, {other}", report._peaks(other)),
        ["time on an H100", *(readable_seconds(report.seconds[path]) for path in paths[:-1]), "-"],
    ]


def table_of_ranks(ranks: Ranks) -> list[list[str]]:
    """The headings, then a row for each stretch of ranks with equal figures, under the exchange that is chosen."""
    figures = (column[ranks.exchange] for column in (ranks.sent_bytes, ranks.received_bytes, ranks.tiles))
    rows, first = [["rank", "sends", "receives", "tiles"]], 0
    for (sent, received, tiles), alike in itertools.groupby(zip(*figures, strict=True)):
        last = first + len(list(alike)) - 1
        label = f"{first}-{last}" if last > first else str(first)
        rows.append([label, readable_bytes(sent), readable_bytes(received), f"{tiles:,}"])
        first = last + 1
    return rows


def summary_of(ranks: Ranks) -> str:
    def figures(exchange: str) -> str:
        most = max(ranks.received_bytes[exchange])
        share = f" ({percent(most / ranks.all_gather_bytes)} of an all-gather)" if ranks.all_gather_bytes else ""
        return f"at most {readable_bytes(most)} received{share}, load balance {percent(ranks.balance[exchange])}"

    (other,) = set(EXCHANGES) - {ranks.exchange}
    return (
        f"On {counted(ranks.count, 'rank')}, {ranks.exchange} are exchanged: {figures(ranks.exchange)}. "
        f"With {other} instead: {figures(other)}."
    )


def _describe(documents: tuple[int, ...]) -> str:
    least, most = min(documents), max(documents)
    return f"{counted(len(documents), 'document')} of {f'{least:,} to ' * (least < most)}{counted(most, 'token')}"


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def _pace(speedup: float) -> str:
    if 1 / MARGIN <= speedup <= MARGIN:
        return "about as fast"
    return f"{speedup:,.1f} times faster" if speedup > 1 else f"{1 / speedup:,.1f} times slower"


def _with_range(mean: float, by_head: tuple[float, ...]) -> str:
    least, most = percent(min(by_head)), percent(max(by_head))
    return percent(mean) if least == most else f"{percent(mean)} ({least} to {most} by head)"
