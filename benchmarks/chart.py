"""Draws the speed-ups over Flex best and FlashAttention-4, from files that `python -m benchmarks --json` wrote."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.cases import EXTRA, FLASH, LATENT, SUITE, VARIANTS
from benchmarks.report import FLEX_BEST
from layoutc.bench import results

_PANELS = {
    "Patterns": SUITE | EXTRA,
    "Other dtypes, heads and shapes": VARIANTS,
    "FlashAttention-4's masks": FLASH | LATENT,
}
# Name, and colour. The colours stay distinct under the common kinds of colour blindness.
_PEERS = {
    FLEX_BEST: ("FlexAttention's best setting", "#0072B2"),
    results.FLASH: ("FlashAttention-4", "#009E73"),
    results.FLASH_DETERMINISTIC: ("FlashAttention-4, deterministic", "#CC79A7"),
}
_LOSS, _GREY = "#D55E00", "#555555"
_TIMES = "\N{MULTIPLICATION SIGN}"

Speedups = dict[str, dict[str, float]]
"""By case and peer. Empty for a case that failed."""


def read(paths: Sequence[Path]) -> tuple[Speedups, str]:
    """The speed-ups, and what they were measured on. A later file's case replaces an earlier one's."""
    speedups: Speedups = {}
    setups = set()
    for path in paths:
        try:
            run = json.loads(path.read_text())
            setups.add("{device}, torch {torch}, Triton {triton}, {dtype} unless named".format_map(run))
            for case in run["cases"]:
                by_peer = {peer: case["speedups"][peer] for peer in _PEERS if peer in case["speedups"]}
                if case["problems"] or by_peer:
                    speedups[case["case"]["name"]] = {} if case["problems"] else by_peer
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} was not written by `python -m benchmarks --json`: {error!r}") from None
    if len(setups) > 1:
        raise ValueError(f"one chart cannot hold runs on {' and on '.join(sorted(setups))}")
    if not any(speedups.values()):
        raise ValueError("no case has a time for Flex best, which takes a GPU and --peers=all, or for FlashAttention-4")
    return speedups, setups.pop()


def draw(speedups: Speedups, setup: str) -> Figure:
    panels = {title: names for title, group in _PANELS.items() if (names := [n for n in group if n in speedups])}
    rows = max(map(len, panels.values()))
    peers = [key for peer, key in _PEERS.items() if any(peer in by_peer for by_peer in speedups.values())]
    row_inches = 0.07 + 0.15 * max(map(len, speedups.values()))
    figure = Figure(figsize=(4 + 3 * len(panels), 1.4 + row_inches * rows), layout="constrained")
    figure.suptitle(
        f"Speed-up over {peers[0][0] if len(peers) == 1 else 'each peer'}, forward + backward\n{setup}", size=10
    )
    if len(peers) > 1:
        keys = [Patch(color=colour, label=name) for name, colour in peers]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=8)
    measured = [speedup for by_peer in speedups.values() for speedup in by_peer.values()]
    limits = min(*measured, 1) / 1.6, max(*measured, 1) * 1.8
    for axes, (title, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.set(xscale="log", xlim=limits, ylim=(rows - 0.4, -0.6))
        axes.set_title(title, loc="left", size=10, weight="bold")
        _draw_bars(axes, {name: speedups[name] for name in names})
    return figure


def _draw_bars(axes: Axes, speedups: Speedups) -> None:
    """Bars start at 1, so that a loss points the other way."""
    height = 0.8 / max(1, *map(len, speedups.values()))
    for row, by_peer in enumerate(speedups.values()):
        if not by_peer:
            axes.text(1, row, " failed", va="center", size=8, color=_LOSS)
        for nth, (peer, speedup) in enumerate(by_peer.items()):
            middle, colour = row + (nth - (len(by_peer) - 1) / 2) * height, _PEERS[peer][1]
            axes.barh(middle, speedup - 1, left=1, height=0.9 * height, color=colour)
            label = f" {speedup:.2f}{_TIMES}"
            axes.text(max(speedup, 1), middle, label, va="center", size=8, color=colour if speedup >= 1 else _LOSS)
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
