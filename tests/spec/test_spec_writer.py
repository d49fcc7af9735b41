"""Whatever is written reads back as an equal pattern."""

import json
import random
import shutil

import numpy as np
import pytest
from scipy import sparse

import layoutc as lc
from layoutc import limits, spec
from layoutc.spec import writer

PER_HEAD = np.stack([np.eye(5), np.zeros((5, 5)), np.tri(5), np.zeros((5, 5))])
LEAVES = [
    lc.full(),
    lc.causal(),
    lc.causal(tokens=True),
    lc.window(last=1),
    lc.window(last=3, dilation=2),
    lc.window(before=2**63 - 1),
    lc.window(after=1),
    lc.chunks(1),
    lc.stride(3),
    lc.columns(first=0),
    lc.columns(at=[]),
    lc.rows(at=[-1, 0, 1000]),
    lc.global_(every=4),
    lc.columns(every=4, offset=1, width=0, shift_per_head=-1),
    lc.random(0),
    lc.random(2, seed=2**64 - 1, per_head=True, among="past"),
    lc.neighborhood([4], [3]),
    lc.neighborhood([8, 8], [3, 1], dilation=[1, 2], edges="clip"),
]


def random_pattern(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(LEAVES)
    parts = [random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    combine = rng.choice([lc.any, lc.all, lc.heads, lc.layers, None])
    pattern = combine(parts) if combine else ~parts[0]
    return lc.block(rng.choice([1, 1, 2, 3]), pattern)


def no_matrix(_):
    raise LookupError


def test_random_patterns_survive_yaml_and_json():
    rng = random.Random(0)
    for pattern in LEAVES + [random_pattern(rng, 4) for _ in range(200)]:
        plain = json.loads(json.dumps(spec.to_plain(pattern, no_matrix)))
        for copy in (spec.loads(spec.dumps(pattern)), spec.from_plain(plain, no_matrix)):
            assert copy == pattern
            # A token-level causal node differs from a plain one only under a block.
            assert lc.block(2, copy) == lc.block(2, pattern)


@pytest.mark.parametrize("wrap", [lc.not_, lc.heads, lambda part: lc.block(2, part)], ids=["not", "heads", "block"])
def test_the_deepest_patterns_survive(wrap, tmp_path):
    pattern = lc.rows(at=[1])
    for _ in range(limits.MAX_PATTERN_DEPTH - 1):
        pattern = wrap(pattern)
    spec.save(pattern, tmp_path / "deep.json")
    assert spec.loads(spec.dumps(pattern)) == spec.load(tmp_path / "deep.json") == pattern


def test_dumps_reads_like_a_written_spec():
    pattern = lc.block(16, lc.window(last=4) | lc.global_(at=[0, -1]) | ~lc.causal()) & lc.causal(tokens=True)
    assert spec.dumps(pattern).splitlines() == [
        "causal: true",
        "pattern:",
        "  block: 16",
        "  any:",
        "    - window: {last: 4}",
        "    - global: {at: [-1, 0]}",
        "    - not: causal",
    ]


def test_dumps_refuses_what_loads_could_not_read(monkeypatch):
    with pytest.raises(lc.SpecError, match=r"lc\.save"):
        spec.dumps(~lc.matrix(np.eye(2)))
    monkeypatch.setattr(limits, "MAX_SPEC_BYTES", 100)
    with pytest.raises(lc.SpecError, match="larger than the limit"):
        spec.dumps(lc.rows(at=range(100)))


def test_a_changed_file_stops_dumps_but_not_save(tmp_path):
    np.save(tmp_path / "mask.npy", np.eye(3))
    pattern = lc.matrix(file=tmp_path / "mask.npy")
    assert spec.loads(spec.dumps(pattern)) == pattern
    np.save(tmp_path / "mask.npy", np.tri(3))
    with pytest.raises(lc.SpecError, match="has changed"):
        spec.dumps(pattern)
    spec.save(pattern, tmp_path / "mask.yaml")
    assert spec.load(tmp_path / "mask.yaml") == lc.matrix(np.eye(3))
    assert np.array_equal(np.load(tmp_path / "mask.npy"), np.tri(3))


@pytest.mark.parametrize("name", ["model.yaml", "model.json", "$mod\N{LATIN SMALL LETTER E WITH GRAVE}le #1.yml"])
def test_a_saved_folder_can_move(name, tmp_path):
    pattern = lc.layers(lc.matrix(PER_HEAD), lc.matrix(np.eye(5)), ~lc.matrix(np.eye(5)), lc.matrix(0 * PER_HEAD))
    (tmp_path / "here").mkdir()
    for _ in range(2):
        spec.save(pattern, tmp_path / "here" / name)
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert spec.load(tmp_path / "there" / name) == pattern
    assert len(list((tmp_path / "there").iterdir())) == 4


def test_save_leaves_other_data_alone(tmp_path):
    pattern = lc.matrix(np.eye(3))
    spec.save(pattern, tmp_path / "model.yaml")
    (taken,) = tmp_path.glob("*.npz")
    taken.write_bytes(b"something else")
    spec.save(pattern, tmp_path / "model.yaml")
    with pytest.raises(ValueError, match="matrix file"):
        spec.save(pattern, taken)
    assert taken.read_bytes() == b"something else"
    assert spec.load(tmp_path / "model.yaml") == pattern


def test_a_failed_save_keeps_the_old_spec(tmp_path, monkeypatch):
    def disk_full(data, stream):
        stream.write(b"half")
        raise OSError("no space left")

    spec.save(lc.causal(), tmp_path / "model.yaml")
    monkeypatch.setattr(writer, "write_npz", disk_full)
    with pytest.raises(OSError, match="no space"):
        spec.save(lc.matrix(np.eye(3)), tmp_path / "model.yaml")
    assert [path.name for path in tmp_path.iterdir()] == ["model.yaml"]
    assert spec.load(tmp_path / "model.yaml") == lc.causal()


def test_per_head_matrices_too_large_to_be_dense(tmp_path):
    side = 1 << 20
    np.savez(tmp_path / "in.npz", format=b"coo", shape=(2, side, side), coords=[[1], [side - 1], [7]], data=[1])
    pattern = lc.matrix(file=tmp_path / "in.npz")
    spec.save(pattern, tmp_path / "model.yaml")
    first, second = spec.load(tmp_path / "model.yaml").data.heads
    assert (first.nnz, second.nnz, second[side - 1, 7]) == (0, 1, True)


def test_scipy_reads_a_saved_matrix(tmp_path):
    spec.save(lc.matrix(np.tri(4)), tmp_path / "model.yaml")
    assert np.array_equal(sparse.load_npz(next(tmp_path.glob("*.npz"))).toarray(), np.tri(4))


def test_plain_documents_name_their_matrices():
    pattern = lc.matrix(PER_HEAD)
    document = spec.to_plain(pattern, lambda data: "010")
    assert document == {"pattern": {"matrix": {"file": "010"}}}
    assert spec.from_plain(document, {"010": pattern.data}.__getitem__) == pattern


def endless():
    node = {}
    node["not"] = node
    return {"pattern": node}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (None, "a mapping"),
        ({"pattern": {"use": "local"}}, "cannot hold `use`"),
        ({"pattern": {"matrix": {"file": "absent"}}}, "no matrix 'absent'"),
        ({"pattern": {"chunks": {"size": float("nan")}}}, "whole number"),
        ({"pattern": {"chunks": {"size": 10**5000}}}, "too large"),
        ({"pattern": {1: "full"}}, "names as keys"),
        ({"pattern": b"full"}, "got bytes"),
        (endless(), "64 levels"),
    ],
)
def test_malformed_plain_documents(document, words):
    with pytest.raises(lc.SpecError, match=words):
        spec.from_plain(document, no_matrix)


def test_heads_that_repeat_are_written_once_and_then_named():
    local, dilated = lc.window(last=8) | lc.columns(first=4), lc.window(last=8, dilation=2)
    pattern = lc.layers(lc.heads(local, local, lc.full()), lc.heads(local, dilated, dilated), lc.heads([local] * 3))
    assert spec.dumps(pattern).splitlines()[2:] == [
        "    - heads: [&last8 {any: [{window: {last: 8}}, {columns: {first: 4}}]}, *last8, full]",
        "    - heads: [*last8, &last8-2 {window: {last: 8, dilation: 2}}, *last8-2]",
        "    - heads: [*last8, *last8, *last8]",
    ]
    assert spec.loads(spec.dumps(pattern)) == pattern
