"""The benchmark of packed, padded and changing lengths runs at toy sizes, and notices wrong results."""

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
from benchmarks.cases import CASES
from benchmarks.harness.sequences import Span, check_sequences
from benchmarks.harness.timing import time_steps
from benchmarks.lengths import __main__ as command
from benchmarks.lengths import calls, contenders, new_lengths, training
from benchmarks.lengths.batches import Padding
from layoutc.bench import flex
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Inputs

CPU = torch.device("cpu")
ATTENTION = lc.attention


@pytest.fixture(autouse=True)
def private_environment(cache_folder):
    with mock.patch.dict(os.environ):
        yield


def run(part, *patterns):
    return command.main([part, "--toy", "--rounds=1", "--steps=1", "--patterns", *patterns])


def long_but(quick, names):
    return [pytest.param(name, marks=() if name == quick else pytest.mark.long) for name in names]


@pytest.mark.long
@pytest.mark.parametrize("pattern", command.PATTERNS)
def test_the_calls_fill_one_row(pattern, capsys):
    assert run("calls", pattern) == 0
    ((name, long, short, mixed, padded, new, steps, _, files, waits),) = table_rows(capsys)
    assert name == pattern and float(short) > 0 and all("x (" in cell for cell in (long, mixed, padded, new))
    assert steps.endswith("of 4") and files.isdigit() and waits == "-"


@pytest.mark.parametrize("pattern", long_but("longformer", command.PATTERNS))
def test_training_agrees_with_the_masked_peer(pattern, capsys):
    assert run("training", pattern) == 0
    rows = table_rows(capsys)
    assert [row[0] for row in rows].count(pattern) == 2
    assert [row[1] for row in rows if row[0] == f"encoder, {pattern}"] == ["layoutc", "dense SDPA", "masked SDPA"]


def ignoring_boundaries(q, k, v, pattern, cu_seqlens=None, max_seqlen=None, starts=None):
    return ATTENTION(q, k, v, pattern, starts=starts)


def refusing_starts(q, k, v, pattern, **options):
    if "starts" in options:
        raise RuntimeError("no left padding")
    return ATTENTION(q, k, v, pattern, **options)


@pytest.mark.parametrize(
    ("attention", "timed", "failure"),
    [
        (ignoring_boundaries, "left padding", "strided, long documents: out is off by"),
        (refusing_starts, "long documents", "strided, left padding: RuntimeError: no left padding"),
    ],
)
def test_a_call_that_fails_costs_only_its_cell(attention, timed, failure, monkeypatch):
    monkeypatch.setattr(lc, "attention", attention)
    columns = calls.COLUMNS_OF_JOB["long sequences"]
    found = calls.prepare(calls.TOY.fit(CASES["strided"]), calls.TOY, columns, CPU, 1, 0)()
    assert found.failures[0].startswith(failure)
    ((row,),) = found.tables.values()
    assert [column for column, cell in row.items() if "x (" in cell] == [timed]


def test_new_lengths_are_contiguous_and_counted_and_checked(monkeypatch, tmp_path):
    lengths = []

    def attention(q, k, v, pattern):
        assert q.is_contiguous()
        lengths.append(q.shape[2])
        (tmp_path / str(q.shape[2])).touch()
        return ATTENTION(q, k, v, pattern) * (2 if q.shape[2] == 400 else 1)

    monkeypatch.setattr(lc, "attention", attention)
    monkeypatch.setenv("LAYOUTC_MAX_CACHE_BYTES", "0")
    monkeypatch.setattr(new_lengths, "_MOST_SECONDS", 600)
    case = calls.TOY.fit(CASES["strided"])
    found = new_lengths.prepare(case, replace(calls.TOY, new_lengths=3), tmp_path, CPU, 0)()
    assert [length for length in lengths if length in (448, 432, 400)] == [432, 400, 400]
    assert found.failures[0].startswith("strided, new lengths: out is off by")
    found = new_lengths.prepare(replace(case, tokens=320), calls.TOY, tmp_path, CPU, 0)()
    assert not found.failures
    assert [row["new cache files"] for rows in found.tables.values() for row in rows] == ["3"]


