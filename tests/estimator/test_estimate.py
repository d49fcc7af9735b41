"""`lc.estimate`: its counts against the masks and the tables, its verdicts against an H100, and what it refuses."""

import json
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import layoutc as lc
from benchmarks.cases import CASES
from layoutc.compiler.cost import Kernels
from layoutc.estimator import census
from layoutc.layout.blocks import attention_blocks
from layoutc.layout.build import compile_for
from layoutc.schedule import ordered_dq
from processes import run_python

SCATTERED = lc.matrix(np.random.default_rng(0).random((1024, 1024)) < 0.1)
PATTERNS = {
    "ragged": (lc.window(before=20, after=3) | lc.columns(first=3), 333, None),
    "reordered": (lc.window(last=300, dilation=8), 2000, None),
    "two passes": (lc.load("strided"), 4096, None),
    "by head": (lc.heads([lc.causal(), lc.chunks(100)]), 700, None),
    "drawn by head": (lc.block(16, lc.random(3, per_head=True)), 900, None),
    "cache": (lc.causal() & lc.window(last=500), 130, 1000),
    "more queries than keys": (lc.causal(), 500, 200),
    "scattered": (SCATTERED, 1024, None),
    "empty": (lc.causal() - lc.causal(), 200, None),
    "one token": (lc.full(), 1, None),
}


def tiles_of(plan):
    return sum(int(part.table.full_per_row().sum()) + len(part.table.partials) for part in plan)


@pytest.mark.parametrize("name", PATTERNS)
def test_counts_equal_those_of_the_compiled_layout(name):
    pattern, queries, keys = PATTERNS[name]
    report = lc.estimate(pattern, queries, heads=2, kv_len=keys)
    layout = compile_for(report._workload.kernels, pattern, queries, heads=2, kv_len=keys)
    mask, blocks = layout.token_mask(), attention_blocks(layout, 2)
    grid = layout.block_mask(64)[0].size
    assert report.exact
    assert report.density == pytest.approx(mask.mean(), abs=1e-12)
    assert report.head_density == pytest.approx(mask.mean((1, 2)), abs=1e-12)
    assert report.head_tile_density == tuple(tiles_of(layout.contents.plan_of(head)) / grid for head in range(2))
    assert report.tile_density == pytest.approx(np.mean(report.head_tile_density))
    assert (report.block, report.block_density) == (blocks.size, layout.block_mask(blocks.size).mean())
    assert report.causal == (not np.triu(mask, 1 + layout.q_offset).any())
    # A layout is never fitted, so the fused path may hold other tables, and it lists no work for each call.
    of_layout = lc.estimate(layout)
    assert replace(of_layout, memory=report.memory, seconds=report.seconds) == report
    assert of_layout.seconds == pytest.approx(report.seconds, abs=1e-5)
    assert of_layout == report or (layout.seq_len, layout.kv_len) not in [(1024, 1024), (4096, 4096)]
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == report.to_dict()
    assert report.verdict in str(report)


@pytest.mark.parametrize("name", ["window", "longformer", "bigbird", "fixed", "strided", "natten", "ragged_stride"])
def test_a_sample_comes_close_to_the_whole(name, monkeypatch):
    case = CASES[name]
    whole = lc.estimate(case.pattern(), case.tokens, heads=2)
    monkeypatch.setattr(census.Census.__init__, "__defaults__", (None, 0))
    sampled = lc.estimate(case.pattern(), case.tokens, heads=2)
    assert (whole.exact, sampled.exact) == (True, False)
    assert sampled.causal == whole.causal == case.causal
    for figure in ("density", "tile_density", "peak_bytes"):
        assert getattr(sampled, figure) == pytest.approx(getattr(whole, figure), rel=0.05), figure


def test_heads_that_differ_only_in_their_draws_stand_for_each_other_past_a_budget(monkeypatch):
    pattern = lc.heads([lc.random(4, per_head=True), lc.random(16, per_head=True)])
    whole = lc.estimate(pattern, 2048, heads=8)
    monkeypatch.setattr(census, "_MOST_DRAWS", 0)
    sampled = lc.estimate(pattern, 2048, heads=8)
    assert (whole.exact, sampled.exact) == (True, False)
    assert sampled.head_density == whole.head_density
    assert sampled.peak_bytes == pytest.approx(whole.peak_bytes, rel=0.02)


