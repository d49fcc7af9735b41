"""Turns the work lists of a few capacities into a *template*, from which a kernel lists the work of any sequences.

A sequence takes the items of its *size class*: the smallest capacity that holds it. Each tile has an *extent*, its
lowest and highest position. An item whose tile lies outside the sequence is dropped. Each loop's steps are sorted by
their lowest position, so those that the sequence touches are a range, and so are those that it does not cut.

A fitted list is LIST_FIELDS and then its records. A record is SEQUENCE_FIELDS and then the item's own fields, with
UNCUT_FIELDS after each walk, for its first loop.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from layoutc.compiler.arrays import expand_ranges
from layoutc.compiler.table import HOLE, TILE

LIST_FIELDS = ("items", "tickets_taken")
SEQUENCE_FIELDS = ("batch", "first_split", "own_shift", "own_begin", "own_end", "walk_shift", "walk_begin", "walk_end")
UNCUT_FIELDS = ("begin", "end")
# Places in the header and in a walk, which `Format` describes.
ORDER_START, FIRST_ROW, FIRST_LOOP = 1, 2, 3
# A packed document that begins at token t, after n others, has the *units* from t // UNIT + n on. No class is more than
# twice as long as its documents, so that leaves one for each tile of its capacity.
UNIT = TILE // 2


class Format(NamedTuple):
    """Both families' records are a head and its order's start, a row and its split for each of `rows`, and walks.

    A walk is a head, its order's start and a pass, then its `loops`, which each begin with their range of steps.
    """

    rows: int
    loops: int
    loop_fields: int
    # The items that combine splits have ranges of those instead.
    has_steps: bool = True

    @property
    def header_fields(self) -> int:
        return FIRST_ROW + 2 * self.rows

    @property
    def walk_fields(self) -> int:
        return FIRST_LOOP + self.loops * self.loop_fields

    def fitted_fields(self, walks: int) -> int:
        """Of one record in a fitted list."""
        return len(SEQUENCE_FIELDS) + self.header_fields + walks * (self.walk_fields + len(UNCUT_FIELDS))

    def walks(self, items: np.ndarray) -> np.ndarray:
        """A view of the records as [items, walks, fields]."""
        return items[:, self.header_fields :].reshape(len(items), self.count_walks(items.shape[1]), self.walk_fields)

    def count_walks(self, fields: int) -> int:
        return (fields - self.header_fields) // self.walk_fields

    def longest_loop(self, items: np.ndarray) -> int:
        loops = self.walks(items)[..., FIRST_LOOP:]
        return int((loops[..., 1 :: self.loop_fields] - loops[..., :: self.loop_fields]).max())


@functools.lru_cache(maxsize=1024)
def rounded_up(count: int) -> int:
    """By at most an eighth. Calls whose sizes round alike have lists and grids of one size."""
    step = 1 << max(count.bit_length() - 4, 0)
    return -(-count // step) * step


def extents_of(orders: np.ndarray | None, order_starts: np.ndarray, tiles: np.ndarray, size: int) -> np.ndarray:
    """int32 [..., 2], for tiles of `size` slots. That of a negative tile, or of one without tokens, holds nothing."""
    if orders is None:
        extents = np.stack([tiles * size, tiles * size + size - 1], -1)
    else:
        slots = orders.reshape(-1, size)
        extents = np.c_[slots.min(1), np.where(slots == HOLE, -1, slots).max(1)][order_starts // size + tiles]
    return np.where(tiles[..., None] < 0, (HOLE, -1), extents).astype(np.int32)


def sort_steps(
    items: np.ndarray,
    form: Format,
    nth_loop: int,
    columns: np.ndarray,
    orders: np.ndarray | None,
    width: int,
    last_columns: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The new order of a loop's listed steps, and their *reaches*: the lowest position, and the highest so far."""
    walks, at = form.walks(items).reshape(-1, form.walk_fields), FIRST_LOOP + nth_loop * form.loop_fields
    walks = walks[walks[:, at] < walks[:, at + 1]]
    walks = walks[np.unique(walks[:, at], return_index=True)[1]]
    walk, step = expand_ranges(walks[:, at], walks[:, at + 1])
    extents = extents_of(orders, walks[walk, ORDER_START], columns[step], width) + walk[:, None] * HOLE
    if last_columns is not None:
        extents[:, 1] += (last_columns - columns)[step] * width
    by_position = np.argsort(extents[:, 0], kind="stable")
    order, reaches = np.arange(len(columns)), np.zeros((len(columns), 2), np.int32)
    order[step] = step[by_position]
    reaches[step] = np.c_[extents[by_position, 0], np.maximum.accumulate(extents[by_position, 1])] % HOLE
    return order, reaches
