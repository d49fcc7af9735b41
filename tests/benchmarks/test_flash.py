"""FlashAttention-4 as a contender. A stand-in computes whatever it is asked for, so a wrong request fails the check."""

import gc
import json
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import flash_stand_in
import layoutc as lc
from benchmark_runs import jobs_in_this_process_on_the_cpu  # noqa: F401
from benchmarks import __main__ as command
from benchmarks import chart, lineup
from benchmarks.cases import CASES, FLASH
from benchmarks.harness.reference import FullReference
from benchmarks.harness.timing import Ceilings
from benchmarks.report import Report
from command_line import facts
from layoutc.bench import comparison, flash, plot, results
from layoutc.bench.contender import Contender
from layoutc.bench.race import Entry, Race
from layoutc.bench.reference import Inputs, Reference
from layoutc.bench.results import FLASH_MODES
from layoutc.bench.timing import Timing
from layoutc.cli.bench import bench

CPU = torch.device("cpu")
DEFAULT, DETERMINISTIC = FLASH_MODES
OPTIONS = lineup.Options(CPU, torch.float16, peers="flash", rounds=1)
TOY = ["--device=cpu", "--tokens=256", "--dtype=float16", "--peers=flash", "--rounds=1"]
SDPA = torch.nn.functional.scaled_dot_product_attention
DOCUMENT = np.repeat([0, 1, 2, 3], [90, 1, 150, 59])
DOCUMENTS = lc.matrix(DOCUMENT[:, None] == DOCUMENT)
BLOCKS = np.array([[[1, 0, 1], [1, 0, 0], [0, 1, 1]], [[0, 1, 0], [0, 0, 0], [1, 1, 0]]])
# The pattern at 300 tokens, and how it must be given.
FORMS = {
    "full": (lc.full(), "no mask"),
    "causal": (lc.causal(), "a causal mask"),
    "causal as a matrix": (lc.matrix(np.tri(300, dtype=bool)), "a causal mask"),
    "sliding": (lc.window(last=33), "a window of 32 keys before and 0 after"),
    "one key short of causal": (lc.window(last=299), "a window of 298 keys before and 0 after"),
    "band": (lc.window(before=5, after=40), "a window of 5 keys before and 40 after"),
    "open to the right": (~lc.causal() | lc.window(last=3), "a window of 2 keys before and all after"),
    "chunks": (lc.chunks(70), "no mask in 5 packed documents"),
    "documents": (DOCUMENTS & lc.causal(), "a causal mask in 4 packed documents"),
    "a band in documents": (
        DOCUMENTS & lc.window(before=7, after=2),
        "a window of 7 keys before and 2 after in 4 packed documents",
    ),
    "blocks by head": (lc.block(128, lc.matrix(BLOCKS)), "blocks of 128, all whole"),
    "small blocks": (lc.block(64, lc.window(last=2)), "blocks of 64, all whole"),
    "a formula": (lc.causal() | lc.columns(first=20), "blocks of 128, 50% of them through"),
    "a negation": (lc.causal() - lc.stride(3), "blocks of 128, 100% of them through"),
    "without the diagonal": (lc.causal() - lc.window(last=1), "blocks of 128, 50% of them through"),
    "windows by head": (lc.heads(lc.causal(), lc.window(last=9)), "blocks of 128, 73% of them through"),
    "drawn for all heads": (lc.random(per_row=20, seed=0), "blocks of 128, 100% of them through"),
}


