"""The benchmark of Flex's functions runs at toy sizes, notices wrong results, and gives Flex the same problems."""

import functools
import warnings
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import layoutc as lc
from benchmark_runs import jobs_in_this_process_on_the_cpu, table_rows  # noqa: F401
from benchmarks.functions import __main__ as command
from benchmarks.functions import duel
from layoutc.bench import flex
from sweeps import sweep

ATTENTION, CPU = lc.attention, torch.device("cpu")
ROWS = {"table": 2, "softcap": 2, "tiles": 4, "masks": 12}


def run(part):
    return command.main(["--toy", "--rounds=1", part])


@pytest.mark.parametrize("part", sweep(list(ROWS), quick=1))
def test_each_part_is_checked_and_timed(part, capsys):
    assert run(part) == 0
    rows = table_rows(capsys)
    assert len(rows) == ROWS[part]
    for _, _, name, ours, peer, ratio, _, error, _ in rows:
        assert float(error) < 1e-5 and (peer == "needs a GPU") == (name == duel.FLEX_BEST)
        if name != duel.FLEX_BEST:
            ours, peer = (sum(map(float, cell.split(" / "))) for cell in (ours, peer))
            assert float(ratio.removesuffix("x")) == pytest.approx(ours / peer, rel=0.1)


@pytest.mark.parametrize("part", sweep(["softcap", "tiles", "masks", "table"], quick=1))
def test_a_wrong_gradient_is_noticed_and_not_timed(part, monkeypatch, capsys):
    monkeypatch.setattr(lc, "attention", lambda q, k, v, **rest: ATTENTION(q, 2 * k - k.detach(), v, **rest))
    assert run(part) == 1
    printed = capsys.readouterr().out
    assert "dk is off by" in printed and "ours, ms wrong" in printed


def test_a_wrong_gradient_of_the_table_is_noticed():
    side, *_ = command.lineups("table", toy=True)["table, window"](CPU)
    *others, gradient = side.build().results()
    assert not side.judge([*others, gradient]).failures
    assert "the table's gradient is off" in side.judge([*others, gradient.roll(1)]).failures[0]


@pytest.mark.long
@pytest.mark.parametrize("part", ["table", "tiles"])
def test_flex_is_given_the_same_problem(part, monkeypatch):
    """Forward and uncompiled, which is all that a CPU does quickly."""

    def uncompiled(setting, mask, score_mod):
        return functools.partial(flex_attention, block_mask=mask, score_mod=score_mod)

    monkeypatch.setattr(flex, "compiled", uncompiled)
    for lineup in command.lineups(part, toy=True).values():
        side = lineup(CPU)[-1]
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            results = replace(side.build(), has_backward=False).results()
        assert side.name == duel.FLEX_BEST and not side.judge(results).failures
