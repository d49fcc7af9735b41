"""Draws pictures with matplotlib. It uses no pyplot, so it needs no display and leaves no global state."""

from __future__ import annotations

import io
import warnings

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from layoutc.inspection.pictures import Picture
from layoutc.inspection.raster import Side
from layoutc.text import printable

_PASS_COLOURS = np.array([to_rgb(colour) for colour in ("#12508f", "#d1560b", "#0b8457", "#8c3f9e")])
_WASTED_COLOUR, _PAPER = np.array(to_rgb("#cfcfcf")), to_rgb("#f3f2ee")
_INK, _FAINT_INK = "#1c1c1c", "#666666"
# However few pairs a pixel holds, it is at least this dark.
_FAINTEST = 0.25
_PLAIN_COLUMNS = 4
_DPI = 100
# In points.
_MARGIN = 5
# In pixels. Panels are placed by hand, so that each pixel of a raster is a whole number of the image's.
_LEFT, _RIGHT, _ABOVE, _BELOW, _HEADER, _FOOTER = 58, 20, 28, 42, 34, 26
_LEAST_PANEL = 256


def render_png(groups: list[list[Picture]], title: str, size: int) -> bytes:
    """One row for each mask and its passes; or, if none has passes to show, a grid of masks."""
    if all(len(group) == 1 for group in groups):
        across = 3 if len(groups) in (5, 6) else _PLAIN_COLUMNS
        groups = [[group[0] for group in groups[start : start + across]] for start in range(0, len(groups), across)]
    panel = max(size, _LEAST_PANEL)
    cell_width, cell_height = _LEFT + panel + _RIGHT, _ABOVE + panel + _BELOW
    has_passes = any(picture.visited for group in groups for picture in group)
    width = cell_width * max(map(len, groups))
    height = _HEADER + cell_height * len(groups) + _FOOTER * has_passes

    # A user's own matplotlibrc might hand text to TeX.
    with matplotlib.style.context(["default", {"text.parse_math": False, "font.size": 9}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width / _DPI, height / _DPI), _DPI)
        heading = figure.text(12 / width, 1 - 12 / height, printable(title), va="top", weight="bold", color=_INK)
        heading.set_fontsize(float(np.clip(11 * (width - 24) / max(heading.get_window_extent().width, 1), 6, 11)))
        for row, group in enumerate(groups):
            for column, picture in enumerate(group):
                left, top = column * cell_width + _LEFT, _HEADER + row * cell_height + _ABOVE
                _draw(
                    figure.add_axes((left / width, 1 - (top + panel) / height, panel / width, panel / height)), picture
                )
        if has_passes:
            wasted = Patch(color=tuple(_WASTED_COLOUR), label="wasted: in a tile that is computed, but masked")
            figure.legend(handles=[wasted], loc="lower center", frameon=False, labelcolor=_FAINT_INK, borderaxespad=0.2)
        drawn = io.BytesIO()
        figure.savefig(drawn, format="png")
    # A palette makes the file a third of the size.
    packed = io.BytesIO()
    Image.open(drawn).convert("RGB").quantize(256, dither=Image.Dither.NONE).save(packed, "png", optimize=True)
    return packed.getvalue()


def colours(picture: Picture) -> np.ndarray:
    """float [rows, columns, 3]. Each pass has a hue, and the share of allowed pairs sets its strength."""
    shares = picture.shares()
    total = shares.sum(0)[..., None]
    hue = np.tensordot(shares, _PASS_COLOURS[[nth % len(_PASS_COLOURS) for nth in picture.layers]], (0, 0))
    hue /= np.where(total > 0, total, 1)
    strength = np.where(total > 0, _FAINTEST + (1 - _FAINTEST) * np.sqrt(total), 0)
    is_visited = picture.visited is not None and picture.visited.shares[..., None] > 0
    paper = np.where(is_visited, _WASTED_COLOUR, _PAPER)
    return np.clip(paper * (1 - strength) + hue * strength, 0, 1)


def _draw(axes: Axes, picture: Picture) -> None:
    rows, columns = picture.rows, picture.columns
    extent = (0, columns.pixels * columns.step, rows.pixels * rows.step, 0)
    axes.imshow(
        colours(picture), extent=extent, interpolation="nearest", aspect="equal" if picture.is_frame else "auto"
    )
    axes.set(xlim=(0, columns.length), ylim=(rows.length, 0))
    axes.set_xticks(*_ticks(columns))
    axes.set_yticks(*_ticks(rows))
    unit = "" if picture.visited is None else " slot"
    down, across = ("row", "column") if picture.is_frame else (f"query{unit}", f"key{unit}")
    scale = f" ({columns.step:,} to a cell)" if columns.step > 1 else ""
    axes.set_xlabel(across + scale, color=_FAINT_INK, labelpad=2)
    axes.set_ylabel(down, color=_FAINT_INK, labelpad=2)
    axes.tick_params(colors=_FAINT_INK, length=_MARGIN, labelsize=8)
    # Any line would pass for a global first row or column, and the other way round. So there is a margin instead.
    for spine in axes.spines.values():
        spine.set(color=_PAPER, linewidth=2 * _MARGIN, zorder=-1)
    if picture.query:
        axes.plot(picture.query[1] + 0.5, picture.query[0] + 0.5, "o", color=tuple(_PASS_COLOURS[1]), clip_on=False)
    name = axes.set_title(picture.title, loc="left", pad=_MARGIN + 3, fontsize=9, color=_INK)
    caption = axes.set_title(picture.caption, loc="right", pad=_MARGIN + 3, fontsize=8, color=_FAINT_INK)
    room = axes.get_window_extent().width - caption.get_window_extent().width - 8
    name.set_fontsize(float(np.clip(9 * room / name.get_window_extent().width, 5, 9)))


def _ticks(side: Side) -> tuple[list[int], list[str]]:
    places = list(range(0, side.length + 1, Side.fitted(side.length, 4).step))
    return places, [_short(place) for place in places]


def _short(tokens: int) -> str:
    for unit, suffix in ((1 << 20, "M"), (1 << 10, "k")):
        if tokens and tokens % unit == 0:
            return f"{tokens // unit}{suffix}"
    return str(tokens)
