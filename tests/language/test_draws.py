"""The draws of `random`, which stored models depend on."""

import itertools
import random

import numpy as np
import pytest
from scipy import stats

from layoutc.language import draws


def mix(state):
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31


def by_the_rule(seed, head, row, candidates, per_row):
    wanted = min(per_row, candidates)
    inverted = 2 * wanted > candidates
    stream = (mix(mix(mix(mix(seed) ^ head) ^ row) ^ step) % candidates for step in itertools.count())
    seen = set()
    while len(seen) < (candidates - wanted if inverted else wanted):
        seen.add(next(stream))
    return sorted(set(range(candidates)) - seen if inverted else seen)


def drawn(seed, head, rows, candidates, per_row):
    rows = np.array(rows)
    keys = draws.draw_keys(seed, head, rows, np.broadcast_to(candidates, rows.shape), per_row)
    return [row.tolist() for row in np.split(keys.indices, keys.indptr[1:-1])]


def test_the_rule_here_is_splitmix64():
    assert mix(0) == 0xE220A8397B1DCDAF


@pytest.mark.parametrize("per_row", [0, 1, 3, 20, 21, 39, 40, 2**62])
@pytest.mark.parametrize(("seed", "head"), [(0, 0), (2**64 - 1, 5)])
@pytest.mark.parametrize("candidates", [[40] * 40, range(1, 41)], ids=["all", "past"])
def test_draws_follow_the_rule_and_are_distinct(seed, head, candidates, per_row):
    rows = drawn(seed, head, range(40), candidates, per_row)
    assert rows == [by_the_rule(seed, head, row, candidates[row], per_row) for row in range(40)]
    assert [len(set(keys)) for keys in rows] == [min(per_row, count) for count in candidates]


def test_pinned_draws():
    assert drawn(0, 0, [0, 1, 2], 16, 3) == [[5, 7, 8], [2, 5, 11], [0, 5, 8]]
    assert drawn(7, 3, [2**24 - 1], 2**24, 4) == [[6081962, 7095084, 7481823, 11521306]]
    assert drawn(2**64 - 1, 1, [7], 8, 6) == [[0, 1, 3, 4, 6, 7]]


def test_a_row_does_not_depend_on_the_rows_drawn_with_it(monkeypatch):
    together = drawn(1, 2, range(50), 64, 5)
    assert drawn(1, 2, [31, 4], 64, 5) == [together[31], together[4]]
    monkeypatch.setattr(draws, "_DRAWS_PER_BATCH", 16)
    assert drawn(1, 2, range(50), 64, 5) == together


@pytest.mark.parametrize("per_row", [2, 5], ids=["direct", "inverted"])
def test_every_subset_is_equally_likely(per_row):
    _, counts = np.unique(drawn(0, 0, range(21_000), 7, per_row), axis=0, return_counts=True)
    assert len(counts) == 21
    assert stats.chisquare(counts).pvalue > 0.001


def test_seeds_and_heads_draw_apart():
    rows = [keys for seed in range(4) for head in range(4) for keys in drawn(seed, head, range(4), 10_000, 4)]
    assert len({tuple(keys) for keys in rows}) == 64


def test_global_generators_are_neither_read_nor_advanced():
    results = []
    for seed in (1, 2):
        random.seed(seed)
        np.random.seed(seed)
        results.append(drawn(0, 0, range(8), 64, 3))
        assert random.random() == random.Random(seed).random()
        assert np.random.random() == np.random.RandomState(seed).random()
    assert results[0] == results[1]
