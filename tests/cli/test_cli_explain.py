"""`layoutc explain` against dense masks."""

import json
import random

import numpy as np
import pytest

import layoutc as lc
import oracle
from command_line import facts, fails, succeeds
from layoutc.inspection import reach
from layoutc.inspection.words import describe_numbers, progressions
from random_specs import Case, random_case
from sweeps import sweep


def explain(case, folder, *more):
    (folder / "case.json").write_text(json.dumps(oracle.as_spec(case.spec)))
    sizes = ["--seq-len", case.queries, "--kv-len", case.keys or case.queries, "--heads", case.heads]
    return facts(
        "explain", folder / "case.json", *sizes, *(() if case.layer is None else ("--layer", case.layer)), *more
    )


def listed(positions):
    numbers = [number for span in positions["ranges"] for number in range(*span)]
    assert len(numbers) == positions["count"]
    return numbers


def layers_to_hear(cycle):
    """int [query, key], with -1 for never. `cycle` holds each layer's [heads, queries, keys]."""
    heard = np.eye(cycle[0].shape[1], dtype=bool)
    layers, depth = heard.astype(int) - 1, 0
    while depth - layers.max() <= len(cycle):
        heard = heard | (cycle[depth % len(cycle)].any(0).astype(np.float32) @ heard.astype(np.float32) > 0)
        depth += 1
        layers[heard & (layers < 0)] = depth
    return layers


def assert_reach(found, cycle):
    layers = layers_to_hear(cycle)
    assert found["exact"]
    assert (found["future"] is not None) == any(np.triu(mask, 1).any() for mask in cycle)
    for name, pairs in (("past", np.tril_indices_from(layers, -1)), ("future", np.triu_indices_from(layers, 1))):
        if direction := found[name]:
            assert direction["layers"] == layers[pairs].max(initial=0)
            assert (direction["unreachable"] is not None) == (layers[pairs] < 0).any()
            for example, value in ((direction["slowest"], direction["layers"]), (direction["unreachable"], -1)):
                assert example is None or layers[example["query"], example["key"]] == value


