"""What `matrix` makes of masks, graphs and files as people have them."""

import gzip
import re
import warnings

import networkx as nx
import numpy as np
import pytest
import torch
from scipy import io, sparse
from torch.nn.attention.flex_attention import create_block_mask

import layoutc as lc

MASK = np.tri(6, dtype=bool)
PER_HEAD = np.stack([MASK, MASK.T])
DISTANCE = np.subtract.outer(np.arange(6), np.arange(6))
CONTAINERS = [np.asarray, np.ndarray.tolist, torch.tensor, lambda mask: torch.tensor(mask).to_sparse()]
ADDITIVE = {
    "integers": (1 - MASK) * -10_000,
    "-100": np.where(MASK, 0, -100.0),
    "int8": np.where(MASK, 0, -128).astype(np.int8),
    "least int64": np.where(MASK, 0, np.iinfo(np.int64).min),
    "least float16": np.where(MASK, 0, np.finfo(np.float16).min).astype(np.float16),
    "ALiBi": np.where(MASK, 0, -100) - 0.5 * DISTANCE,
    "a bias": np.where(MASK, 0, -100) + np.random.default_rng(0).uniform(1, 16, MASK.shape),
    "an open head": np.stack([np.zeros(MASK.shape, int), (1 - MASK) * -100]),
    "all blocked": np.full(MASK.shape, -100),
}
WEIGHTS = {
    "small and negative": MASK * -7,
    "mixed": MASK * (DISTANCE - 2.5),
    "large integers": MASK * np.where(DISTANCE % 2, -50_000, 20_000),
    "large floats": MASK * np.where(DISTANCE % 2, -1e9, 2e9),
    "int8": (MASK * np.where(DISTANCE % 2, -128, 127)).astype(np.int8),
}


@pytest.mark.parametrize("name", ADDITIVE)
def test_additive_masks_are_refused(name, tmp_path):
    np.save(tmp_path / "mask.npy", ADDITIVE[name])
    for source in [tmp_path / "mask.npy", *(convert(ADDITIVE[name]) for convert in CONTAINERS)]:
        with pytest.raises(lc.SpecError, match="additive mask"):
            lc.matrix(source)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_additive_masks_in_dtypes_that_numpy_lacks(dtype):
    assert lc.matrix(torch.tensor(MASK).to(dtype)) == lc.matrix(MASK)
    with pytest.raises(lc.SpecError, match="additive mask"):
        lc.matrix((torch.tensor(~MASK) * torch.finfo(dtype).min).to(dtype))


@pytest.mark.parametrize("name", WEIGHTS)
def test_signed_weights_allow_their_entries(name):
    for convert in [*CONTAINERS, sparse.csr_array]:
        assert lc.matrix(convert(WEIGHTS[name])) == lc.matrix(MASK)


@pytest.mark.parametrize("convert", CONTAINERS)
def test_leading_axes_of_one(convert):
    assert lc.matrix(convert(MASK[None, None])) == lc.matrix(convert(MASK[None, None, None])) == lc.matrix(MASK)
    assert lc.matrix(convert(PER_HEAD[None])) == lc.matrix(PER_HEAD)
    with pytest.raises(lc.SpecError, match="A batch shares one pattern"):
        lc.matrix(convert(PER_HEAD[:, None]))


SYMMETRIC = b"%%MatrixMarket matrix coordinate pattern symmetric\n% a path\n3 3 2\n2 1\n3 2\n"
FILES = {
    "sparse.mtx": (lambda path: io.mmwrite(path, sparse.coo_array(WEIGHTS["mixed"])), MASK),
    "dense.mtx": (lambda path: io.mmwrite(path, MASK.astype(int)), MASK),
    "symmetric.mtx.gz": (lambda path: path.write_bytes(gzip.compress(SYMMETRIC)), abs(DISTANCE[:3, :3]) == 1),
    "TYPED.MTX": (lambda path: path.write_bytes(SYMMETRIC.rstrip() + b" "), abs(DISTANCE[:3, :3]) == 1),
    "unnamed.npz": (lambda path: np.savez(path, MASK), MASK),
    "named.npz": (lambda path: np.savez_compressed(path, format=PER_HEAD[None]), PER_HEAD),
    "batch.npy": (lambda path: np.save(path, MASK[None, None]), MASK),
}


