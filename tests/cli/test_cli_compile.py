"""`layoutc compile` and `layoutc cache`."""

import os

import pytest
import torch

import layoutc as lc
from command_line import facts, fails, succeeds
from layoutc.compiler.cost import Kernels
from layoutc.layout import build, cache

pytestmark = pytest.mark.usefixtures("cache_folder")


def test_attention_finds_what_was_compiled(monkeypatch):
    arguments = ("compile", "gemma3", "--seq-len", "100,200", "--heads", 2, "--layer", "4-5", "--set", "keys=10")
    first = facts(*arguments)
    assert [(entry["seq_len"], entry["layer"]) for entry in first] == [(100, 4), (100, 5), (200, 4), (200, 5)]
    assert first[1]["density"] == 5050 / 10000
    assert [entry["cache_hit"] for entry in first + facts(*arguments)] == [False] * 4 + [True] * 4
    assert succeeds(*arguments).count("hit") == 4

    cache.clear_memory()
    monkeypatch.setattr(build, "build_contents", None)
    x = torch.ones(1, 2, 200, 8)
    assert torch.allclose(lc.attention(x, x, x, lc.load("gemma3", keys=10), layer=4), x)


def test_layouts_are_compiled_for_the_kernels_that_are_named(monkeypatch):
    succeeds("compile", "strided", "--seq-len", 256, "--heads", 4, "--kv-heads", 2, "--family", "hopper")
    cache.clear_memory()
    monkeypatch.setattr(build, "build_contents", None)
    assert build.compile_for(Kernels("hopper", 2), lc.load("strided"), 256, 4).heads == 4
    assert "multiple of kv_heads" in fails("compile", "strided", "--seq-len", 256, "--heads", 4, "--kv-heads", 3)


def test_files_hold_the_layouts(tmp_path):
    succeeds("compile", "strided", "--seq-len", "100,300", "--kv-len", 400, "-o", tmp_path / "{x}-{seq_len}.layout")
    for length in (100, 300):
        assert lc.Layout.load(tmp_path / f"{{x}}-{length}.layout") == lc.compile(lc.load("strided"), length, kv_len=400)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("local --seq-len 64,128 -o a.layout", "put {seq_len} in its name"),
        ("gemma3 --seq-len 64,128 --layer 0,1 -o {layer}.layout", "put {seq_len} and {layer}"),
        ("local --seq-len 64 -o {layer}.layout", "same in every layer"),
        ("local --seq-len 64 -o model.yaml", "named like a spec"),
        ("local --seq-len 64 -o absent/a.layout", "no folder absent"),
        ("local --seq-len 64 -o .", "is a folder"),
        ("gemma3 --seq-len 64", "pass --layer"),
        ("gemma3 --seq-len 64 --layer 5-2", "a range such as"),
        ("natten --seq-len 64", "holds 4096 tokens"),
    ],
)
def test_refusals_write_nothing(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in fails("compile", *arguments.split())
    assert list(tmp_path.iterdir()) == []


def test_a_cache_that_keeps_nothing_is_a_failure(monkeypatch):
    monkeypatch.setenv("LAYOUTC_MAX_CACHE_BYTES", "0")
    assert "did not keep 1 of 1" in fails("compile", "local", "--seq-len", 64)


def test_list_and_size_report_what_is_there(cache_folder):
    assert (facts("cache", "list"), facts("cache", "size")["bytes"]) == ([], 0)
    assert "is empty" in succeeds("cache", "list")
    succeeds("compile", "local", "--seq-len", 70, "--heads", 3)
    (cache_folder / "layouts" / ("0" * 64 + ".layout")).write_text("damaged")
    cache.store_source("x = 1\n")
    listed = {entry["kind"]: entry for entry in facts("cache", "list")}
    assert sorted(listed) == ["layout", "source", "unreadable"]
    expected = {"seq_len": 70, "heads": 3, "pattern_digest": lc.load("local").digest}
    assert listed["layout"].items() >= expected.items()
    assert lc.load("local").digest[:8] in succeeds("cache", "list")
    on_disk = sum(path.stat().st_size for path in cache_folder.glob("*/*"))
    assert facts("cache", "size").items() >= {"files": 3, "bytes": on_disk, "folder": str(cache_folder)}.items()


def test_clear_removes_only_its_own_files(cache_folder):
    succeeds("compile", "local", "--seq-len", "64,128")
    cache.store_source("x = 1\n")
    name = "a" * 64
    strangers = ["notes.txt", f"{name}.layout", "layouts/mine.layout", f"layouts/{name}.py", f"sources/{'z' * 64}.py"]
    abandoned, being_written = f"layouts/.{name}.layout.0f.tmp", f"layouts/.{name}.layout.1f.tmp"
    for file in (*strangers, abandoned, being_written):
        (cache_folder / file).write_text("mine")
    os.utime(cache_folder / abandoned, (0, 0))
    (cache_folder / f"layouts/{name}.layout").mkdir()
    assert facts("cache", "clear")["files"] == 4
    left = [path.relative_to(cache_folder).as_posix() for path in cache_folder.rglob("*") if path.is_file()]
    assert sorted(left) == sorted([*strangers, being_written])
    assert "Removed 0 files" in succeeds("cache", "clear")