@pytest.mark.parametrize("seed", sweep(range(40)))
def test_facts_match_the_dense_mask(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(reach, "_MOST_GRAPH_EDGES", [0, 20_000][seed % 2])
    case = next(case for n in range(99) if (case := random_case(100 * seed + n, tmp_path, 128)).q_offset is None)
    masks, offset = case.mask(), max(case.keys - case.queries, 0)
    query = random.Random(seed).randrange(case.queries)
    found = explain(case, tmp_path, "--query", query + offset, "--query", -1)
    assert sorted(head for one in found["masks"] for head in one["heads"] or range(case.heads)) == [*range(case.heads)]
    for one in found["masks"]:
        mask = masks[(one["heads"] or [0])[-1]]
        assert one["pairs"] == mask.sum() == sum(part["pairs"] for part in one["passes"])
        assert one["keys_per_query"] == {"min": mask.sum(1).min(), "max": mask.sum(1).max()}
        assert one["natural_order"]["tiles"] == oracle.any_in_blocks(mask, 64, 64).sum()
        assert [listed(asked["keys"]) for asked in one["queries"]] == [[*np.flatnonzero(mask[n])] for n in (query, -1)]
        assert listed(one["empty_rows"]) == [*np.flatnonzero(~mask.any(1)) + offset]
        ahead = np.argwhere(np.triu(mask, 1 + offset)) + np.array([offset, 0])
        assert one["future"]["pairs"] == len(ahead)
        assert one["future"]["first"] == (dict(zip(("query", "key"), ahead[0], strict=True)) if len(ahead) else None)
    if case.keys != case.queries:
        assert found["reach"] is found["cut_off"] is None
        return
    unseen = ~(masks.any(0) & ~np.eye(case.keys, dtype=bool)).any(0)
    assert [token for token in listed(found["cut_off"]) if token < case.keys - 1] == [*np.flatnonzero(unseen[:-1])]
    assert_reach(found["reach"], [masks])


@pytest.mark.parametrize("most_edges", [0, 10**6], ids=["tables", "graph"])
@pytest.mark.parametrize(
    "nodes",
    [
        [{"window": {"last": 9}}, {"window": {"last": 2}}, {"stride": {"every": 50}}],
        [{"chunks": {"size": 1}}, {"chunks": {"size": 1}}, {"window": {"before": 20, "after": 7}}],
        [{"stride": {"every": 12}}, {"chunks": {"size": 12}}],
    ],
)
def test_reach_follows_the_layers_in_turn(nodes, most_edges, tmp_path, monkeypatch):
    monkeypatch.setattr(reach, "_MOST_GRAPH_EDGES", most_edges)
    cycle = [oracle.allowed(node, 144) for node in nodes]
    assert_reach(explain(Case({"layers": nodes}, 144), tmp_path)["reach"], cycle)


def test_reordered_passes_give_the_same_facts(monkeypatch):
    monkeypatch.setattr(reach, "_WORK_BUDGET", 0)
    found = facts("explain", "strided", "--seq-len", "8k", "--query", 1000)
    (mask,) = found["masks"]
    assert [part["first_keys"] and part["first_keys"][:3] for part in mask["passes"]] == [None, [0, 128, 256]]
    assert listed(mask["queries"][0]["keys"]) == [*range(104, 873, 128), *range(873, 1001)]
    assert mask["wasted"] == 1 - mask["pairs"] / mask["tiles"] / 64**2 < mask["natural_order"]["wasted"]
    assert (found["reach"]["past"]["layers"], found["cut_off"]["count"], mask["future"]["pairs"]) == (2, 0, 0)


def test_a_long_sequence_is_sampled_and_says_so(monkeypatch):
    monkeypatch.setattr(reach, "_WORK_BUDGET", 0)
    printed = succeeds("explain", "local", "--seq-len", "256k")
    assert f"at least {-(-262143 // 4095)} layers" in printed and "followed from 4 of 262,144 tokens" in printed


def test_a_search_that_is_cut_short_calls_nothing_unreachable(monkeypatch):
    monkeypatch.setattr(reach, "_MOST_GRAPH_EDGES", 0)
    monkeypatch.setattr(reach, "_MOST_LAYERS_SEARCHED", 5)
    found = facts("explain", "local", "--seq-len", 20, "--set", "keys=2")["reach"]
    assert (found["exact"], found["past"]["layers"], found["past"]["unreachable"]) == (False, 5, None)


@pytest.mark.parametrize(
    "node",
    [
        {"any": [{"window": {"before": 3, "after": 2, "dilation": 2}}, {"global": {"at": [4, -1]}}]},
        {"all": ["causal", {"not": {"chunks": {"size": 7}}}, {"block": 3, "stride": {"every": 2}}]},
        {"any": [{"columns": {"every": 7, "offset": 5, "width": 4}}, {"rows": {"first": 3}}]},
        {"not": {"any": [{"rows": {"every": 5, "offset": 2}}, {"columns": {"first": 9}}, "causal"]}},
        {"neighborhood": {"grid": [4, 9], "size": [3, 3], "dilation": [1, 2], "edges": "clip"}},
        "full",
    ],
)
def test_the_predicate_is_python_that_gives_the_mask(node, tmp_path):
    predicate = explain(Case(node, 36), tmp_path)["masks"][0]["predicate"]
    allowed = eval(f"lambda i, j: {predicate}")
    assert np.array_equal([[allowed(i, j) for j in range(36)] for i in range(36)], oracle.allowed(node, 36)[0])


def test_faults_are_called_out(tmp_path):
    lc.save(lc.block(4, lc.causal()) - lc.rows(at=[2, 3]) - lc.columns(at=[5]), tmp_path / "faulty.yaml")
    printed = succeeds("explain", tmp_path / "faulty.yaml", "--seq-len", 12)
    assert "no key is allowed for 2 queries (2-3)" in printed
    assert "no other token attends to 1 token (5)" in printed
    assert "as query 0 sees key 1" in printed
    assert "!" not in succeeds("explain", "streaming", "--seq-len", 12)
    assert "positions 4 to 11" in fails("explain", "local", "--seq-len", 8, "--kv-len", 12, "--query", 3)


def test_positions_are_written_as_ranges():
    assert describe_numbers([0, 1, 2, 3, 10, 20, 30, 40, 50, 51, 52, 99]) == "0-3, 10-40 every 10, 50-52, 99"
    rng = np.random.default_rng(0)
    for _ in range(300):
        numbers = np.repeat(rng.integers(1, 4, 5), rng.integers(0, 6, 5)).cumsum().tolist()
        assert [number for span in progressions(numbers) for number in range(*span)] == numbers
