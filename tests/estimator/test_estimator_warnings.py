"""The warnings that the ops raise through `warn_once`."""

import warnings

import pytest
import torch

import layoutc as lc
from benchmarks.cases import SUITE
from layoutc.estimator import once
from layoutc.lru import LruCache
from layoutc.text import readable_bytes

SIZES = {"batch": 4, "heads": 16, "kv_heads": 16, "dims": (64, 64), "dtype": torch.bfloat16}


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(once, "_judged", LruCache(100))
    monkeypatch.setattr(once, "_warned", set())


def said(layout, path="fused", **changes):
    with warnings.catch_warnings(record=True, action="always") as caught:
        once.warn_once(layout, path, **SIZES | {"training": True, "on_gpu": True} | changes)
    return caught


def categories(layout, path="fused", **changes):
    return [warning.category for warning in said(layout, path, **changes)]


@pytest.mark.parametrize("name", [name for name in SUITE if name != "causal"])
def test_the_default_path_is_silent_on_ordinary_patterns(name):
    case = SUITE[name]
    layout = lc.compile(case.pattern(), case.tokens, case.heads)
    for training in (False, True):
        assert not said(layout, batch=case.batch, dims=(case.head_dim,) * 2, training=training)
        assert not said(layout, "torch", training=training, on_gpu=False)


def test_the_staged_path_is_told_that_it_saves_no_memory():
    layout = lc.compile(lc.window(last=256), 8192)
    (warning,) = said(layout, "staged")
    report = lc.estimate(layout, batch=4, heads=16, head_dim=64, dtype=torch.bfloat16)
    assert (warning.category, warning.filename) == (lc.SparseMemoryWarning, __file__)
    assert [str(warning.message)] == list(map(str, report.warnings_for("staged")))
    figures = [readable_bytes(report.peak_bytes[path]) for path in ("staged", "dense_fused")]
    assert all(part in str(warning.message) for part in (*figures, "stores the scores", "Use the default backend"))


def test_plain_causal_attention_is_sent_to_sdpa_unless_five_products_are_quicker():
    layout = lc.compile(lc.causal(), 16384)
    assert not said(layout)
    (warning,) = said(layout, training=False)
    assert warning.category is lc.SparseSpeedWarning
    assert str(warning.message).count(" ms ") == 2 and "is_causal=True" in str(warning.message)


def test_a_pattern_that_sees_later_keys_is_held_to_attention_that_does_too():
    assert categories(lc.compile(lc.causal() | lc.window(before=0, after=1), 8192)) == []


def test_scattered_pairs_are_told_of_their_tables_and_their_tiles():
    by_category = {
        warning.category: str(warning.message)
        for warning in said(lc.compile(lc.random(30), 16384), batch=1, heads=4, kv_heads=4)
    }
    assert "Its tables take" in by_category[lc.SparseMemoryWarning]
    assert "they are scattered over" in by_category[lc.SparseSpeedWarning]


def test_many_passes_are_told_of_their_float32_sums():
    pattern = lc.window(last=64) | (lc.stride(61) & lc.causal()) | (lc.stride(64) & lc.causal())
    (warning,) = said(lc.compile(pattern, 16384))
    assert warning.category is lc.SparseMemoryWarning and "several passes" in str(warning.message)


def test_a_layout_and_path_are_warned_of_once_whatever_came_before():
    layout = lc.compile(lc.causal(), 2048)
    assert categories(layout, batch=1, heads=1, kv_heads=1) == []
    assert categories(layout) == [lc.SparseSpeedWarning]
    assert categories(layout) == categories(layout, batch=8) == categories(layout, training=False) == []
    assert categories(layout, "staged") == [lc.SparseMemoryWarning, lc.SparseSpeedWarning]
    assert categories(lc.compile(lc.causal(), 4096)) == [lc.SparseSpeedWarning]


@pytest.mark.parametrize("tokens", [1, 64, 400])
def test_small_calls_are_silent_on_every_path(tokens):
    layout = lc.compile(lc.full(), tokens)
    for path, on_gpu in (("fused", True), ("staged", True), ("staged", False), ("torch", False)):
        assert not said(layout, path, batch=2, heads=4, kv_heads=4, on_gpu=on_gpu)


def test_plain_pytorch_is_given_a_ratio_and_no_gpu_time():
    (warning,) = said(lc.compile(lc.full(), 2048), "torch", dtype=torch.float64, on_gpu=False)
    assert "1.4 times as long" in str(warning.message) and "H100" not in str(warning.message)


def test_a_repeated_call_counts_nothing(monkeypatch):
    layout = lc.compile(lc.window(last=256), 8192)
    said(layout)
    monkeypatch.setattr(once, "Census", None)
    assert not said(layout)
    with pytest.raises(TypeError):
        said(layout, batch=5)


def test_the_warning_skips_the_frames_of_layoutc_and_torch():
    inner = {"__name__": "layoutc.backends.dispatch", "warn_once": once.warn_once}
    exec("def forward(*arguments, **sizes): warn_once(*arguments, **sizes)", inner)
    module = torch.nn.Module()
    module.forward = inner["forward"]
    with pytest.warns(lc.SparseSpeedWarning) as caught:
        module(lc.compile(lc.causal(), 8192), "fused", **SIZES, training=False, on_gpu=True)
    assert [warning.filename for warning in caught] == [__file__]
