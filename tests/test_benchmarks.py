import json
import multiprocessing
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import layoutc as lc
from benchmarks import __main__ as command
from benchmarks import cpu, lineup, masks
from benchmarks.cases import CASES, SUITE
from benchmarks.report import Report
from layoutc.bench import flex, race
from layoutc.bench.contender import Contender
from layoutc.bench.masks import pairs_per_block
from layoutc.bench.processes import Failure, run_jobs
from layoutc.bench.reference import Inputs, Reference
from layoutc.bench.timing import Ceilings, Timing

CPU = torch.device("cpu")
OPTIONS = lineup.Options(CPU, torch.float32, peers="dense", rounds=1)
# Long enough for every term of the pattern to matter.
LONGER = {"window": 1100, "dilated": 1100, "phi3": 1200, "random128": 2100, "longnet": 2200}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUTC_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", CASES)
def test_predicate_equals_pattern(name):
    case = CASES[name].resized(LONGER.get(name, 700))
    # One head more than differ shows that they repeat.
    case = replace(case, heads=2 if name == "random128" else min(case.distinct_heads + 1, case.heads))
    expected = lc.compile(case.pattern(), case.tokens, heads=case.heads).token_mask()
    allowed, positions = masks.mask_mod(case, CPU), torch.arange(case.tokens, dtype=torch.int32)
    for head in range(case.heads):
        mask = allowed(0, head, positions[:, None], positions[None]).numpy()
        assert np.array_equal(mask, expected[head])
        assert np.array_equal(mask, expected[head % case.distinct_heads])
    assert not expected.all()
    assert case.causal == (not np.triu(expected[0], 1).any())


@pytest.mark.parametrize("block", [64, 128])
def test_block_mask_is_the_one_flex_would_build(block):
    case = replace(SUITE["fixed"], heads=6, tokens=450)
    allowed = masks.mask_mod(case, CPU)
    pairs = pairs_per_block(allowed, case.tokens, CPU, case.heads, case.distinct_heads)
    ours = flex.block_mask(allowed, pairs, case.tokens, block)
    theirs = create_block_mask(allowed, None, case.heads, case.tokens, case.tokens, "cpu", block)
    for table in ("kv_num_blocks", "kv_indices", "q_num_blocks", "q_indices"):
        for name in (table, f"full_{table}"):
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), check_stride=True)


@pytest.fixture(scope="module")
def causal_run():
    torch.manual_seed(0)
    inputs = Inputs.random((2, 8, 512, 16), torch.bfloat16, CPU)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    return Reference(inputs, lambda b, h, i, j: j <= i), Contender(attend, inputs).results()


def test_check_passes_a_right_result(causal_run):
    reference, results = causal_run
    assert reference.check(results).failures == []


@pytest.mark.parametrize(("index", "name"), list(enumerate(["out", "dq", "dk", "dv"])))
@pytest.mark.parametrize(
    ("where", "factor"),
    [((0, 0), 1.03), ((-1, -1), 1.03), ((-1, -1, 40), 0.5), ((0, 1, 5, 5), torch.nan)],
    ids=["first head", "last head", "one row", "NaN outside the sampled heads"],
)
def test_check_fails_a_wrong_result(causal_run, index, name, where, factor):
    reference, results = causal_run
    results = [result.clone() for result in results]
    results[index][where] *= factor
    (failure,) = reference.check(results).failures
    assert name in failure


def test_wrong_attention_fails_the_run(monkeypatch, capsys):
    def in_this_process(jobs, at_once, deadline):
        return [(name, job(deadline)()) for name, job in jobs.items()]

    attention = lc.attention
    monkeypatch.setattr(lc, "attention", lambda q, k, v, pattern: attention(q, k, v, lc.window(last=255)))
    monkeypatch.setattr(command, "run_jobs", in_this_process)
    assert command.main(["causal", "--device=cpu", "--tokens=256", "--peers=none", "--rounds=1"]) == 1
    assert "FAILED causal: layoutc gave a wrong result" in capsys.readouterr().out


def test_flex_best_is_taken_per_direction_and_failed_cases_leave_the_mean():
    def outcome(name, ours, problems=()):
        times = {lineup.OURS: ours} | dict(zip(flex.SETTINGS, ([9, 3], [1, 9], [5, 5]), strict=True))
        entries = {name: race.Entry(0, 0, None, Timing(ms, 0, False)) for name, ms in times.items()}
        return lineup.Outcome(SUITE[name], 1, entries, list(problems))

    outcomes = [outcome("causal", [1, 1]), outcome("window", [0.25, 0.25]), outcome("phi3", [9, 9], ["wrong"])]
    means = Report(OPTIONS, Ceilings(1, 1)).geometric_means(outcomes)
    assert means == pytest.approx({"flex best": 4, "flex default": 12})


def test_jobs_that_raise_or_die_fail_alone():
    # Built from the standard library, so that the processes start without importing this module and torch.
    jobs = {"raises": partial(divmod, "text"), "dies": sys.exit, "works": partial(partial, min, 7)}
    answers = dict(run_jobs(jobs, at_once=2, deadline=time.time() + 600))
    assert "TypeError" in answers["raises"].reason
    assert "exit code 1" in answers["dies"].reason
    assert answers["works"] == 7


def test_job_that_hangs_is_ended():
    answers = dict(run_jobs({"hangs": time.sleep}, at_once=1, deadline=time.time() + 0.5))
    assert answers == {"hangs": Failure("ran out of time while compiling")}
    assert not multiprocessing.active_children()


def test_smoke_run_on_the_cpu(tmp_path, capsys):
    path = tmp_path / "figures.json"
    options = ["--device=cpu", "--tokens=256", "--peers=dense", "--rounds=1", f"--json={path}"]
    assert command.main(["causal", "bigbird_batch1", *options]) == 0
    causal, bigbird = json.loads(path.read_text())["cases"]
    assert causal["pairs"] == 16 * 256 * 257 // 2
    assert list(causal["entries"]["layoutc"]["check"]["errors"]) == ["out", "dq", "dk", "dv"]
    assert list(causal["speedups"]) == ["dense"]
    assert list(bigbird["milliseconds"]) == [lineup.OURS, lineup.BASELINE]
    assert "Flex has no backward" in capsys.readouterr().out


def test_cpu_benchmark_runs():
    assert cpu.main(["--tokens=320", "--rounds=1"]) == 0
