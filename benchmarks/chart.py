"""Draws each case's speed-up over Flex best, from files that `python -m benchmarks --json` wrote."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cases import EXTRA, SUITE, VARIANTS
from benchmarks.report import FLEX_BEST

_PANELS = {"Patterns": SUITE | EXTRA, "Other dtypes, heads and shapes": VARIANTS}
_WIN, _LOSS, _GREY = "#0072B2", "#D55E00", "#555555"
_TIMES = "\N{MULTIPLICATION SIGN}"

Speedups = dict[str, float | None]
"""By case. None for one that failed."""


def read(paths: Sequence[Path]) -> tuple[Speedups, str]:
    """The speed-ups, and what they were measured on. A later file's case replaces an earlier one's."""
    speedups: Speedups = {}
    setups = set()
    for path in paths:
        try:
            run = json.loads(path.read_text())
            setups.add("{device}, torch {torch}, Triton {triton}, {dtype} unless named".format_map(run))
            for case in run["cases"]:
                if case["problems"] or FLEX_BEST in case["speedups"]:
                    speedups[case["case"]["name"]] = None if case["problems"] else case["speedups"][FLEX_BEST]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} was not written by `python -m benchmarks --json`: {error!r}") from None
    if len(setups) > 1:
        raise ValueError(f"one chart cannot hold runs on {' and on '.join(sorted(setups))}")
    if not any(speedups.values()):
        raise ValueError("no case has a time for Flex best, which takes a GPU and --peers=all")
    return speedups, setups.pop()


def draw(speedups: Speedups, setup: str) -> Figure:
    panels = {title: names for title, group in _PANELS.items() if (names := [n for n in group if n in speedups])}
    rows = max(map(len, panels.values()))
    figure = Figure(figsize=(4 + 3 * len(panels), 1.4 + 0.22 * rows), layout="constrained")
    figure.suptitle(f"Speed-up over FlexAttention's best setting, forward + backward\n{setup}", size=10)
    measured = list(filter(None, speedups.values()))
    limits = min(*measured, 1) / 1.6, max(*measured, 1) * 1.8
    for axes, (title, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.set(xscale="log", xlim=limits, ylim=(rows - 0.4, -0.6))
        axes.set_title(title, loc="left", size=10, weight="bold")
        _draw_bars(axes, {name: speedups[name] for name in names})
    return figure


def _draw_bars(axes: Axes, speedups: Speedups) -> None:
    """Bars start at 1, so that a loss points the other way."""
    for row, speedup in enumerate(speedups.values()):
        colour = _WIN if speedup and speedup >= 1 else _LOSS
        if speedup:
            axes.barh(row, speedup - 1, left=1, height=0.7, color=colour)
        label = f" {speedup:.2f}{_TIMES}" if speedup else " failed"
        axes.text(max(speedup or 1, 1), row, label, va="center", size=8, color=colour)
    axes.axvline(1, color=_GREY, linewidth=1)
    axes.axvspan(axes.get_xlim()[0], 1, color="#f1f1f1", zorder=0)
    axes.set_yticks(range(len(speedups)), list(speedups))
    axes.xaxis.set_major_locator(ticker.LogLocator(base=2, numticks=99))
    axes.xaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}{_TIMES}")
    axes.minorticks_off()
    axes.tick_params(labelsize=8, left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--output", type=Path, required=True, metavar="PATH", help="a .png or .svg file")
    arguments = parser.parse_args(argv)
    try:
        with style.context("default"):
            draw(*read(arguments.runs)).savefig(arguments.output, dpi=110)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
