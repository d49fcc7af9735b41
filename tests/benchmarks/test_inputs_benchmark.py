"""The benchmark of run-time masks runs at toy sizes, notices wrong results, and gives its peers the same masks."""

import importlib.util
import os
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention

import layoutc as lc
from benchmark_runs import jobs_in_this_process_on_the_cpu, table_rows  # noqa: F401
from benchmarks.inputs import __main__ as command
from benchmarks.inputs import expected, flex_peer, race
from benchmarks.inputs.cases import FULL, TOY
from layoutc.bench import flex
from layoutc.bench.contender import Contender
from sweeps import sweep

CPU = torch.device("cpu")
ATTENTION = lc.attention
CASES = sorted(TOY, key=lambda name: name != "moba")


@pytest.fixture(autouse=True)
def private_environment(cache_folder):
    with mock.patch.dict(os.environ):
        yield


def run(*arguments):
    return command.main(["--toy", "--rounds=1", *arguments])


@pytest.mark.parametrize("case", sweep(CASES, quick=1))
def test_each_case_is_checked_and_timed_against_a_peer(case, capsys):
    assert run(case) == 0
    name, _, _, ours, peer, ratio, *_, error, _ = table_rows(capsys)[0]
    assert name == case and float(error) < 1e-5
    assert float(ratio.removesuffix("x")) == pytest.approx(float(ours) / float(peer), rel=0.1, abs=0.01)


@pytest.mark.parametrize("case", sweep(CASES, quick=1))
def test_a_wrong_gradient_is_noticed_and_not_timed(case, monkeypatch, capsys):
    monkeypatch.setattr(lc, "attention", lambda q, k, v, **rest: ATTENTION(q, 2 * k - k.detach(), v, **rest))
    assert run(case) == 1
    printed = capsys.readouterr().out
    assert f"FAILED {case}, layoutc: dk is off by" in printed and "ours, ms wrong" in printed


@pytest.mark.parametrize("case", sweep(["top64", "single_keys", "longformer", "documents", "groups"], quick=1))
def test_a_mask_kept_from_the_step_before_is_noticed(case, monkeypatch, capsys):
    given = []

    def attention(q, k, v, pattern, inputs=None, **rest):
        given.extend([inputs] if inputs else [])
        return ATTENTION(q, k, v, pattern, inputs=inputs and given[-2:][0], **rest)

    monkeypatch.setattr(lc, "attention", attention)
    assert run(case) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert failures and all(line.startswith(f"FAILED {case}, layoutc:") for line in failures)


@pytest.mark.long
def test_no_length_comes_twice(monkeypatch):
    monkeypatch.setattr(lc, "attention", spy := mock.Mock(side_effect=ATTENTION))
    assert run("bigbird_lengths") == 0
    lengths = [call.args[0].shape[2] for call in spy.mock_calls if isinstance(call.kwargs["pattern"], lc.Pattern)]
    assert len(set(lengths)) == len(lengths) > 20 and TOY["bigbird_lengths"].shape.tokens not in lengths


@pytest.mark.long
def test_a_peer_that_is_absent_says_so(capsys):
    assert run("nsa") == 0
    reason = "needs a GPU" if importlib.util.find_spec("fla") else "not installed"
    assert [row[4] for row in table_rows(capsys) if row[2] == "fla"] == [reason]


@pytest.mark.long
def test_the_profile_covers_only_our_calls(capsys):
    assert run("moba", "--profile") == 0
    printed = capsys.readouterr().out
    assert printed.count("Kernels in one step of") == 1 and "\n| all | " in printed


def test_peers_are_skipped_at_the_deadline(tmp_path):
    found = race.prepare("moba", TOY["moba"], tmp_path, CPU, 1, False, 0)()
    ((row,),) = found.tables.values()
    assert row["peer, ms"] == "skipped" and float(row["ours, ms"]) > 0 and len(found.failures) == 1


@pytest.mark.parametrize(("name", "shares_first"), [("nsa", True), ("nsa_unshared", False)])
def test_selections_are_causal_and_hold_the_blocks_that_they_must(name, shares_first):
    case = replace(FULL[name], shape=replace(FULL[name].shape, tokens=2048))
    top, own = case.draw(CPU), torch.arange(2048)[:, None] // 64
    assert (top <= own).all() and (top == own).any(-1).all()
    assert ((top >= 0).sum(-1, keepdim=True) == (own + 1).clamp(max=16)).all()
    assert (top == 0).any(-1).all() == shares_first


@pytest.mark.parametrize("build", flex_peer.BUILDERS.values())
def test_the_tables_for_flex_list_the_selected_blocks(build):
    case = replace(TOY["top64"], shape=replace(TOY["top64"].shape, tokens=512), top=3)
    top, positions = case.draw(CPU), torch.arange(512)
    allowed = expected.selected(top, 64, 64, heads=2)
    mask = torch.stack([allowed(0, head, positions[:, None], positions[None]) for head in range(2)])
    pairs = mask.view(1, 2, 8, 64, 8, 64).sum((3, 5))
    is_full = pairs == 64 * 64
    by_row = [(pairs > 0) & ~is_full, is_full]
    tables = build(flex_peer.Tables(top, 64), top)
    assert all(table.dtype == torch.int32 and table.is_contiguous() for table in tables)
    for counts, indices, blocks in zip(tables[::2], tables[1::2], by_row + [each.mT for each in by_row], strict=True):
        listed = torch.nn.functional.one_hot(indices.long(), 8) * (torch.arange(8) < counts[..., None])[..., None]
        assert torch.equal(listed.sum(-2), blocks.long())


@pytest.mark.long
def test_flex_compiles_once_for_each_setting(monkeypatch):
    """Traced as on a GPU, but run without Inductor, which has no backward for Flex on the CPU."""
    counter, torch_compile = CompileCounterWithBackend("aot_eager"), torch.compile
    torch._dynamo.reset()
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *qkv: None)
    monkeypatch.setattr(torch, "compile", lambda f, mode, **rest: torch_compile(f, backend=counter, **rest))
    case = TOY["top128"]
    inputs = case.shape.random(CPU)
    for setting in flex.SETTINGS.values():
        attention = flex_peer.compiled(setting, case.keys)
        for build in flex_peer.BUILDERS.values():
            top = case.draw(CPU)
            tables = build(flex_peer.Tables(top, case.keys), top)
            Contender(partial(attention, tables=tables), inputs).results()
    assert counter.frame_count == len(flex.SETTINGS)