@pytest.fixture(autouse=True)
def quick_and_quiet(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "collect", lambda: None)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(command, "measure_ceilings", lambda dtype, device: Ceilings(1e9, 1e9))
    monkeypatch.setattr(comparison, "run_alone", lambda job: job()())
    monkeypatch.setattr(plot, "save_ratios", lambda *arguments: None)


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Installs the stand-in, and has the CPU pass for a Hopper."""
    record = tmp_path / "site" / "flash_attn_4-0.1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: flash-attn-4\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(record.parent)
    for name in ("", ".block_sparsity", ".utils"):
        monkeypatch.setitem(sys.modules, f"flash_attn.cute{name}", flash_stand_in)
    monkeypatch.setattr(flash, "gpu_generation", lambda device: 9)
    monkeypatch.setattr(flash_stand_in, "calls", [])
    return flash_stand_in.calls


def entered(pattern, shape=(2, 2, 300, 8), dtype=torch.float16, device=CPU, **options):
    torch.manual_seed(0)
    layout, inputs = lc.compile(pattern, shape[2], shape[1]), Inputs.random(shape, dtype, device, **options)
    mask, race = torch.from_numpy(layout.token_mask()).to(device), Race(device)
    return race, race.enter_flash(FLASH_MODES, layout, inputs, FullReference(inputs, lambda b, h, i, j: mask[h, i, j]))


def assert_right(race, form):
    """Lists of blocks have no deterministic mode."""
    modes = [DEFAULT] if form.startswith("blocks") else FLASH_MODES
    assert {name: entry.check.failures for name, entry in race.entries.items()} == {mode: [] for mode in modes}
    assert all(absence.is_expected for absence in race.absences.values())


@pytest.mark.parametrize(("pattern", "expected"), FORMS.values(), ids=FORMS)
def test_each_pattern_is_given_in_its_best_form(calls, pattern, expected):
    race, form = entered(pattern)
    assert form.removesuffix(" its mask function") == expected
    assert_right(race, form)
    assert [call["deterministic"] for call in calls] == [name == DETERMINISTIC for name in race.entries]
    assert ("mask_mod" in calls[0]) == ("through" in form)


@pytest.mark.gpu
@pytest.mark.skipif(not results.flash_version(), reason="needs flash-attn-4")
@pytest.mark.parametrize(
    "name", ["band", "documents", "blocks by head", "small blocks", "a negation", "windows by head"]
)
def test_the_real_one_agrees(name):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    assert_right(*entered(FORMS[name][0], (2, 2, 300, 64), device=torch.device("cuda")))


@pytest.mark.parametrize(
    ("name", "shape", "options", "expected"),
    [
        ("windows by head", (1, 4, 300, 8), {"kv_heads": 2}, "blocks of 128"),
        ("documents", (2, 2, 300, 24), {"value_dim": 16, "dtype": torch.bfloat16}, "a causal mask"),
        ("blocks by head", (1, 2, 300, 192), {"value_dim": 8}, "blocks of 64"),
    ],
    ids=["grouped heads", "narrower values", "wide heads"],
)
def test_other_shapes(calls, name, shape, options, expected):
    race, form = entered(FORMS[name][0], shape, **options)
    assert form.startswith(expected)
    assert_right(race, form)


@pytest.mark.parametrize(
    ("generation", "options", "reason"),
    [
        (None, {}, "compute capability"),
        (8, {}, "compute capability"),
        (10, {}, "only on Hopper"),
        (9, {"dtype": torch.float32}, "only bfloat16 and float16"),
        (9, {"value_dim": 12}, "multiples of 8"),
        (9, {"value_dim": 16, "kv_heads": 1}, "grouped heads"),
    ],
)
def test_what_it_cannot_do_is_absent_with_the_reason(calls, monkeypatch, generation, options, reason):
    monkeypatch.setattr(flash, "gpu_generation", lambda device: generation)
    race, form = entered(lc.stride(2), (1, 2, 16, 8), **options)
    assert form is None and not calls and tuple(race.absences) == FLASH_MODES
    assert all(absence.is_expected and reason in absence.reason for absence in race.absences.values())


def test_only_inputs_in_another_layout_are_copied():
    for tokens_first in (False, True):
        inputs = Inputs.random((2, 3, 5, 8), torch.float32, CPU, tokens_first=tokens_first)
        for old, new in zip(inputs, inputs.with_tokens_first(), strict=True):
            assert torch.equal(old, new) and (old.data_ptr() == new.data_ptr()) == tokens_first


@pytest.mark.parametrize("reference", [Reference, FullReference])
@pytest.mark.parametrize("value_dim", [8, 40])
def test_values_may_have_a_head_size_of_their_own(reference, value_dim):
    inputs = Inputs.random((1, 2, 50, 24), torch.float32, CPU, value_dim=value_dim)
    expected, contender = reference(inputs, lambda b, h, i, j: j <= i), Contender(partial(SDPA, is_causal=True), inputs)
    assert [result.shape[3] for result in contender.results()] == [value_dim, 24, 24, value_dim]
    assert expected.check(contender.results()).failures == []
    assert expected.check(Contender(partial(SDPA, is_causal=True, scale=value_dim**-0.5), inputs).results()).failures
    assert contender.step_bytes() >= 4 * 2 * 50 * (24 + value_dim) * 4


def test_the_floor_counts_each_head_size():
    outcome = lineup.Outcome(CASES["flash_latent"], pairs=1)
    assert Report(OPTIONS, Ceilings(1e3, 1e30)).floor(outcome) == pytest.approx([2 * 320, 2 * (3 * 192 + 2 * 128)])
    tensors = 2 * 16 * 16384 * 320 * 2
    assert Report(OPTIONS, Ceilings(1e30, 1e3)).floor(outcome) == pytest.approx([tensors, 2 * tensors])


def run_toy(monkeypatch, tmp_path, **changes):
    """Runs each named case with few heads and its changes."""
    small = {
        name: replace(CASES[name], **{"batch": 1, "heads": 2, "head_dim": 8} | more) for name, more in changes.items()
    }
    monkeypatch.setattr(command, "CASES", small)
    code = command.main([*small, *TOY, f"--json={tmp_path / 'run.json'}"])
    return code, json.loads((tmp_path / "run.json").read_text())


def test_the_suite_races_both_modes(calls, monkeypatch, tmp_path, capsys):
    # A cap this low changes the result by far more than the tolerance.
    code, run = run_toy(monkeypatch, tmp_path, flash_softcap={"softcap": 1.0}, flash_documents={}, dilated={})
    assert code == 0 and run["flash-attn-4"] == "0.1"
    speedups = {case["case"]["name"]: case["speedups"] for case in run["cases"]}
    assert [list(each) for each in speedups.values()] == [[*FLASH_MODES, "dense"]] * 2 + [[DEFAULT, "dense"]]
    assert {call["softcap"] for call in calls} == {0, 1} and any("bounds" in call for call in calls)
    printed = capsys.readouterr().out
    assert "Over FA-4 deterministic" in printed and f"note, dilated: {DETERMINISTIC} cannot run here" in printed


def test_latent_attention_is_raced(calls, monkeypatch, tmp_path):
    monkeypatch.setattr(lc, "attention", lambda q, k, v, pattern: SDPA(q, k, v, is_causal=True))
    code, run = run_toy(monkeypatch, tmp_path, flash_latent={"head_dim": 24, "value_dim": 16})
    assert code == 0 and tuple(run["cases"][0]["speedups"]) == FLASH_MODES and run["flash_geometric_mean"] == {}


def test_its_wrong_result_fails_the_case(calls, monkeypatch, tmp_path):
    attention = flash_stand_in.flash_attn_func
    monkeypatch.setattr(flash_stand_in, "flash_attn_func", lambda *qkv, **options: attention(*qkv))
    code, run = run_toy(monkeypatch, tmp_path, flash_causal={})
    assert code == 1 and run["cases"][0]["problems"][0].startswith(f"{DEFAULT} gave a wrong result")


def test_the_suite_runs_without_it(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(results, "FLASH_PACKAGE", "no-such-package")
    code, run = run_toy(monkeypatch, tmp_path, flash_causal={})
    assert code == 0 and list(run["cases"][0]["speedups"]) == ["dense"]
    assert "flash-attn-4 is not installed" in capsys.readouterr().out


def test_means_and_chart(tmp_path):
    def outcome(name, *totals):
        timings = zip((results.OURS, *FLASH_MODES), totals, strict=False)
        entries = {name: Entry(0, 0, None, Timing([ms / 2, ms / 2], 0, False)) for name, ms in timings}
        return lineup.Outcome(CASES[name], 1, entries)

    outcomes = [outcome("flash_causal", 1, 2, 18), outcome("flash_random128", 2, 1), outcome("flash_latent", 1, 7, 8)]
    report = Report(OPTIONS, Ceilings(1, 1))
    run = command.describe(OPTIONS) | report.as_json(outcomes)
    assert run["flash_geometric_mean"] == pytest.approx({DEFAULT: 1})
    assert run["flash_over_deterministic"] == pytest.approx({"least": 0.5, "geometric_mean": 3})
    tables = report.tables(outcomes)
    assert f"geomean, 2 of {len(FLASH)}" in tables and "at least 0.50x, geomean 3.00x" in tables
    command.write_json(tmp_path / "run.json", run)
    figure = chart.draw(*chart.read([tmp_path / "run.json"]))
    assert [bar.get_x() + bar.get_width() for (bar,) in figure.axes[0].containers] == [2, 18, 0.5, 7, 8]
    assert [text.get_text().endswith("deterministic") for text in figure.legends[0].texts] == [False, True]


def test_layoutc_bench_takes_it_by_default_where_it_is_installed(calls, monkeypatch):
    monkeypatch.setattr(comparison.flex, "compiled", lambda setting, mask: SDPA)
    arguments = ["local", "--set=keys=9", "--seq-len=64", "--heads=2", "--head-dim=8", "--dtype=fp16", "--rounds=1"]
    ours, *_, default, deterministic = facts(*arguments, command=bench)
    assert [(row["contender"], row["status"]) for row in (default, deterministic)] == [(m, "ok") for m in FLASH_MODES]
    assert default["backward_ratio"] == pytest.approx(default["backward_ms"] / ours["backward_ms"])

    monkeypatch.setattr(results, "FLASH_PACKAGE", "no-such-package")
    assert [row["contender"] for row in facts(*arguments, command=bench)][1:] == ["naive", "sdpa", "dense", "flex"]
    _, asked_for = facts(*arguments, f"--peers={DEFAULT}", command=bench)
    assert (asked_for["status"], asked_for["note"]) == ("cannot run", "flash-attn-4 is not installed")
