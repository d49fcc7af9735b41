"""The benchmark of the staged ops runs, and notices wrong results."""

import pytest
import torch

import layoutc as lc
from benchmarks import staged

SMALL = ["--batch", "2", "--tokens", "256", "--rounds", "1"]


def test_every_stage_is_timed_at_both_block_sizes(capsys):
    assert staged.main(SMALL) == 0
    report = capsys.readouterr().out
    assert all(f"{stage}, block {block}" in report for stage in ("sdd", "softmax", "dsd") for block in (16, 64))


def test_a_wrong_result_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(lc.Softmax, "__call__", lambda self, x: x.softmax(-1))
    assert staged.main(SMALL) == 1
    assert "FAILED layoutc's softmax, block 16" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Sparse BSR tensor support")
def test_the_peer_is_given_the_same_matrix():
    problem = staged.Problem(2, 256, 16, torch.float32, torch.device("cpu"))
    dense = lc.Softmax(problem.layout, 16).unpack(problem.scores)[:, 0]
    assert torch.equal(problem._bsr(problem.scores).to_dense(), dense)
