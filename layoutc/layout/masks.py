"""Reads the allowed pairs of a plan back out of its tables, in the user's token order."""

import numpy as np
from scipy import sparse

from layoutc.compiler.arrays import expand_ranges, unpack_words
from layoutc.compiler.axis import Axis
from layoutc.compiler.table import HOLE, TILE
from layoutc.layout.passes import Pass, Plan, slots

_WORDS_PER_BATCH = 1 << 22


def token_mask(plan: Plan, queries: int, keys: int) -> np.ndarray:
    mask = np.zeros((queries, keys), bool)
    for part in plan:
        mask |= pass_mask(part, queries, keys)
    return mask


def pass_mask(part: Pass, queries: int, keys: int) -> np.ndarray:
    table = part.table
    words = np.zeros((table.rows, table.columns, TILE), np.uint64)
    words[table.full_tiles()] = ~np.uint64(0)
    words[table.partials[:, 0], table.partials[:, 1]] = table.masks[table.partials[:, 2]]
    by_slot = unpack_words(words.transpose(0, 2, 1), TILE).reshape(table.rows * TILE, table.columns * TILE)
    return by_slot[_slot_of_token(part.query_order, queries)][:, _slot_of_token(part.key_order, keys)]


def _slot_of_token(order: np.ndarray | None, length: int) -> np.ndarray | slice:
    return slice(length) if order is None else np.argsort(order, kind="stable")[:length]


def pairs_per_block(plan: Plan, queries: int, keys: int, block: int) -> sparse.csr_array:
    """int64 [ceil(queries / block), ceil(keys / block)]: how many allowed pairs each block holds."""
    block = min(block, max(queries, keys))
    counts = sparse.csr_array((-(-queries // block), -(-keys // block)), dtype=np.int64)
    for part in plan:
        table = part.table
        query_slots = slots(part.query_order, queries).reshape(-1, TILE)
        query_words = Axis(query_slots.ravel()).block_words(block, counts.shape[0])
        key_words = Axis(slots(part.key_order, keys)).block_words(block, counts.shape[1]).T.tocsr()

        rows, columns = table.full_tiles()
        full = sparse.csr_array((np.ones(len(rows), np.int64), (rows, columns)), (table.rows, table.columns))
        counts += _bit_counts(query_words) @ full @ _bit_counts(key_words)

        # A partial tile's mask is cut once for each key block that the tile reaches into.
        batch = max(_WORDS_PER_BATCH // (TILE * int(np.diff(key_words.indptr).max())), 1)
        for start in range(0, len(table.partials), batch):
            row, column, mask = table.partials[start : start + batch].T
            tile, cut = expand_ranges(key_words.indptr[column], key_words.indptr[column + 1])
            pairs = np.bitwise_count(table.masks[mask[tile]] & key_words.data[cut, None])
            entry, slot = np.nonzero(pairs)
            tokens = query_slots[row[tile[entry]], slot]
            assert (tokens != HOLE).all()
            where = (tokens // block, key_words.indices[cut[entry]])
            counts += sparse.csr_array((pairs[entry, slot].astype(np.int64), where), counts.shape)
    counts.sort_indices()
    return counts


def _bit_counts(words: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((np.bitwise_count(words.data).astype(np.int64), words.indices, words.indptr), words.shape)