def test_a_million_tokens_need_no_torch_and_no_tables(tmp_path):
    source = """
        import json, sys
        import layoutc as lc
        from layoutc.compiler.table import TileTable
        TileTable.__init__ = None
        reports = [lc.estimate(p, 1 << 20, heads=16) for p in (lc.window(last=1000), lc.stride(128) & lc.causal())]
        print(json.dumps([[r.to_dict() for r in reports], sorted({"torch", "triton"} & sys.modules.keys())]))
    """
    (window, strided), imported = run_python(source, LAYOUTC_CACHE_DIR=tmp_path / "cache")
    assert imported == [] and not (tmp_path / "cache").exists()
    assert window["exact"] and window["density"] == (1000 * 2**20 - 999 * 500) / 2**40
    assert not strided["exact"] and strided["density"] == pytest.approx(1 / 256, rel=0.01)


def test_a_random_tenth_of_the_pairs_fills_every_tile_and_saves_nothing():
    report = lc.estimate(SCATTERED, 1024)
    assert report.density == pytest.approx(0.1, abs=0.002) and report.tile_density == 1
    (warning,) = report.warnings
    assert isinstance(warning, lc.SparseSpeedWarning)
    assert "saves nothing" in str(warning) and "scattered over 100%" in str(warning) and "`block: 64`" in str(warning)


# SDPA's cuDNN backend on an H100 with torch 2.11: peak bytes in training, and forward + backward milliseconds.
# Last, the milliseconds of the three kernels that `auto` takes there, each timed alone.
MEASURED = {
    "window": (1_346_373_120, 12.82, 0.499 + 0.649 + 0.843),
    "phi3": (674_235_392, 6.47, 0.425 + 0.536 + 0.790),
    "longformer": (1_350_567_424, 31.46, 0.486 + 0.598 + 0.716),
    "ds_fixed": (675_284_480, 4.16, 0.375 + 0.488 + 0.531),
    "strided": (1_350_567_424, 16.45, 0.462 + 0.641 + 0.802),
    "natten": (1_350_567_424, 31.26, 0.440 + 0.554 + 0.701),
}


@pytest.mark.parametrize("name", MEASURED)
def test_predictions_follow_an_h100(name):
    case, (peak, milliseconds, ours) = CASES[name], MEASURED[name]
    speedup = milliseconds / ours
    report = lc.estimate(case.pattern(), case.tokens, case.batch, case.heads, case.head_dim)
    assert report.peak_bytes["dense_fused"] == pytest.approx(peak, rel=0.005)
    assert report.seconds["dense_fused"] * 1e3 == pytest.approx(milliseconds, rel=0.05)
    assert report.speedup["fused"] == pytest.approx(speedup, rel=0.15)
    assert not report.warnings


def test_a_report_lists_the_tiles_once_to_choose_five_products(monkeypatch):
    suits = Mock(wraps=ordered_dq.suits)
    monkeypatch.setattr(ordered_dq, "suits", suits)
    report = lc.estimate(lc.causal(), 16384, heads=16, head_dim=128)
    assert report.to_dict()["break_even"]["fused_time"] > 0.5
    assert suits.call_count == 1


@pytest.mark.parametrize(
    ("name", "peak", "speedup"), [("causal", 672_762_368, 6.42 / 5.80), ("flash_causal64", 674_044_928, 8.32 / 7.17)]
)
def test_five_products_follow_an_h200(name, peak, speedup):
    case = CASES[name]
    report = lc.estimate(case.pattern(), case.tokens, case.batch, case.heads, case.head_dim)
    assert report.peak_bytes["fused"] == pytest.approx(peak, rel=0.005)
    assert report.speedup["fused"] == pytest.approx(speedup, rel=0.05)
    assert not report.warnings


