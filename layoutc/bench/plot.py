"""Each peer's time and memory over layoutc's, against the length."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from pathlib import Path

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from layoutc.atomic import replacing
from layoutc.bench.results import FLASH, FLASH_DETERMINISTIC, OURS, Result, Results
from layoutc.text import printable

_PANELS = {"forward_ratio": "Forward time", "backward_ratio": "Backward time", "peak_ratio": "Peak memory"}
# Label, colour and marker. The colours stay distinct under the common kinds of colour blindness.
_PEERS = {
    "naive": ("naive", "#D55E00", "s"),
    "sdpa": ("SDPA with the mask", "#E69F00", "D"),
    "dense": ("dense SDPA, no mask", "#009E73", "^"),
    "flex": ("FlexAttention", "#0072B2", "o"),
    FLASH: ("FlashAttention-4", "#CC79A7", "v"),
    FLASH_DETERMINISTIC: ("FlashAttention-4, deterministic", "#56B4E9", "P"),
}
_MISHAPS = {"out of memory": "X", "cannot run": "$∅$", "wrong result": "$≠$"}
_TITLE_CHARACTERS = 110
_KEYS_PER_ROW = 7
_GREY = "#555555"
_MISHAP_ROW_HEIGHT = 0.055

Series = Mapping[str, Mapping[int, Result]]
"""Contender -> length -> result."""


def save_ratios(path: Path, results: Results, title: str, subtitle: str) -> None:
    # A user's matplotlibrc may turn on TeX, which would read the title as markup.
    with style.context("default"), replacing(path) as stream:
        draw_ratios(results, title, subtitle).savefig(stream, format="png", dpi=150)


def draw_ratios(results: Results, title: str, subtitle: str) -> Figure:
    """A row of panels for each dtype and head size."""
    rows: dict[str, dict[str, dict[int, Result]]] = {}
    for case, members in results.items():
        series = rows.setdefault(f"{case.dtype}, head size {case.head_dim}", {})
        for result in members:
            series.setdefault(result.contender, {})[case.seq_len] = result

    figure = Figure(figsize=(12, 1.3 + 3.2 * len(rows)), layout="constrained")
    heading = textwrap.fill(printable(title), _TITLE_CHARACTERS, max_lines=2)
    figure.suptitle(f"{heading}\n{printable(subtitle)}", x=0.01, ha="left", parse_math=False)
    lengths = sorted({case.seq_len for case in results})
    grid = figure.subplots(len(rows), len(_PANELS), squeeze=False)
    for panels, (label, series) in zip(grid, rows.items(), strict=True):
        panels[0].set_ylabel(f"{label}\npeer ÷ layoutc")
        for axes, field in zip(panels, _PANELS, strict=True):
            _draw_panel(axes, series, field)
            _label_lengths(axes, lengths)
    grid[0, 0].text(0.98, 0.015, "layoutc is behind", transform=grid[0, 0].transAxes, ha="right", size=8, color=_GREY)
    for top, bottom, name in zip(grid[0], grid[-1], _PANELS.values(), strict=True):
        top.set_title(name, loc="left", fontweight="bold", fontsize=11)
        bottom.set_xlabel("tokens")
    keys = _legend_keys([result for members in results.values() for result in members])
    figure.legend(
        handles=keys, loc="outside lower center", ncols=min(len(keys), _KEYS_PER_ROW), frameon=False, fontsize=9
    )
    return figure


def _draw_panel(axes: Axes, series: Series, field: str) -> None:
    ratios, mishap_rows = [1.0], 0
    for name, by_length in series.items():
        _, colour, marker = _PEERS.get(name, (OURS, _GREY, ""))
        lengths = sorted(by_length)
        if name != OURS:
            values = [getattr(by_length[length], field) for length in lengths]
            ratios += filter(None, values)
            axes.plot(lengths, [value or math.nan for value in values], color=colour, marker=marker, markersize=5)
        mishaps = [length for length in lengths if by_length[length].status != "ok"]
        mishap_rows += bool(mishaps)
        for length in mishaps:
            height, symbol = 1.01 - mishap_rows * _MISHAP_ROW_HEIGHT, _MISHAPS[by_length[length].status]
            axes.plot(length, height, marker=symbol, color=colour, mew=0, ms=9, transform=axes.get_xaxis_transform())

    low, high = min(min(ratios) / 1.2, 0.7), max(max(ratios) * 1.2, 1.5)
    low = min(low, high**-0.1)
    high *= (high / low) ** (mishap_rows * _MISHAP_ROW_HEIGHT * 1.3)
    axes.set(yscale="log", ylim=(low, high))
    axes.axhline(1, color=_GREY, linewidth=1.2, zorder=1.8)
    axes.axhspan(low, 1, color="#f1f1f1", zorder=0)
    axes.yaxis.set_major_locator(_ratio_ticks(high / low))
    axes.yaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}\N{MULTIPLICATION SIGN}")
    axes.grid(color="#dddddd", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)


def _ratio_ticks(span: float) -> ticker.Locator:
    steps = (1, 1.5, 2, 3, 5, 7) if span < 12 else (1, 2, 5) if span < 5000 else (1,)
    return ticker.LogLocator(subs=steps, numticks=99)


def _label_lengths(axes: Axes, lengths: list[int]) -> None:
    axes.set_xscale("log")
    axes.set_xlim(lengths[0] / 1.25, lengths[-1] * 1.25)
    labelled = lengths[:: math.ceil(len(lengths) / 8)]
    axes.set_xticks(labelled, [_short(length) for length in labelled])
    axes.minorticks_off()


def _short(length: int) -> str:
    for unit, size in (("M", 1 << 20), ("k", 1 << 10)):
        if length % size == 0:
            return f"{length // size}{unit}"
    return str(length)


def _legend_keys(results: list[Result]) -> list[Line2D]:
    contenders, statuses = {result.contender for result in results}, {result.status for result in results}
    keys = [Line2D([], [], color=_GREY, linewidth=1.2, label="layoutc")]
    for name, (label, colour, marker) in _PEERS.items():
        if name in contenders:
            keys.append(Line2D([], [], color=colour, marker=marker, markersize=5, label=label))
    for status, symbol in _MISHAPS.items():
        if status in statuses:
            keys.append(Line2D([], [], color=_GREY, marker=symbol, mew=0, ms=9, linestyle="", label=status))
    return keys
