"""`layoutc bench`: its figures, what it does with a contender that fails, and its files."""

import csv
import json
import warnings

import numpy as np
import pytest
import torch
from matplotlib.text import Text

import layoutc as lc
from command_line import facts, fails, run
from layoutc.bench import comparison, masks, memory, plot, processes
from layoutc.bench.results import Case, Result, as_rows, write_csv
from layoutc.cli.bench import bench

CPU = torch.device("cpu")
SMALL = ["--heads=2", "--head-dim=16", "--rounds=1", "--device=cpu"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_this_process(monkeypatch):
    def run_here(job):
        with warnings.catch_warnings():
            return job()()

    monkeypatch.setattr(comparison, "run_alone", run_here)
    monkeypatch.setattr(comparison.gc, "freeze", lambda: None)


def compare(pattern, peers, tokens=200):
    results = comparison.Comparison(pattern, None, Case(tokens, 2, 2, 16, "float32"), CPU, 1).run(peers)
    return {result.contender: result for result in results}


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.long
def test_a_run_writes_what_it_prints(tmp_path, capfd):
    rows = facts("local", "--set=keys=32", "--seq-len=512", "--peers=naive,sdpa,dense", *SMALL, command=bench)
    ours, naive, sdpa, dense = rows
    assert [(row["contender"], row["status"]) for row in rows] == [
        (name, "ok") for name in ("layoutc", "naive", "sdpa", "dense")
    ]
    assert naive["backward_ratio"] == pytest.approx(naive["backward_ms"] / ours["backward_ms"])
    assert max(row["error"] for row in (ours, naive, sdpa)) < 1e-5 and dense["error"] is None
    tensor, scores = 2 * 512 * 16 * 4, 2 * 512 * 512 * 4
    assert 8 * tensor <= dense["peak_bytes"] < scores < 3 * scores <= naive["peak_bytes"] <= 4 * scores
    written = read_csv(tmp_path / "bench-1" / "results.csv")
    assert [list(row) for row in written] == [list(row) for row in rows]
    assert [int(row["peak_bytes"]) for row in written] == [row["peak_bytes"] for row in rows]
    assert (tmp_path / "bench-1" / "ratios.png").read_bytes().startswith(b"\x89PNG")
    assert capfd.readouterr().err == ""


@pytest.mark.gpu
def test_a_run_on_a_gpu():
    rows = facts("longformer", "--seq-len=2000", "--heads=2", "--rounds=2", "--peers=naive,sdpa,dense", command=bench)
    assert [row["status"] for row in rows] == ["ok"] * 4
    assert all(row["backward_ratio"] and row["peak_ratio"] for row in rows)


def test_every_combination_is_a_case_and_an_earlier_run_is_kept(in_this_process, tmp_path, monkeypatch):
    monkeypatch.setattr(plot, "save_ratios", lambda *arguments: None)
    monkeypatch.setattr(memory.gc, "collect", lambda: None)
    (tmp_path / "bench-1").mkdir()
    options = ["--seq-len=64,100", "--head-dim=8", "--dtype=Float32,bf16,fp32", "--peers=dense", "--layer=0"]
    outcome = run("gemma3", *options, *SMALL, command=bench)
    assert outcome.code == 0 and "100 tokens, head size 8, bfloat16" in outcome.out
    rows = read_csv(tmp_path / "bench-2" / "results.csv")
    assert len({(row["seq_len"], row["head_dim"], row["dtype"], row["contender"]) for row in rows}) == len(rows) == 16


@pytest.mark.parametrize(
    "pattern",
    [
        lc.window(last=1),
        lc.columns(first=3),
        lc.rows(first=50) & lc.causal(),
        lc.heads([lc.window(last=9), ~lc.full()]),
    ],
    ids=["zero gradients", "a mask of one axis", "empty rows", "an empty head"],
)
def test_odd_patterns_pass_the_check(in_this_process, pattern):
    assert [result.status for result in compare(pattern, ["naive", "sdpa"]).values()] == ["ok"] * 3


def test_a_wrong_result_gets_no_figures_and_fails_the_run(in_this_process, monkeypatch):
    attention = lc.attention
    monkeypatch.setattr(lc, "attention", lambda q, k, v, layout: attention(q, k, v, lc.window(last=31)))
    outcome = run("local", "--set=keys=32", "--seq-len=128", "--peers=sdpa", "--json", *SMALL, command=bench)
    ours, sdpa = json.loads(outcome.out)
    assert (outcome.code, ours["status"], ours["forward_ms"]) == (1, "wrong result", None)
    assert "128 tokens, head size 16, float32: wrong result: out is off by" in outcome.err
    assert sdpa["forward_ms"] > 0 and sdpa["forward_ratio"] is None


def test_peers_that_fail_are_recorded_with_the_reason(in_this_process, monkeypatch):
    def no_compiler(setting, mask):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(memory, "free_host_bytes", lambda: 1 << 20)
    monkeypatch.setattr(comparison.flex, "compiled", no_compiler)
    results = compare(lc.causal(), ["naive", "flex", "sdpa"])
    assert [result.status for result in results.values()] == ["ok", "out of memory", "cannot run", "ok"]
    assert results["naive"].note == "it needs about 2.48 MiB, and 1 MiB is free"
    assert "no C++ compiler" in results["flex"].note


def test_the_allocators_refusal_counts_as_out_of_memory():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert processes.Failure.after(refusal.value).out_of_memory
    assert processes.Failure.after(torch.OutOfMemoryError("CUDA")).out_of_memory


def test_a_peer_that_takes_the_process_down_fails_alone(in_this_process, monkeypatch):
    run_here = comparison.run_alone

    def run_alone(job):
        return processes.Failure("killed", out_of_memory=True) if "naive" in job.args[0] else run_here(job)

    monkeypatch.setattr(comparison, "run_alone", run_alone)
    results = compare(lc.causal(), ["naive", "dense"])
    assert [result.status for result in results.values()] == ["ok", "out of memory", "ok"]
    assert results["dense"].forward_ratio == results["dense"].forward_ms / results["layoutc"].forward_ms


def test_peak_memory_on_the_cpu_is_the_most_held_at_once():
    def call():
        held = torch.empty(1000, dtype=torch.uint8)
        for size in (3000, 500):
            torch.empty(size, dtype=torch.uint8)
        return held

    assert memory.peak_bytes(call, CPU) == 4000


@pytest.mark.parametrize(
    ("pattern", "causal", "looked_up"),
    [
        (lc.load("bigbird"), False, True),
        (lc.load("fixed_per_head"), True, True),
        (lc.load("bigbird") | lc.window(before=70, after=70), False, False),
        (lc.chunks(64), False, False),
    ],
    ids=["drawn blocks", "causal blocks by head", "not whole blocks", "one formula"],
)
def test_flex_gets_a_table_for_whole_blocks_without_a_formula(pattern, causal, looked_up):
    layout = lc.compile(pattern, 1000, heads=4)
    allowed = masks.block_lookup(layout, causal, CPU)
    assert (allowed is not None) == looked_up
    if allowed:
        assert np.array_equal(masks.token_mask(allowed, 1000, CPU, heads=4)[0], layout.token_mask())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["local", "--head-dim=64,577"], "expected 1 to 576"),
        (["local", "--head-dim=big"], "expected 1 to 576"),
        (["local", "--dtype=int8"], "expected one of bfloat16"),
        (["local", "--peers=flash"], "expected one of naive"),
        (["local", "--device=tpu"], "expected one of cuda"),
        (["local", "--device="], "expected one of cuda"),
        (["gemma3"], "--layer"),
        (["natten", "--seq-len=4096"], "128"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, cause, tmp_path):
    assert cause in fails(*arguments, "--seq-len=128", command=bench)
    assert list(tmp_path.iterdir()) == []


