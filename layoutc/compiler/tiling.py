"""Builds the table of a predicate under given token orders, at a cost that follows the tiles it keeps.

Each query tile starts from a few wide spans of key tiles. Bounds on the atoms show most spans to be empty or full,
and only the others are divided. Single tiles that are still undecided get an exact bitmask.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from layoutc import limits
from layoutc.compiler.arrays import distinct_rows, pack_words
from layoutc.compiler.axis import FAN_OUT, Axis
from layoutc.compiler.block_grid import BlockGrid
from layoutc.compiler.predicate import Atom, Band, Chosen, Entries, Predicate, evaluate
from layoutc.compiler.rectangles import fuse_rectangles
from layoutc.compiler.table import TILE, TileTable, assemble, empty_and_full_masks, full_word, triples

_ALL = full_word(TILE)
# Batches are sized to stay in the processor's cache.
_SPANS_PER_BATCH = 1 << 13
_TILES_PER_BATCH = 1 << 11
_MASKS_HELD_AT_FIRST = 1 << 17


def build_table(predicate: Predicate, queries: Axis, keys: Axis) -> TileTable:
    tiler = Tiler(fuse_rectangles(predicate, queries, keys), queries, keys)
    runs, masked = [], _MaskedTiles()
    for full_runs, rows, columns in tiler.refine():
        runs.append(full_runs)
        for start in range(0, len(rows), _TILES_PER_BATCH):
            row, column = rows[start : start + _TILES_PER_BATCH], columns[start : start + _TILES_PER_BATCH]
            masked.add(row, column, tiler.exact_masks(row, column))
    return assemble((TILE, TILE), (queries.tiles, keys.tiles), np.concatenate(runs), *masked.joined())


def table_without_waste(predicate: Predicate, queries: Axis, keys: Axis) -> TileTable | None:
    """The table, if it is quick to build and sure to hold only full tiles."""
    grid = BlockGrid.of(predicate, queries, keys) if queries.is_whole.all() and keys.is_whole.all() else None
    if grid is None:
        return None
    no_partials, no_masks = np.empty((0, 3), np.int32), np.empty((0, TILE), np.uint64)
    return TileTable(TILE, TILE, queries.tiles, keys.tiles, grid.tiles()[0], no_partials, no_masks)


class _MaskedTiles:
    """Collects tiles with their masks, and drops repeated masks whenever those held have doubled."""

    def __init__(self) -> None:
        self._tiles = [np.empty((0, 3), np.int32)]
        self._masks = [np.empty((0, TILE), np.uint64)]
        self._held = 0
        self._most_held = _MASKS_HELD_AT_FIRST

    def add(self, row: np.ndarray, column: np.ndarray, masks: np.ndarray) -> None:
        distinct, mask = distinct_rows(masks)
        self._tiles.append(triples(row, column, mask + self._held)[np.asarray(distinct.any(1))[mask]])
        self._masks.append(distinct)
        self._held += len(distinct)
        if self._held > self._most_held:
            tiles, masks = self.joined()
            distinct, mask = distinct_rows(masks)
            tiles[:, 2] = mask[tiles[:, 2]]
            limits.check_table_bytes(tiles.nbytes + distinct.nbytes, "part of the pattern's tables")
            self._tiles, self._masks, self._held = [tiles], [distinct], len(distinct)
            self._most_held = max(2 * self._held, self._most_held)

    def joined(self) -> tuple[np.ndarray, np.ndarray]:
        return np.concatenate(self._tiles), np.concatenate(self._masks)


@dataclass(frozen=True)
class _Bounds:
    """Whether some pair of a region may be allowed, and whether every pair surely is."""

    some: np.ndarray
    every: np.ndarray

    def __and__(self, other: _Bounds) -> _Bounds:
        return _Bounds(self.some & other.some, self.every & other.every)

    def __or__(self, other: _Bounds) -> _Bounds:
        return _Bounds(self.some | other.some, self.every | other.every)

    def __invert__(self) -> _Bounds:
        return _Bounds(~self.every, ~self.some)


class Tiler:
    def __init__(self, predicate: Predicate, queries: Axis, keys: Axis) -> None:
        self.predicate = predicate
        self.queries = queries
        self.keys = keys
        self._entries: dict[Entries, _TiledEntries] = {}
        self._ragged_before = np.append(0, np.cumsum(~keys.is_whole))
        self._grid = BlockGrid.of(predicate, queries, keys)

    def refine(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields runs of full tiles, each time with the rows and columns of some undecided tiles, in sorted order."""
        if self._grid:
            return iter([self._grid.tiles()])
        # A level costs a few dozen NumPy calls however small it is, so those that would be tiny are skipped.
        level, parents = self.keys.levels - 1, 1
        while level > 0 and self.queries.tiles * -(-self.keys.tiles // FAN_OUT ** (level - 1)) <= _SPANS_PER_BATCH // 2:
            level, parents = level - 1, -(-self.keys.tiles // FAN_OUT**level)
        return self._divide(*np.divmod(np.arange(self.queries.tiles * parents), parents), level)

    def _divide(self, rows: np.ndarray, parents: np.ndarray, level: int) -> Iterator[tuple[np.ndarray, ...]]:
        for start in range(0, len(rows), _SPANS_PER_BATCH):
            row = rows[start : start + _SPANS_PER_BATCH, None]
            span = parents[start : start + _SPANS_PER_BATCH, None] * FAN_OUT + np.arange(FAN_OUT)
            bounds = self._formula_bounds(row, span, level)
            kept = np.flatnonzero(bounds.some & (span * FAN_OUT**level < self.keys.tiles))
            is_full = np.broadcast_to(bounds.every, span.shape).ravel()[kept]
            row, span = row.ravel()[kept // FAN_OUT], span.ravel()[kept]
            begin, end = self._columns(span, level)
            is_full &= self.queries.is_whole[row] & (self._ragged_before[begin] == self._ragged_before[end])
            runs = triples(row[is_full], begin[is_full], end[is_full])
            row, span = row[~is_full], span[~is_full]
            if level == 0:
                yield runs, row, span
            else:
                yield runs, row[:0], span[:0]
                yield from self._divide(row, span, level - 1)

    def _columns(self, span: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray]:
        begin = span * FAN_OUT**level
        return np.minimum(begin, self.keys.tiles), np.minimum(begin + FAN_OUT**level, self.keys.tiles)

    def _formula_bounds(self, row: np.ndarray, span: np.ndarray, level: int) -> _Bounds:
        true = np.ones(1, bool)
        return evaluate(self.predicate, lambda atom: self._bounds(atom, row, span, level), _Bounds(true, true))

    def _bounds(self, atom: Atom, row: np.ndarray, span: np.ndarray, level: int) -> _Bounds:
        match atom:
            case Band():
                query, key = self.queries.summary(atom.query), self.keys.summary(atom.key)
                least = query.lows[0][row] - key.highs[level][span]
                most = query.highs[0][row] - key.lows[level][span]
                return _Bounds((most >= atom.low) & (least <= atom.high), (least >= atom.low) & (most <= atom.high))
            case Chosen(side="query"):
                chosen = self.queries.summary(atom)
                return _Bounds(chosen.highs[0][row], chosen.lows[0][row])
            case Chosen():
                chosen = self.keys.summary(atom)
                return _Bounds(chosen.highs[level][span], chosen.lows[level][span])
        return self._tiled(atom).bounds(row, *self._columns(span, level))

    def _tiled(self, atom: Entries) -> _TiledEntries:
        if atom not in self._entries:
            self._entries[atom] = _TiledEntries(atom, self.queries, self.keys)
        return self._entries[atom]

    def exact_masks(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """uint64 [tiles, TILE] for tiles in sorted order."""
        if self._grid:
            words = self._grid.allows(row, column)[:, None] * _ALL
        else:
            words = evaluate(self.predicate, lambda atom: self._words(atom, row, column), np.full((1, 1), _ALL))
        words = words & self.keys.token_words[column, None]
        return words * self.queries.is_token[row]

    def _words(self, atom: Atom, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """One atom's masks, in any shape that broadcasts to [tiles, TILE]."""
        bounds = self._bounds(atom, row, column, 0)
        undecided = bounds.some & ~bounds.every
        if not undecided.any():
            return bounds.every[:, None] * _ALL
        match atom:
            case Chosen(side="query"):
                return self.queries.summary(atom).values[row] * _ALL
            case Chosen():
                return pack_words(self.keys.summary(atom).values[column])[:, None]
            case Entries():
                return self._tiled(atom).words(row, column)
        masks, mask_of = self._band_masks(atom, row[undecided], column[undecided])
        choice = bounds.every.astype(np.int64)
        choice[undecided] = mask_of + 2
        return np.concatenate([empty_and_full_masks(TILE, TILE), masks])[choice]

    def _band_masks(self, band: Band, row: np.ndarray, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A band looks the same on all tiles whose two shapes lie equally far apart, so one mask serves them."""
        query, key = self.queries.summary(band.query), self.keys.summary(band.key)
        (query_shapes, query_shape_of), (key_shapes, key_shape_of) = query.shapes, key.shapes
        query_shape, key_shape = query_shape_of[row], key_shape_of[column]
        gap = query.lows[0][row] - key.lows[0][column]
        look = (query_shape * len(key_shapes) + key_shape) * (2 * limits.MAX_TOKENS + 1) + gap
        _, first, mask_of = np.unique(look, return_index=True, return_inverse=True)
        query_values = (query_shapes[query_shape[first]] + gap[first, None])[:, :, None]
        key_values = key_shapes[key_shape[first]][:, None, :]
        if band.low == band.high:
            allowed = key_values == query_values - band.low
        else:
            # Read as unsigned, a difference below the band is far above it.
            allowed = (query_values - band.low - key_values).view(np.uint32) <= band.high - band.low
        return pack_words(allowed), mask_of


class _TiledEntries:
    """A matrix atom, summed onto tiles by sparse products: the work follows its non-zero entries."""

    def __init__(self, atom: Entries, queries: Axis, keys: Axis) -> None:
        self._columns = keys.tiles
        used_rows, used_row_of = np.unique(queries.positions // atom.block - atom.first_row, return_inverse=True)
        self._row_of_slot = used_row_of.reshape(-1, TILE)
        # Blocks own different bits of a word, so the product's sums are bitwise ors.
        self._words = atom.matrix[used_rows].astype(np.uint64) @ keys.block_words(atom.block, atom.matrix.shape[1])
        pairs_per_slot = sparse.csr_array(
            (np.bitwise_count(self._words.data), self._words.indices, self._words.indptr), self._words.shape
        )
        slots = sparse.csr_array(
            (queries.is_token.ravel().astype(np.int32), used_row_of.flatten(), np.arange(queries.tiles + 1) * TILE),
            (queries.tiles, len(used_rows)),
        )
        slots.sum_duplicates()
        pairs = slots @ pairs_per_slot
        pairs.sort_indices()
        self._places = np.repeat(np.arange(queries.tiles) * keys.tiles, np.diff(pairs.indptr)) + pairs.indices
        self._pairs_before = np.r_[0, pairs.data.cumsum(dtype=np.int64)]
        self._query_tokens = queries.is_token.sum(1)
        self._key_tokens_before = np.r_[0, keys.is_token.sum(1).cumsum()]

    def bounds(self, row: np.ndarray, begin: np.ndarray, end: np.ndarray) -> _Bounds:
        # Sibling spans adjoin, so each one's end is the next one's beginning and is searched for once.
        edges = np.c_[begin, end[:, -1]] if begin.ndim == 2 else np.c_[begin, end]
        found = np.searchsorted(self._places, row.reshape(-1, 1) * self._columns + edges)
        pairs = np.diff(self._pairs_before[found]).reshape(begin.shape)
        area = self._query_tokens[row] * (self._key_tokens_before[end] - self._key_tokens_before[begin])
        return _Bounds(pairs > 0, pairs == area)

    def words(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        rows = np.unique(row)
        found = self._words[self._row_of_slot[rows].ravel()].tocoo()
        found_places = rows[found.row // TILE] * self._columns + found.col
        places = row * self._columns + column
        tile = np.minimum(np.searchsorted(places, found_places), len(places) - 1)
        wanted = places[tile] == found_places
        words = np.zeros((len(row), TILE), np.uint64)
        words[tile[wanted], found.row[wanted] % TILE] = found.data[wanted]
        return words
