"""Reads single rows, and sums over rows, out of tables."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from layoutc.compiler.arrays import expand_ranges, unpack_words
from layoutc.compiler.table import HOLE, TILE, TileTable, full_word
from layoutc.layout.passes import Pass, slots

_TILES_PER_BATCH = 1 << 15


class Rows:
    """The pairs of a pass, looked up by query, or by key if `transposed`. Tokens are numbered from 0 on each side."""

    def __init__(self, part: Pass, queries: int, keys: int, transposed: bool = False) -> None:
        self._table = table = part.tiles(TILE, TILE, transposed)
        lengths = (keys, queries) if transposed else (queries, keys)
        order, other_order = (slots(*side) for side in zip(part.orders(transposed), lengths, strict=True))
        self._slot_of = _slot_of_token(order, lengths[0])
        self._other_tokens = other_order.reshape(-1, TILE)
        self._first_run, self._first_partial = (
            np.searchsorted(entries[:, 0], np.arange(table.rows + 1)) for entries in (table.runs, table.partials)
        )

    def counts(self) -> np.ndarray:
        """How many partners each token has."""
        return _pairs_per_slot(self._table)[self._slot_of]

    def masks_read(self, tokens: int) -> int:
        """About how many masks `partners` reads for so many scattered tokens."""
        return len(self._table.partials) * min(tokens, self._table.rows) // self._table.rows

    def no_partners(self) -> np.ndarray:
        """An empty set, for `partners` to fill."""
        return np.zeros(self._table.columns, np.uint64)

    def partners(self, tokens: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
        """Those paired with any of `tokens`, in no order. Any in `known` are left out, and the rest added to it."""
        table, known = self._table, self.no_partners() if known is None else known
        tile, slot = np.divmod(self._slot_of[tokens], TILE)
        rows, row_of = np.unique(tile, return_inverse=True)
        is_asked = np.zeros((len(rows), TILE), bool)
        is_asked[row_of, slot] = True

        words = self.no_partners()
        runs = table.runs[expand_ranges(self._first_run[rows], self._first_run[rows + 1])[1]]
        if len(runs):
            begins, ends = (np.bincount(runs[:, edge], minlength=table.columns + 1) for edge in (1, 2))
            words[(begins - ends).cumsum()[:-1] > 0] = full_word(TILE)
        row, entry = expand_ranges(self._first_partial[rows], self._first_partial[rows + 1])
        for start in range(0, len(entry), _TILES_PER_BATCH):
            batch = slice(start, start + _TILES_PER_BATCH)
            _, column, mask = table.partials[entry[batch]].T
            np.bitwise_or.at(words, column, np.bitwise_or.reduce(table.masks[mask] * is_asked[row[batch]], axis=1))

        words &= ~known
        known |= words
        columns = np.flatnonzero(words)
        return self._other_tokens[columns][unpack_words(words[columns], TILE)]


def _slot_of_token(order: np.ndarray, length: int) -> np.ndarray:
    filled = np.flatnonzero(order != HOLE)
    slot_of = np.empty(length, np.int32)
    slot_of[order[filled]] = filled
    return slot_of


def _pairs_per_slot(table: TileTable) -> np.ndarray:
    row, _, mask = table.partials.T
    masks_per_row = sparse.csr_array((np.ones(len(row), np.int32), (row, mask)), (table.rows, len(table.masks)))
    in_partials = masks_per_row @ np.bitwise_count(table.masks).astype(np.int32)
    return (in_partials + table.full_per_row()[:, None] * TILE).ravel()