RESULTS = {
    Case(1024, 1, 1, 64, "float32"): [Result("layoutc", "ok"), Result("naive", "ok", forward_ratio=3.0)],
    Case(512, 1, 1, 64, "float32"): [Result("layoutc", "ok"), Result("naive", "ok", forward_ratio=0.5)],
    Case(2048, 1, 1, 64, "float32"): [Result("layoutc", "ok"), Result("naive", "out of memory", note="-1\n=2")],
}


@pytest.mark.parametrize("spec", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", 'a";=1', "\udcff"])
def test_no_cell_is_a_formula(spec, tmp_path):
    write_csv(tmp_path / "rows.csv", as_rows(RESULTS, spec, "CPU"))
    rows = read_csv(tmp_path / "rows.csv")
    assert len(rows) == 6 and spec.strip().encode("ascii", "ignore").decode() in rows[0]["spec"]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in rows for cell in row.values())


def test_the_plot_shows_ratios_by_length_and_titles_as_text(tmp_path):
    title = r"$\nosuch{$ 100% a_b"
    plot.save_ratios(tmp_path / "ratios.png", RESULTS, title, "CPU")
    figure = plot.draw_ratios(RESULTS, title, "CPU")
    ratios, mishap, *_ = figure.axes[0].lines
    np.testing.assert_equal(ratios.get_xydata(), [[512, 0.5], [1024, 3], [2048, np.nan]])
    assert list(mishap.get_xdata()) == [2048]
    assert {f"{title}\nCPU", "out of memory"} <= {text.get_text() for text in figure.findobj(Text)}
