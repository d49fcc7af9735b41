"""The keys that a `random` node draws. Stored models depend on these bits: they must never change.

Row i reads the stream x_t = mix(mix(mix(mix(seed) ^ head) ^ i) ^ t) mod m for t = 0, 1, ..., where `mix` is one
SplitMix64 step and m is the number of candidates. It takes the first r distinct values. Where r is more than half
of m, it takes every candidate but the first m - r distinct values, which keeps the stream short.
"""

import numpy as np
from scipy import sparse

_DRAWS_PER_BATCH = 1 << 20
INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
LAST_SHIFT = 31


def draw_keys(seed: int, head: int, rows: np.ndarray, candidates: np.ndarray, per_row: int) -> sparse.csr_array:
    """Boolean [len(rows), max(candidates)]: row `rows[n]` gets `per_row` of the keys below `candidates[n]`."""
    width = int(candidates.max())
    per_row = min(per_row, width)
    streams = _mix(_mix(_mix(np.array([seed], np.uint64)) ^ np.uint64(head)) ^ rows.astype(np.uint64))
    batch = max(_DRAWS_PER_BATCH // max(per_row, 1), 1)
    keys = [
        _draw_batch(streams[start : start + batch], candidates[start : start + batch], per_row, width)
        for start in range(0, len(rows), batch)
    ]
    row_starts = np.concatenate([[0], np.minimum(candidates, per_row).cumsum()])
    return sparse.csr_array((np.ones(row_starts[-1], bool), np.concatenate(keys), row_starts), (len(rows), width))


def seed_of_head(seed: int, head: int) -> int:
    """The seed under which head 0 draws what `head` draws under `seed`. There is one, since `mix` is a bijection."""
    return _unmix(int(_mix(np.array([seed], np.uint64))[0]) ^ head)


def _draw_batch(streams: np.ndarray, candidates: np.ndarray, per_row: int, width: int) -> np.ndarray:
    """The drawn keys of every row in turn, ascending within a row."""
    wanted = np.minimum(candidates, per_row)
    inverted = 2 * wanted > candidates
    drawn = _first_distinct(streams, candidates, np.where(inverted, candidates - wanted, wanted), width)
    if inverted.any():
        row, key = _count_up(np.where(inverted, candidates, 0))
        drawn = np.setxor1d(drawn, row * width + key, assume_unique=True)
    return (drawn - drawn // width * width).astype(np.int32)  # NumPy vectorises // but not %.


def _first_distinct(streams: np.ndarray, candidates: np.ndarray, wanted: np.ndarray, width: int) -> np.ndarray:
    """Sorted codes row * width + key. Each round draws only what a row still lacks, so none overshoots."""
    codes = np.empty(0, np.int64)
    consumed = np.zeros_like(wanted)
    missing = wanted
    while missing.any():
        row, nth = _count_up(missing)
        bits = _mix(streams[row] ^ (consumed[row] + nth).astype(np.uint64))
        keys = (bits % candidates[row].astype(np.uint64)).astype(np.int64)
        # The default sort is the quickest on new codes, and the stable one merges sorted sequences in linear time.
        codes = np.sort(np.concatenate([codes, np.sort(row * width + keys)]), kind="stable")
        is_repeat = np.append(False, codes[1:] == codes[:-1])
        consumed += missing
        missing = np.bincount(codes[is_repeat] // width, minlength=len(wanted))
        codes = codes[~is_repeat]
    return codes


def _count_up(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    row = np.repeat(np.arange(len(counts)), counts)
    return row, np.arange(len(row)) - (counts.cumsum() - counts)[row]


def _mix(state: np.ndarray) -> np.ndarray:
    state = state + np.uint64(INCREMENT)
    for shift, multiplier in ROUNDS:
        state ^= state >> shift
        state *= multiplier
    return state ^ (state >> LAST_SHIFT)


def _unmix(state: int) -> int:
    def unshift(bits: int, shift: int) -> int:
        return bits ^ (bits >> shift) ^ (bits >> 2 * shift)

    state = unshift(state, LAST_SHIFT)
    for shift, multiplier in reversed(ROUNDS):
        state = unshift(state * pow(multiplier, -1, 1 << 64) % (1 << 64), shift)
    return (state - INCREMENT) % (1 << 64)
