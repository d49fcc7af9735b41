"""Every plan covers each allowed pair once, and the tables of every tile shape hold the same pairs."""

import itertools

import numpy as np
import pytest

import layoutc as lc
import plans
from layoutc.compiler import arrays, bands, repeats, retile, summary, tiling
from layoutc.compiler.ordering import sorting
from random_specs import Case, random_case
from sweeps import sweep


def rectangle(rows, columns):
    sides = {"rows": rows, "columns": columns}
    return {
        "all": [
            part
            for side, (begin, end) in sides.items()
            for part in ({side: {"first": end}}, {"not": {side: {"first": begin}}})
        ]
    }


def blocks(size, *parts):
    return {"block": size, "any": [{"random": {"per_row": 1, "per_head": True}}, *parts]}


DIAGONAL = [((5, 70), (0, 70)), ((70, 200), (90, 260)), ((230, 231), (260, 300)), ((256, 900), (310, 380))]
STRUCTURED = {
    "whole blocks": Case(blocks(128, {"window": {"last": 1}}), 640, heads=2),
    "whole blocks of two sizes, with ragged ends": Case(
        {"all": [blocks(128, {"global": {"first": 1}}), {"not": {"block": 64, "stride": {"every": 3}}}]}, 420, 548
    ),
    "blocks that the offset cuts": Case(blocks(64, {"columns": {"every": 3}}), 256, 300),
    "rectangles along the diagonal": Case({"any": [*(rectangle(*r) for r in DIAGONAL), {"stride": {"every": 9}}]}, 400),
    "rectangles that overlap": Case({"any": [rectangle(*r) for r in [*DIAGONAL, ((0, 5), (60, 100))]]}, 400),
    "overlapping strides and a window": Case(
        {"any": [{"stride": {"every": 6}}, {"stride": {"every": 10}}, {"window": {"before": 20, "after": 20}}]}, 333
    ),
    "four parts, fewer queries": Case(
        {
            "causal": True,
            "pattern": {
                "any": [
                    {"window": {"last": 40}},
                    {"stride": {"every": 7}},
                    {"window": {"last": 30, "dilation": 11}},
                    {"columns": {"every": 13, "shift_per_head": 1}},
                ]
            },
        },
        500,
        700,
        heads=2,
    ),
    "padded boxes of a ragged grid": Case({"neighborhood": {"grid": [19, 23], "size": [5, 7]}}, 437),
    "dilated 3-D grid with global tokens": Case(
        {
            "any": [
                {"neighborhood": {"grid": [5, 9, 11], "size": [3, 3, 5], "dilation": [1, 2, 1], "edges": "clip"}},
                {"global": {"at": [3, -7]}},
            ]
        },
        495,
    ),
    "spans of three widths, the last of each short": Case(
        {
            "any": [
                {"all": [{"stride": {"every": 3}}, {"window": {"before": 3000, "after": 0}}]},
                {"block": 64, "columns": {"every": 5, "width": 4}},
                {"global": {"first": 70}},
            ]
        },
        130,
        4700,
    ),
    "runs of full tiles that end at a ragged edge": Case({"window": {"before": 200, "after": 130}}, 700, 650),
}


@pytest.fixture(params=[*STRUCTURED, *sweep(range(200, 260), 4)])
def case(request, tmp_path):
    return STRUCTURED.get(request.param) or random_case(request.param, tmp_path)


@pytest.fixture(params=["as it is", "as if long"])
def length(request, monkeypatch):
    """Takes a case that the oracle can hold down the paths of long sequences: repeats, periods, batches and strips."""
    if request.param == "as if long":
        for module, thresholds in {
            arrays: {"_ENTRIES_PER_BATCH": 8, "_MOST_LABELS": 1 << 8},
            bands: {"_FEWEST_GAPS_RANKED": 0, "_MASKS_PER_RANKING": 2},
            repeats: {"_TILES_PER_BATCH": 16, "_MASKS_HELD_AT_FIRST": 16},
            retile: {"_ENTRIES_PER_STRIP": 16, "_MOST_TILES_PAINTED": 0},
            sorting: {"_FEWEST_TOKENS": 0, "_FEWEST_PERIODS": 1},
            summary: {"_FEW_TILES": 0, "_TILES_PER_BATCH": 4},
            tiling: {"_FEW_TILES": 0, "_SPANS_PER_BATCH": 8},
        }.items():
            for name, value in thresholds.items():
                monkeypatch.setattr(module, name, value)


