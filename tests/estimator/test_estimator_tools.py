"""The `estimate` command, the example of the core flow, and the benchmark that checks the estimator."""

import copy
import json
import re
import runpy
from dataclasses import replace
from functools import partial

import pytest
import torch

import command_line
import layoutc as lc
from benchmarks import estimator as benchmark
from layoutc.text import readable_bytes
from processes import ROOT, run_python

run, succeeds, facts, fails = (
    partial(getattr(command_line, name), "estimate") for name in ("run", "succeeds", "facts", "fails")
)


def test_every_option_reaches_the_estimate():
    options = "--seq-len 1k --kv-len 2k --batch 3 --heads 4 --kv-heads 2 --head-dim 32 --dtype float32 --inference"
    expected = lc.estimate(lc.load("streaming", keys=99), 1024, 3, 4, 32, "float32", False, 2, 2048)
    assert facts("streaming", *options.split(), "--set", "keys=99") == expected.to_dict()
    layers = [facts("gemma3", "--seq-len", "8k", "--layer", layer)["density"] for layer in (0, 5)]
    assert layers == [lc.estimate(lc.load("gemma3"), 8192, layer=layer).density for layer in (0, 5)]


def test_the_table_has_every_peak_and_the_verdict():
    report = lc.estimate(lc.load("fixed_per_head"), 4096, heads=4)
    printed = succeeds("fixed_per_head", "--seq-len", "4k", "--heads", 4, "--per-head")
    assert all(readable_bytes(peak) in printed for peak in report.peak_bytes.values())
    assert report.verdict in printed and len(re.findall(r"^\d +[\d.]+% +[\d.]+%", printed, re.MULTILINE)) == 4


def test_strict_makes_a_warning_of_the_chosen_path_a_failure(tmp_path):
    spec = tmp_path / "scattered.yaml"
    spec.write_text("pattern:\n  random: {per_row: 102}\n")
    lenient, strict = (run(spec, "--seq-len", 1024, "--json", *flags) for flags in ([], ["--strict"]))
    assert (lenient.code, strict.code) == (0, 3)
    assert "saves nothing" in strict.err and json.loads(strict.out) == json.loads(lenient.out)
    ordinary = ["longformer", "--seq-len", "16k", "--heads", 16, "--strict"]
    assert (run(*ordinary).code, run(*ordinary).err, run(*ordinary, "--path", "staged").code) == (0, "", 3)


def test_refusals():
    assert "--layer" in fails("gemma3", "--seq-len", 512)
    assert "multiple of kv_heads" in fails("local", "--seq-len", 512, "--heads", 4, "--kv-heads", 3)
    assert "bfloat16" in fails("local", "--seq-len", 512, "--dtype", "int8")


def test_documents_keep_their_repeats_and_have_no_staged_column():
    report = lc.estimate(lc.load("longformer"), documents=[2048, 500, 500, 4096], heads=4)
    options = ["longformer", "--documents", "2k,500, 500", "--documents", 4096, "--heads", 4]
    assert facts(*options) == report.to_dict()
    printed = succeeds(*options)
    assert "4 documents of 500 to 4,096 tokens" in printed and report.verdict in printed and "staged" not in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give --seq-len, or --documents"),
        ("--documents 5,,6", "expected a length"),
        ("--documents 16,384", "ambiguous"),
        ("--documents 5,6 --seq-len 11", "takes no --seq-len"),
        ("--documents 5,6 --kv-len 11", "takes no --kv-len"),
        ("--documents 5,6 --batch 2", "takes no --batch"),
        ("--documents 5,6 --ranks 1", "takes no --ranks"),
        ("--documents 5,6 --path staged", "takes no --path staged"),
    ],
)
def test_refusals_of_documents(options, message):
    refused = run("local", *options.split())
    assert refused.code == 2 and message in refused.err


def test_the_command_imports_no_torch():
    source = """
        import json, sys, command_line
        command_line.succeeds("estimate", "bigbird", "--seq-len", "4k")
        print(json.dumps(sorted({"torch", "triton"} & sys.modules.keys())))
    """
    assert run_python(source) == []


def test_the_example_goes_from_yaml_to_attention(capsys, cache_folder):
    runpy.run_path(str(ROOT / "examples" / "core_flow.py"), run_name="__main__")
    assert re.findall(r"^(\d)\. ", capsys.readouterr().out, re.MULTILINE) == list("12345")
    assert len(list((cache_folder / "layouts").iterdir())) == 1


@pytest.fixture(scope="module")
def figures():
    case = replace(benchmark.CASES["window"], batch=2, heads=2, tokens=256, head_dim=64)
    trial = benchmark.Trial(case, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    trial.warm_up()
    return json.loads(json.dumps(trial.measure()))


@pytest.mark.long
def test_the_benchmark_measures_every_path_in_both_modes(figures):
    assert figures["problems"] == []
    rows = [line for line in benchmark.markdown({"window": figures}).splitlines() if line.startswith("| `window`")]
    assert [(row.count("%"), row.count(" / ")) for row in rows] == [(4, 2)] * 2


@pytest.mark.long
def test_the_benchmark_notices_a_wrong_peak_and_a_wrong_verdict(figures):
    def misses(peak_factor, speedup):
        changed = copy.deepcopy(figures)
        for mode in benchmark.MODES:
            changed[mode]["peak_bytes"] = dict(changed[mode]["predicted"]["peak_bytes"])
            changed[mode]["seconds"] = {"fused": 1 / speedup, "dense_fused": 1}
            changed[mode]["predicted"]["speedup"]["fused"] = 2
        changed["training"]["peak_bytes"]["staged"] *= peak_factor
        return list(benchmark.misses(changed))

    assert misses(1.04, 3) == misses(1, 0.9) == []
    assert misses(1.1, 3) == ["the peak of staged in training is off by -9.1%"]
    assert misses(1, 0.8) == [
        f"fused in {mode} was predicted at 2.00x dense, and ran at 0.80x" for mode in benchmark.MODES
    ]


@pytest.mark.parametrize(
    ("short", "name"), [("bf16", "bfloat16"), ("FP16", "float16"), ("half", "float16"), ("torch.float32", "float32")]
)
def test_short_names_of_dtypes(short, name):
    assert json.loads(succeeds("local", "--seq-len", 64, "--dtype", short, "--json"))["dtype"] == name
