"""Vectorised steps on ranges and rows that the table builders share."""

import numpy as np


def expand_ranges(begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every value of every range [begin, end) in turn: which range it is from, and the value."""
    lengths = ends - begins
    source = np.repeat(np.arange(len(lengths)), lengths)
    return source, np.arange(len(source)) + np.repeat(begins - (lengths.cumsum() - lengths), lengths)


def coverage(begins: np.ndarray, ends: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sums weighted ranges. Returns the begins, ends and sums of the longest ranges on which the sum is constant."""
    edges, edge_of = np.unique(np.concatenate([begins, ends]), return_inverse=True)
    changes = np.bincount(edge_of, np.concatenate([weights, -weights]), len(edges)).astype(np.int64)
    edges, changes = edges[changes != 0], changes[changes != 0]
    return edges[:-1], edges[1:], changes.cumsum()[:-1]


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`distinct, index` with `distinct[index] == rows`. Sorting hashes is far quicker than sorting the rows."""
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
