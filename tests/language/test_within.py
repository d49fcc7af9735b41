"""`within`, `last`, and neighborhoods of even size or of tiles."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import layoutc as lc
import oracle
import with_inputs
from random_specs import Case, Composer, to_pattern
from sweeps import sweep
from targets import QUICK_OR_LONG, only_on


def assert_exact(case):
    np.testing.assert_array_equal(np.broadcast_to(case.compile().token_mask(), case.mask().shape), case.mask())
    pattern = to_pattern(case.spec)
    assert lc.loads(lc.dumps(pattern)) == pattern


@pytest.mark.parametrize("seed", sweep(range(300), 40))
def test_any_node_within_any_bounds(seed, tmp_path):
    rng = random.Random(seed)
    block, keys = rng.choice([1, 1, 1, 3, 16]), rng.randint(100, 400)
    blocks = -(-keys // block)
    start = rng.choice([0, 1, rng.randrange(blocks // 2), 64 // block])
    stop = rng.choice([blocks, rng.randint(start + 1, blocks), blocks + 5])
    bounds = {
        "start": rng.choice([start, start - blocks]),
        "stop": stop - blocks if stop < blocks and seed % 2 else stop,
    }
    queries = rng.choice([keys, keys, rng.randint(1, keys)])
    case = Case(None, queries, keys, rng.choice([1, 3]), rng.choice([None, None, rng.randint(0, 70)]), 1)
    inner = replace(case, queries=(stop - start) * block, keys=(stop - start) * block, q_offset=0)
    part = Composer(rng, inner, tmp_path / "inner").node(rng.randint(0, 2), block)
    spec = {"any": [{"within": bounds | {"pattern": part}}, {"global": {"last": rng.choice([0, 1, 7, 500])}}]}
    assert_exact(replace(case, spec={"block": block} | spec))


@pytest.mark.parametrize("seed", sweep(range(120), 20))
def test_neighborhoods_of_any_size_and_tile(seed):
    rng = random.Random(seed)
    grid = [rng.randint(1, 12) for _ in range(rng.randint(1, 3))]
    options = {name: [rng.choice(values) for _ in grid] for name, values in OPTIONS.items()}
    assert_exact(
        Case({"neighborhood": {"grid": grid, "edges": rng.choice(["shift", "clip"]), **options}}, np.prod(grid))
    )


OPTIONS = {"size": [1, 2, 3, 4, 6, 30], "dilation": [1, 1, 2], "tile": [1, 2, 3, 4, 8, 20]}


def test_in_a_spec_minus_zero_is_the_end():
    text = "params: {text: 0}\npattern: {within: {%s: -$text, pattern: full}}"
    assert lc.loads(text % "stop") == lc.within(lc.full())
    assert lc.loads(text % "stop", text=2) == lc.within(lc.full(), stop=-2)
    assert lc.compile(lc.loads(text % "start"), 5).density == 0


def test_an_even_box_has_one_more_key_before_its_centre():
    mask = lc.compile(lc.neighborhood([8], [4]), 8).token_mask()[0]
    assert [np.flatnonzero(mask[row]).tolist() for row in (0, 4, 7)] == [[0, 1, 2, 3], [2, 3, 4, 5], [4, 5, 6, 7]]


def test_nested_bounds_add_up_and_empty_ones_allow_nothing():
    nested, flat = (
        lc.within(lc.within(lc.stride(3) & lc.columns(first=4), 2, -1), 5),
        lc.within(lc.stride(3) & lc.columns(first=4), 7, -1),
    )
    np.testing.assert_array_equal(lc.compile(nested, 90).token_mask(), lc.compile(flat, 90).token_mask())
    assert [lc.compile(lc.within(lc.random(2), *bounds), 9).density for bounds in ((4, 4), (5, 2), (20, None))] == [
        0
    ] * 3


@pytest.mark.parametrize(("start", "text"), [(0, 256), (77, 0)])
def test_tiles_in_raster_order_beside_text_waste_almost_nothing(start, text):
    video = lc.neighborhood([12, 24, 40], [1, 2, 3], tile=[6, 8, 8])
    stop = start + 12 * 24 * 40
    layout = lc.compile(lc.within(video, start, stop) | ~lc.within(lc.full(), start, stop), stop + text)
    (part,) = layout.contents.plans[0]
    tiles = part.table.full_per_row().sum() + len(part.table.partials)
    assert tiles * 64**2 <= 1.05 * layout.density * (stop + text) ** 2


def test_a_grid_must_fit_its_bounds_even_where_no_query_lies():
    with pytest.raises(
        lc.SpecError, match="holds 16 tokens, but there are 15 for the keys inside the bounds of its `within`"
    ):
        lc.compile(lc.within(lc.neighborhood([4, 4], [3, 3]), 1, 16), 1, kv_len=30)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("within: {start: 1}", "`pattern` is missing"),
        ("within: causal", "expected a mapping with the key `pattern`"),
        ("within: {start: 1, causal: {}}", "Indent it under `pattern:`"),
        ("{within: {pattern: full}, stop: 3}", "`stop` is an option of `within`"),
        ("within: {stop: 99999999, pattern: full}", r"within\.stop: must be at most"),
        ("within: {pattern: {groups: {input: ids}}}", "takes no inputs"),
        ("neighborhood: {grid: [4, 4], size: [3, 3], tile: [2]}", "tile: expected one entry for each of the 2 axes"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(lc.SpecError, match=message):
        lc.loads(f"pattern:\n  {text}")


IMAGE = {"within": {"start": 1, "stop": 37, "pattern": {"neighborhood": {"grid": [6, 6], "size": [2, 3]}}}}


@only_on(*QUICK_OR_LONG)
@pytest.mark.parametrize(
    "spec",
    [
        {"any": [IMAGE, {"global": {"last": 5}}, {"within": {"stop": 20, "pattern": {"columns": {"at": [-1]}}}}]},
        {"any": [{"within": {"start": 3, "pattern": {"chunks": {"size": 8}}}}, {"block": 2, "global": {"last": 2}}]},
        {"any": [IMAGE, {"rows": {"last": 3}}, {"columns": {"input": "g"}}]},
    ],
)
def test_each_packed_document_has_its_own_bounds(target, spec):
    (q, k, v), bounds = target.inputs(1, 1, 120, 16), [0, 50, 58, 120]
    inputs = {name: np.arange(120)[None] % 7 == 0 for name in to_pattern(spec).inputs}
    mask = with_inputs.mask_of_sequences(spec, inputs, q, k, with_inputs.documents(bounds))
    with_inputs.check(target, spec, inputs, q, k, v, mask, cu_seqlens=torch.tensor(bounds, device=q.device))


def test_last_counts_from_the_end_of_a_static_cache(target):
    spec = {"any": [{"window": {"last": 3}}, {"global": {"last": 30}}]}
    target.check(*target.inputs(1, 1, 20, 16, keys=60), spec, q_offset=25)
    assert oracle.allowed(spec, 20, 60, q_offset=25)[0, 0, 30:].all()


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        (lc.within(lc.full(), 0, -2), "a negative bound"),
        (lc.within(lc.random(2), 2), "under a `within` without `stop`"),
    ],
)
def test_bounds_that_move_with_the_length_refuse_packing(pattern, named):
    with pytest.raises(ValueError, match=named):
        lc.attention(*torch.zeros(3, 1, 1, 8, 4), pattern, cu_seqlens=torch.tensor([0, 3, 8]))
