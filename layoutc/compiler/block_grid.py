"""A shortcut for predicates of whole blocks, none of which cuts a tile: one pair of each block decides it."""

from __future__ import annotations

import math

import numpy as np

from layoutc.compiler.arrays import expand_ranges
from layoutc.compiler.axis import Axis, Blocks
from layoutc.compiler.predicate import Atom, Band, Chosen, Predicate, atoms, evaluate
from layoutc.compiler.table import TILE, triples

# The grid is dense. Up to this size it costs less than dividing spans does, however few blocks are kept.
_MOST_BLOCKS = 1 << 20


class BlockGrid:
    def __init__(self, predicate: Predicate, rows: Blocks, columns: Blocks) -> None:
        self._rows, self._columns = rows, columns
        shape = len(rows.positions), len(columns.positions)
        self._allowed = np.broadcast_to(evaluate(predicate, self._value, np.True_), shape)

    @classmethod
    def of(cls, predicate: Predicate, queries: Axis, keys: Axis) -> BlockGrid | None:
        """None where the shortcut does not apply."""
        block = math.gcd(*map(_block_of, atoms(predicate)))
        if block < TILE:
            return None
        rows, columns = queries.blocks(block), keys.blocks(block)
        if rows is None or columns is None or queries.tiles * len(columns.positions) > _MOST_BLOCKS:
            return None
        return cls(predicate, rows, columns)

    def tiles(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Runs of full tiles, and the rows and columns of the allowed tiles that have holes. All are sorted."""
        if self._rows.is_whole.all() and self._columns.is_whole.all():
            return self._runs(self._allowed), np.empty(0, np.int64), np.empty(0, np.int64)
        is_whole = self._rows.is_whole[:, None] & self._columns.is_whole
        ragged = self._runs(self._allowed & ~is_whole).astype(np.int64)
        run, column = expand_ranges(ragged[:, 1], ragged[:, 2])
        return self._runs(self._allowed & is_whole), ragged[run, 0], column

    def allows(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return np.asarray(self._allowed[self._rows.of_tile[row], self._columns.of_tile[column]])

    def _value(self, atom: Atom) -> np.ndarray:
        queries, keys = self._rows.positions, self._columns.positions
        match atom:
            case Band():
                query, key = atom.query(queries)[:, None], atom.key(keys)
                return (key <= query - atom.low) & (key >= query - atom.high)
            case Chosen():
                return atom(queries)[:, None] if atom.side == "query" else atom(keys)
        matrix, used_rows = atom.matrix, queries // atom.block - atom.first_row
        row, entry = expand_ranges(matrix.indptr[used_rows], matrix.indptr[used_rows + 1])
        dense = np.zeros((len(queries), matrix.shape[1]), bool)
        dense.ravel()[row * matrix.shape[1] + matrix.indices[entry]] = True
        columns = keys // atom.block
        return dense if np.array_equal(columns, np.arange(matrix.shape[1])) else dense.take(columns, axis=1)

    def _runs(self, flags: np.ndarray) -> np.ndarray:
        """From flags on blocks to runs of tiles."""
        height, pitch = len(flags), flags.shape[1] + 1
        padded = np.zeros(height * pitch + 1, bool)
        padded[1:].reshape(height, pitch)[:, :-1] = flags
        changes = np.flatnonzero(padded[1:] != padded[:-1])
        edges = self._columns.edges[changes - changes // pitch * pitch]
        runs_before = np.searchsorted(changes, np.arange(height + 1) * pitch) // 2
        row, run = expand_ranges(runs_before[self._rows.of_tile], runs_before[self._rows.of_tile + 1])
        return triples(row, edges[::2][run], edges[1::2][run])


def _block_of(atom: Atom) -> int:
    if isinstance(atom, Band):
        return math.gcd(atom.query.divisor, atom.key.divisor)
    return atom.feature.divisor if isinstance(atom, Chosen) else atom.block
