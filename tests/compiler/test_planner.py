"""The planner finds orders that pack a pattern. The measure is pairs in visited tiles over allowed pairs."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import layoutc as lc
import oracle
from layoutc.compiler.cost import MODELS, Kernels, TileCounts
from layoutc.compiler.planner import Planner, work_of
from layoutc.layout import cache
from layoutc.layout.build import compile_for
from layoutc.layout.request import Request
from layoutc.schedule.launches import launches_of
from plans import visited_per_allowed
from processes import ROOT

SUITE = ROOT / "benchmarks" / "suite"


def band(radius):
    return lc.window(before=radius, after=radius)


def assert_packed(layout, most, natural_at_least):
    """The second bound shows that the natural order would not have done."""
    natural_tiles = sum(layout.to_scipy(64, head).nnz for head in range(layout.heads))
    allowed = layout.density * layout.heads * layout.seq_len * layout.kv_len
    assert natural_tiles * 64 * 64 / allowed >= natural_at_least > most
    assert 1 <= visited_per_allowed(layout) <= most


@pytest.mark.parametrize(
    ("name", "most", "natural"),
    [("fixed", 1.15, 3.8), ("ds_fixed", 1.05, 3.9), ("strided", 1.6, 21), ("dilated", 1.2, 4), ("natten", 3.2, 9.5)],
)
def test_the_benchmark_patterns_that_need_reordering(name, most, natural):
    assert_packed(lc.compile(lc.load(SUITE / f"{name}.yaml"), 16384, heads=4), most, natural)


@pytest.mark.parametrize("name", ["causal", "window", "longformer", "bigbird", "phi3", "random128"])
def test_aligned_patterns_keep_one_pass_in_natural_order(name):
    layout = lc.compile(lc.load(SUITE / f"{name}.yaml"), 16384, heads=4)
    assert {tuple(order is None for part in plan for order in part.orders()) for plan in layout.contents.plans} == {
        (True, True)
    }


UNLIKE = {
    "prime stride": (lc.stride(37), 10_007, 1.6, 35),
    "odd strided, ragged": ((lc.window(last=97) | lc.stride(97)) & lc.causal(), 15_001, 2.3, 40),
    "odd dilation": (lc.window(before=200, after=200, dilation=7), 12_345, 1.6, 7),
    "stride of odd blocks": (lc.block(6, lc.stride(13)), 10_000, 1.2, 13),
    "two residues at once": (lc.stride(6) & lc.stride(10), 10_000, 1.6, 30),
    "a difference": (lc.stride(21) - band(500), 10_000, 1.5, 21),
    "a complement": (~lc.columns(every=5, width=4), 8000, 1.1, 4.9),
    "periodic rows": (lc.rows(every=10) | lc.window(last=256), 8000, 1.3, 7.5),
    "scattered global tokens": (band(128) | lc.global_(at=range(7, 12_000, 190)), 12_000, 1.4, 18),
    "rows and columns of an image": (lc.chunks(120) | lc.stride(120), 14_400, 1.8, 60),
    "window, stride and columns": (band(128) | lc.stride(53) | lc.columns(every=41, offset=5), 12_001, 1.5, 15),
    "window and two strides": (band(128) | lc.stride(31) | lc.stride(47), 12_001, 1.5, 13),
    "four parts": (
        lc.any(*(lc.window(last=256, dilation=step) for step in (1, 5, 23)), lc.columns(every=50)),
        16_001,
        1.65,  # A third pass would pack to 1.35, but costs more than that saves.
        17,
    ),
    "unions within intersections": (
        (lc.chunks(4000) & (lc.stride(11) | lc.window(last=200))) | (lc.causal() & lc.columns(every=29, width=2)),
        12_001,
        1.5,
        8.5,
    ),
    "segments of growing dilation": (lc.any(lc.chunks(512 * n) & lc.stride(n) for n in (1, 4, 16)), 16_384, 1.3, 6),
    "ragged clipped grid": (lc.neighborhood([100, 150], [15, 15], edges="clip"), 15_000, 3, 10),
    "dilated grid": (lc.neighborhood([120, 120], [13, 13], dilation=[2, 3]), 14_400, 3.3, 12),
    "grid and global tokens": (lc.neighborhood([128, 128], [13, 13]) | lc.global_(every=500), 16_384, 3.1, 22),
    "3-D grid": (lc.neighborhood([16, 32, 32], [7, 9, 9]), 16_384, 2.8, 3.9),
    "ragged 3-D grid": (lc.neighborhood([13, 30, 37], [5, 11, 11]), 14_430, 3.7, 4.2),
}


@pytest.mark.long
@pytest.mark.parametrize(("pattern", "tokens", "most", "natural"), UNLIKE.values(), ids=UNLIKE)
def test_patterns_unlike_the_benchmarks(pattern, tokens, most, natural):
    assert_packed(lc.compile(pattern, tokens), most, natural)


@pytest.mark.parametrize(
    ("grid", "size", "most", "natural"),
    [((12, 36, 40), (5, 7, 7), 4.1, 7), ((21, 30, 52), (7, 11, 11), 2.8, 4), ((6, 7, 8, 9, 5), (3,) * 5, 5.1, 7)],
    ids=["windows that move at the border", "sides that divide the grid", "five axes"],
)
def test_boxes_take_the_shape_that_suits_the_grid(grid, size, most, natural):
    assert_packed(lc.compile(lc.neighborhood(grid, size), math.prod(grid)), most, natural)


@pytest.mark.parametrize(
    ("grid", "size", "most"),
    [((128, 128), (13, 13), 0.61), ((96, 160), (25, 7), 0.63), ((32, 32, 32), (11, 5, 5), 0.59)],
    ids=["two shapes tie", "a tall window", "a long window in time"],
)
def test_consecutive_boxes_share_their_tiles(grid, size, most):
    """Two rows that shared every tile would load 0.5 for each that they visit."""
    layout = compile_for(Kernels("hopper"), lc.neighborhood(grid, size), math.prod(grid), 1)
    table = layout.contents.plans[0][0].tiles(64, 64)
    rows, columns = np.hstack([table.full_tiles(), table.partials[:, :2].T])
    assert len(set(zip(rows // 2, columns, strict=True))) <= most * len(rows)


def test_an_expression_gets_the_boxes_of_its_neighborhood():
    axes = (("// 1440", 12, 2), ("// 40 % 36", 36, 3), ("% 40", 40, 3))
    near = (f"abs(min(max(i {of}, {reach}), {length - 1 - reach}) - j {of}) <= {reach}" for of, length, reach in axes)
    written, node = lc.where(" and ".join(near)), lc.neighborhood((12, 36, 40), (5, 7, 7))
    assert visited_per_allowed(lc.compile(written, 17_280)) == visited_per_allowed(lc.compile(node, 17_280))


def test_fewer_queries_than_keys():
    assert_packed(lc.compile(lc.stride(19) & lc.causal(), 3000, kv_len=12_000), 1.6, 19)


def test_each_head_gets_the_plan_that_suits_it():
    layout = lc.compile(lc.heads(lc.stride(24), lc.window(last=512), lc.columns(every=10)), 8000, heads=3)
    is_natural = [[order is None for order in layout.contents.plan_of(head)[0].orders()] for head in range(3)]
    assert is_natural == [[False, False], [True, True], [True, False]]
    assert_packed(layout, 1.3, 10)


def dilations(last, steps):
    return lc.heads(lc.window(last=last, dilation=step) for step in steps)


def key_launches(layout, group):
    return len(launches_of(list(map(layout.contents.plan_of, range(layout.heads))), group, owns_keys=True))


@pytest.mark.parametrize("family", MODELS)
def test_heads_of_a_group_take_key_orders_of_their_own_only_where_that_pays(family):
    slight, large = dilations(96, (1, 2, 3, 4)), dilations(1024, (1, 2, 3, 4))
    alone, grouped = (compile_for(Kernels(family, group), slight, 4096, heads=8) for group in (1, 4))
    assert key_launches(grouped, 4) < key_launches(alone, 4)
    assert np.array_equal(grouped.block_mask(16), alone.block_mask(16)) and grouped.density == alone.density
    assert key_launches(compile_for(Kernels(family, 4), large, 16384, heads=8), 4) == 4


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(
    "pattern",
    [
        dilations(96, (1, 2, 3, 4)),
        dilations(64, (2, 16, 3, 2)),
        lc.heads(lc.window(last=last, dilation=3) for last in (64, 96, 128, 160)),
        lc.chunks(200) | lc.columns(every=100, width=10, shift_per_head=25),
        lc.load("fixed_per_head"),
    ],
)
def test_a_group_gets_the_cheapest_of_all_combinations_of_plans(pattern, family):
    request = Request.checked(pattern, 4096, 4, None, None, None, Kernels(family, 4))
    heads, model = request.lower()[0], request.kernels.model
    planner = Planner(request.extent, request.kernels, heads)
    combinations = itertools.product(*(map(work_of, planner.candidates(head)) for head in heads))
    chosen = [work_of(planner.plan(head)) for head in heads]
    assert model.of_group(chosen) == pytest.approx(min(map(model.of_group, combinations)))


def test_each_family_plans_by_its_own_model(cache_folder, monkeypatch):
    monkeypatch.setitem(MODELS, "hopper", replace(MODELS["hopper"], gather=100))
    portable, hopper = (compile_for(Kernels(family), lc.stride(8), 4096) for family in ("portable", "hopper"))
    assert (visited_per_allowed(portable), visited_per_allowed(hopper)) == (1, 8)


def test_only_the_portable_kernels_skip_the_empty_half_of_a_tile():
    halved, whole = (TileCounts(1, 0, 100, halves, halves, 1000, 0, False) for halves in (100, 200))
    assert MODELS["portable"](halved) < MODELS["portable"](whole)
    assert MODELS["hopper"](halved) == MODELS["hopper"](whole)


TOKENS = 4096
SHUFFLE = np.random.default_rng(0).permutation(TOKENS)
GROUP = np.random.default_rng(1).integers(16, size=TOKENS)


def groups():
    return GROUP[:, None] == GROUP


def shuffled_band():
    return abs(SHUFFLE[:, None] - SHUFFLE) <= 128


def chance(share):
    return np.random.default_rng(2).random((TOKENS, TOKENS), np.float32) < share


def mask_of(spec):
    return oracle.allowed(spec, TOKENS)[0]


DATA = {
    "shuffled groups": (groups, 1.35, 15),
    "groups of unequal lengths": (lambda: groups()[:3000], 1.5, 15),
    "groups with entries missing": (lambda: groups() & chance(0.8), 2, 19),
    "groups with stray entries": (lambda: groups() | chance(1e-5), 2.3, 15),
    "causal groups": (lambda: np.tril(groups()), 1.9, 15),
    "shuffled band": (shuffled_band, 1.4, 15),
    "shuffled band with hubs": (lambda: shuffled_band() | mask_of({"global": {"every": 500}}), 1.9, 15),
    "shuffled mesh": (
        lambda: mask_of({"neighborhood": {"grid": [64, 64], "size": [13, 13]}})[SHUFFLE][:, SHUFFLE],
        7,
        24,
    ),
    "strided": (lambda: np.tril(mask_of({"any": [{"window": {"last": 64}}, {"stride": {"every": 32}}]})), 2.6, 16),
}


@pytest.mark.long
@pytest.mark.parametrize(("make", "most", "natural"), DATA.values(), ids=DATA)
def test_patterns_that_are_only_data(make, most, natural):
    data = make()
    layout = lc.compile(lc.matrix(data), len(data), kv_len=TOKENS)
    assert_packed(layout, most, natural)
    assert np.array_equal(layout.token_mask()[0], data)


def test_a_bare_block_layout_packs_as_well_as_its_spec():
    spec = lc.compile(lc.load(SUITE / "ds_fixed.yaml"), 16384, heads=4)
    data = lc.compile(lc.block(16, lc.matrix(spec.block_mask(16))), 16384, heads=4)
    assert data.density == spec.density
    assert visited_per_allowed(data) <= 1.05 * visited_per_allowed(spec)


def test_the_order_of_a_union_does_not_reach_the_plan(cache_folder, monkeypatch):
    monkeypatch.setenv("LAYOUTC_MAX_CACHE_BYTES", "0")
    parts = [band(64), lc.stride(31), lc.columns(every=17)]
    first = lc.compile(lc.any(parts), 6000)
    cache.clear_memory()
    second = lc.compile(lc.any(parts[::-1]), 6000)
    assert second is not first
    assert second.digest == first.digest


def test_many_selections_are_packed_apart():
    dilated = [lc.chunks(512 * step) & lc.rows(every=step) & lc.columns(every=step) for step in (2, 4, 8, 16, 32)]
    assert visited_per_allowed(lc.compile(lc.causal() & lc.any(lc.chunks(512), *dilated), 16384)) < 1.4
