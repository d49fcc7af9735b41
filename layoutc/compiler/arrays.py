"""Vectorised steps on ranges and rows that the table builders share."""

import numpy as np


def expand_ranges(begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every value of every range [begin, end) in turn: which range it is from, and the value."""
    lengths = ends - begins
    source = np.repeat(np.arange(len(lengths)), lengths)
    return source, np.arange(len(source)) + np.repeat(begins - (lengths.cumsum() - lengths), lengths)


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


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`distinct, index` with `distinct[index] == rows`. Sorting hashes is far quicker than sorting the rows."""
    if len(rows) <= 1:
        return rows, np.zeros(len(rows), np.int64)
    words = np.ascontiguousarray(rows).view(np.uint64)
    hashes = (words ^ (words >> np.uint64(29))) @ _MULTIPLIERS[: words.shape[1]]
    _, first, index = np.unique(hashes, return_index=True, return_inverse=True)
    repeats = np.flatnonzero(first[index] != np.arange(len(rows)))
    collisions = repeats[(words[repeats] != words[first[index[repeats]]]).any(1)]
    index[collisions] = len(first) + np.arange(len(collisions))
    return rows[np.concatenate([first, collisions])], index


_MULTIPLIERS = np.random.PCG64(0).random_raw(256) | np.uint64(1)


def pack_words(flags: np.ndarray) -> np.ndarray:
    """bool [..., 64] to uint64 [...], entry n in bit n."""
    return np.packbits(flags, axis=-1, bitorder="little").view("<u8")[..., 0]


def unpack_words(words: np.ndarray, bits: int) -> np.ndarray:
    """uint64 [...] to bool [..., bits]."""
    octets = np.ascontiguousarray(words, "<u8")[..., None].view(np.uint8)
    return np.unpackbits(octets, axis=-1, count=bits, bitorder="little").view(bool)
