"""How far into the keys a layout's queries see. What lies further may be unwritten, and must never be read."""

from __future__ import annotations

import numpy as np

from layoutc.compiler.arrays import unpack_words
from layoutc.compiler.table import HOLE, TILE, TileTable
from layoutc.layout.contents import Contents
from layoutc.layout.passes import Pass, slots, slots_of_tokens

_TILES_PER_BATCH = 1 << 11


def keys_seen(contents: Contents) -> int:
    """One more than the last key that any query of any head sees, or 0."""
    return max(_keys_seen_in(part, contents.request.kv_len) for plan in contents.plans for part in plan)


def keys_seen_by_query(contents: Contents) -> np.ndarray:
    """int32 [queries]: the same for each query alone."""
    request, seen = contents.request, np.zeros(contents.request.seq_len, np.int32)
    for part in (part for plan in contents.plans for part in plan):
        queries, keys = slots(part.query_order, request.seq_len), slots(part.key_order, request.kv_len)
        by_slot = _seen_by_slot(part.table, np.where(keys == HOLE, 0, keys + 1).reshape(-1, TILE))
        np.maximum.at(seen, queries[queries != HOLE], by_slot.ravel()[queries != HOLE])
    return seen


def queries_seen_by_key(part: Pass, tokens: int, queries: int) -> np.ndarray:
    """int32 [tokens], for a square layout: one more than the last of the first `queries` that sees each key.

    It is 0 or 1 for a key that none of them sees.
    """
    own, walked, seen = slots(part.key_order, tokens), slots(part.query_order, tokens), np.zeros(tokens, np.int32)
    ends = np.where(walked < queries, walked + 1, walked != HOLE).reshape(-1, TILE)
    by_slot = _seen_by_slot(part.tiles(TILE, TILE, True), ends)
    seen[own[own != HOLE]] = by_slot.ravel()[own != HOLE]
    return seen


def _seen_by_slot(table: TileTable, ends: np.ndarray) -> np.ndarray:
    """`ends` is [columns, TILE]: one more than each key."""
    last_ends, whole_rows = ends.max(1), np.zeros(table.rows, np.int32)
    if (np.diff(last_ends) >= 0).all():
        of_runs = last_ends[table.runs[:, 2] - 1]
    else:
        of_runs = np.maximum.reduceat(np.append(last_ends, 0), table.runs[:, 1:].ravel())[::2]
    np.maximum.at(whole_rows, table.runs[:, 0], of_runs)
    seen = whole_rows[:, None].repeat(TILE, 1)

    # In a tile whose keys ascend, the last that is allowed is the furthest.
    ascends = ((np.diff(ends) > 0) | (ends[:, 1:] == 0)).all(1) & ((ends[:, :-1] > 0) | (ends[:, 1:] == 0)).all(1)
    widths, ends_before = _bit_lengths(table.masks), np.pad(ends, ((0, 0), (1, 0)))
    for first in range(0, len(table.partials), _TILES_PER_BATCH):
        row, column, mask = table.partials[first : first + _TILES_PER_BATCH].T
        furthest, mixed = ends_before[column[:, None], widths[mask]], ~ascends[column]
        furthest[mixed] = (unpack_words(table.masks[mask[mixed]], TILE) * ends[column[mixed], None]).max(2)
        present, begins = np.unique(row, return_index=True)
        seen[present] = np.maximum(seen[present], np.maximum.reduceat(furthest, begins))
    return seen


def sees_itself(contents: Contents) -> np.ndarray:
    """bool [tokens], for a square layout: whether some head pairs the query with the key at its own position."""
    tokens = contents.request.seq_len
    found = np.zeros(tokens, bool)
    for part in (part for plan in contents.plans for part in plan):
        table, (row, down), (column, across) = (
            part.table,
            *(np.divmod(slots_of_tokens(slots(order, tokens), tokens), TILE) for order in part.orders()),
        )
        wanted = row * np.int64(table.columns) + column
        for entries in (table.runs, table.partials):
            if len(entries):
                firsts = entries[:, 0] * np.int64(table.columns) + entries[:, 1]
                at_row, first, third = entries[np.maximum(np.searchsorted(firsts, wanted, "right") - 1, 0)].T
                if entries is table.runs:
                    found |= (at_row == row) & (first <= column) & (column < third)
                else:
                    bits = table.masks[third, down] >> across.astype(np.uint64) & np.uint64(1)
                    found |= (at_row == row) & (first == column) & (bits == 1)
    return found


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
