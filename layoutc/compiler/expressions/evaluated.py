"""An atom that only evaluating its pairs can tell. The tiler does so where the other atoms leave a tile undecided."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from layoutc import limits
from layoutc.compiler.arrays import pack_words
from layoutc.compiler.axis import Axis
from layoutc.compiler.predicate import Entries
from layoutc.compiler.table import TILE

# Of blocks of queries and of keys, which broadcast against each other.
Holds = Callable[[np.ndarray, np.ndarray], np.ndarray]

_PAIRS_AT_ONCE = 1 << 17
_BYTES_PER_ENTRY = 5


@dataclass(frozen=True, kw_only=True)
class Evaluated(Entries):
    holds: Holds = field(compare=False, repr=False)
    words: str = field(compare=False)

    @property
    def shows_structure(self) -> bool:
        return False


class EvaluatedTiles:
    """Answers as `TiledEntries` does."""

    def __init__(self, atom: Evaluated, queries: Axis, keys: Axis) -> None:
        self._atom, self._queries, self._keys = atom, queries, keys

    def bounds(self, row: np.ndarray, span: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray]:
        return np.ones(span.shape, bool), np.zeros(span.shape, bool)

    def words(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        words, block, at_once = np.empty((len(row), TILE), np.uint64), self._atom.block, _PAIRS_AT_ONCE // TILE**2
        for batch in (slice(start, start + at_once) for start in range(0, len(row), at_once)):
            queries, keys = self._queries.positions[row[batch]] // block, self._keys.positions[column[batch]] // block
            words[batch] = pack_words(np.ascontiguousarray(self._atom.holds(queries[:, :, None], keys[:, None, :])))
        return words


def entries_of(holds: Holds, rows: range, columns: int) -> sparse.csr_array:
    strips, entries, height = [], 0, max(_PAIRS_AT_ONCE // columns, 1)
    for start in rows[::height]:
        strips.append(
            sparse.csr_array(holds(np.arange(start, min(start + height, rows.stop))[:, None], np.arange(columns)))
        )
        entries += strips[-1].nnz
        limits.check_table_bytes(entries * _BYTES_PER_ENTRY, "the pairs of an expression")
    return sparse.csr_array(sparse.vstack(strips))
