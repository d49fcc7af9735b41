"""Saving, loading and pickling layouts. A file that is damaged or inconsistent must never reach a kernel."""

import copy
import json
import pickle

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import layoutc as lc
import plans
from layoutc.compiler.table import HOLE
from layoutc.layout.contents import checksum
from processes import run_python
from random_specs import Case, random_case
from sweeps import sweep


@pytest.mark.parametrize("seed", sweep(range(400, 430)))
def test_a_saved_layout_comes_back_whole_without_the_files_that_it_was_made_from(seed, tmp_path):
    case = random_case(seed, tmp_path, longest=200)
    layout, expected = plans.candidate_layouts(case)[-1], case.mask()
    for path in tmp_path.iterdir():
        path.unlink()
    layout.save(tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    for twin in (lc.Layout.load(str(tmp_path / "saved")), pickle.loads(pickle.dumps(layout)), copy.deepcopy(layout)):
        assert (twin, hash(twin), twin.pattern, repr(twin)) == (layout, hash(layout), layout.pattern, repr(layout))
        np.testing.assert_array_equal(twin.token_mask(), expected)


def test_a_layout_for_grouped_heads_comes_back_as_one(tmp_path):
    layout = lc.compile(lc.causal(), 100, heads=4, kv_heads=2)
    layout.save(tmp_path / "saved")
    loaded = lc.Layout.load(tmp_path / "saved")
    assert loaded == layout and loaded.contents.request.kernels == ("portable", 2)


def test_a_loaded_layout_s_matrices_compile_again(tmp_path):
    data = np.random.default_rng(0).random((2, 9, 9)) < 0.3
    data = np.concatenate([data, data[:1], np.zeros_like(data[:1])])
    lc.compile(lc.block(16, lc.matrix(data)), 144, heads=4).save(tmp_path / "saved")
    layout = lc.compile(lc.Layout.load(tmp_path / "saved").pattern, 130, heads=4)
    np.testing.assert_array_equal(layout.block_mask(16), data)


def test_a_loaded_layout_does_not_follow_its_file(tmp_path):
    lc.compile(lc.stride(5), 1000).save(tmp_path / "saved")
    layout = lc.Layout.load(tmp_path / "saved")
    with (tmp_path / "saved").open("r+b") as stream:
        stream.write(bytes((tmp_path / "saved").stat().st_size))
    np.testing.assert_array_equal(layout.token_mask(), Case({"stride": {"every": 5}}, 1000).mask())


@pytest.mark.long
def test_pickles_serve_attention_in_another_process(tmp_path):
    pattern = lc.load("strided", stride=8) | lc.matrix(np.eye(200)[::-1])
    (tmp_path / "pickle").write_bytes(pickle.dumps((pattern, lc.compile(pattern, 200))))
    outputs = run_python(f"""
        import json, pickle, torch
        import layoutc as lc
        x = torch.arange(200.0).view(1, 200, 1)
        with open({str(tmp_path / "pickle")!r}, "rb") as stream:
            print(json.dumps([lc.attention(0 * x, x, x, source).flatten().tolist() for source in pickle.load(stream)]))
    """)
    mask = lc.compile(pattern, 200).token_mask()[0]
    np.testing.assert_allclose(outputs, [mask @ np.arange(200) / mask.sum(1)] * 2, rtol=1e-5)


def test_a_pickle_leaves_derived_tables_behind():
    layout = plans.forced_layout(Case("causal", 3000), passes=1, reordered=False)
    size = len(pickle.dumps(layout))
    layout.tables(16, 16, transposed=True)
    layout.derived("on a device", lambda: np.zeros(1000))
    assert len(pickle.dumps(layout)) == size


def test_no_flipped_bit_and_no_cut_gives_another_layout(tmp_path):
    layout, path = lc.compile(lc.block(64, lc.matrix(np.tri(2))) & lc.causal(), 128), tmp_path / "saved"
    layout.save(path)
    data = path.read_bytes()
    flips = (data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(len(data)))
    for damaged in (*flips, *(data[:at] for at in range(0, len(data), 37)), data + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="saved is not a usable layout"):
            lc.Layout.load(path)


def test_other_files_are_refused_for_what_they_are(tmp_path):
    with pytest.raises(FileNotFoundError):
        lc.Layout.load(tmp_path / "missing")
    safetensors.numpy.save_file({"weight": np.zeros(3)}, tmp_path / "weights")
    (tmp_path / "pickle").write_bytes(pickle.dumps(lc.compile(lc.causal(), 10)))
    for name in ("weights", "pickle"):
        with pytest.raises(ValueError, match=f"{name} is not a usable layout"):
            lc.Layout.load(tmp_path / name)


def test_saving_to_a_missing_folder_names_the_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing.saved"):
        lc.compile(lc.causal(), 10).save(tmp_path / "missing" / "saved")


class Stored:
    """A saved layout taken apart: reordered and ragged, with full and partial tiles, two heads and a matrix."""

    def __init__(self, path):
        self.path = path
        pattern = lc.heads(lc.stride(3), lc.block(500, lc.matrix(np.eye(2))))
        lc.compile(pattern, 1000, heads=2).save(path)
        with safetensors.safe_open(path, "np") as stored:
            self.metadata = stored.metadata()
        self.arrays = safetensors.numpy.load_file(path)
        self.manifest = json.loads(self.metadata["manifest"])
        self.names = self.manifest["plans"][0][0]

    def __getitem__(self, name):
        return self.arrays[self.names.get(name, name)]

    def put(self, name, index, value):
        self[name][index] = value

    def swap(self, name, array):
        self.arrays[self.names[name]] = np.ascontiguousarray(array)

    def load_with_a_valid_checksum(self):
        text = json.dumps(self.manifest)
        metadata = self.metadata | {"manifest": text, "checksum": checksum(text, self.arrays)}
        safetensors.numpy.save_file(self.arrays, self.path, metadata)
        return lc.Layout.load(self.path)


def test_the_file_that_the_edits_start_from_is_sound(tmp_path):
    assert Stored(tmp_path / "saved").load_with_a_valid_checksum().seq_len == 1000


EDITS = {
    "run's row past the end": lambda s: s.put("runs", (-1, 0), 16),
    "run's row negative": lambda s: s.put("runs", (0, 0), -1),
    "run's begin negative": lambda s: s.put("runs", (0, 1), -1),
    "run's end past the end": lambda s: s.put("runs", (-1, 2), 17),
    "run's end at the largest int32": lambda s: s.put("runs", (-1, 2), 2**31 - 1),
    "run of no tiles": lambda s: s.put("runs", (0, 2), 0),
    "run over the ragged edge": lambda s: (
        s.swap("runs", np.int32([[0, 15, 16]])),
        s.swap("partials", s["partials"][:0]),
    ),
    "run repeated": lambda s: s.put("runs", 1, s["runs"][0]),
    "tile's row past the end": lambda s: s.put("partials", (-1, 0), 16),
    "tile's column past the end": lambda s: s.put("partials", (-1, 1), 16),
    "tile's column negative": lambda s: s.put("partials", (0, 1), -1),
    "tile's mask past the end": lambda s: s.put("partials", (0, 2), len(s["masks"])),
    "tile's mask negative": lambda s: s.put("partials", (0, 2), -1),
    "tile repeated": lambda s: s.put("partials", 1, s["partials"][0]),
    "tile both full and partial": lambda s: s.put("partials", (0, 1), 0),
    "mask over keys that are holes": lambda s: s.put("masks", (s["partials"][-1, 2], 0), 2**63),
    "mask over queries that are holes": lambda s: s.put("masks", (s["partials"][-1, 2], 63), 1),
    "token past the end": lambda s: s.put("key_order", 0, 1000),
    "token negative": lambda s: s.put("key_order", 0, -1),
    "token repeated": lambda s: s.put("key_order", 0, s["key_order"][1]),
    "token missing": lambda s: s.put("query_order", 5, HOLE),
    "order of part of a tile": lambda s: s.swap("key_order", s["key_order"][:1000]),
    "order in int64": lambda s: s.swap("key_order", s["key_order"].astype(np.int64)),
    "runs in float32": lambda s: s.swap("runs", s["runs"].astype(np.float32)),
    "runs flattened": lambda s: s.swap("runs", s["runs"].ravel()),
    "masks of half a tile": lambda s: s.swap("masks", s["masks"][:, :32]),
    "array missing": lambda s: s.arrays.pop(s.names["masks"]),
    "matrix entry past the end": lambda s: s.put("matrix.0.indices", 0, 2),
    "matrix row past the end": lambda s: s.put("matrix.0.indptr", 1, 9),
    "fewer queries than the tables hold": lambda s: s.manifest.update(seq_len=999),
    "more keys than the tables hold": lambda s: s.manifest.update(kv_len=1001),
    "length past the limit": lambda s: s.manifest.update(seq_len=2**40),
    "length as text": lambda s: s.manifest.update(seq_len="1000"),
    "offset negative": lambda s: s.manifest.update(q_offset=-1),
    "plan past the end": lambda s: s.manifest.update(head_plans=[0, 2]),
    "plan negative": lambda s: s.manifest.update(head_plans=[0, -1]),
    "head without a plan": lambda s: s.manifest.update(head_plans=[0]),
    "plan without a pass": lambda s: s.manifest["plans"][0].clear(),
    "no plans": lambda s: s.manifest.update(plans=[], head_plans=None),
    "pattern unknown": lambda s: s.manifest.update(pattern={"pattern": "casual"}),
    "version from the future": lambda s: s.metadata.update(version="2"),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_inconsistent_file_is_refused_though_its_checksum_is_valid(edit, tmp_path):
    stored = Stored(tmp_path / "saved")
    edit(stored)
    with pytest.raises(ValueError, match="saved is not a usable layout") as caught:
        stored.load_with_a_valid_checksum()
    assert "checksum" not in str(caught.value).replace(str(tmp_path), "")