def test_every_candidate_plan_covers_each_allowed_pair_once_and_no_other(case, length):
    expected = case.mask()
    for layout in plans.candidate_layouts(case):
        np.testing.assert_array_equal(plans.coverage(layout), expected)
        np.testing.assert_array_equal(layout.token_mask(), expected)
        np.testing.assert_array_equal(layout.block_mask(1), expected)
        assert layout.density == pytest.approx(expected.mean())


def test_the_structured_cases_reach_padded_orders_and_plans_of_up_to_three_passes():
    every_plan = [
        (layout, plan)
        for case in STRUCTURED.values()
        for layout in plans.candidate_layouts(case)
        for plan in layout.contents.plans
    ]
    assert {len(plan) for _, plan in every_plan} >= {1, 2, 3}
    assert any(part.table.rows * 64 >= layout.seq_len + 64 for layout, plan in every_plan for part in plan)


def assert_well_formed(table):
    (run_row, begin, end), (row, column, mask) = table.runs.T, table.partials.T
    assert (table.runs.dtype, table.partials.dtype, table.masks.dtype) == (np.int32, np.int32, np.uint64)
    assert ((begin >= 0) & (begin < end) & (end <= table.columns) & (run_row >= 0)).all()
    assert (table.partials >= 0).all()
    assert all(run[:1] + run[2:] < later[:2] for run, later in itertools.pairwise(table.runs.tolist()))
    assert all(tile[:2] < later[:2] for tile, later in itertools.pairwise(table.partials.tolist()))
    assert len(np.unique(table.masks, axis=0)) == len(table.masks) == len(set(mask.tolist()))
    assert (table.masks <= np.uint64(2**table.width - 1)).all()

    pairs = plans.slot_counts(table).reshape(table.rows, table.height, table.columns, table.width).sum((1, 3))
    is_full = pairs == table.height * table.width
    np.testing.assert_array_equal(np.argwhere(is_full), np.transpose(table.full_tiles()))
    np.testing.assert_array_equal(np.argwhere((pairs > 0) & ~is_full), np.c_[row, column])
    np.testing.assert_array_equal(table.pairs_per_row(), pairs.sum(1))


@pytest.mark.long
@pytest.mark.parametrize("case", [*STRUCTURED, *sweep(range(200, 220))], indirect=True)
def test_tables_of_every_tile_shape_hold_the_same_pairs(case, length):
    layout = plans.candidate_layouts(case)[-1]
    mask = case.mask()[0]
    for height, width, transposed in itertools.product((8, 16, 32, 64, 128), (16, 32, 64), (False, True)):
        expected = mask.T if transposed else mask
        counts = 0
        for part in layout.contents.plan_of(0):
            table = part.tiles(height, width, transposed)
            assert (table.height, table.width) == (height, width)
            assert_well_formed(table)
            counts += plans.token_counts(table, part.orders(transposed), expected.shape)
        np.testing.assert_array_equal(counts, expected, err_msg=f"{height} x {width}, transposed={transposed}")


@pytest.mark.parametrize("pattern", [lc.window(before=900, after=70), lc.block(64, lc.random(9))], ids=["few", "many"])
def test_transposing_a_table_with_few_runs_or_with_many(pattern):
    ((part,),) = lc.compile(pattern, 20_000).contents.plans
    transposed = part.tiles(64, 64, transposed=True)
    row, column = part.table.full_tiles()
    assert sorted(zip(column, row, strict=True)) == list(zip(*transposed.full_tiles(), strict=True))


@pytest.mark.parametrize(
    ("pattern", "distinct"),
    [
        pytest.param(lc.window(last=100), 1, id="ignores the head"),
        pytest.param(lc.heads(lc.causal(), lc.stride(3), lc.causal()), 2, id="an entry repeats"),
        pytest.param(lc.columns(every=4, shift_per_head=1), 4, id="the shift comes round"),
        pytest.param(lc.random(2), 1, id="shared draws"),
        pytest.param(lc.random(2, per_head=True), 12, id="draws for each head"),
        pytest.param(lc.matrix(np.stack([np.eye(300), np.tri(300)] * 6)), 2, id="equal heads of a matrix"),
    ],
)
def test_equal_heads_are_stored_once(pattern, distinct):
    assert len(lc.compile(pattern, 300, heads=12).contents.plans) == distinct


def test_a_layout_cannot_be_changed_through_what_it_returns():
    layout = lc.compile(lc.stride(5) & lc.causal(), 1000)
    expected = layout.token_mask().copy()
    layout.token_mask()[:] = False
    layout.to_scipy(1).data[:] = False
    (part,) = layout.contents.plans[0]
    for array in (part.query_order, part.table.runs, part.table.partials, part.table.masks):
        with pytest.raises(ValueError, match="read-only"):
            array[:] = 0
    np.testing.assert_array_equal(layout.token_mask(), expected)
