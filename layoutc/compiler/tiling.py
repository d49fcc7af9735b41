"""Bounds a predicate on *regions*, each a tile of queries by a span of key tiles, and works out single tiles' masks.

Each query tile starts from a few wide spans. Bounds on the atoms show most of them to be empty or full, and only the
others are divided. Single tiles that are still undecided get an exact bitmask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from layoutc.compiler.arrays import Labels, pack_words
from layoutc.compiler.axis import Axis
from layoutc.compiler.bands import band_looks, band_words
from layoutc.compiler.block_grid import BlockGrid
from layoutc.compiler.expressions.evaluated import Evaluated, EvaluatedTiles
from layoutc.compiler.predicate import And, Atom, Band, Chosen, Entries, Not, Or, Predicate, Verdict, evaluate
from layoutc.compiler.rectangles import fuse_rectangles
from layoutc.compiler.repeats import Division, distinct_masks, table_of_divisions
from layoutc.compiler.summary import FAN_OUT
from layoutc.compiler.table import TILE, TileTable, assemble, full_word, triples
from layoutc.compiler.tiled_entries import TiledEntries

_ALL = full_word(TILE)
_SIBLINGS = np.arange(FAN_OUT)[:, None]
# Batches are sized to stay in the processor's cache.
_SPANS_PER_BATCH = 1 << 13
# In a grid up to this size, looking for repeats costs more than it saves.
_FEW_TILES = 1 << 16


def build_table(predicate: Predicate, queries: Axis, keys: Axis) -> TileTable:
    tiler = Tiler(fuse_rectangles(predicate, queries, keys), queries, keys)
    if tiler.grid or queries.tiles * keys.tiles <= _FEW_TILES:
        runs, row, column = map(np.concatenate, zip(*tiler.refine(), strict=True))
        masks, mask_of = distinct_masks(tiler.exact_masks, row, column)
        return assemble((TILE, TILE), (queries.tiles, keys.tiles), runs, triples(row, column, mask_of), masks)
    divisions, row, column = tiler.divide_distinct()
    return table_of_divisions(divisions, *distinct_masks(tiler.exact_masks, row, column), keys.tiles)


def table_without_waste(predicate: Predicate, queries: Axis, keys: Axis) -> TileTable | None:
    """The table, if it is quick to build and sure to hold only full tiles."""
    grid = BlockGrid.of(predicate, queries, keys) if queries.is_whole.all() and keys.is_whole.all() else None
    if grid is None:
        return None
    no_partials, no_masks = np.empty((0, 3), np.int32), np.empty((0, TILE), np.uint64)
    return TileTable(TILE, TILE, queries.tiles, keys.tiles, grid.tiles()[0], no_partials, no_masks)


_ALWAYS = Verdict(np.ones(1, bool), np.ones(1, bool))


class Tiler:
    def __init__(self, predicate: Predicate, queries: Axis, keys: Axis) -> None:
        self.predicate = predicate
        self.queries = queries
        self.keys = keys
        self.grid = BlockGrid.of(predicate, queries, keys)
        self._entries: dict[Entries, TiledEntries | EvaluatedTiles] = {}

    def refine(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields runs of full tiles, each time with the rows and columns of some undecided tiles, in sorted order."""
        return iter([self.grid.tiles()]) if self.grid else self._refine(*self._widest_regions())

    def _refine(self, rows: np.ndarray, parents: np.ndarray, level: int) -> Iterator[tuple[np.ndarray, ...]]:
        for parent, span, is_allowed in self._children(rows, parents, level):
            row = rows[parent]
            is_full = is_allowed & self._are_whole(row, span, level) if is_allowed.any() else is_allowed
            full = is_full.nonzero()[0]
            begin = span[full] * FAN_OUT**level
            runs = triples(row[full], begin, np.minimum(begin + FAN_OUT**level, self.keys.tiles))
            if len(full):
                row, span = row[~is_full], span[~is_full]
            if level == 0:
                yield runs, row, span
            else:
                yield runs, row[:0], span[:0]
                yield from self._refine(row, span, level - 1)

    def divide_distinct(self) -> tuple[list[Division], np.ndarray, np.ndarray]:
        """Refines only one region of each look. Returns the steps, widest first, and the tiles that need a mask."""
        rows, parents, top = self._widest_regions()
        divisions = []
        for level in range(top, -1, -1):
            width = FAN_OUT**level
            parent, span, is_allowed = map(np.concatenate, zip(*self._children(rows, parents, level), strict=True))
            row = rows[parent]
            # The axis's last span may be short, and a full piece stands for a whole one.
            is_full = is_allowed & self._are_whole(row, span, level) & (span < self.keys.tiles // width)
            undecided = np.flatnonzero(~is_full)
            if level == top:
                owners, owner, begin = self.queries.tiles, row, span * width
            else:
                owners, owner, begin = len(rows), parent, (span - parents[parent] * FAN_OUT) * width
            row, span = row[undecided], span[undecided]
            examples, look = self._region_looks(row, span, level, is_allowed[undecided]).numbered()
            content = np.full(len(owner), len(examples))
            content[undecided] = look
            divisions.append(Division(owners, width, triples(owner, begin, content)))
            rows, parents = row[examples], span[examples]
        return divisions, rows, parents

    def _widest_regions(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Their rows and spans, and the level of their children."""
        # A level costs a few dozen NumPy calls however small it is, so those that would be tiny are skipped.
        level, parents = self.keys.levels - 1, 1
        while level > 0 and self.queries.tiles * -(-self.keys.tiles // FAN_OUT ** (level - 1)) <= _SPANS_PER_BATCH // 2:
            level, parents = level - 1, -(-self.keys.tiles // FAN_OUT**level)
        return *np.divmod(np.arange(self.queries.tiles * parents), parents), level

    def _children(self, rows: np.ndarray, parents: np.ndarray, level: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Each child that may hold a pair, in sorted batches: its parent's index, its span, and if all are allowed."""
        spans = -(-self.keys.tiles // FAN_OUT**level)
        for start in range(0, max(len(rows), 1), _SPANS_PER_BATCH):
            # NumPy is quickest along a long last axis, so the siblings go down the first.
            row, parent = rows[start : start + _SPANS_PER_BATCH], parents[start : start + _SPANS_PER_BATCH]
            span = parent * FAN_OUT + _SIBLINGS
            bounds = self._bounds(self.predicate, row, span, level)
            is_kept = span < spans
            is_kept &= bounds.some
            kept = is_kept.T.ravel().nonzero()[0]
            nth = kept // FAN_OUT
            yield start + nth, (parent[nth] - nth) * FAN_OUT + kept, (is_kept & bounds.every).T.ravel()[kept]

    def _are_whole(self, row: np.ndarray, span: np.ndarray, level: int) -> np.ndarray:
        return np.asarray(self.queries.is_whole[row] & self.keys.tokens.lows[level][span])

    def _bounds(self, predicate: Predicate, row: np.ndarray, span: np.ndarray, level: int) -> Verdict:
        return evaluate(predicate, lambda atom: self._atom_bounds(atom, row, span, level), _ALWAYS)

    def _atom_bounds(self, atom: Atom, row: np.ndarray, span: np.ndarray, level: int) -> Verdict:
        match atom:
            case Band():
                query, key = self.queries.summary(atom.query), self.keys.summary(atom.key)
                least = query.lows[0][row] - key.highs[level].take(span)
                most = query.highs[0][row] - key.lows[level].take(span)
                return Verdict((most >= atom.low) & (least <= atom.high), (least >= atom.low) & (most <= atom.high))
            case Chosen(side="query"):
                chosen = self.queries.summary(atom)
                return Verdict(chosen.highs[0][row], chosen.lows[0][row])
            case Chosen():
                chosen = self.keys.summary(atom)
                return Verdict(chosen.highs[level].take(span), chosen.lows[level].take(span))
        return Verdict(*self._tiled(atom).bounds(row, span, level))

    def _tiled(self, atom: Entries) -> TiledEntries | EvaluatedTiles:
        if atom not in self._entries:
            axes = self.queries, self.keys
            self._entries[atom] = (
                EvaluatedTiles(atom, *axes) if isinstance(atom, Evaluated) else TiledEntries(atom, *axes)
            )
        return self._entries[atom]

    def _region_looks(self, row: np.ndarray, span: np.ndarray, level: int, is_allowed: np.ndarray) -> Labels:
        """Two regions with one label have their holes and their allowed pairs in the same slots."""
        looks = self.queries.tokens.looks(row) * self.keys.tokens.looks(span, level)
        if len(where := np.flatnonzero(~is_allowed)):
            looks *= self._looks(self.predicate, row[where], span[where], level).placed(where, len(row))
        return looks

    def _looks(self, predicate: Predicate, row: np.ndarray, span: np.ndarray, level: int) -> Labels:
        """For regions where the predicate is undecided. There a decided part has no say, so its atoms are ignored."""
        match predicate:
            case And(parts) | Or(parts):
                looks = Labels(np.zeros(len(row), np.int64), 1)
                for part in parts:
                    if len(where := self._bounds(part, row, span, level).undecided.nonzero()[0]):
                        looks *= self._looks(part, row[where], span[where], level).placed(where, len(row))
                return looks
            case Not(atom):
                return self._looks(atom, row, span, level)
            case Band():
                return band_looks(predicate, self.queries, self.keys, row, span, level)
            case Chosen(side="query"):
                return self.queries.summary(predicate).looks(row)
            case Chosen():
                return self.keys.summary(predicate).looks(span, level)
        return Labels(np.arange(len(row)), len(row))

    def exact_masks(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """uint64 [tiles, TILE] for tiles in sorted order."""
        words = np.empty((len(row), TILE), np.uint64)
        if self.grid:
            words[:] = self.grid.allows(row, column)[:, None] * _ALL
        else:
            of_atom = cache(lambda atom: self._atom_bounds(atom, row, column, 0))
            bounds = evaluate(self.predicate, of_atom, _ALWAYS)
            words[:] = bounds.every[:, None] * _ALL
            if len(where := bounds.undecided.nonzero()[0]):
                words[where] = self._words(self.predicate, of_atom, row, column, where)
        words &= self.keys.token_words[column, None]
        if not self.queries.is_whole[row].all():
            words *= self.queries.tokens.values(row)
        return words

    def _words(
        self,
        predicate: Predicate,
        bounds_of: Callable[[Atom], Verdict],
        row: np.ndarray,
        column: np.ndarray,
        where: np.ndarray,
    ) -> np.ndarray:
        """The masks of the tiles `where` the predicate is undecided, in a shape that broadcasts to [tiles, TILE]."""
        match predicate:
            case And(parts) | Or(parts):
                join, neutral = (np.bitwise_and, _ALL) if isinstance(predicate, And) else (np.bitwise_or, 0)
                words = np.full((len(where), TILE), neutral, np.uint64)
                for part in parts:
                    among = evaluate(part, bounds_of, _ALWAYS).undecided[where].nonzero()[0]
                    if len(among) == len(where):
                        join(words, self._words(part, bounds_of, row, column, where), out=words)
                    elif len(among):
                        words[among] = join(words[among], self._words(part, bounds_of, row, column, where[among]))
                return words
            case Not(atom):
                return ~self._words(atom, bounds_of, row, column, where)
            case Band():
                return band_words(predicate, self.queries, self.keys, row[where], column[where])
            case Chosen(side="query"):
                return self.queries.summary(predicate).values(row[where]) * _ALL
            case Chosen():
                return pack_words(self.keys.summary(predicate).values(column[where]))[:, None]
        return self._tiled(predicate).words(row[where], column[where])
