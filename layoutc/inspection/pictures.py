"""What `show` draws of a mask: the whole of it in token order, and each pass as the kernels meet it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from layoutc.inspection import raster
from layoutc.inspection.raster import Raster, Side
from layoutc.inspection.variants import Built, count_pairs, count_tiles, wasted_share
from layoutc.text import percent

_SHADES = " ░▒▓█"
_ASCII_SHADES = " .:*#"
QUERY = "Q"


@dataclass(frozen=True)
class Picture:
    """`layers` holds the pairs of some passes, by the pass's number. `visited` is their tiles, in slot order only."""

    title: str
    caption: str
    layers: dict[int, Raster]
    visited: Raster | None = None
    # A frame shows the rows and columns of a grid, and `query` is the one on it whose keys these are.
    is_frame: bool = False
    query: tuple[int, int] | None = None

    @property
    def rows(self) -> Side:
        return next(iter(self.layers.values())).rows

    @property
    def columns(self) -> Side:
        return next(iter(self.layers.values())).columns

    def shares(self) -> np.ndarray:
        """[passes, rows, columns]."""
        return np.stack([layer.shares for layer in self.layers.values()])


def pictures_of(built: Built, height: int, width: int, with_passes: bool) -> list[Picture]:
    request, label = built.variant.request, built.variant.label()
    whole = {
        nth: raster.in_token_order(part, request.seq_len, request.kv_len, height, width)
        for nth, part in enumerate(built.passes)
    }
    if not (with_passes and built.is_reordered):
        together = sum(layer.shares for layer in whole.values())
        whole = {0: Raster(whole[0].rows, whole[0].columns, np.asarray(together))}
    pictures = [Picture(label or "pattern", f"{percent(built.density)} of pairs", whole)]
    for nth, part in enumerate(built.passes if with_passes and built.is_reordered else ()):
        order = "reordered" if part.is_gathered else "natural order"
        wasted = wasted_share(count_pairs(part.table), count_tiles(part.table))
        pictures.append(
            Picture(
                f"pass {nth + 1}, {order}" if len(built.passes) > 1 else order,
                f"{percent(wasted)} wasted",
                {nth: raster.in_slot_order(part.table, height, width)},
                raster.in_slot_order(raster.visited(part.table), height, width),
            )
        )
    return pictures


def as_characters(picture: Picture, ascii_only: bool) -> list[str]:
    """Blank means no pair and solid means every pair; the shades between split at a quarter and at a half."""
    shares = picture.shares().sum(0)
    levels = (shares > 0).astype(int) + (shares >= 0.25) + (shares >= 0.5) + (shares > 1 - 1e-13)
    characters = np.array(list(_ASCII_SHADES if ascii_only else _SHADES))[levels]
    if picture.query:
        characters[picture.query[0] // picture.rows.step, picture.query[1] // picture.columns.step] = QUERY
    return ["".join(row) for row in characters]
