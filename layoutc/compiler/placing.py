"""Moves a predicate from the positions of a `within` node to those of the whole sequence."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from layoutc import limits
from layoutc.compiler.expressions.evaluated import Evaluated
from layoutc.compiler.predicate import (
    UNBOUNDED,
    And,
    Band,
    Chosen,
    Entries,
    Feature,
    Lookup,
    Not,
    Or,
    Predicate,
    conjoin,
    disjoin,
    negate,
)

_BYTES_PER_ENTRY = 5


@dataclass(frozen=True)
class Placement:
    """Position 0 goes to `begin`. The predicate need hold only up to `end`, in a sequence of so many rows and keys."""

    begin: int
    end: int
    rows: int
    keys: int

    def __call__(self, predicate: Predicate) -> Predicate:
        match predicate:
            case And(parts) | Or(parts):
                return (conjoin if isinstance(predicate, And) else disjoin)(map(self, parts))
            case Not(atom):
                return negate(self(atom))
            case Band(query, key) if query == key and key.lookup is None and not self.begin % key.divisor:
                if key.modulus is None or predicate.is_congruence:
                    return predicate
            case Chosen(feature=Feature(divisor, None, None), low=low, high=high) if not self.begin % divisor:
                steps = self.begin // divisor
                return replace(predicate, low=min(low + steps, UNBOUNDED), high=min(high + steps, UNBOUNDED))
            case Entries():
                return self._entries(predicate)
        if isinstance(predicate, Chosen):
            return replace(predicate, feature=self._feature(predicate.feature, False))
        assert isinstance(predicate, Band)
        is_axis = predicate.grid_length is not None
        return replace(
            predicate, query=self._feature(predicate.query, is_axis), key=self._feature(predicate.key, is_axis)
        )

    def _feature(self, feature: Feature, is_axis: bool) -> Feature:
        """On a grid's axis the tokens outside get one coordinate, so that sorting into boxes keeps them together."""
        if not (self.begin or is_axis):
            return feature
        is_flags = feature.lookup is not None and not feature.label
        label = "" if is_flags else feature.written(f"(@ - {self.begin})" if self.begin else "@")
        step, end = math.gcd(feature.divisor, self.begin), min(self.end, max(self.rows, self.keys))
        if feature.period is not None and feature.period <= end and not is_axis:
            phases = (np.arange(0, feature.period, step) - self.begin) % feature.period
            return Feature(step, len(phases), Lookup.of(feature(phases)), label)
        step = math.gcd(step, self.end)
        inside = feature(np.arange(0, end - self.begin, step))
        return Feature(step, None, Lookup.of(np.pad(inside, (self.begin // step, 1))), label)

    def _entries(self, atom: Entries) -> Entries:
        block = math.gcd(atom.block, self.begin)

        def spread(tokens: int, first: int, count: int) -> sparse.csr_array:
            """From `count` of the atom's blocks to the new ones."""
            new = np.arange(self.begin // block, -(-min(tokens, self.end) // block))
            old = (new * block - self.begin) // atom.block - first
            is_kept = (old >= 0) & (old < count)
            where = new[is_kept], old[is_kept]
            return sparse.csr_array((np.ones(len(where[0]), bool), where), (-(-tokens // block), count))

        def make() -> sparse.csr_array:
            (rows, columns), pieces = atom.matrix.shape, atom.block // block
            limits.check_table_bytes(atom.matrix.nnz * pieces**2 * _BYTES_PER_ENTRY, "the entries under a `within`")
            placed = spread(self.rows, atom.first_row, rows) @ atom.matrix @ spread(self.keys, 0, columns).T
            return sparse.csr_array(placed).sorted_indices()

        name = f"{atom.name} in {self}"
        if not isinstance(atom, Evaluated):
            return Entries(name, block, 0, atom.is_random, make)

        def holds(row: np.ndarray, column: np.ndarray) -> np.ndarray:
            sides = (row, self.rows), (column, self.keys)
            inner = (np.clip(each * block, self.begin, min(end, self.end) - 1) - self.begin for each, end in sides)
            return atom.holds(*(each // atom.block for each in inner))

        return Evaluated(name, block, 0, False, make, holds=holds, words=f"{atom.words}, counting from {self.begin}")
