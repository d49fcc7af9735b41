"""The example's model learns as well under its pattern as without."""

import runpy
import sys

import pytest

from processes import ROOT

pytest.importorskip("diffusers.models")


@pytest.mark.long
def test_both_models_learn(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--steps", "30"])
    runpy.run_path(str(ROOT / "examples" / "video_model.py"), run_name="__main__")
    (_, pairs, before, sparse), (*_, dense) = (line.split() for line in capsys.readouterr().out.splitlines()[1:])
    assert pairs == "28%"
    assert float(sparse) < min(float(before) / 4, 1.2 * float(dense))
