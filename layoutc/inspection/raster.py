"""Counts a pass's pairs onto a grid of pixels, exactly, at a cost that follows its runs and partial tiles."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from layoutc.compiler.arrays import expand_ranges
from layoutc.compiler.axis import Axis
from layoutc.compiler.table import TILE, TileTable, full_word
from layoutc.layout.passes import Pass, slots

_CELLS_PER_BATCH = 1 << 21


@dataclass(frozen=True)
class Side:
    """`length` tokens or slots, `step` to a pixel. The last pixel may hold fewer."""

    length: int
    step: int

    @classmethod
    def fitted(cls, length: int, most_pixels: int) -> Side:
        """A step that is a power of two does not beat against blocks and strides, most of which are too."""
        return cls(length, 1 << (-(-length // most_pixels) - 1).bit_length())

    @property
    def pixels(self) -> int:
        return -(-self.length // self.step)

    def sizes(self) -> np.ndarray:
        return np.minimum(self.length - np.arange(self.pixels) * self.step, self.step)


@dataclass(frozen=True)
class Raster:
    """`shares` is [rows.pixels, columns.pixels]: the share of each pixel's pairs that counts."""

    rows: Side
    columns: Side
    shares: np.ndarray


def in_token_order(part: Pass, queries: int, keys: int, height: int, width: int) -> Raster:
    """Where the pass's pairs lie in the user's own order of tokens."""
    rows, columns = Side.fitted(queries, height), Side.fitted(keys, width)
    return _raster(part.table, slots(part.query_order, queries), slots(part.key_order, keys), rows, columns)


def in_slot_order(table: TileTable, height: int, width: int) -> Raster:
    """The pairs as the kernels meet them."""
    rows, columns = Side.fitted(table.rows * TILE, height), Side.fitted(table.columns * TILE, width)
    return _raster(table, slots(None, rows.length), slots(None, columns.length), rows, columns)


def visited(table: TileTable) -> TileTable:
    """The same tiles, with every pair of them set."""
    partials = table.partials * np.array([1, 1, 0], np.int32)
    return replace(table, partials=partials, masks=np.full((1, TILE), full_word(TILE)))


def _raster(table: TileTable, query_order: np.ndarray, key_order: np.ndarray, rows: Side, columns: Side) -> Raster:
    queries = Axis(query_order)
    query_words = queries.block_words(rows.step, rows.pixels)
    key_words = Axis(key_order).block_words(columns.step, columns.pixels).T.tocsr()
    pairs = _in_runs(table, query_words, key_words)
    pairs += _in_partials(table, queries.positions // rows.step, key_words, pairs.shape)
    return Raster(rows, columns, pairs / np.outer(rows.sizes(), columns.sizes()))


def _in_runs(table: TileTable, query_words: sparse.csr_array, key_words: sparse.csr_array) -> np.ndarray:
    """Marks where runs begin and end, and sums along the row, so that no run is spelled out tile by tile."""
    row, begin, end = table.runs.T
    marks = np.repeat([1.0, -1.0], len(row))
    edges = sparse.csr_array((marks, (np.r_[row, row], np.r_[begin, end])), (table.rows, table.columns + 1))
    queries, keys = (
        sparse.csr_array((np.bitwise_count(words.data).astype(float), words.indices, words.indptr), words.shape)
        for words in (query_words, key_words)
    )
    batch = max(_CELLS_PER_BATCH // table.columns, 1)
    return np.concatenate(
        [
            (queries[start : start + batch] @ edges).toarray()[:, :-1].cumsum(1) @ keys
            for start in range(0, queries.shape[0], batch)
        ]
    )


def _in_partials(
    table: TileTable, pixel_rows: np.ndarray, key_words: sparse.csr_array, shape: tuple[int, ...]
) -> np.ndarray:
    """Cuts each mask once for each column of pixels that its tile reaches into."""
    pairs = np.zeros(shape[0] * shape[1])
    batch = max(_CELLS_PER_BATCH // (TILE * int(np.diff(key_words.indptr).max())), 1)
    for start in range(0, len(table.partials), batch):
        row, column, mask = table.partials[start : start + batch].T
        tile, cut = expand_ranges(key_words.indptr[column], key_words.indptr[column + 1])
        counts = np.bitwise_count(table.masks[mask[tile]] & key_words.data[cut, None])
        pixels = pixel_rows[row[tile]] * shape[1] + key_words.indices[cut, None]
        pairs += np.bincount(pixels.ravel(), counts.ravel(), len(pairs))
    return pairs.reshape(shape)
