"""Cuts a grid into boxes of at most one tile, of the shape in which a neighborhood visits fewest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layoutc.compiler.arrays import expand_ranges
from layoutc.compiler.predicate import Band, Feature
from layoutc.compiler.table import TILE

_MOST_AXES = 8
_WHOLE_SHAPES_TRIED = 2
# The rest of a longer axis would rank the shapes the same.
_LONGEST_AXIS = 4096
# Reading and writing a box's tokens takes about as long as visiting so many tiles.
_TILES_PER_BOX = 1.75


@dataclass(frozen=True)
class Box:
    """Which box along one axis of a grid a token is in."""

    coordinate: Feature
    side: int
    shift: int

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        return (self.coordinate(positions) + self.shift) // self.side


class Boxes(NamedTuple):
    queries: tuple[Box, ...]
    keys: tuple[Box, ...]
    padded: bool = True


class _Cuts(NamedTuple):
    """Of one axis, at index `side - 1`. `met` counts the pairs of a query box and a key box that it sees."""

    shift: np.ndarray
    met: np.ndarray
    # The same, if each two query boxes were one.
    met_by_two: np.ndarray
    query_boxes: np.ndarray
    key_boxes: np.ndarray


def likely_boxes(axes: Sequence[Band]) -> Iterator[Boxes]:
    """Key boxes may be shifted, to begin where a query box's window does.

    Where a coordinate stands for several tokens, a box has so many fewer cells.
    """
    axes = axes[:_MOST_AXES]
    cells = max(TILE // math.prod(axis.grid_step for axis in axes), 1)
    cuts = [_cuts(axis, cells) for axis in axes]

    def boxes(sides: Sequence[int], shifts: Sequence[int]) -> tuple[Box, ...]:
        return tuple(Box(axes[nth].key, sides[nth], shifts[nth]) for nth in _slowest_first(cuts, sides))

    for sides in _best_shapes(cuts, cells):
        shifts = [int(cut.shift[side - 1]) for cut, side in zip(cuts, sides, strict=True)]
        queries = boxes(sides, [0] * len(axes))
        yield Boxes(queries, boxes(sides, shifts))
        outer = next((index for index, side in enumerate(sides) if side > 1), None)
        if outer is None:
            yield Boxes(queries, queries, padded=False)
        elif not sides[outer] % 2:
            # Half a tile is half a box along its outermost divided axis, so a shift within that serves narrow steps.
            shifts[outer] = axes[outer].high % (sides[outer] // 2)
            yield Boxes(queries, boxes(sides, shifts))


def _slowest_first(cuts: list[_Cuts], sides: Sequence[int]) -> list[int]:
    """Consecutive boxes load the tiles that they share once, so they follow the axis along which they share most."""
    loaded = [cut.met_by_two[side - 1] / cut.met[side - 1] for cut, side in zip(cuts, sides, strict=True)]
    return sorted(range(len(cuts)), key=lambda nth: -loaded[nth])


def _best_shapes(cuts: list[_Cuts], cells: int) -> list[tuple[int, ...]]:
    """The best of all, and the best whose sides are powers of two: only those have halves that kernels can skip."""
    shapes = np.ones((1, 0), np.int64)
    for cut in cuts:
        longest = np.minimum(cells // shapes.prod(1), len(cut.met))
        shape, side = expand_ranges(np.ones_like(longest), longest + 1)
        shapes = np.c_[shapes[shape], side]
    # Smaller boxes would share a tile.
    shapes = shapes[2 * shapes.prod(1) > shapes.prod(1).max()]
    counts = [
        np.stack([cut.met, cut.query_boxes, cut.key_boxes])[:, sides - 1]
        for cut, sides in zip(cuts, shapes.T, strict=True)
    ]
    met, query_boxes, key_boxes = np.prod(counts, 0, float)
    shapes = shapes[np.lexsort((shapes[:, -1], shapes.sum(1), met + _TILES_PER_BOX * (query_boxes + key_boxes)))]
    whole = shapes[(np.bitwise_count(shapes) == 1).all(1)][:_WHOLE_SHAPES_TRIED]
    return list(dict.fromkeys(tuple(map(int, sides)) for sides in (shapes[0], *whole)))


def _cuts(axis: Band, cells: int) -> _Cuts:
    length = len(centres := _centres(axis))
    sides = np.arange(1, min(cells, 1 << (length - 1).bit_length()) + 1)

    def count_met(shift: np.ndarray, query_sides: np.ndarray = sides) -> np.ndarray:
        nth, box = expand_ranges(np.zeros_like(sides), -(-length // query_sides))
        first, last = box * query_sides[nth], np.minimum((box + 1) * query_sides[nth], length) - 1
        seen = np.clip([centres[first] - axis.high, centres[last] - axis.low], 0, length - 1)
        lowest, highest = (seen + shift[nth]) // sides[nth]
        return np.bincount(nth, np.abs(highest - lowest) + 1)

    shift = axis.high % sides
    shift *= count_met(shift) < count_met(shift * 0)
    query_boxes, key_boxes = -(-length // sides), -(-(length + shift) // sides)
    return _Cuts(shift, count_met(shift), count_met(shift, 2 * sides), query_boxes, key_boxes)


def _centres(axis: Band) -> np.ndarray:
    """Where the window of a query at each coordinate lies. Near the border it may be moved inwards."""
    assert axis.grid_length is not None
    centres, query, key = np.arange(min(axis.grid_length, _LONGEST_AXIS)), axis.query, axis.key
    span = key.period or key.divisor * (len(centres) if key.lookup is None else len(key.lookup.values))
    positions = np.arange(0, span, key.divisor)
    coordinates = key(positions)
    is_on_the_grid = (coordinates >= 0) & (coordinates < len(centres))
    centres[coordinates[is_on_the_grid]] = query(positions[is_on_the_grid])
    return centres
