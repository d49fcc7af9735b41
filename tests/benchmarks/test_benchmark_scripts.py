"""The benchmarks beside the suite run at toy sizes, and notice wrong results."""

import itertools
import json
import os
from dataclasses import astuple, replace
from functools import partial
from unittest import mock

import pytest
import torch

import layoutc as lc
from benchmark_runs import jobs_in_this_process_on_the_cpu, table_rows  # noqa: F401
from benchmarks import __main__ as command
from benchmarks import calibrate, findings, staged, training
from benchmarks.cases import Case
from benchmarks.compiler import against_flex
from benchmarks.features import __main__ as features
from benchmarks.features import options
from benchmarks.first_call import __main__ as first_call
from layoutc.compiler import cost
from layoutc.layout import cache
from sweeps import sweep

CPU = torch.device("cpu")
TOY_WINDOW = Case("window", batch=1, heads=2, tokens=256, head_dim=32)
SMALL_STAGED = ["--batch=2", "--tokens=256", "--rounds=1"]


def test_the_staged_ops_are_a_case_of_the_benchmark(tmp_path, capsys):
    path = tmp_path / "figures.json"
    assert command.main(["staged", "--tokens=300", "--rounds=1", f"--json={path}"]) == 0
    stages = [f"{stage}, block {block}" for block in (16, 64) for stage in ("sdd", "softmax", "dsd")]
    assert [row[0] for row in table_rows(capsys)] == stages
    (rows,) = json.loads(path.read_text())["staged"]["tables"].values()
    assert [row["stage"] for row in rows] == stages


@pytest.mark.parametrize(
    ("softmax", "cause"), [(lambda self, x: x.softmax(-1), "off by"), (lambda self, x: 1 / 0, "ZeroDivisionError")]
)
def test_a_stage_that_fails_loses_no_other(softmax, cause, monkeypatch, capsys):
    monkeypatch.setattr(lc.Softmax, "__call__", softmax)
    assert staged.main(SMALL_STAGED) == 1
    printed = capsys.readouterr().out
    assert f"FAILED layoutc's softmax, block 16: {cause}" in printed
    assert "stage dsd, block 16, layoutc ms" in printed


@pytest.mark.filterwarnings("ignore:Sparse BSR tensor support")
def test_the_staged_peer_is_given_the_same_matrix():
    problem = staged.Problem(2, 256, 16, torch.float32, CPU)
    dense = lc.Softmax(problem.layout, 16).unpack(problem.scores)[:, 0]
    assert torch.equal(problem._bsr(problem.scores).to_dense(), dense)


@pytest.fixture
def toy_calibration(monkeypatch):
    names = ("dilated window", "window and stride", "short window, group 8", "columns by head, group 4")
    cases = {name: calibrate.CASES[name] for name in names}
    for name, value in {"CASES": cases, "TOKENS": 1024, "BATCH": 1, "HEADS": 8, "_ROUNDS": 1}.items():
        monkeypatch.setattr(calibrate, name, value)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::layoutc.SparseSpeedWarning")
