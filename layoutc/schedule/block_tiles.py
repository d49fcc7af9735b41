"""Cuts and groups a list of blocks into the tiles that the staged kernels work on.

For products, blocks are first cut into *cells* no larger than a tile. A *band* is one or more rows of cells, adjacent
or not, and a tile is a band at a few of the columns that any of its rows has.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from layoutc import limits
from layoutc.compiler.arrays import expand_ranges
from layoutc.layout.blocks import Blocks

_HEAVY_ROW_FACTOR = 4


@dataclass(frozen=True)
class ProductTiles:
    """All int32. A row or column that only fills a tile up lies past the matrix's end, and its slots are -1.

    bands    [bands, 3 + rows per band]: head, first tile, end tile, rows. Every row of every head is in one band.
    band_of  [tiles]
    columns  [tiles, columns per tile]
    slots    [tiles, columns per tile, rows per band]: the block that each cell is part of, or -1
    """

    cell: int
    bands: np.ndarray
    band_of: np.ndarray
    columns: np.ndarray
    slots: np.ndarray

    @property
    def height(self) -> int:
        return self.slots.shape[2] * self.cell

    @property
    def width(self) -> int:
        return self.slots.shape[1] * self.cell


@dataclass(frozen=True)
class SoftmaxRows:
    """A program holds a row's first `held` blocks in registers, and reads any others twice, `streamed` at a time.

    rows  int32 [non-empty rows of blocks, 4]: head, row, first slot, end slot
    """

    held: int
    streamed: int
    rows: np.ndarray


def product_tiles(blocks: Blocks, transposed: bool, side: int, groups: tuple[int, ...] = (1, 2, 4)) -> ProductTiles:
    """Tiles `side` wide and at most as high, with that of `groups` rows to a band which moves the fewest bytes."""
    cells = _Cells(blocks, transposed, side)
    groupings = [
        (order, group)
        for group in groups
        if group <= cells.span
        for order in ([cells.natural_order] if group == 1 else [cells.natural_order, cells.order_by_likeness()])
    ]
    return cells.tiles(*min(groupings, key=lambda grouping: cells.traffic(*grouping)))


class _Cells:
    """An order is [heads, rows], and each `group` rows in turn of it are a band."""

    def __init__(self, blocks: Blocks, transposed: bool, side: int) -> None:
        self.size = min(blocks.size, side)
        self.span, cuts = side // self.size, blocks.size // self.size
        limits.check_table_bytes(8 * blocks.slots * cuts**2, "the list of tiles")
        axes = [0, 2, 1] if transposed else [0, 1, 2]
        self.heads, rows, columns = (blocks.grid[axis] for axis in axes)
        self.rows, self.columns = rows * cuts, columns * cuts
        self.slot, corner = np.divmod(np.arange(blocks.slots * cuts**2), cuts**2)
        self.head, row, column = blocks.places[self.slot][:, axes].T.astype(np.int64)
        self.row, self.column = row * cuts + corner // cuts, column * cuts + corner % cuts
        self.natural_order = np.tile(np.arange(self.rows), (self.heads, 1))

    def order_by_likeness(self) -> np.ndarray:
        """Brings together rows with the same columns, such as global ones, however far apart they are."""
        lengths, sums = (
            np.bincount(self.head * self.rows + self.row, weights, self.heads * self.rows).reshape(self.heads, -1)
            for weights in (None, self.column)
        )
        return np.lexsort((sums, -lengths))

    def traffic(self, order: np.ndarray, group: int) -> int:
        band, _ = self._bands(order, group)
        widths = np.bincount(np.unique(band * self.columns + self.column) // self.columns)
        return int((-(-widths // self.span)).sum()) * (group + self.span)

    def tiles(self, order: np.ndarray, group: int) -> ProductTiles:
        rows = np.pad(order, ((0, 0), (0, -self.rows % group)), constant_values=self.rows).reshape(-1, group)
        band, member = self._bands(order, group)
        visits, visit_of_cell = np.unique(band * self.columns + self.column, return_inverse=True)
        widths = np.bincount(visits // self.columns, minlength=len(rows))
        lengths = -(-widths // self.span)
        ends = lengths.cumsum()
        begins = ends - lengths
        _, position = expand_ranges(begins * self.span, begins * self.span + widths)

        columns = np.full(ends[-1] * self.span, self.columns, np.int32)
        columns[position] = visits % self.columns
        slots = np.full((len(columns), group), -1, np.int32)
        slots[position[visit_of_cell], member] = self.slot
        heads = np.arange(self.heads).repeat(len(rows) // self.heads)
        schedule = _heavy_first(lengths)
        return ProductTiles(
            self.size,
            bands=np.c_[heads, begins, ends, rows][schedule].astype(np.int32, order="C"),
            band_of=np.argsort(schedule).repeat(lengths).astype(np.int32),
            columns=columns.reshape(-1, self.span),
            slots=slots.reshape(-1, self.span, group),
        )

    def _bands(self, order: np.ndarray, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's band, and its row within that."""
        band, member = np.divmod(np.argsort(order)[self.head, self.row], group)
        return self.head * -(-self.rows // group) + band, member


def softmax_rows(blocks: Blocks, most_held: int, reread_cost: float) -> SoftmaxRows:
    """Holds the number of blocks that costs least, where a held one costs 1 whether or not the row has it."""
    begins = np.flatnonzero(np.diff(blocks.places[:, :2], axis=0, prepend=-1).any(1))
    lengths = np.diff(begins, append=blocks.slots)

    def cost(choice: tuple[int, int]) -> float:
        held, streamed = choice
        return float((held + reread_cost * streamed * -(-np.maximum(lengths - held, 0) // streamed)).sum())

    powers = range(most_held.bit_length())
    held, streamed = min(((1 << power, max((1 << power) // 4, 1)) for power in powers), key=cost)
    rows = np.c_[blocks.places[begins, :2], begins, begins + lengths]
    return SoftmaxRows(held, streamed, rows[_heavy_first(lengths)].astype(np.int32, order="C"))


def _heavy_first(lengths: np.ndarray) -> np.ndarray:
    """Long rows start early. The rest keep their order, in which neighbours share the L2 cache."""
    return np.argsort(lengths * len(lengths) <= _HEAVY_ROW_FACTOR * lengths.sum(), kind="stable")
