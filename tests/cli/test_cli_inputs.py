"""`--input NAME=FILE.npy`."""

from pathlib import Path

import numpy as np
import pytest

import layoutc as lc
from command_line import facts, fails, succeeds

FLAGS = np.isin(np.arange(128), [3, 70])[None]
PATTERN = lc.window(last=4) | lc.global_(input="g")
CALL = ("spec.yaml", "--seq-len", 128)


@pytest.fixture(autouse=True)
def a_folder_with_a_spec_and_its_input(tmp_path, monkeypatch, cache_folder):
    monkeypatch.chdir(tmp_path)
    lc.save(PATTERN, "spec.yaml")
    np.save("g.npy", FLAGS)


def test_each_command_has_the_sample_s_mask():
    call, layout = (*CALL, "--input", "g=g.npy"), lc.compile(PATTERN, 128, inputs={"g": FLAGS})
    assert facts("explain", *call)["masks"][0]["density"] == facts("estimate", *call)["density"] == layout.density
    succeeds("compile", *call, "-o", "sample.layout")
    assert lc.Layout.load("sample.layout") == layout
    drawn = succeeds("show", *call)
    lc.save(lc.window(last=4) | lc.global_(at=[3, 70]), "spec.yaml")
    assert drawn == succeeds("show", *CALL)


@pytest.mark.parametrize(
    ("pattern", "shape", "words"),
    [
        (lc.global_(input="x"), (1, 12), "x[i] or x[j]"),
        (lc.block(2, ~lc.columns(input="x")), (1, 6), "not (x[j // 2])"),
        (lc.groups(input="x") & lc.causal(), (1, 12), "j <= i and x[j] >= 0 and x[i] == x[j]"),
        (lc.matrix(input="x"), (1, 1, 8, 12), "x[(i - 4), j]"),
        (lc.selected(input="x", queries=2, keys=3), (1, 1, 4, 2), "j // 3 in x[(i - 4) // 2]"),
    ],
)
def test_explain_names_the_inputs(pattern, shape, words):
    lc.save(pattern, "spec.yaml")
    np.save("x.npy", np.ones(shape, int if " in " in words or "==" in words else bool))
    explained = facts("explain", "spec.yaml", "--seq-len", 8, "--kv-len", 12, "--input", "x=x.npy")
    assert explained["masks"][0]["predicate"] == words


def test_heads_follow_the_input_and_layers_need_only_their_own():
    lc.save(lc.layers(lc.causal(), lc.groups(input="ids")), "spec.yaml")
    np.save("ids.npy", np.arange(128) % np.array([[[2], [4]]]))

    def labels(*options):
        return [mask["label"] for mask in facts("explain", *CALL, *options)["masks"]]

    given = ("--input", "ids=ids.npy")
    assert labels(*given) == ["layer 0", "layer 1, head 0", "layer 1, head 1"]
    assert labels(*given, "--layer", 1, "--heads", 4, "--kv-heads", 2) == ["layer 1, heads 0-1", "layer 1, heads 2-3"]
    assert labels("--layer", 0) == ["layer 0"]
    assert "pass --input ids=FILE.npy" in fails("compile", *CALL, "--layer", "0-1")


def test_other_byte_orders_and_a_path_from_home_are_read(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    lc.save(lc.groups(input="ids"), "spec.yaml")
    np.save("a=b.npy", (np.arange(128)[None] % 4).astype(">i4"))
    assert facts("estimate", *CALL, "--input", "ids=~/a=b.npy")["density"] == 1 / 4


@pytest.mark.parametrize("command", ["show", "explain", "estimate", "compile"])
def test_a_missing_input_names_the_flag(command):
    assert "the pattern has the input 'g', so pass --input g=FILE.npy" in fails(command, *CALL)


@pytest.mark.parametrize("command", ["bench", "emit"])
def test_other_commands_refuse_inputs(command):
    if command == "emit":
        pytest.importorskip("triton")
    assert f"{command} takes no pattern with inputs, but this one has 'g'" in fails(command, *CALL)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["g.npy"], "expected NAME=FILE.npy, got 'g.npy'"),
        (["g=g.npy", "g=g.npy"], "'g' is given twice"),
        (["G=g.npy"], "inputs['G'] is not used by the pattern, whose inputs are: 'g'"),
        (["g=gone.npy"], "--input g: there is no file 'gone.npy'"),
        (["g=."], "--input g: there is no file '.'"),
        *(([f"g={name}"], f"--input g: cannot read '{name}'") for name in ("cut.npy", "objects.npy", "g.npz")),
        (["g=floats.npy"], "inputs['g'] must be bool, got float64"),
        (["g=flat.npy"], "inputs['g'] must be [batch, keys] = [1, 128], got [128]"),
    ],
)
def test_mistakes_are_named(given, words):
    Path("cut.npy").write_bytes(Path("g.npy").read_bytes()[:-1])
    np.save("objects.npy", FLAGS.astype(object))
    np.savez("g.npz", FLAGS)
    np.save("floats.npy", FLAGS * 1.0)
    np.save("flat.npy", FLAGS[0])
    assert words in fails("explain", *CALL, *(f"--input={each}" for each in given))
