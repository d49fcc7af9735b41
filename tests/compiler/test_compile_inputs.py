"""`compile` and `estimate` with one sample's inputs."""

import pickle
import random

import numpy as np
import pytest
import torch

import layoutc as lc
import oracle
from layoutc.inspection.variants import count_tiles
from random_inputs import random_mix
from random_specs import to_pattern
from sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore:layoutc. a `heads` list has")

FLAGS, GROUPS, MATRIX = lc.global_(input="x"), lc.groups(input="x"), lc.matrix(input="x")
SELECTED = lc.selected(input="x", queries=4, keys=2)


def compiled_mix(seed, folder):
    """The layout of a batch's last row, and the oracle's mask."""
    rng = random.Random(seed)
    queries = rng.choice([1, 64, rng.randint(2, 300), rng.randint(150, 300)])
    keys = rng.choice([queries, queries, queries + rng.randint(1, 200), rng.randint(1, 300)])
    q_offset = rng.choice([None, None, None, 0, 64, rng.randint(1, 100)])
    heads, kv_heads = rng.choice([(1, 1), (2, 2), (3, 1), (4, 2)])
    mix = random_mix(
        seed, folder, batch=2, heads=heads, kv_heads=kv_heads, queries=queries, keys=keys, q_offset=q_offset
    )
    return lc.compile(*mix.case.arguments(), kv_heads=kv_heads, inputs=mix.sample(1)), mix.mask()[1]


def tiles(layout):
    return sum(count_tiles(part.table) for part in layout.contents.plans[0])


@pytest.mark.parametrize("seed", sweep(range(300), quick=12))
def test_random_mixes_match_the_oracle(seed, tmp_path):
    layout, expected = compiled_mix(seed, tmp_path)
    np.testing.assert_array_equal(layout.token_mask(), expected)


@pytest.mark.parametrize("seed", sweep(range(1000, 1040), quick=4))
def test_the_layout_is_an_ordinary_one(seed, tmp_path, cache_folder):
    layout, expected = compiled_mix(seed, tmp_path)
    layout.save(tmp_path / "sample.layout")
    assert lc.Layout.load(tmp_path / "sample.layout") == layout == pickle.loads(pickle.dumps(layout))
    lc.save(layout.pattern, tmp_path / "sample.yaml")
    assert lc.load(tmp_path / "sample.yaml") == layout.pattern and not layout.pattern.inputs
    query, key = torch.meshgrid(torch.arange(layout.seq_len), torch.arange(layout.kv_len), indexing="ij")
    exported = layout.to_flex("cpu").mask_mod(0, torch.tensor(layout.heads - 1), query, key)
    np.testing.assert_array_equal(exported, expected[-1])


def test_the_oracle_reads_flags_at_positions_and_lists_at_rows():
    """Two queries at positions 2 and 3. Heads 0 and 1 share a KV head."""
    inputs = {"g": np.array([[0, 0, 0, 0], [0, 0, 1, 0]], bool), "top": np.array([[[[1], [0]], [[-1], [1]]]])}

    def allowed(spec):
        return oracle.allowed(spec, 2, 4, heads=4, inputs=inputs, batch_row=1).astype(int).tolist()

    assert allowed({"global": {"input": "g"}})[0] == [[1, 1, 1, 1], [0, 0, 1, 0]]
    first, second = [[0, 0, 1, 1], [1, 1, 0, 0]], [[0, 0, 0, 0], [0, 0, 1, 1]]
    assert allowed({"selected": {"input": "top", "keys": 2}}) == [first, first, second, second]


@pytest.mark.parametrize("order", [np.sort, np.asarray], ids=["sorted", "unsorted"])
def test_large_and_small_groups_mix(order):
    rng = np.random.default_rng(0)
    inputs = {"ids": order(np.where(rng.random(700) < 0.6, rng.integers(-1, 3, 700), rng.integers(3, 40, 700)))[None]}
    spec = {"groups": {"input": "ids"}}
    layout = lc.compile(to_pattern(spec), 700, inputs=inputs)
    np.testing.assert_array_equal(layout.token_mask(), oracle.allowed(spec, 700, inputs=inputs))


@pytest.mark.parametrize("count", [8, 64], ids=["rectangles", "rectangles and a matrix"])
def test_unsorted_groups_are_gathered_into_tiles(count):
    ids = np.random.default_rng(0).permutation(4096) % count
    assert tiles(lc.compile(GROUPS, 4096, inputs={"x": ids[None]})) == 64 * 64 // count


def test_flags_get_the_plan_of_the_static_spec():
    flags, window = np.arange(4096) % 131 == 7, lc.window(before=64, after=64)
    layout = lc.compile(window | FLAGS, 4096, inputs={"x": flags[None]})
    assert layout == lc.compile(window | lc.global_(at=np.flatnonzero(flags)), 4096)


