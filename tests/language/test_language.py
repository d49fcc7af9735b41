"""Patterns as values: their constructors, their equality and the data behind `matrix`."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch
from scipy import sparse

import layoutc as lc
from layoutc import limits

NEAR, SINKS, CHUNK = lc.window(last=4), lc.columns(first=2), lc.chunks(8)
MASK = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 0]], bool)
PER_HEAD = np.stack([MASK, MASK.T, MASK])


def dense(pattern):
    return np.stack([head.toarray() for head in pattern.data.heads])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (NEAR | SINKS | CHUNK, lc.any([CHUNK, lc.any(SINKS, NEAR)])),
        (NEAR - SINKS, lc.all(lc.not_(SINKS), NEAR)),
        (NEAR, lc.window(before=np.int32(3))),
        (lc.block(1, NEAR), lc.any(NEAR)),
        (lc.rows(at=[3, 1, 3]), lc.rows(at=torch.tensor([1, 3]))),
        (lc.causal(), lc.causal(tokens=True)),
    ],
)
def test_equal_spellings(one, other):
    assert one == other
    assert hash(one) == hash(other)


def test_different_patterns_are_unequal():
    patterns = [
        *(combine(NEAR, SINKS) for combine in (lc.any, lc.all, lc.heads, lc.layers)),
        lc.heads(SINKS, NEAR),
        *(select(first=2) for select in (lc.columns, lc.rows, lc.global_)),
        lc.columns(every=2),
        lc.chunks(2),
        lc.stride(2),
        lc.random(2),
        lc.random(2, seed=1),
        lc.random(2, per_head=True),
        lc.random(2, among="past"),
        lc.block(2, ~lc.causal()),
        lc.block(2, ~lc.causal(tokens=True)),
        lc.block(3, ~lc.causal()),
        lc.matrix(MASK),
        lc.matrix(MASK.T),
        lc.matrix(MASK[:, :2]),
        lc.matrix(PER_HEAD),
    ]
    assert len(set(patterns)) == len(patterns)


def test_patterns_are_immutable_and_have_no_truth_value():
    with pytest.raises(AttributeError):
        NEAR.before = 1
    with pytest.raises(TypeError, match="no truth value"):
        _ = NEAR and SINKS
    with pytest.raises(TypeError, match="unsupported operand"):
        _ = NEAR | True


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: lc.window(256), r"window\(last=256\).*window\(before=256, after=256\)"),
        (lambda: lc.window(), "either `last`"),
        (lambda: lc.window(last=2.0), "last: expected a whole number"),
        (lambda: lc.window(before=1, dilation=0), "dilation: must be at least 1"),
        (lambda: lc.chunks(True), "size: expected a whole number"),
        (lambda: lc.stride(10**5000), "every: must be at most"),
        (lambda: lc.columns(first=1, at=[1]), "exactly one"),
        (lambda: lc.rows(at=3), r"Write \[3\]"),
        (lambda: lc.random(1, seed=-1), "seed: must be at least 0"),
        (lambda: lc.random(1, per_head=1), "per_head: expected true or false"),
        (lambda: lc.neighborhood([4, 4], [3]), "size: expected one entry for each of the 2 axes"),
        (lambda: lc.neighborhood([1 << 13, 1 << 12], [3, 3]), "at most 16,777,216 tokens"),
        (lambda: lc.heads(), "at least one"),
        (lambda: lc.any(lc.causal, NEAR), "Call it"),
        (lambda: lc.block(2, MASK), r"lc\.matrix"),
        (lambda: lc.matrix(), "exactly one of data, `file` and `input`"),
        (lambda: lc.matrix([1, 0]), r"got \[2\]"),
        (lambda: lc.matrix([[1], [1, 0]]), "rectangular"),
        (lambda: lc.matrix([["a"]]), "dtype"),
        (lambda: lc.matrix(np.ones((0, 3))), "each side"),
        (lambda: lc.matrix(np.ones((0, 3, 3))), "heads"),
        (lambda: lc.matrix(np.where(MASK, 0, -np.inf)), "additive mask"),
        (lambda: lc.matrix(np.where(MASK, 0, -10_000.0)), "additive mask"),
        (lambda: lc.matrix(nx.Graph()), "no nodes"),
    ],
)
def test_wrong_arguments(build, words):
    with pytest.raises(lc.SpecError, match=words):
        build()


def test_unknown_keywords():
    with pytest.raises(TypeError, match="'frist'"):
        lc.columns(frist=2)


def test_limits_on_depth_and_nodes():
    deep = wide = NEAR
    for _ in range(limits.MAX_PATTERN_DEPTH - 1):
        deep = ~deep
    with pytest.raises(lc.SpecError, match="64 levels"):
        lc.not_(deep)
    for _ in range(15):
        wide = lc.heads(wide, wide)
    with pytest.raises(lc.SpecError, match="100,000"):
        lc.heads(wide, wide)


FORMS = {
    "list": lambda mask: mask.tolist(),
    "weights": lambda mask: mask * -0.5,
    "half": lambda mask: mask.astype(np.float16),
    "big-endian": lambda mask: mask.astype(">i4"),
    "tensor": torch.tensor,
    "bfloat16 tensor with a gradient": lambda mask: torch.tensor(mask, dtype=torch.bfloat16, requires_grad=True),
    "sparse tensor": lambda mask: torch.tensor(mask).to_sparse(),
    "sparse half tensor": lambda mask: torch.tensor(mask).half().to_sparse(),
}


@pytest.mark.parametrize("form", FORMS)
def test_matrices_from_arrays_and_tensors(form):
    assert np.array_equal(dense(lc.matrix(FORMS[form](MASK))), [MASK])
    assert np.array_equal(dense(lc.matrix(FORMS[form](PER_HEAD))), PER_HEAD)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_matrices_from_scipy(form):
    assert lc.matrix(sparse.coo_matrix(MASK).asformat(form)) == lc.matrix(MASK)


def test_stored_zeros_are_not_allowed_pairs():
    stored = sparse.coo_array(([0, 1, -1, 2], ([0, 1, 1, 1], [0, 0, 0, 1])), shape=(2, 2))
    assert np.array_equal(dense(lc.matrix(stored)), [[[0, 0], [0, 1]]])


def test_sparse_tensors_too_large_to_be_dense():
    side = 1 << 20
    tensor = torch.sparse_coo_tensor([[1], [5], [side - 1]], [1.0], (2, side, side), check_invariants=True)
    assert [head.indices.tolist() for head in lc.matrix(tensor).data.heads] == [[], [side - 1]]


def test_matrices_from_graphs():
    assert np.array_equal(dense(lc.matrix(nx.DiGraph([(2, 0), (1, 1)]))), [[[0, 0, 0], [0, 1, 0], [1, 0, 0]]])
    assert np.array_equal(dense(lc.matrix(nx.Graph([("b", "a", {"weight": 0}), ("b", "b")]))), [[[1, 1], [1, 0]]])


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_later_edits_do_not_reach_a_matrix(convert):
    source = convert(MASK)
    pattern = lc.matrix(source)
    source[0, 0] = False
    assert np.array_equal(dense(pattern), [MASK])


def test_equal_heads_are_stored_once():
    first, second, third = lc.matrix(PER_HEAD).data.heads
    assert first is third and first is not second


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"mask": MASK, "other": MASK}, r"expected one array, got 2: \[.mask., .other.\]"),
        ({"format": b"csr", "shape": (1, 2), "indptr": [0, 1], "indices": [2], "data": [1]}, "cannot read"),
        ({"format": b"coo", "shape": (1, 2, 2), "coords": [[1], [0], [0]], "data": [1]}, "outside the 1 heads"),
        ({"format": b"coo", "shape": (999, 1 << 24, 2), "coords": [[1], [0], [0]], "data": [1]}, "table limit"),
    ],
)
def test_wrong_npz_files(arrays, words, tmp_path):
    np.savez(tmp_path / "mask.npz", **arrays)
    with pytest.raises(lc.SpecError, match=words):
        lc.matrix(file=tmp_path / "mask.npz")


def test_files_are_never_unpickled(tmp_path):
    np.save(tmp_path / "mask.npy", MASK.astype(object))
    with pytest.raises(lc.SpecError, match="cannot read"):
        lc.matrix(file=tmp_path / "mask.npy")


def test_a_pickle_keeps_its_digest_and_registers_in_another_process():
    pattern = lc.layers(lc.block(2, NEAR & lc.causal(tokens=True)), lc.matrix(PER_HEAD) | lc.rows(at=[-1]))
    assert copy.deepcopy(pattern) == pattern
    script = (
        "import pickle, sys; from layoutc import registry;"
        "pattern = pickle.load(sys.stdin.buffer); print(registry.lookup(pattern.digest).digest)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(pattern),
        cwd=Path(lc.__file__).parents[1],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
    )
    assert run.stdout.decode().strip() == pattern.digest, run.stderr
