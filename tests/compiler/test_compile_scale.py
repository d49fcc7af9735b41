"""Compilation at large sizes, its limits, and what it imports."""

import re
import sys
import tracemalloc

import numpy as np
import pytest

import layoutc as lc
from layoutc.layout.build import build_contents
from layoutc.layout.request import Request
from processes import PEAK_BYTES, run_python

MIB = 1 << 20
MILLION = 1 << 20
UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("pattern", "pairs"),
    [
        pytest.param("lc.window(last=1024)", 1024 * MILLION - 1024 * 1023 // 2, id="window"),
        pytest.param(
            "lc.window(before=256, after=256) | lc.global_(first=16)",
            513 * MILLION - 256 * 257 + 2 * sum(MILLION - (token + 257) for token in range(16)),
            id="global",
        ),
        pytest.param("lc.window(before=256, after=256, dilation=4)", 513 * MILLION - 4 * 256 * 257, id="dilated"),
        pytest.param("lc.causal()", MILLION * (MILLION + 1) // 2, id="causal, which only runs can hold"),
    ],
)
def test_a_million_tokens_compile_exactly_in_little_memory(pattern, pairs):
    peak, density = run_python(
        PEAK_BYTES,
        f"""
        import json
        import layoutc as lc
        layout = lc.compile({pattern}, {MILLION}, heads=16)
        layout.tables(128, 64), layout.tables(64, 32, transposed=True)
        print(json.dumps([peak_bytes(), layout.density]))
        """,
    )
    assert density == pairs / MILLION**2
    assert peak < 500 * MIB


def test_blocks_of_a_million_tokens_are_exported_without_a_dense_grid():
    layout = lc.compile(lc.window(last=129), MILLION)
    tracemalloc.start()
    try:
        blocks = layout.to_scipy(16)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert blocks.nnz == 9 * (MILLION // 16) - 36
    assert blocks[[-1]].indices.tolist() == list(range(MILLION // 16 - 9, MILLION // 16))
    assert peak < 300 * MIB


def refusal(*arguments, **keywords):
    """The message with which `lc.compile` refuses, and the most memory that it took on the way."""
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit") as caught:
            lc.compile(*arguments, **keywords)
        return str(caught.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def bytes_needed(message):
    number, unit = re.search(r"need about ([\d.]+) (\w+)", message).groups()
    return float(number) * UNITS[unit]


@pytest.mark.parametrize(
    "sizes",
    [{"seq_len": 2**24 + 1}, {"seq_len": 1, "kv_len": 2**24 + 1}, {"seq_len": 2, "q_offset": 2**24 - 1}],
    ids=["queries", "keys", "offset"],
)
def test_too_many_tokens_are_refused_at_once(sizes):
    message, peak = refusal(lc.causal(), **sizes)
    assert "16,777,217" in message
    assert "16,777,216" in message
    assert peak < MIB


def test_draws_past_the_default_limit_are_refused_before_they_are_drawn():
    message, peak = refusal(lc.random(4096), MILLION)
    assert "4 GiB" in message
    assert "LAYOUTC_MAX_TABLE_BYTES" in message
    assert bytes_needed(message) > 4 << 30
    assert peak < MIB


def test_tables_past_the_limit_are_refused_before_they_are_built(monkeypatch):
    monkeypatch.setenv("LAYOUTC_MAX_TABLE_BYTES", str(256 * MIB))
    message, peak = refusal(lc.random(16, per_head=True), 16384, heads=16)
    assert bytes_needed(message) > 256 * MIB > 4 * peak


@pytest.mark.parametrize(
    ("pattern", "limit"),
    [
        pytest.param(lc.random(2, per_head=True), MIB, id="masks"),
        pytest.param(lc.block(64, lc.random(40, per_head=True)), 10_000, id="runs"),
        pytest.param(lc.stride(61) | lc.stride(67) | lc.stride(71), 10_000, id="several passes"),
    ],
)
def test_a_refusal_names_about_the_size_that_is_needed(pattern, limit, cache_folder, monkeypatch):
    monkeypatch.setenv("LAYOUTC_MAX_TABLE_BYTES", str(limit))
    message, _ = refusal(pattern, 8192, 4)
    monkeypatch.delenv("LAYOUTC_MAX_TABLE_BYTES")
    size = sum(table.nbytes for table in lc.compile(pattern, 8192, 4).tables(64, 64))
    assert size / 2 < bytes_needed(message) < size * 2


def test_quadratic_tables_of_the_longest_sequence_are_refused_without_writing_out_an_order():
    message, peak = refusal(lc.stride(7) | lc.stride(11) | lc.stride(13), 1 << 24)
    assert bytes_needed(message) > 100 << 30
    assert peak < 256 * MIB


@pytest.mark.parametrize(
    "pattern",
    [
        pytest.param(lc.stride(7) | lc.stride(11) | lc.stride(13), id="partial tiles"),
        pytest.param(lc.any(map(lc.stride, (31, 37, 41, 43, 47))) & lc.chunks(10_000), id="rows that differ"),
        pytest.param(lc.block(64, lc.columns(every=8) | lc.window(last=4)) & lc.causal(), id="runs"),
        pytest.param(lc.block(16, lc.random(20)), id="masks"),
    ],
)
def test_tables_that_just_fit_are_built_and_those_a_byte_larger_are_refused(pattern, monkeypatch):
    request = Request.checked(pattern, 70_000, 1, None, None, None)
    contents = build_contents(request)
    size = sum(part.table.nbytes for part in contents.plans[0])
    monkeypatch.setenv("LAYOUTC_MAX_TABLE_BYTES", str(size))
    assert build_contents(request).digest() == contents.digest()
    monkeypatch.setenv("LAYOUTC_MAX_TABLE_BYTES", str(size - 1))
    with pytest.raises(ValueError, match="limit"):
        build_contents(request)


def test_a_limit_that_is_not_a_number_is_named(cache_folder, monkeypatch):
    monkeypatch.setenv("LAYOUTC_MAX_TABLE_BYTES", "4GB")
    with pytest.raises(ValueError, match=r"LAYOUTC_MAX_TABLE_BYTES.*4GB"):
        lc.compile(lc.causal(), 100)


def test_patterns_and_layouts_import_neither_torch_nor_triton(tmp_path):
    imported = run_python(f"""
        import json, pickle, sys
        import numpy as np
        import layoutc as lc
        pattern = lc.loads(lc.dumps(lc.load("strided"))) | lc.block(64, lc.matrix(np.eye(32))) | lc.random(1)
        layout = lc.compile(pattern, 2048, heads=2)
        layout.token_mask(), layout.block_mask(16), layout.to_scipy(16), repr(layout)
        layout.save({str(tmp_path / "saved")!r})
        pickle.loads(pickle.dumps(lc.Layout.load({str(tmp_path / "saved")!r})))
        print(json.dumps([name for name in ("layoutc", "torch", "triton") if name in sys.modules]))
    """)
    assert imported == ["layoutc"]


@pytest.mark.long
def test_a_layout_is_the_same_in_every_process(tmp_path):
    source = """
        import json, os
        import numpy as np
        import layoutc as lc
        np.random.seed(int(os.environ["PYTHONHASHSEED"]))
        group = np.arange(3000) * 7919 % 11
        patterns = [
            lc.load("bigbird"),
            lc.window(last=64) | lc.stride(31) | lc.global_(every=170) | lc.stride(47),
            lc.matrix(group[:, None] == group),
        ]
        print(json.dumps([lc.compile(pattern, 3000, heads=2).digest for pattern in patterns]))
    """
    first, second = (run_python(source, PYTHONHASHSEED=seed, LAYOUTC_CACHE_DIR=tmp_path / str(seed)) for seed in (1, 2))
    assert first == second


def test_compiling_leaves_numpy_s_global_generator_alone(cache_folder):
    np.random.seed(0)
    expected = np.random.random()
    np.random.seed(0)
    lc.compile(lc.random(3) | lc.matrix(np.eye(500)[::-1]), 500)
    assert np.random.random() == expected