@pytest.mark.parametrize("name", FILES)
def test_files_are_read_and_round_trip(name, tmp_path):
    write, allowed = FILES[name]
    write(tmp_path / name)
    (tmp_path / "model.yaml").write_text(f"pattern: {{matrix: {{file: {name}}}}}")
    pattern = lc.load(tmp_path / "model.yaml")
    lc.save(pattern, tmp_path / "saved.yaml")
    assert pattern == lc.matrix(allowed) == lc.loads(lc.dumps(pattern)) == lc.load(tmp_path / "saved.yaml")
    with pytest.raises(lc.SpecError, match="a matrix, not a spec"):
        lc.load(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("coordinate real general\n1000000 1000000 9000000000\n", "table limit"),
        ("array real general\n1000000 1000000\n", "table limit"),
        ("coordinate real general\n9000000000 2 0\n", "each side"),
        ("coordinate real general\n2 2 2\n1 1 1\n", "cannot read"),
        ("coordinate real general\n2 2 1\n0 1 1\n", "cannot read"),
        ("coordinate real general\n2 2 1\n1 1 0,5\n", "line 3 holds ','"),
        ("coordinate integer general\n% 0.5\n2 2 1\n1 1 0.5\n", "line 4 holds '.'"),
        ("coordinate real general\n2 2 1\n1 1 1\0\n", "line 3 holds"),
        ("array real symmetric\n2 3\n", "must be square"),
        ("coordinate integer general\n2 2 1\n1 2 -10000\n", "additive mask"),
    ],
)
def test_wrong_matrix_market_files(text, words, tmp_path):
    (tmp_path / "mask.mtx").write_text(f"%%MatrixMarket matrix {text}")
    with pytest.raises(lc.SpecError, match=words):
        lc.matrix(file=tmp_path / "mask.mtx")


def test_a_compressed_file_is_not_expanded_past_what_its_header_announces(tmp_path):
    (tmp_path / "mask.mtx.gz").write_bytes(gzip.compress(SYMMETRIC) + gzip.compress(b" " * (1 << 20)) * 1000)
    with pytest.raises(lc.SpecError, match="more text than 2 entries take"):
        lc.matrix(file=tmp_path / "mask.mtx.gz")


@pytest.mark.parametrize("labels", [("0", "1", "2"), (1, 2, 3), ("8", "9", "10"), (1.0, 2.0, 3.0)])
def test_a_graph_that_is_not_placed_by_number_warns(labels):
    first, second, third = labels
    graph = nx.DiGraph([(third, first), (first, second)])
    with pytest.warns(UserWarning, match="order of appearance") as caught:
        pattern = lc.matrix(graph)
    assert [warning.filename for warning in caught] == [__file__]
    assert pattern == lc.matrix([[0, 1, 0], [0, 0, 1], [0, 0, 0]])
    by_number, as_it_is = re.findall(r"pass (nx.*?\))\.(?: |$)", str(caught[0].message))
    with warnings.catch_warnings(action="error"):
        assert lc.matrix(eval(by_number)) == lc.matrix([[0, 1, 0], [0, 0, 0], [1, 0, 0]])
        assert lc.matrix(eval(as_it_is)) == pattern


def test_a_graph_that_starts_at_1_warns_even_in_order():
    with pytest.warns(UserWarning, match="not the integers 0 to 1"):
        assert lc.matrix(nx.DiGraph([(1, 2)])) == lc.matrix([[0, 1], [0, 0]])


@pytest.mark.parametrize("labels", [("0", "1"), (0.0, 1.0), ("b", "a"), ((1, 0), (0, 0)), (1.5, 0.5)])
def test_other_graphs_do_not_warn(labels):
    with warnings.catch_warnings(action="error"):
        assert lc.matrix(nx.DiGraph([labels])) == lc.matrix([[0, 1], [0, 0]])


@pytest.mark.parametrize("misuse", [lc.matrix, lc.not_, lc.where, lambda mask: lc.compile(mask, 32)])
def test_what_belongs_to_flex_is_pointed_to_its_converter(misuse):
    def causal(b, h, i, j):
        return j <= i

    for value, converter in ((create_block_mask(causal, 1, 1, 32, 32, "cpu"), "from_flex"), (causal, "from_mask_mod")):
        with pytest.raises((TypeError, lc.SpecError), match=f"write lc.{converter}"):
            misuse(value)
