"""How far into the keys a layout's queries see. What lies further may be unwritten, and must never be read."""

from __future__ import annotations

import numpy as np

from layoutc.compiler.arrays import unpack_words
from layoutc.compiler.table import TILE
from layoutc.layout.contents import Contents
from layoutc.layout.passes import Pass, slots

_TILES_PER_BATCH = 1 << 14


def keys_seen(contents: Contents) -> int:
    """One more than the last key that any query of any head sees, or 0."""
    return max(_keys_seen_in(part, contents.request.kv_len) for plan in contents.plans for part in plan)


def keys_seen_by_query(contents: Contents) -> np.ndarray:
    """int32 [queries]: the same for each query alone, of a layout in natural order."""
    rows = -(-contents.request.seq_len // TILE)
    seen = np.zeros((rows, TILE), np.int32)
    for (part,) in contents.plans:
        assert part.orders() == (None, None)
        table, whole_rows = part.table, np.zeros(rows, np.int32)
        np.maximum.at(whole_rows, table.runs[:, 0], table.runs[:, 2] * TILE)
        np.maximum(seen, whole_rows[:, None], out=seen)
        widths = _bit_lengths(table.masks)
        for first in range(0, len(table.partials), _TILES_PER_BATCH):
            row, column, mask = table.partials[first : first + _TILES_PER_BATCH].T
            ends = np.where(widths[mask] > 0, column[:, None] * TILE + widths[mask], 0)
            present, begins = np.unique(row, return_index=True)
            seen[present] = np.maximum(seen[present], np.maximum.reduceat(ends, begins))
    return seen.ravel()[: contents.request.seq_len]


def _keys_seen_in(part: Pass, keys: int) -> int:
    table = part.table
    words = np.zeros(table.columns, np.uint64)
    np.bitwise_or.at(words, table.partials[:, 1], np.bitwise_or.reduce(table.masks, axis=1)[table.partials[:, 2]])
    begins, ends = (np.bincount(edges, minlength=table.columns + 1) for edges in table.runs.T[1:])
    words[(begins - ends).cumsum()[:-1] > 0] = ~np.uint64(0)
    return int(slots(part.key_order, keys)[unpack_words(words, TILE).ravel()].max(initial=-1)) + 1


def _bit_lengths(words: np.ndarray) -> np.ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        words = words | (words >> np.uint64(shift))
    return np.bitwise_count(words)
