"""One query's keys, drawn on the grid of an image or a video."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layoutc.inspection.pictures import Picture
from layoutc.inspection.raster import Raster, Side
from layoutc.inspection.variants import Built
from layoutc.language import nodes
from layoutc.text import counted


@dataclass(frozen=True)
class Grid:
    """The last two axes make a frame. Its first token is at `start`."""

    shape: tuple[int, ...]
    start: int = 0

    @property
    def positions(self) -> range:
        return range(self.start, self.start + math.prod(self.shape))

    @property
    def frame(self) -> tuple[int, ...]:
        return (1, *self.shape)[-2:]

    def place(self, position: int) -> str:
        if position not in self.positions:
            return "outside the grid"
        return f"at {list(map(int, np.unravel_index(position - self.start, self.shape)))}"


def grids_in(node: nodes.Pattern, positions: range) -> Iterator[Grid]:
    """Those of its neighborhoods of tokens."""
    match node:
        case nodes.Neighborhood():
            yield Grid(node.grid, positions.start)
        case nodes.Within():
            yield from grids_in(node.part, positions[node.start : node.stop])
        case nodes.Not() | nodes.Group():
            for part in node._children():
                yield from grids_in(part, positions)


def frames_of(built: Built, query: int, grid: Grid, size: int) -> tuple[str, list[Picture]]:
    """A line about the query, and the frames that hold it or one of its keys."""
    keys, (height, width) = built.keys_of(query), grid.frame
    on_grid = keys[(keys >= grid.start) & (keys < grid.positions.stop)] - grid.start
    frame_of_key, in_frame = np.divmod(on_grid, height * width)
    own_frame, own_cell = divmod(query - grid.start, height * width) if query in grid.positions else (-1, 0)
    step = Side.fitted(max(height, width), size).step
    rows, columns = Side(height, step), Side(width, step)
    pictures = []
    for frame in sorted({*np.unique(frame_of_key).tolist(), own_frame} - {-1}):
        down, across = np.divmod(cells := in_frame[frame_of_key == frame], width)
        counts = np.zeros((rows.pixels, columns.pixels))
        np.add.at(counts, (down // step, across // step), 1)
        shares = Raster(rows, columns, counts / np.outer(rows.sizes(), columns.sizes()))
        name = ", ".join(map(str, np.unravel_index(frame, grid.shape[:-2] or (1,))))
        marked = divmod(own_cell, width) if frame == own_frame else None
        pictures.append(Picture(f"frame {name}", counted(len(cells), "key"), {0: shares}, is_frame=True, query=marked))
    outside = f", of which {len(keys) - len(on_grid):,} lie outside the grid" * (len(on_grid) < len(keys))
    seen = f"query {query}, {grid.place(query)}, sees {counted(len(keys), 'key')}{outside}"
    return ": ".join(filter(None, (built.variant.label(), seen))), pictures
