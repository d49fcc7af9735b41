"""`layoutc show`, and the pictures behind it, against the dense oracle."""

import json
import re

import matplotlib
import numpy as np
import pytest
from PIL import Image

import layoutc as lc
from command_line import fails, run, succeeds
from layoutc.inspection import plot, raster
from layoutc.inspection.pictures import pictures_of
from layoutc.inspection.variants import find_variants
from layoutc.spec import preset_names
from plans import candidate_layouts, slot_counts
from processes import PEAK_BYTES, ROOT, run_python
from random_specs import random_case
from sweeps import sweep


def shares_of(mask, rows, columns):
    def by_cell(values):
        values = np.add.reduceat(values.astype(int), np.arange(0, len(values), rows.step), axis=0)
        return np.add.reduceat(values, np.arange(0, values.shape[1], columns.step), axis=1)

    return by_cell(mask) / by_cell(np.ones_like(mask))


@pytest.mark.long
@pytest.mark.parametrize("seed", sweep(range(20)))
def test_cells_count_pairs_exactly_under_every_plan(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(raster, "_CELLS_PER_BATCH", 8 if seed < 4 else 1 << 21)
    case = random_case(seed, tmp_path)
    height, width = np.random.default_rng(seed).choice([3, 16, 100, 1000], 2).tolist()
    mask = case.mask()[0]
    for layout in candidate_layouts(case):
        plan = layout.contents.plan_of(0)
        drawn = [raster.in_token_order(part, case.queries, case.keys, height, width) for part in plan]
        assert drawn[0].rows.pixels <= height and drawn[0].columns.pixels <= width
        assert np.allclose(sum(one.shares for one in drawn), shares_of(mask, drawn[0].rows, drawn[0].columns), 1e-12, 0)
        by_slot = raster.in_slot_order(plan[-1].table, height, width)
        assert np.array_equal(by_slot.shares, shares_of(slot_counts(plan[-1].table), by_slot.rows, by_slot.columns))


def test_each_head_is_drawn_with_the_plan_that_compile_gives_it():
    pattern = lc.load("fixed_per_head")
    layout = lc.compile(pattern, 1024, heads=6)
    variants = find_variants(pattern, 1024, 6, None, None)
    assert [variant.label() for variant in variants] == ["heads 0, 4", "heads 1, 5", "head 2", "head 3"]
    for variant in variants:
        for ours, theirs in zip(variant.build().passes, layout.contents.plan_of(variant.heads[0]), strict=True):
            assert np.array_equal(ours.key_order, theirs.key_order)
            assert np.array_equal(ours.table.partials, theirs.table.partials)


def test_the_terminal_picture():
    printed = succeeds("show", "streaming", "--seq-len", 16, "--size", 16, "--set", "keys=4", "--set", "sinks=1")
    assert [line[2:18] for line in printed.splitlines()[2:10]] == [
        "█▓              ",
        "███▓            ",
        "█▓███▓          ",
        "█  ▓███▓        ",
        "█    ▓███▓      ",
        "█      ▓███▓    ",
        "█        ▓███▓  ",
        "█          ▓███▓",
    ]


VIDEO = "sliding_tile --seq-len 123 --set grid=[5,4,6] --set tile=[1,2,2] --set size=[2,1,1] --set text_before=3"
VIDEO = [*VIDEO.split(), "--set", "text_after=0"]


def test_a_query_s_keys_are_drawn_frame_by_frame(tmp_path):
    printed = succeeds("show", *VIDEO, "--query", 3 + 2 * 24 + 6 + 2)
    assert "query 59, at [2, 1, 2], sees 11 keys, of which 3 lie outside the grid" in " ".join(printed.split())
    assert re.findall(r"frame (\d)", printed) == ["1", "2"]
    assert re.findall(r"│ (.{6}) *│", printed) == ["  ██  ", "  ██  ", "  ██  ", "  Q█  ", *[" " * 6] * 4]
    succeeds("show", *VIDEO, "--query", 0, "-o", tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").width == 3 * (plot._LEFT + plot._LEAST_PANEL + plot._RIGHT)


def test_a_grid_can_be_given():
    temporal = ["temporal", "--seq-len", "26", "--set", "frame=8", "--set", "radius=0", "--set", "text_before=2"]
    printed = succeeds("show", *temporal, "--query", -1, "--grid", "3,2,4", "--grid-start", 2)
    assert re.findall(r"│ (.{4}) *│", printed) == [*[" " * 4] * 3, "   █", "   █", "   Q"]
    assert "pass --grid" in fails("show", *temporal, "--query", 0)
    assert "ends after 32 tokens" in fails("show", *temporal, "--query", 0, "--grid", "4,8")
    assert "needs --query" in fails("show", *temporal, "--grid", "4,4")


def test_heads_layers_and_passes_are_chosen():
    def titles(arguments):
        return re.findall(r"╭─+ (.*?) ─+╮", succeeds("show", *arguments.split()))

    assert titles("gemma3 --seq-len 2k") == ["layers 0-4", "layer 5"]
    assert titles("gemma3 --seq-len 2k --layer 11") == ["layer 11"]
    assert titles("bigbird --seq-len 1k --heads 16 --head 12 --head 3") == ["head 3", "head 12"]
    assert titles("strided --seq-len 8k") == ["pattern", "pass 1, natural order", "pass 2, reordered"]
    assert titles("strided --seq-len 8k --no-passes") == ["pattern"]
    assert "first 8 of 16" in run("show", "bigbird", "--seq-len", "1k", "--heads", 16).err
    assert "head 0 alone" in run("show", "bigbird", "--seq-len", "1k").err
    assert "no head 2 among 2" in fails("show", "bigbird", "--seq-len", "1k", "--heads", 2, "--head", 2)
    assert ".png" in fails("show", "bigbird", "--seq-len", "1k", "-o", "picture.jpg")


def test_a_png_holds_the_mask_pixel_for_pixel(tmp_path):
    succeeds("show", "longformer", "--seq-len", 256, "--size", 256, "--set", "radius=9", "-o", tmp_path / "a.png")
    image = np.asarray(Image.open(tmp_path / "a.png").convert("L"))
    top = plot._HEADER + plot._ABOVE
    drawn = image[top : top + 256, plot._LEFT : plot._LEFT + 256] < 128
    assert np.array_equal(drawn, lc.compile(lc.load("longformer", radius=9), 256).token_mask()[0])


def test_a_lone_column_shows_at_a_million_tokens():
    (variant,) = find_variants(lc.columns(at=[700_000]), 1 << 20, 1, None, None)
    darkness = 1 - plot.colours(pictures_of(variant.build(), 512, 512, False)[0]).mean(2)
    assert np.array_equal(darkness > 0.1, np.broadcast_to(np.arange(512) == 700_000 // 2048, (512, 512)))


@pytest.mark.long
def test_a_million_tokens_take_little_memory(tmp_path):
    script = f"""
        from command_line import succeeds
        succeeds("show", "fixed", "--seq-len", "1M", "-o", {str(tmp_path / "a.png")!r})
        print(peak_bytes())
    """
    assert run_python(PEAK_BYTES, script) < 512 << 20
    assert min(Image.open(tmp_path / "a.png").size) > 512


def test_a_name_stays_text(tmp_path, monkeypatch):
    name = "[red]$\\oops{$ \x1b[2J\n漢"
    (tmp_path / "a.json").write_text(json.dumps({"name": name, "pattern": "causal"}))
    for command in ("show", "explain"):
        assert succeeds(command, tmp_path / "a.json", "--seq-len", 8).startswith("[red]$\\oops{$ \\x1b[2J\\n漢: 8")
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    outcome = run("show", tmp_path / "a.json", "--seq-len", 8, "-o", tmp_path / "a.png")
    assert (outcome.code, outcome.err) == (0, "")


def test_the_gallery_holds_every_preset():
    drawn = re.findall(
        r"`layoutc show (\w+) .*?`\n\n!\[.*?\]\(gallery/\1\.png\)", (ROOT / "docs/gallery.md").read_text()
    )
    assert sorted(drawn) == preset_names()
