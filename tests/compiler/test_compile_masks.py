"""What a layout says about its pairs, against the oracle."""

import json

import numpy as np
import pytest

import layoutc as lc
import oracle
from processes import ROOT
from random_specs import Case, random_case
from sweeps import sweep

HUGE = 10**12
BIGBIRD = oracle.read_spec(ROOT / "benchmarks" / "suite" / "bigbird.yaml")


def assert_agrees(layout, expected, blocks=(1, 12, 64, 100)):
    mask = layout.token_mask()
    assert mask.dtype == bool
    np.testing.assert_array_equal(mask, expected, strict=True)
    assert layout.density == pytest.approx(expected.mean(), rel=1e-12, abs=0)
    for block in blocks:
        in_blocks = oracle.any_in_blocks(expected, block, block)
        np.testing.assert_array_equal(layout.block_mask(block), in_blocks, strict=True)
        matrix = layout.to_scipy(block, head=len(expected) - 1)
        np.testing.assert_array_equal(matrix.toarray(), in_blocks[-1], strict=True)
        assert matrix.nnz == in_blocks[-1].sum()


@pytest.mark.parametrize("seed", sweep(range(150)))
def test_randomly_composed_patterns(seed, tmp_path):
    case = random_case(seed, tmp_path)
    assert_agrees(case.compile(), case.mask(), blocks=(seed % 70 + 1, (16, 64, 128, 1000)[seed % 4]))


@pytest.mark.parametrize("seed", sweep(range(1000, 1008)))
def test_patterns_long_enough_for_spans_of_tiles_and_sampled_costs(seed, tmp_path):
    case = random_case(seed, tmp_path, longest=4400)
    assert_agrees(case.compile(), case.mask(), blocks=(48,))


def test_the_generator_reaches_every_node_and_mostly_makes_patterns_that_are_neither_empty_nor_full(tmp_path):
    cases = [random_case(seed, tmp_path) for seed in range(150)]
    text = json.dumps([case.spec["pattern"] for case in cases])
    nodes = "full causal window chunks stride columns rows global random neighborhood matrix any all not heads layers"
    assert [name for name in (*nodes.split(), "block", "use") if f'"{name}":' not in text] == []
    assert np.mean([0 < case.mask().mean() < 1 for case in cases]) > 0.7


EDGES = {
    "one token": Case("causal", 1),
    "nothing allowed": Case({"not": "full"}, 130),
    "all allowed, ragged on both sides": Case("full", 65, 129),
    "one query lines up with the last key": Case({"window": {"last": 5}}, 1, 200),
    "more queries than keys": Case("causal", 200, 3),
    "queries wholly past the keys": Case({"window": {"last": 9}}, 70, 70, q_offset=500),
    "offset inside a block": Case({"block": 24, "window": {"last": 2}}, 50, 200, q_offset=37),
    "offset at the token limit": Case({"stride": {"every": 7}}, 100, 100, q_offset=2**24 - 100),
    "draws at the token limit": Case({"random": {"per_row": 3, "among": "past"}}, 9, 90, q_offset=2**24 - 9),
    "window past int32": Case({"window": {"before": HUGE, "after": 2}}, 150),
    "dilation past int32": Case({"window": {"before": 3, "after": 3, "dilation": HUGE}}, 150),
    "stride past int32": Case({"stride": {"every": HUGE}}, 150),
    "chunks of blocks past int32": Case({"block": 100_000, "chunks": {"size": 100_000}}, 150),
    "period past int32": Case({"columns": {"every": HUGE, "offset": 70, "width": 5}}, 150),
    "period past int32 that wraps": Case({"columns": {"every": HUGE, "offset": -3, "width": 9}}, 150),
    "shift past int32": Case({"rows": {"every": 7, "offset": -HUGE, "shift_per_head": HUGE}}, 150, heads=3),
    "listed positions outside": Case({"global": {"at": [-HUGE, -151, -150, 149, 150, HUGE]}}, 150),
    "last block, ragged": Case({"block": 16, "global": {"at": [-1]}}, 150),
    "negative rows count from the last key": Case({"rows": {"at": [-1]}}, 150, 100),
    "periodic columns that wrap round": Case({"columns": {"every": 10, "offset": 8, "width": 4}}, 150),
    "two windows with nothing in common": Case({"all": [{"window": {"last": 1}}, {"not": "causal"}]}, 150),
    "nested blocks": Case({"block": 3, "any": [{"block": 5, "global": {"at": [-1]}}, "causal"]}, 151),
    "token-level causal under a block": Case({"block": 16, "causal": {"tokens": True}}, 150),
    "more draws than keys": Case({"random": {"per_row": 500}}, 100),
    "draws from the past, beyond the keys": Case({"random": {"per_row": 4, "among": "past"}}, 150, 20),
    "box larger than its grid": Case({"neighborhood": {"grid": [3, 50], "size": [9, 5]}}, 150),
    "dilation larger than its axis": Case({"neighborhood": {"grid": [3, 50], "size": [3, 5], "dilation": [7, 4]}}, 150),
    "queries at the end of a grid": Case({"neighborhood": {"grid": [5, 6, 7], "size": [3, 3, 5]}}, 33, 210),
    "more entries than heads": Case({"heads": ["causal", "full", {"stride": {"every": 2}}]}, 70, heads=2),
    "heads within layers": Case({"layers": ["full", {"heads": ["causal", {"not": "causal"}]}]}, 70, heads=3, layer=7),
    "too many terms to multiply out": Case(
        {"all": [{"any": [{"stride": {"every": n}}, {"chunks": {"size": 9 * n}}]} for n in range(2, 10)]}, 300
    ),
    "too many parts to plan apart": Case({"any": [{"stride": {"every": n}} for n in range(41, 81, 3)]}, 300),
    "last block row at 50,000 tokens": Case(BIGBIRD, 80, 50_000, heads=2),
}


