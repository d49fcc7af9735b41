"""At length, the compiler works out each distinct region once, and what it copies is right."""

import tracemalloc

import numpy as np
import pytest

import oracle
from layoutc.compiler import bands
from layoutc.compiler.arrays import Labels, unpack_words
from layoutc.compiler.table import HOLE, TILE
from layoutc.compiler.tiling import Tiler
from layoutc.layout.build import build_contents
from layoutc.layout.passes import slots
from layoutc.layout.request import Request
from random_specs import to_pattern

TOKENS = 200_003
MIB = 1 << 20


def strides(*everies):
    return [{"stride": {"every": every}} for every in everies]


SPECS = {
    "strided blocks": {
        "causal": True,
        "pattern": {"block": 64, "any": [{"window": {"last": 16}}, {"columns": {"every": 8, "offset": 7}}]},
    },
    "a causal stride": {"causal": True, "pattern": strides(13)[0]},
    "a stride and a window": {"causal": True, "pattern": {"any": [*strides(5), {"window": {"last": 256}}]}},
    "three strides": {"any": strides(7, 11, 13)},
    "strides and global tokens": {"any": [*strides(7, 11), {"global": {"first": 3}}]},
    "dilated windows": {"any": [{"window": {"last": 128, "dilation": dilation}} for dilation in range(1, 19)]},
}


@pytest.fixture(params=SPECS)
def spec(request):
    return SPECS[request.param]


def passes(spec):
    return build_contents(Request.checked(to_pattern(spec), TOKENS, 1, None, None, None)).plans[0]


def test_few_of_the_listed_tiles_are_worked_out(spec, monkeypatch):
    masks, comparisons = [], []
    exact_masks, pack_words = Tiler.exact_masks, bands.pack_words
    monkeypatch.setattr(Tiler, "exact_masks", lambda *given: masks.append(len(given[1])) or exact_masks(*given))
    monkeypatch.setattr(bands, "pack_words", lambda flags: comparisons.append(len(flags)) or pack_words(flags))
    tables = [part.table for part in passes(spec)]
    listed = sum(len(table.runs) + len(table.partials) for table in tables)
    assert sum(masks) < listed / 5
    assert sum(comparisons) < listed / 3


@pytest.mark.long
def test_memory_follows_the_tables(spec):
    tracemalloc.start()
    try:
        size = sum(part.table.nbytes for part in passes(spec))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * size + 40 * MIB


def keys_of(part, query):
    """How often the pass lists each key for this query."""
    table = part.table
    row, slot = divmod(int(np.flatnonzero(slots(part.query_order, TOKENS) == query)[0]), TILE)
    counts = np.zeros((table.columns, TILE), int)
    for _, begin, end in table.runs[table.runs[:, 0] == row]:
        counts[begin:end] += 1
    _, column, mask = table.partials[table.partials[:, 0] == row].T
    counts[column] += unpack_words(table.masks[mask, slot], TILE)
    keys = slots(part.key_order, TOKENS)
    assert not counts.ravel()[keys == HOLE].any()
    return np.bincount(keys[keys != HOLE], counts.ravel()[keys != HOLE])


def test_rows_of_long_tables_hold_the_keys_that_the_oracle_allows(spec):
    plan = passes(spec)
    for query in (0, 2, 64, 4097, 77_777, 131_071, TOKENS - 5, TOKENS - 1):
        expected = oracle.allowed(spec, 1, TOKENS, q_offset=query)[0, 0]
        np.testing.assert_array_equal(sum(keys_of(part, query) for part in plan), expected, err_msg=f"query {query}")


def test_labels_stay_apart_where_their_product_would_overflow():
    high, low = np.array([0, 1 << 39, 0, 1 << 39]), np.array([5, 5, 6, 5])
    examples, index = (Labels(high, 1 << 40) * Labels(low, 1 << 40)).numbered()
    assert len(examples) == 3
    np.testing.assert_array_equal(np.c_[high, low][examples[index]], np.c_[high, low])
