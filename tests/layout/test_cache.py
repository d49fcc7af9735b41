"""The caches in memory and on disk: what they are keyed by, and their bounds."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import layoutc as lc
from layoutc import limits
from layoutc.compiler.cost import Kernels
from layoutc.layout import build, cache, file
from layoutc.lru import LruCache

pytestmark = [pytest.mark.usefixtures("cache_folder"), pytest.mark.filterwarnings("error")]


@pytest.fixture
def builds(monkeypatch):
    """The requests that reached the compiler."""
    requests, build_contents = [], build.build_contents
    monkeypatch.setattr(build, "build_contents", lambda request: requests.append(request) or build_contents(request))
    return requests


def entries(folder):
    return sorted(folder.glob("layouts/*.layout"))


def test_equal_requests_give_the_same_object(builds):
    first = lc.compile(lc.load("streaming"), 300)
    pattern = lc.causal() & (lc.columns(first=4) | lc.window(last=256))
    assert lc.compile(pattern, np.int64(300), heads=1, kv_len=300, q_offset=0, layer=3) is first
    assert len(builds) == 1


def test_a_disk_hit_compiles_nothing(builds):
    pattern = lc.load("strided", stride=24) | lc.matrix(np.eye(2000)[::-1])
    first = lc.compile(pattern, 2000, heads=2)
    cache.clear_memory()
    second = lc.compile(pattern, 2000, heads=2)
    assert len(builds) == 1
    assert second is not first
    assert second == first
    np.testing.assert_array_equal(second.token_mask(), first.token_mask())


def test_all_that_shapes_a_layout_is_in_its_key(builds, cache_folder):
    def pattern(seed=0, diagonal=0, block=2):
        by_layer = lc.layers(lc.random(2, seed=seed, per_head=True), lc.stride(3))
        return lc.block(block, by_layer) | lc.block(50, lc.matrix(np.eye(2, k=diagonal)))

    base = {"pattern": pattern(), "seq_len": 90, "heads": 2, "kv_len": 100, "q_offset": 0, "layer": 0}
    changes = [{}, {"seq_len": 91}, {"heads": 3}, {"kv_len": 99}, {"q_offset": 1}, {"layer": 1}]
    changes += [{"pattern": pattern(**change)} for change in ({"seed": 1}, {"diagonal": 1}, {"block": 3})]
    masks = {lc.compile(**base | change).token_mask().tobytes() for change in changes}
    assert len(masks) == len(builds) == len(entries(cache_folder)) == len(changes)


def test_each_kind_of_kernels_has_its_own_entry_and_identity(builds, cache_folder):
    pattern = lc.layers(lc.causal(), lc.stride(3))
    kinds = [Kernels(), Kernels("hopper"), Kernels("portable", 2), Kernels("hopper", 2)]
    for _ in ("built", "read from disk"):
        layouts = [build.compile_for(kernels, pattern, 100, heads=2, layer=1) for kernels in kinds]
        assert [layout.contents.request.kernels for layout in layouts] == kinds
        assert len(set(layouts)) == len(builds) == len(entries(cache_folder)) == len(kinds)
        assert lc.compile(pattern, 100, 2, layer=1) is lc.compile(pattern, 100, 2, layer=1, kv_heads=2) is layouts[0]
        assert lc.compile(pattern, 100, 2, layer=1, kv_heads=1) is layouts[2]
        cache.clear_memory()


@pytest.mark.parametrize(
    ("kv_heads", "error", "message"),
    [(4, ValueError, "multiple of kv_heads, got 6 and 4"), (0, ValueError, "at least 1"), (2.0, TypeError, "an int")],
)
def test_kv_heads_are_checked(kv_heads, error, message):
    with pytest.raises(error, match=message):
        lc.compile(lc.causal(), 100, heads=6, kv_heads=kv_heads)


def test_a_matrix_file_that_changed_is_another_pattern(tmp_path):
    for data in (np.eye(70, dtype=bool), np.tri(70, dtype=bool)):
        np.save(tmp_path / "mask.npy", data)
        os.utime(tmp_path / "mask.npy", (0, 0))
        np.testing.assert_array_equal(lc.compile(lc.matrix(file=tmp_path / "mask.npy"), 70).token_mask()[0], data)


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(file, "VERSION", 99), (cache, "_planner_version", lambda: "later")],
    ids=["format", "planner"],
)
def test_another_release_keeps_entries_of_its_own(module, name, value, builds, cache_folder, monkeypatch):
    lc.compile(lc.causal(), 100)
    cache.clear_memory()
    monkeypatch.setattr(module, name, value)
    lc.compile(lc.causal(), 100)
    assert len(builds) == len(entries(cache_folder)) == 2


def test_threads_that_race_end_with_one_layout():
    with ThreadPoolExecutor(8) as pool:
        layouts = list(pool.map(lambda _: lc.compile(lc.load("strided"), 3000), range(8)))
    assert len({id(layout) for layout in layouts}) == 1


def test_the_disk_cache_forgets_what_was_used_longest_ago(builds, cache_folder, monkeypatch):
    def compile_afresh(tokens):
        for path in entries(cache_folder):
            os.utime(path, (0, path.stat().st_mtime - 10))
        cache.clear_memory()
        lc.compile(lc.causal(), tokens)

    compile_afresh(101)
    most_bytes = int(3.5 * entries(cache_folder)[0].stat().st_size)
    monkeypatch.setenv("LAYOUTC_MAX_CACHE_BYTES", str(most_bytes))
    for tokens in (102, 103, 101, 104, 101, 103, 104, 102):
        compile_afresh(tokens)
        assert sum(path.stat().st_size for path in entries(cache_folder)) <= most_bytes
    assert [request.seq_len for request in builds] == [101, 102, 103, 104, 102]


def test_the_disk_cache_bounds_its_number_of_files(cache_folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CACHE_ENTRIES", 3)
    for tokens in range(1, 8):
        lc.compile(lc.causal(), tokens)
    assert len(entries(cache_folder)) == 3


def test_a_layout_larger_than_the_disk_cache_evicts_nothing(cache_folder, monkeypatch):
    monkeypatch.setenv("LAYOUTC_MAX_CACHE_BYTES", "20000")
    lc.compile(lc.causal(), 100)
    before = entries(cache_folder)
    assert lc.compile(lc.random(2), 2000).nbytes > 20000
    assert entries(cache_folder) == before != []


def test_a_bound_of_zero_writes_nothing(cache_folder, monkeypatch):
    monkeypatch.setenv("LAYOUTC_MAX_CACHE_BYTES", "0")
    lc.compile(lc.causal(), 100)
    lc.compile(~lc.full(), 100)
    assert not cache_folder.exists()


def test_eviction_leaves_other_people_s_files(cache_folder, monkeypatch):
    strangers = [
        cache_folder / name for name in ("notes.txt", "layouts/mine.layout", "sources/mine.py", "layouts/a.tmp")
    ]
    for path in strangers:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(10_000))
        os.utime(path, (0, 0))
    monkeypatch.setenv("LAYOUTC_MAX_CACHE_BYTES", "5000")
    for tokens in range(100, 105):
        lc.compile(lc.causal(), tokens)
    assert all(path.exists() for path in strangers)


def test_generated_sources_are_kept_beside_the_layouts_and_mended(cache_folder):
    path = cache.store_source("first = 1\n")
    assert path.is_relative_to(cache_folder)
    assert cache.store_source("second = 2\n") != path
    path.write_text("edited")
    assert cache.store_source("first = 1\n").read_text() == "first = 1\n"


def test_memory_holds_a_bounded_number_of_layouts(monkeypatch):
    monkeypatch.setenv("LAYOUTC_MAX_CACHE_BYTES", "0")
    count = limits.MAX_LAYOUTS_IN_MEMORY + 5
    layouts = [weakref.ref(lc.compile(lc.causal(), tokens + 1)) for tokens in range(count)]
    gc.collect()
    assert [layout() is None for layout in layouts] == [True] * 5 + [False] * (count - 5)


def test_memory_counts_the_tables_derived_after_a_layout_was_added(monkeypatch):
    size = lc.compile(lc.random(2), 1000).nbytes
    monkeypatch.setattr(cache, "_memory", LruCache(100, 2.5 * size))
    first = lc.compile(lc.random(2, seed=1), 1000)
    lc.compile(lc.random(2, seed=2), 1000)
    assert lc.compile(first.pattern, 1000) is first
    first.tables(64, 64, transposed=True)
    lc.compile(lc.causal(), 10)
    assert len(cache._memory) == 2
    assert cache._memory.nbytes <= 2.5 * size


def test_memory_counts_the_matrices_that_its_layouts_keep_alive(monkeypatch):
    monkeypatch.setattr(cache, "_memory", LruCache(100, 4 << 20))
    held = []
    for diagonal in range(8):
        pattern = lc.matrix(np.tri(1000, k=diagonal, dtype=bool))  # Half a million entries of five bytes.
        held.append(weakref.ref(lc.compile(pattern, 1000)))
    gc.collect()
    assert sum(layout() is not None for layout in held) <= 2


def test_an_evicted_layout_is_freed_without_the_cycle_collector(cache_folder):
    gc.disable()
    try:
        alive = weakref.ref(lc.compile(lc.window(last=7), 100))
        assert alive() is not None
        cache.clear_memory()
        assert alive() is None
    finally:
        gc.enable()


def test_layers_with_one_mask_share_tables_and_keep_their_own_numbers(cache_folder, tmp_path):
    pattern = lc.layers(lc.stride(3), lc.causal())
    first, later = (lc.compile(pattern, 200, layer=layer) for layer in (0, 30))
    assert (later.pattern, later.layer) == (pattern, 30) and later != first
    assert later.contents.plans is first.contents.plans is lc.compile(lc.stride(3), 200).contents.plans
    assert later is lc.compile(pattern, 200, layer=30)
    assert len(list(cache_folder.rglob("*.layout"))) == 1
    later.save(tmp_path / "later.layout")
    assert lc.Layout.load(tmp_path / "later.layout") == later