@pytest.mark.parametrize("case", EDGES.values(), ids=EDGES)
def test_edges_of_the_language(case):
    assert_agrees(case.compile(), case.mask())


@pytest.mark.long
@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks" / "suite").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_benchmark_patterns(path):
    params = {"height": 30, "width": 50} if path.stem == "natten" else {}
    expected = oracle.allowed(oracle.read_spec(path, **params), 1500, heads=5)
    assert_agrees(lc.compile(lc.load(path, **params), 1500, heads=5), expected, blocks=(16,))


def test_block_layouts_come_back_as_they_went_in():
    rng = np.random.default_rng(0)
    for density in np.linspace(0.01, 0.95, 10):
        blocks = rng.random((2, 64, 48)) < density
        blocks[:, 1], blocks[:, :, 2] = False, False
        layout = lc.compile(lc.block(16, lc.matrix(blocks)), 64 * 16, heads=2, kv_len=48 * 16)
        np.testing.assert_array_equal(layout.block_mask(16), blocks)


def test_a_matrix_with_a_row_for_each_query_serves_a_longer_run_of_keys():
    data = np.random.default_rng(0).random((70, 200)) < 0.1
    assert_agrees(lc.compile(lc.matrix(data), 70, kv_len=200), data[None])


def test_a_square_matrix_gives_its_last_rows_to_fewer_queries():
    data = np.random.default_rng(0).random((200, 200)) < 0.1
    assert_agrees(lc.compile(lc.matrix(data), 70, kv_len=200), data[None, 130:])


def test_a_block_past_every_length_is_one_block():
    assert lc.compile(lc.causal(), 100).block_mask(HUGE).tolist() == [[[True]]]


REFUSED = {
    "a preset's name": (lambda: lc.compile("local", 8), TypeError, r"str.*lc\.load"),
    "a dense mask": (lambda: lc.compile(np.ones((8, 8), bool), 8), TypeError, r"ndarray.*lc\.matrix"),
    "no tokens": (lambda: lc.compile(lc.full(), 0), ValueError, "seq_len.*0"),
    "a float length": (lambda: lc.compile(lc.full(), 8.0), TypeError, "seq_len.*float"),
    "a bool for heads": (lambda: lc.compile(lc.full(), 8, True), TypeError, "heads.*bool"),
    "no heads": (lambda: lc.compile(lc.full(), 8, 0), ValueError, "heads.*0"),
    "negative keys": (lambda: lc.compile(lc.full(), 8, kv_len=-1), ValueError, "kv_len.*-1"),
    "a negative offset": (lambda: lc.compile(lc.full(), 8, q_offset=-1), ValueError, "q_offset.*-1"),
    "an unknown keyword": (lambda: lc.compile(lc.full(), 8, block=16), TypeError, "block"),
    "no layer": (lambda: lc.compile(lc.layers(lc.full(), lc.causal()), 8), ValueError, "layer="),
    "a negative layer": (lambda: lc.compile(lc.load("gemma3"), 8, layer=-1), ValueError, "layer.*-1"),
    "a grid of another size": (lambda: lc.compile(lc.neighborhood([4, 5], [3, 3]), 21), lc.SpecError, "20.*21"),
    "queries off the grid": (lambda: lc.compile(lc.neighborhood([20], [3]), 22, kv_len=20), lc.SpecError, "20.*22"),
    "a matrix too large": (lambda: lc.compile(lc.matrix(np.eye(9)), 8), lc.SpecError, "9 x 9.*8 x 8"),
    "a matrix too small": (lambda: lc.compile(lc.block(4, lc.matrix(np.eye(2))), 9), lc.SpecError, "2 x 2.*3 x 3"),
    "a matrix of other heads": (lambda: lc.compile(lc.matrix(np.eye(6).reshape(4, 3, 3)), 3, 2), lc.SpecError, "4.*2"),
    "a block of nothing": (lambda: lc.compile(lc.full(), 8).block_mask(0), ValueError, "block.*0"),
    "a head past the last": (lambda: lc.compile(lc.full(), 8, 2).to_scipy(4, head=2), ValueError, "2 heads.*2"),
}


@pytest.mark.parametrize(("call", "error", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