def test_large_groups_and_square_blocks_are_not_listed_pair_by_pair(monkeypatch):
    monkeypatch.setenv("LAYOUTC_MAX_TABLE_BYTES", str(1 << 20))
    tokens = np.arange(1 << 15)[None]
    assert lc.compile(GROUPS, 1 << 15, inputs={"x": tokens >> 13}).density == 1 / 4
    assert lc.compile(GROUPS, 1 << 15, inputs={"x": tokens % 4}).density == 1 / 4
    lists = {"x": np.zeros((1, 1, 256, 1), np.int32)}
    assert lc.compile(lc.selected(input="x", queries=128, keys=128), 1 << 15, inputs=lists).density == 1 / 256
    for pattern, array in ((GROUPS, tokens // 32), (lc.selected(input="x"), 0 * tokens[None, :, :, None])):
        with pytest.raises(ValueError, match=r"the pairs of inputs\['x'\] would need about"):
            lc.compile(pattern, 1 << 15, inputs={"x": array})


def test_tensors_with_any_strides_are_copied():
    ids = torch.tensor([[5, 0, 5, 0, 9, 0]])[:, ::2]
    layout = lc.compile(GROUPS, 3, inputs={"x": ids})
    ids[0, 1] = 9
    assert layout.token_mask()[0].sum(-1).tolist() == [2, 2, 1]
    assert lc.compile(GROUPS, 3, inputs={"x": ids}).token_mask()[0].sum(-1).tolist() == [1, 2, 2]


def test_inputs_may_allow_nothing():
    empty = {FLAGS: np.zeros((1, 8), bool), GROUPS: np.full((1, 8), -1), SELECTED: np.zeros((1, 1, 2, 0), int)}
    assert [lc.compile(pattern, 8, inputs={"x": array}).density for pattern, array in empty.items()] == [0, 0, 0]


def test_only_the_layer_s_own_inputs_are_needed():
    pattern, inputs = lc.layers(lc.full(), FLAGS), {"x": np.arange(8)[None] < 4}
    assert lc.compile(pattern, 8, layer=0) == lc.compile(pattern, 8, layer=0, inputs=inputs)
    layout = lc.compile(pattern, 8, layer=3, inputs=inputs)
    assert (layout.layer, layout.density) == (3, 0.75)
    with pytest.raises(ValueError, match="the pattern has the input 'x'"):
        lc.compile(pattern, 8, layer=1)


@pytest.mark.parametrize("function", [lc.compile, lc.estimate])
@pytest.mark.parametrize(
    ("pattern", "inputs", "sizes", "error", "words"),
    [
        (FLAGS, None, {}, ValueError, "has the input 'x'"),
        (lc.full(), {"x": np.ones((1, 8), bool)}, {}, ValueError, "inputs['x'] is not used"),
        (FLAGS, np.ones((1, 8), bool), {}, TypeError, "inputs must map names to arrays"),
        (FLAGS, {"x": [[True] * 8]}, {}, TypeError, "inputs['x'] must be a NumPy array or a tensor, got list"),
        (FLAGS, {"x": torch.ones(1, 8).bfloat16()}, {}, TypeError, "inputs['x'] must be bool, got bfloat16"),
        (FLAGS, {"x": torch.ones(1, 8, dtype=bool, device="meta")}, {}, TypeError, "inputs['x'] must be a dense"),
        (FLAGS, {"x": torch.ones(1, 8, dtype=bool).to_sparse()}, {}, TypeError, "inputs['x'] must be a dense"),
        (FLAGS, {"x": np.ones((2, 8), bool)}, {}, ValueError, "inputs['x'] must be [batch, keys] = [1, 8], got [2, 8]"),
        (GROUPS, {"x": np.ones((1, 4), int)}, {"kv_len": 4}, ValueError, "every query must have its own key"),
        (MATRIX, {"x": np.ones((1, 2, 8, 8), bool)}, {"heads": 4}, ValueError, "[1, 1 or 4, 8, 8], got [1, 2, 8, 8]"),
        (SELECTED, {"x": np.full((1, 1, 2, 1), 4)}, {}, ValueError, "inputs['x'] must list blocks of 2 keys from 0"),
        (SELECTED, {"x": np.full((1, 1, 2, 1), -2)}, {}, ValueError, "got -2"),
        (SELECTED, {"x": np.full((1, 1, 2, 1), 1 << 32)}, {}, ValueError, "got 4294967296"),
    ],
)
def test_wrong_inputs_are_named(function, pattern, inputs, sizes, error, words):
    with pytest.raises(error) as caught:
        function(pattern, 8, inputs=inputs, **sizes)
    assert words in str(caught.value)


@pytest.mark.parametrize("seed", sweep(range(40), quick=4))
def test_the_estimate_counts_the_sample_s_pairs(seed, tmp_path):
    mix = random_mix(seed, tmp_path, heads=4, kv_heads=2, queries=150, keys=150 + seed % 2 * 70)
    sizes = {"heads": 4, "kv_heads": 2, "kv_len": mix.case.keys, "layer": mix.case.layer}
    report = lc.estimate(mix.pattern, 150, batch=3, inputs=mix.inputs, **sizes)
    assert report.head_density == pytest.approx(mix.mask()[0].mean((1, 2)))


def test_the_estimate_takes_its_heads_from_an_input():
    ids = np.arange(8) % np.array([[[1], [2], [4]]])
    assert lc.estimate(GROUPS, 8, inputs={"x": ids}).head_density == (1, 1 / 2, 1 / 4)


def test_estimates_of_calls_that_take_no_inputs_are_refused():
    inputs = {"x": np.zeros((1, 8), int)}
    with pytest.raises(ValueError, match="for documents takes no pattern with inputs, but this one has 'x'"):
        lc.estimate(GROUPS, documents=[4, 4], inputs=inputs)
    with pytest.raises(ValueError, match="for ranks takes no pattern with inputs"):
        lc.estimate(GROUPS, 8, ranks=2, inputs=inputs)
    with pytest.raises(ValueError, match=r"inputs\['x'\] is not used"):
        lc.estimate(lc.compile(GROUPS, 8, inputs=inputs), inputs=inputs)


def test_a_slice_of_the_heads_takes_that_slice_of_the_input():
    pattern, ids = lc.heads(GROUPS, ~GROUPS, lc.causal()), np.arange(8) % np.array([[[1], [2], [3], [4]]])
    narrowed = lc.compile(lc.narrow_heads(pattern, 1, 4), 8, 3, inputs={"x": ids[:, 1:]})
    np.testing.assert_array_equal(narrowed.token_mask(), lc.compile(pattern, 8, 4, inputs={"x": ids}).token_mask()[1:])
