"""Where no number of heads is given, one whole cycle of the pattern's stands for all."""

import numpy as np
import pytest

import layoutc as lc
from command_line import facts, run, succeeds
from layoutc.estimator.heads import HeadCycle

NEAR, FULL = lc.window(last=128), lc.full()
MATRIX = lc.block(128, lc.matrix(np.stack([np.eye(2), np.tri(2), np.ones((2, 2))])))


@pytest.fixture
def mixed(tmp_path):
    lc.save(lc.heads(NEAR, FULL), tmp_path / "mixed.yaml")
    return tmp_path / "mixed.yaml"


@pytest.mark.parametrize(
    ("pattern", "heads"),
    [
        (NEAR, 1),
        (lc.heads(NEAR, FULL), 2),
        (~lc.block(2, lc.heads(NEAR, lc.heads(FULL, NEAR, NEAR))), 6),
        (lc.columns(every=8, shift_per_head=-6) | NEAR, 4),
        (lc.heads(NEAR, FULL) & MATRIX, 3),
        (lc.random(2, per_head=True), 1),
        (lc.layers(lc.heads(NEAR, FULL, FULL), lc.heads(NEAR, FULL)), 2),
    ],
)
def test_estimate_takes_one_cycle(pattern, heads):
    assert lc.estimate(pattern, 256, layer=1) == lc.estimate(pattern, 256, heads=heads, layer=1)


def test_a_cycle_that_is_too_long_is_cut_with_a_warning():
    pattern = lc.columns(every=(1 << 61) - 1, shift_per_head=1)
    with pytest.warns(UserWarning, match="the first 128 heads alone") as caught:
        report = lc.estimate(pattern, 64)
    assert len(report.head_density) == 128 and caught[0].filename == __file__


def test_the_estimate_says_how_many_heads_it_took(mixed):
    command = ("estimate", mixed, "--seq-len", "16k")
    assert facts(*command) == facts(*command, "--heads", 2) and facts(*command)["speedup"]["fused"] < 2.5
    assert "2 heads, one whole cycle" in succeeds(*command)
    assert "cycle" not in succeeds(*command, "--heads", 1) and facts(*command, "--heads", 1)["heads"] == 1


def test_show_and_explain_take_one_cycle_too(mixed):
    for name in ("show", "explain"):
        outcome = run(name, mixed, "--seq-len", 256)
        assert outcome.out == succeeds(name, mixed, "--seq-len", 256, "--heads", 2)
        assert "2 heads, one whole cycle" in outcome.err


def test_compile_says_that_one_head_serves_no_model(mixed):
    assert "head 0 alone" in run("compile", mixed, "--seq-len", 64).err
    assert "head 0 alone" not in run("compile", "local", "--seq-len", 64).err


def test_the_heads_of_a_benchmark_are_whole_cycles():
    patterns = (NEAR, lc.heads(NEAR, FULL), lc.heads(NEAR, FULL, FULL), MATRIX)
    assert [HeadCycle.of(pattern, None).rounded_up(8) for pattern in patterns] == [8, 8, 9, 3]