@pytest.mark.parametrize("family", sweep(list(cost.MODELS)))
def test_calibration_times_several_plans_and_fits_them_again_from_its_file(
    family, toy_calibration, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(calibrate, "auto_family", lambda device: family)
    path = tmp_path / "samples.jsonl"
    assert calibrate.main([f"--json={path}"]) == 0
    measured = capsys.readouterr().out
    assert "fitted: CostModel(" in measured and f"on the {family} kernels" in measured
    samples = [json.loads(line) for line in path.read_text().splitlines()]
    assert len({json.dumps(sample["work"]) for sample in samples}) == len(samples) > 2 * len(calibrate.CASES)
    assert calibrate.main([f"--refit={path}"]) == 0
    refitted = capsys.readouterr().out
    assert "fitted / best" in refitted and measured.endswith(refitted)


def test_calibration_leaves_out_a_plan_with_wrong_results(toy_calibration, monkeypatch, capsys):
    monkeypatch.setattr(calibrate, "CASES", {"short": calibrate.CASES["short window, group 8"]})
    monkeypatch.setattr(lc, "attention", partial(lc.attention, scale=0.2))
    assert calibrate.main([]) == 1
    printed = capsys.readouterr().out
    assert "FAILED short, plan 0, dk: off by" in printed and " ms" not in printed


@pytest.mark.parametrize("family", cost.MODELS)
def test_calibration_finds_the_constants_that_made_its_times(family):
    truth = replace(cost.MODELS[family], row=2, partial_tile=1.3, gather=1.4, wide_row=6, key_share=0.6, key_launch=90)
    tasks = [task for case in calibrate.CASES for task in calibrate.tasks_of(case, family, 64)]
    samples = [calibrate.Sample(task.case, task.rank, family, 32, task.work, 0) for task in tasks]
    samples = [replace(sample, milliseconds=sample.cost(truth) / 5000) for sample in samples]
    fitted = calibrate.fit(cost.MODELS[family], samples)
    assert list(filter(None, astuple(fitted))) == pytest.approx(list(filter(None, astuple(truth))), rel=0.01)


@pytest.mark.parametrize("arguments", [["--family=hopper"], ["--refit=samples", "--family=portable"]])
def test_calibration_refuses_what_it_cannot_measure(arguments):
    with pytest.raises(SystemExit, match="2"):
        calibrate.main(arguments)


@pytest.mark.long
def test_the_million_token_run_at_a_length_with_three_spans(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setitem(against_flex.SUITE, "window", Case("window", heads=1, head_dim=8))
    assert against_flex.million(4352, CPU, 600) == []
    assert [row[0] for row in table_rows(capsys)] == ["1x1x4352x8", "window"]


@pytest.fixture
def our_first_call_in_this_process(monkeypatch):
    def run_jobs(jobs, at_once, deadline):
        cache.clear_memory()
        with mock.patch.dict(os.environ):
            return findings.run_jobs(jobs, at_once, deadline)

    monkeypatch.setattr(first_call, "run_jobs", run_jobs)
    monkeypatch.setattr(first_call, "CONTENDERS", ["layoutc"])
    monkeypatch.setattr("benchmarks.first_call.start._LATE_IMPORTS", ())
    monkeypatch.setitem(first_call.SUITE, "window", TOY_WINDOW)


@pytest.mark.usefixtures("our_first_call_in_this_process")
def test_the_first_call_starts_from_empty_caches_and_then_from_its_own(capsys):
    assert first_call.main(["window"]) == 0
    (row,) = table_rows(capsys)
    assert (row[0], row[5]) == ("window, layoutc", "0 / 1")


@pytest.mark.usefixtures("our_first_call_in_this_process")
def test_a_wrong_first_call_is_noticed(monkeypatch, capsys):
    attention = lc.attention
    monkeypatch.setattr(lc, "attention", lambda q, k, v, pattern: attention(q, k, v, lc.window(last=16)))
    assert first_call.main(["window"]) == 1
    assert "FAILED window, layoutc, cold: out is off by" in capsys.readouterr().out


def test_training_agrees_with_the_masked_peer(capsys):
    assert training.main(["--toy", "--rounds=1"]) == 0
    assert [row[0] for row in table_rows(capsys)] == ["layoutc", "causal SDPA", "masked SDPA"]


def test_training_notices_lost_sinks(monkeypatch, capsys):
    attention = lc.attention
    monkeypatch.setattr(lc, "attention", lambda q, k, v, pattern: attention(q, k, v, lc.window(last=16)))
    assert training.main(["--toy", "--rounds=1"]) == 1
    assert "FAILED gradient against masked SDPA" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("part", "rows"), [("dropout", 3), ("options", 10), ("decoding", 2), ("generation", 6), ("host", 2)]
)
def test_each_part_of_the_features_runs(part, rows, capsys):
    assert features.main([part, "--toy", "--rounds=1"]) == 0
    assert len(table_rows(capsys)) == rows


@pytest.mark.parametrize("name", [name for name in options.FEATURES if name != options.DROPOUT])
def test_an_ignored_option_is_noticed(name, monkeypatch):
    attention = lc.attention
    monkeypatch.setattr(lc, "attention", lambda q, k, v, pattern, **ignored: attention(q, k, v, pattern))
    (failure, *_) = options.prepare(TOY_WINDOW, name, CPU, 1, 0)().failures
    assert failure.startswith(f"window, {name}: out is off by")


def test_dropout_at_another_rate_is_noticed(monkeypatch):
    attention = lc.attention
    monkeypatch.setattr(lc, "attention", lambda *inputs, dropout_p: attention(*inputs, dropout_p=2 * dropout_p))
    with pytest.raises(AssertionError, match=r"dropped 0\.(19|20)"):
        options.prepare(TOY_WINDOW, options.DROPOUT, CPU, 1, 0)


def test_decoding_from_the_wrong_keys_is_noticed(monkeypatch, capsys):
    attention = lc.attention
    monkeypatch.setattr(lc, "attention", lambda q, k, v, pattern: attention(q, k, v, lc.window(last=64)))
    assert features.main(["decoding", "--toy", "--rounds=1"]) == 1
    assert "FAILED decoding, batch 2, layoutc at 1024: off by" in capsys.readouterr().out


def test_the_documents_case_changes_its_boundaries_with_every_call(monkeypatch):
    attention, calls = lc.attention, []

    def spy(*inputs, pattern, cu_seqlens, max_seqlen):
        calls.append(cu_seqlens.diff().tolist())
        assert max_seqlen == max(calls[-1])
        return attention(*inputs, pattern, cu_seqlens=cu_seqlens, max_seqlen=max_seqlen)

    monkeypatch.setattr(lc, "attention", spy)
    assert command.main(["documents", "--tokens=256", "--peers=none", "--rounds=1"]) == 0
    assert len(calls) > 3
    assert all(this != that and sorted(this) == sorted(that) for this, that in itertools.pairwise(calls))
