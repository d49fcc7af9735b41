"""The demo runs, and its check can fail."""

import runpy

import pytest

import layoutc as lc
import reference
from processes import ROOT

DEMO = str(ROOT / "examples" / "demo.py")


@pytest.mark.long
def test_the_demo_prints_density_errors_and_speed_up(capsys):
    runpy.run_path(DEMO, run_name="__main__")
    labels = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert labels == ["density", *["error"] * 4, "speed-up"]


def test_the_demo_fails_on_a_window_that_is_one_key_short():
    demo = runpy.run_path(DEMO)
    q, k, v = reference.random_inputs(1, 1, 300, demo["HEAD_DIM"])
    tensors = [q, k, v, reference.random_like(q)]
    pattern = lc.load("streaming", keys=demo["KEYS"] - 1, sinks=demo["SINKS"])
    with pytest.raises(SystemExit, match="FAILED"):
        demo["check"](demo["forward_and_backward"](lambda *x: lc.attention(*x, pattern), *tensors), tensors)
