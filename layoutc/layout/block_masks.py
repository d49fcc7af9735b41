"""Reads which pairs each block allows out of a layout's tables, whatever orders its passes put the tokens in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from layoutc import limits
from layoutc.compiler.arrays import distinct_rows
from layoutc.compiler.table import TILE, empty_and_full_masks
from layoutc.layout.passes import Pass, Plan, slots

_PAIRS_PER_BATCH = 1 << 20


def masks_of_blocks(
    plans: Sequence[Plan], counts: Sequence[sparse.coo_array], queries: int, keys: int, size: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each plan's mask id for each block in its `counts` of pairs, and the distinct bool [masks, size, size]."""
    known = {np.packbits(np.ones(size * size, bool)).tobytes(): 0}
    mask_ids = [np.zeros(count.nnz, np.int32) for count in counts]
    batch = _PAIRS_PER_BATCH // size**2
    for plan, count, ids in zip(plans, counts, mask_ids, strict=True):
        readers = [_Reader(part, queries, keys, size) for part in plan]
        partial = np.flatnonzero(count.data < size * size)
        for start in range(0, len(partial), batch):
            chosen = partial[start : start + batch]
            allowed = np.logical_or.reduce([reader.allowed(count.row[chosen], count.col[chosen]) for reader in readers])
            distinct, index = distinct_rows(np.packbits(allowed.reshape(len(chosen), -1), axis=1))
            ids[chosen] = np.array([known.setdefault(bits.tobytes(), len(known)) for bits in distinct])[index]
            limits.check_table_bytes(len(known) * size * size, "the masks of the partial blocks")
    masks = np.unpackbits(np.frombuffer(b"".join(known), np.uint8))
    return mask_ids, masks.view(bool).reshape(-1, size, size)


class _Reader:
    """A pass as sorted ranges of tiles that share a mask. A spare row and column of empty tiles take any overhang."""

    def __init__(self, part: Pass, queries: int, keys: int, size: int) -> None:
        table = part.table
        self.query_slots = _slots_by_block(part.query_order, queries, size)
        self.key_slots = _slots_by_block(part.key_order, keys, size)
        self.pitch = np.int64(table.columns + 1)
        runs, partials = table.runs, table.partials
        partial_tiles = partials[:, 0] * self.pitch + partials[:, 1]
        begins = np.r_[-1, runs[:, 0] * self.pitch + runs[:, 1], partial_tiles]
        order = np.argsort(begins)
        self.begins = begins[order]
        self.ends = np.r_[0, runs[:, 0] * self.pitch + runs[:, 2], partial_tiles + 1][order]
        self.mask_ids = np.r_[0, np.ones(len(runs), np.int64), partials[:, 2] + 2][order]
        self.masks = np.concatenate([empty_and_full_masks(TILE, TILE), table.masks])

    def allowed(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """bool [blocks, size, size]."""
        tile_column, bit = np.divmod(self.key_slots[columns], TILE)
        # A row of blocks looks each key tile up once, however many of its keys lie there.
        visits, visit_of_key = np.unique(rows[:, None] * self.pitch + tile_column, return_inverse=True)
        tile_row, word = np.divmod(self.query_slots[visits // self.pitch], TILE)
        tile = tile_row * self.pitch + visits[:, None] % self.pitch
        nearest = np.searchsorted(self.begins, tile, side="right") - 1
        words = self.masks[np.where(tile < self.ends[nearest], self.mask_ids[nearest], 0), word]
        by_byte = np.ascontiguousarray(words.astype("<u8", copy=False)[:, :, None].view(np.uint8).mT)
        by_key = by_byte[visit_of_key.reshape(bit.shape), bit // 8] & (1 << bit % 8).astype(np.uint8)[:, :, None]
        return (by_key != 0).mT


def _slots_by_block(order: np.ndarray | None, length: int, size: int) -> np.ndarray:
    tokens = slots(order, length)
    slot_of_token = np.argsort(tokens, kind="stable")[:length]
    return np.pad(slot_of_token, (0, -length % size), constant_values=len(tokens)).reshape(-1, size)
