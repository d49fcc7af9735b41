"""One pass of a layout."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from layoutc.compiler.axis import natural_order
from layoutc.compiler.retile import retile, transpose
from layoutc.compiler.table import TILE, TileTable


@dataclass(frozen=True, eq=False)
class Pass:
    """A share of a head's allowed pairs. The table's rows are tiles of queries, and its columns tiles of keys.

    An order is int32 [a multiple of TILE] and names the token in each slot, or HOLE. Every token has one slot.
    None is the natural order.
    """

    query_order: np.ndarray | None
    key_order: np.ndarray | None
    table: TileTable
    _derived: dict[tuple[int, int, bool], TileTable] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        for array in (self.query_order, self.key_order, self.table.runs, self.table.partials, self.table.masks):
            if array is not None:
                array.flags.writeable = False
        self._derived[TILE, TILE, False] = self.table

    def __reduce__(self) -> tuple[type[Pass], tuple[object, ...]]:
        return Pass, (self.query_order, self.key_order, self.table)

    @property
    def is_gathered(self) -> bool:
        return self.query_order is not None or self.key_order is not None

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in list(self._derived.values()))

    def tiles(self, height: int, width: int, transposed: bool = False) -> TileTable:
        """The table for another tile shape. In a transposed one the rows are keys and the columns queries."""
        if (height, width, transposed) not in self._derived:
            if height == width == TILE:
                derived = transpose(self.table)
            else:
                derived = retile(self.tiles(TILE, TILE, transposed), height, width)
            self._derived[height, width, transposed] = derived
        return self._derived[height, width, transposed]

    def orders(self, transposed: bool = False) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The orders of the rows and of the columns of `tiles`."""
        return (self.key_order, self.query_order) if transposed else (self.query_order, self.key_order)


Plan = tuple[Pass, ...]


def slots(order: np.ndarray | None, length: int) -> np.ndarray:
    return natural_order(length) if order is None else order


def slots_of_tokens(order: np.ndarray, length: int) -> np.ndarray:
    """The inverse of a token order. Holes sort last."""
    return np.argsort(order, kind="stable")[:length].astype(np.int32)