@pytest.mark.parametrize(("head_dim", "family"), [(32, "portable"), (128, "hopper")])
def test_a_pattern_is_planned_for_the_kernels_and_the_group_of_the_call(head_dim, family):
    pattern, tiles = lc.heads(lc.window(last=96, dilation=step) for step in (1, 2, 3, 4)), []
    for group in (1, 4):
        layout = compile_for(Kernels(family, group), pattern, 4096, heads=4)
        report = lc.estimate(pattern, 4096, heads=4, head_dim=head_dim, kv_heads=4 // group)
        tiles.append([tiles_of(layout.contents.plan_of(head)) for head in range(4)])
        assert [share * 64**2 for share in report.head_tile_density] == tiles[-1]
    assert tiles[0] != tiles[1]


def test_a_call_that_the_hopper_kernels_do_not_take_is_priced_as_portable(monkeypatch):
    # As measured with the portable kernels, in the same run as dense attention.
    monkeypatch.setattr("layoutc.schedule.policy.MOST_LISTED_TILES", 0)
    case = CASES["video"]
    report = lc.estimate(case.pattern(), case.tokens, case.batch, case.heads, case.head_dim)
    assert report.peak_bytes["dense_fused"] == pytest.approx(1_428_620_800, rel=0.005)
    assert report.seconds["dense_fused"] * 1e3 == pytest.approx(34.49, rel=0.05)
    assert report.speedup["fused"] == pytest.approx(8.76, rel=0.15)


@pytest.mark.parametrize("training", [False, True])
def test_patterns_on_either_side_of_a_break_even_density_win_and_lose(training):
    def report(share):
        return lc.estimate(lc.block(64, lc.random(round(share * 512))), 64 * 512, 8, 8, 256, training=training)

    advantage = {
        "fused_time": lambda found: found.speedup["fused"],
        "staged_time": lambda found: found.speedup["staged"],
        "staged_memory": lambda found: found.peak_bytes["dense_fused"] / found.peak_bytes["staged"],
    }
    for name, share in report(0.1).break_even.items():
        step = max(0.03 * share, 1 / 512)
        assert advantage[name](report(share + step)) < 1, name
        if name == "staged_memory" and not training:
            # Fused dense attention holds nothing but its inputs and output there.
            assert share == 0
        else:
            assert advantage[name](report(share - step)) > 1, name


def test_a_layout_gives_its_own_sizes_and_refuses_others():
    layout = lc.compile(lc.heads([lc.causal(), lc.chunks(64)]), 256, heads=4, kv_len=512, q_offset=0)
    assert lc.estimate(layout, 256, heads=4, kv_len=512) == lc.estimate(layout)
    assert lc.estimate(layout).density == layout.density
    for name, value in {"seq_len": 255, "kv_len": 256, "heads": 1}.items():
        with pytest.raises(ValueError, match=f"compiled for {name}=.*but {name}={value}"):
            lc.estimate(layout, **{name: value})
    assert lc.estimate(lc.compile(lc.causal(), 256), heads=8) == lc.estimate(lc.causal(), 256, heads=8)


def test_layers_and_torch_dtypes():
    pattern = lc.layers([lc.chunks(64), lc.full()])
    assert [lc.estimate(pattern, 256, layer=layer).density for layer in range(3)] == [0.25, 1, 0.25]
    assert lc.estimate(lc.full(), 256, dtype=torch.float32) == lc.estimate(lc.full(), 256, dtype="float32")
    with pytest.raises(ValueError, match="pass layer="):
        lc.estimate(pattern, 256)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"pattern": np.eye(64)}, TypeError, r"lc\.matrix"),
        ({"seq_len": None}, TypeError, "needs seq_len"),
        ({"seq_len": 1 << 25}, ValueError, "over the limit"),
        ({"batch": 0}, ValueError, "batch must be at least 1"),
        ({"heads": 6, "kv_heads": 4}, ValueError, "multiple of kv_heads, got 6 and 4"),
        ({"head_dim": 577}, ValueError, "at most 576"),
        ({"head_dim": 64.0}, TypeError, "head_dim must be an int"),
        ({"dtype": "int8"}, ValueError, "dtype must be.*int8"),
        ({"training": "no"}, TypeError, "training must be a bool"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        lc.estimate(**{"pattern": lc.causal(), "seq_len": 64} | arguments)


def test_a_decoding_step_is_not_charged_for_the_keys_that_it_skips():
    sizes = {"batch": 16, "heads": 32, "kv_heads": 8, "head_dim": 128, "kv_len": 131072, "training": False}
    report = lc.estimate(lc.load("streaming", keys=1020), 1, **sizes)
    assert report.seconds["fused"] == pytest.approx(47e-6, rel=0.25)  # As measured on an H100.
