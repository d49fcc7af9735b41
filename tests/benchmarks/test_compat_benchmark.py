"""The benchmark of the drop-in module runs, and notices wrong results."""

from benchmarks import compat
from layoutc.compat.deepspeed import SparseSelfAttention

SMALL = ["--batch", "2", "--tokens", "128", "--rounds", "1"]


def test_both_mask_modes_are_timed(capsys):
    assert compat.main(SMALL) == 0
    _, _, rows = capsys.readouterr().out.partition("of bare")
    assert all(f"module, {mode} mask" in rows for mode in ("add", "mul"))


def test_an_ignored_mask_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(SparseSelfAttention, "transpose_mask_for_sparse", lambda *_, **__: None)
    assert compat.main(SMALL) == 1
    report = capsys.readouterr().out
    assert all(f"FAILED module, {mode} mask" in report for mode in ("add", "mul"))
