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
from benchmarks import chart, cpu, lineup, masks
from benchmarks.cases import BASELINED, CASES, EXTRA, SUITE
from benchmarks.harness.block_masks import block_mask, pairs_per_block
from benchmarks.harness.jobs import run_jobs
from benchmarks.harness.reference import FullReference
from benchmarks.harness.timing import Ceilings
from benchmarks.report import Report
from layoutc.bench import flex, race
from layoutc.bench.contender import Contender
from layoutc.bench.processes import Failure
from layoutc.bench.reference import Inputs, Reference
from layoutc.bench.timing import Timing

CPU = torch.device("cpu")
OPTIONS = lineup.Options(CPU, torch.float32, peers="dense", rounds=1)
# Long enough for every term of the pattern to matter.
LONGER = {"window": 1100, "dilated": 1100, "phi3": 1200, "random128": 2100, "longnet": 2200}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUTC_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", [*SUITE, *EXTRA, *BASELINED, "flash_band64"])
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
    ours = block_mask(allowed, pairs, case.tokens, block)
    theirs = create_block_mask(allowed, None, case.heads, case.tokens, case.tokens, "cpu", block)
    for table in ("kv_num_blocks", "kv_indices", "q_num_blocks", "q_indices"):
        for name in (table, f"full_{table}"):
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), check_stride=True)


@pytest.fixture(scope="module", params=[Reference, FullReference])
def causal_run(request):
    torch.manual_seed(0)
    inputs = Inputs.random((2, 8, 512, 16), torch.bfloat16, CPU)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    return request.param(inputs, lambda b, h, i, j: j <= i), Contender(attend, inputs).results()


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


def test_check_adds_up_the_gradients_of_a_kv_head():
    inputs = Inputs.random((2, 8, 96, 16), torch.float32, CPU, kv_heads=2)
    reference = FullReference(inputs, lambda b, h, i, j: j <= i)
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    assert reference.check(Contender(sdpa, inputs).results()).failures == []
    # No sampled query head is the second, but its KV head is sampled.
    inputs.grad_out[:, 1] = 0
    assert [failure[:2] for failure in reference.check(Contender(sdpa, inputs).results()).failures] == ["dk", "dv"]


def in_this_process(jobs, at_once, deadline):
    return [(name, job(deadline)()) for name, job in jobs.items()]


@pytest.mark.long
def test_variants_reach_each_backend_as_they_are_described(monkeypatch, tmp_path):
    attention, calls, path = lc.attention, set(), tmp_path / "figures.json"

    def spy(q, k, v, pattern, backend="auto", **options):
        calls.add((backend, q.dtype, q.shape[1], k.shape[1], v.transpose(1, 2).is_contiguous(), bool(options)))
        return attention(q, k, v, pattern, backend=backend, **options)

    names = ["causal_fp16", "phi3_gqa", "documents_views"]
    monkeypatch.setattr(lc, "attention", spy)
    monkeypatch.setattr(command, "run_jobs", in_this_process)
    monkeypatch.setattr(command, "CASES", {name: replace(CASES[name], head_dim=8) for name in names})
    monkeypatch.setitem(command.GROUPS, "variants", names)
    options = ["--device=cpu", "--tokens=256", "--peers=dense", "--rounds=1", "--also=torch", f"--json={path}"]
    assert command.main(["variants", *options]) == 0
    described = [
        (torch.float16, 16, 16, False, False),
        (torch.float32, 32, 8, False, False),
        (torch.float32, 16, 16, True, True),
    ]
    assert calls == {(backend, *call) for backend in ("auto", "torch") for call in described}
    cases = json.loads(path.read_text())["cases"]
    assert [list(case["speedups"]) for case in cases] == [["layoutc torch", "dense"]] * 3


def test_wrong_attention_fails_the_run(monkeypatch, capsys):
    attention = lc.attention
    monkeypatch.setattr(lc, "attention", lambda q, k, v, pattern: attention(q, k, v, lc.window(last=255)))
    monkeypatch.setattr(command, "run_jobs", in_this_process)
    assert command.main(["causal", "--device=cpu", "--tokens=256", "--peers=none", "--rounds=1"]) == 1
    assert "FAILED causal: layoutc gave a wrong result" in capsys.readouterr().out


def outcome(name, ours, problems=(), pairs=1):
    times = {lineup.OURS: ours} | dict(zip(flex.SETTINGS, ([9, 3], [1, 9], [5, 5]), strict=True))
    entries = {name: race.Entry(0, 0, None, Timing(ms, 0, False)) for name, ms in times.items()}
    return lineup.Outcome(CASES[name], pairs, entries, list(problems))


def test_flex_best_is_taken_per_direction_and_failed_cases_leave_the_mean():
    outcomes = [outcome("causal", [1, 1]), outcome("window", [0.25, 0.25]), outcome("phi3", [9, 9], ["wrong"])]
    means = Report(OPTIONS, Ceilings(1, 1)).geometric_means(outcomes)
    assert means == pytest.approx({"flex best": 4, "flex default": 12})


def test_growth_compares_the_lengths_of_one_pattern():
    names = ("window_64k", "window_views", "window_2k", "causal")
    outcomes = [outcome(name, [1, 1], pairs=CASES[name].tokens * 10**6 // 2048) for name in names]
    growth = Report(OPTIONS, Ceilings(1, 1)).growth(outcomes)
    assert [(row["tokens"], row["picoseconds_per_pair"]["layoutc"]) for row in growth] == [(2048, 2000), (65536, 62.5)]


def test_report_prints_the_table_of_the_docs():
    tables = Report(OPTIONS, Ceilings(1e12, 1e12)).tables([outcome("window", [0.5, 1.5])])
    row = "| `window` | 2 x 16 x 16384 x 128 | 0.50 / 1.50 | 1.00 / 3.00 | 6.00x | **2.00x** | 161% |"
    assert row in tables.replace("\N{MULTIPLICATION SIGN}", "x")


def test_chart_shows_wins_losses_and_failures(tmp_path, capsys):
    outcomes = [outcome("causal", [4, 4]), outcome("window", [1, 1]), outcome("phi3", [1, 1], ["wrong"])]
    run = command.describe(OPTIONS) | Report(OPTIONS, Ceilings(1, 1)).as_json(outcomes)
    here, elsewhere, picture = tmp_path / "here.json", tmp_path / "elsewhere.json", tmp_path / "speed.png"
    command.write_json(here, run)
    command.write_json(elsewhere, run | {"device": "another card"})

    figure = chart.draw(*chart.read([here]))
    (axes,) = figure.axes
    assert [bar.get_x() + bar.get_width() for (bar,) in axes.containers] == [0.5, 2]
    assert axes.get_xlim()[0] < 0.5
    assert axes.texts[-1].get_text() == " failed"
    assert run["device"] in figure.get_suptitle()
    assert chart.main([str(here), f"--output={picture}"]) == 0
    assert picture.read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit):
        chart.main([str(here), str(elsewhere), f"--output={picture}"])
    assert "another card" in capsys.readouterr().err


@pytest.mark.long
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


@pytest.mark.long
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


def test_cpu_benchmark_prints_speedups_over_sdpa(capsys):
    assert cpu.main(["--tokens=320", "--rounds=1"]) == 0
    rows = [line.rsplit(maxsplit=5) for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in rows] == [cpu.SDPA, "window", f"window + {cpu.GLOBAL_TOKENS} global"]
    assert rows[0][4] == "1.00x" and all(float(row[5]) < 1e-5 for row in rows)
