"""A matrix atom, summed onto tiles by sparse products: the work follows its non-zero entries."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from layoutc.compiler.arrays import Labels
from layoutc.compiler.axis import Axis
from layoutc.compiler.predicate import Entries
from layoutc.compiler.summary import FAN_OUT
from layoutc.compiler.table import TILE

_ALL_SIBLINGS = (1 << FAN_OUT) - 1


@dataclass(frozen=True)
class _Siblings:
    """The regions of one level that hold a pair, with a bit for each under its parent.

    `places` lists those parents as row * `pitch` + span. It ends in one past all of them, so every search finds one.
    """

    pitch: int
    places: np.ndarray
    used_bits: np.ndarray
    full_bits: np.ndarray

    @classmethod
    def of(cls, row: np.ndarray, span: np.ndarray, is_full: np.ndarray, spans: int) -> _Siblings:
        pitch = -(-spans // FAN_OUT)
        places = np.append(row * pitch + span // FAN_OUT, np.iinfo(np.int64).max)
        starts = np.flatnonzero(np.append(True, places[1:] != places[:-1]))
        bit = _bit_among_siblings(span)
        # The last span of a row answers for the siblings that it lacks.
        full_bit = np.where(span == spans - 1, ~(bit - 1), bit) * is_full
        used, full = (np.bitwise_or.reduceat(np.append(bits, np.uint8(0)), starts) for bits in (bit, full_bit))
        return cls(pitch, places[starts], used, full)


def _bit_among_siblings(span: np.ndarray) -> np.ndarray:
    return np.asarray(np.uint8(1) << (span.astype(np.uint8) & (FAN_OUT - 1)))


class TiledEntries:
    def __init__(self, atom: Entries, queries: Axis, keys: Axis) -> None:
        self._columns = keys.tiles
        matrix_rows = queries.positions.ravel() // atom.block - atom.first_row
        examples, used_row_of = Labels(matrix_rows, atom.matrix.shape[0]).numbered()
        used_rows = matrix_rows[examples]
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
        row, column = np.repeat(np.arange(queries.tiles), np.diff(pairs.indptr)), pairs.indices
        query_tokens, key_tokens = (np.bitwise_count(axis.token_words).astype(np.int32) for axis in (queries, keys))
        is_full = pairs.data == query_tokens[row] * key_tokens[column]
        self._levels, spans = [], keys.tiles
        for _ in range(keys.levels):
            self._levels.append(_Siblings.of(row, column, is_full, spans))
            spans = -(-spans // FAN_OUT)
            row, column = np.divmod(self._levels[-1].places[:-1], spans)
            is_full = self._levels[-1].full_bits[:-1] == _ALL_SIBLINGS

    def bounds(self, row: np.ndarray, span: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray]:
        """Whether some pair of each region is allowed, and whether every pair is. Siblings go down the first axis."""
        siblings = self._levels[level]
        places = row * siblings.pitch + (span[0] if span.ndim == 2 else span) // FAN_OUT
        found = np.searchsorted(siblings.places, places)
        bit = _bit_among_siblings(span) * (siblings.places[found] == places)
        return siblings.used_bits[found] & bit != 0, siblings.full_bits[found] & bit != 0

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
