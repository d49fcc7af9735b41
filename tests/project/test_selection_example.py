"""The example's selector learns to find far facts, where fixed and random selections cannot."""

import runpy
import sys

import pytest

from processes import ROOT


@pytest.mark.long
def test_the_learnt_selection_beats_every_baseline(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example"])
    runpy.run_path(str(ROOT / "examples" / "learnt_selection.py"), run_name="__main__")
    rows = [line.replace("%", "").split() for line in capsys.readouterr().out.splitlines()[2:]]
    figures = {name: [float(cell) for cell in cells] for name, *cells in rows}
    assert min(figures.pop("learnt")) > 80
    assert figures.keys() == {"untrained", "random", "window"}
    assert max(map(max, figures.values())) < 30