def test_padding_that_is_not_zero_is_noticed():
    inputs = Inputs.random((1, 1, 32, 8), torch.float32, CPU)
    results = Contender(partial(lc.attention, pattern=lc.causal(), starts=torch.tensor([5])), inputs).results()
    check = partial(check_sequences, inputs, lambda b, h, i, j: j <= i, [Span(0, 5, 32)], results)
    assert check().failures == []
    results[2][0, 0, 4, 0] = torch.nan
    assert check().failures == ["dk is not zero in the padding"]


def test_steps_leave_out_the_warm_up_and_may_end_early():
    times = time_steps({"short": iter([int] * 3), "long": iter([int] * 9)}, 4, CPU)
    assert {name: len(taken) for name, taken in times.items()} == {"short": 2, "long": 4}


def test_the_full_sizes_are_as_described():
    documents = calls.FULL.documents(2048, 16384)
    assert abs(sum(documents) - 65536) < 8192 and all(length % 64 for length in documents)
    packed, padded = (task.draw(24) for task in training.FULL.values())
    assert {sum(lengths) for lengths in packed} == {16384} and len({*map(tuple, packed)}) == 24
    assert len({*map(max, padded)}) == 24
    assert padded == training.FULL["encoder"].draw(24)


@pytest.mark.parametrize(
    ("attention", "failure"),
    [
        (ignoring_boundaries, "GPT, longformer, layoutc: out is off by"),
        (refusing_starts, "encoder, longformer, layoutc: RuntimeError"),
    ],
)
def test_a_contender_that_fails_loses_no_other(attention, failure, monkeypatch, capsys):
    monkeypatch.setattr(lc, "attention", attention)
    assert run("training", "longformer") == 1
    printed = capsys.readouterr().out
    case = failure.partition(", layoutc")[0]
    assert f"FAILED {failure}" in printed
    assert f"| {case} | masked SDPA |" in printed and f"| {case} | layoutc |" not in printed


@pytest.mark.parametrize(
    ("attention", "failure", "timed"),
    [
        (lambda q, k, v, *_, **__: q + k + v, "against masked SDPA: off by", "layoutc"),
        (refusing_starts, "layoutc: RuntimeError", "masked SDPA"),
    ],
)
def test_a_fault_that_comes_only_in_the_timed_steps_is_noticed(attention, failure, timed):
    with mock.patch.object(lc, "attention", side_effect=ATTENTION) as replaced:
        measure = training.prepare(training.TOY["encoder"], CASES["strided"], [], 1, CPU, 0)
        replaced.side_effect = attention
        found = measure()
    assert failure in found.failures[0]
    (row,), _ = found.tables.values()
    assert timed in row and "over masked SDPA" not in row


@pytest.mark.parametrize("model", training.TOY)
def test_dense_sdpa_keeps_to_each_sequence(model):
    task = training.TOY[model]
    placement = task.place(task.draw(1)[0], Padding())
    attend = contenders.Dense(contenders.Problem(CASES["strided"], task.is_packed, CPU)).plan(placement)
    inputs = Inputs.random((placement.rows, 2, placement.tokens, 8), torch.float32, CPU, tokens_first=True)
    results = Contender(attend, inputs).results()
    assert check_sequences(inputs, lambda b, h, i, j: j <= i, placement.spans, results).failures == []


@pytest.mark.long
@pytest.mark.parametrize("model", training.TOY)
def test_flex_trains_alike_and_compiles_once(model, monkeypatch):
    """Traced as on a GPU, but run without Inductor, which has no backward for Flex on the CPU."""
    counter, torch_compile = CompileCounterWithBackend("aot_eager"), torch.compile
    torch._dynamo.reset()
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *qkv: None)
    monkeypatch.setattr(torch, "compile", lambda f, options=None, **rest: torch_compile(f, backend=counter, **rest))
    task = replace(training.TOY[model], shortest=130, median=300)
    task = replace(task, shape=replace(task.shape, tokens=640, heads=8))
    race = training._Race(task, contenders.Problem(replace(CASES["fixed"], heads=8), task.is_packed, CPU), 3)
    assert task.is_packed or len({-max(lengths) // 128 for lengths in race.timed}) > 1
    for name in ("layoutc", *flex.SETTINGS):
        race.enter(name)
    found = race.measure()
    assert found.failures == []
    (row,), _ = found.tables.values()
    assert "over Flex best" in row and row["Flex's setting"].endswith("of 3")
    # A builder for each size of block, and attention for each setting.
    assert counter.frame_count == 2 + 3
