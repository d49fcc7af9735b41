"""Vectorised steps on ranges and rows that the table builders share."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

# Batches of this many entries stay in the processor's cache.
_ENTRIES_PER_BATCH = 1 << 15
_MOST_LABELS = 1 << 62
# Up to this many possible labels for each item, a table of them is quicker than a sort.
_TABLE_SLOTS_PER_ITEM = 8


def expand_ranges(begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every value of every range [begin, end) in turn: which range it is from, and the value."""
    lengths = ends - begins
    source = np.repeat(np.arange(len(lengths)), lengths)
    return source, np.arange(len(source)) + np.repeat(begins - (lengths.cumsum() - lengths), lengths)


def batches_of_ranges(lengths: np.ndarray) -> list[slice]:
    """Cuts a list of ranges into stretches that hold about a cacheful of values each."""
    if lengths.sum() <= _ENTRIES_PER_BATCH:
        return [slice(0, len(lengths))]
    cuts = np.flatnonzero(np.diff((lengths.cumsum() - lengths) // _ENTRIES_PER_BATCH)) + 1
    return list(itertools.starmap(slice, itertools.pairwise([0, *cuts.tolist(), len(lengths)])))


def coverage(begins: np.ndarray, ends: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sums weighted ranges. Returns the begins, ends and sums of the longest ranges on which the sum is constant."""
    edges = np.concatenate([begins, ends])
    # The edges mostly come as a few sorted sequences, which a stable sort merges in linear time.
    order = np.argsort(edges, kind="stable")
    edges, sums = edges[order], np.concatenate([weights, -weights])[order].cumsum()
    last_at_edge = np.flatnonzero(np.diff(edges, append=-1))
    edges, sums = edges[last_at_edge], sums[last_at_edge]
    changes = np.flatnonzero(np.diff(sums, prepend=0))
    return edges[changes[:-1]], edges[changes[1:]], sums[changes[:-1]]


def stable_order(keys: np.ndarray, count: int) -> np.ndarray:
    """Sorts keys below `count`. On keys of 8 or 16 bits NumPy's stable sort is a radix sort."""
    return np.argsort(keys.astype(np.min_scalar_type(count - 1)), kind="stable")


@dataclass(slots=True)
class Labels:
    """An integer below `count` for each of some items. Two items share a label of `a * b` if they share both."""

    values: np.ndarray
    count: int

    def __getitem__(self, items: np.ndarray) -> Labels:
        return Labels(self.values[items], self.count)

    def __mul__(self, other: Labels) -> Labels:
        if 1 in (self.count, other.count):
            return other if self.count == 1 else self
        if self.count * other.count > _MOST_LABELS:
            self, other = self._compacted(), other._compacted()
        return Labels(self.values * np.int64(other.count) + other.values, self.count * other.count)

    def placed(self, where: np.ndarray, items: int) -> Labels:
        """Among more items, of which the new ones share a label of their own."""
        if len(where) == items:
            return self
        values = np.full(items, self.count)
        values[where] = self.values
        return Labels(values, self.count + 1)

    def numbered(self) -> tuple[np.ndarray, np.ndarray]:
        """One item of each label, in the items' order, and which of those each item is like."""
        items = np.arange(len(self.values))
        if self.count <= _TABLE_SLOTS_PER_ITEM * len(items) + _ENTRIES_PER_BATCH:
            slot, slots = self.values, self.count
        else:
            distinct, slot = np.unique(self.values, return_inverse=True)
            slots = len(distinct)
        table = np.empty(slots, np.int64)
        table[slot] = items
        examples = np.flatnonzero(table[slot] == items)
        table[slot[examples]] = items[: len(examples)]
        return examples, table[slot]

    def _compacted(self) -> Labels:
        if self.count <= len(self.values):
            return self
        examples, values = self.numbered()
        return Labels(values, len(examples))


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`distinct, index` with `distinct[index] == rows`. Sorting hashes is far quicker than sorting the rows."""
    if len(rows) <= 1:
        return rows, np.zeros(len(rows), np.int64)
    words = np.ascontiguousarray(rows).view(np.uint64)
    hashes = (words ^ (words >> np.uint64(29))) @ _MULTIPLIERS[: words.shape[1]]
    _, first, index = np.unique(hashes, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first[index] != np.arange(len(rows)))
    differs = words.take(repeats, axis=0) != words.take(first[index[repeats]], axis=0)
    if not differs.any():
        return rows.take(first, axis=0), index
    collisions = repeats[differs.any(1)]
    index[collisions] = len(first) + np.arange(len(collisions))
    return rows.take(np.concatenate([first, collisions]), axis=0), index


_MULTIPLIERS = np.random.PCG64(0).random_raw(256) | np.uint64(1)


def pack_words(flags: np.ndarray) -> np.ndarray:
    """bool [..., 64] to uint64 [...], entry n in bit n."""
    return np.packbits(flags, axis=-1, bitorder="little").view("<u8")[..., 0]


def unpack_words(words: np.ndarray, bits: int) -> np.ndarray:
    """uint64 [...] to bool [..., bits]."""
    octets = np.ascontiguousarray(words, "<u8")[..., None].view(np.uint8)
    return np.unpackbits(octets, axis=-1, count=bits, bitorder="little").view(bool)
