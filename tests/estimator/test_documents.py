"""`lc.estimate(documents=...)` against each document's own mask, and the tables of its size class."""

import json

import numpy as np
import pytest
import torch

import layoutc as lc
from layoutc.estimator import census, sequences
from layoutc.layout.build import compile_for
from layoutc.layout.capacity import capacity_for
from layoutc.layout.passes import slots

DOCUMENTS = [1500, 1, 64, 65, 0, 700, 700, 20, 2048, 1025, 130]
NEAR = lc.window(before=40, after=40)
PATTERNS = {
    "causal": lc.causal(),
    "narrow": lc.window(last=4),
    "both ways, with globals": NEAR | lc.global_(first=3),
    "reordered, with holes": lc.stride(7),
    "two passes": (lc.window(last=64) | lc.stride(16)) & lc.causal(),
    "by head": lc.heads(lc.columns(every=5), lc.chunks(100)),
    "drawn": lc.block(16, lc.random(3, among="past", per_head=True)),
    "empty": lc.causal() - lc.causal(),
}


def tiles_in_corner(layout, head, length):
    """Those whose rows and columns each hold a token of the sequence."""
    count = 0
    for part in layout.contents.plan_of(head):
        rows, columns = (slots(order, layout.kv_len).reshape(-1, 64).min(1) < length for order in part.orders())
        for row, column in (part.table.full_tiles(), part.table.partials.T[:2]):
            count += (rows[row] & columns[column]).sum()
    return count


def pairs_by_head(pattern, documents):
    return sum(lc.compile(pattern, length, heads=2).token_mask().sum((1, 2)) for length in documents if length)


@pytest.mark.long
@pytest.mark.parametrize(("head_dim", "kv_heads"), [(32, 2), (128, 1)])
@pytest.mark.parametrize("name", PATTERNS)
def test_counts_equal_those_of_each_document_on_the_plan_of_its_class(name, head_dim, kv_heads):
    pattern, lengths = PATTERNS[name], np.array(DOCUMENTS)
    report = lc.estimate(pattern, documents=DOCUMENTS, heads=2, kv_heads=kv_heads, head_dim=head_dim)
    layouts = [(compile_for(report._workload.kernels, pattern, capacity_for(n), 2), n) for n in DOCUMENTS if n]
    tiles = np.array([sum(tiles_in_corner(layout, head, length) for layout, length in layouts) for head in range(2)])
    pairs = pairs_by_head(pattern, DOCUMENTS)
    assert report.exact
    assert report.head_density == pytest.approx(pairs / (lengths**2).sum(), abs=1e-12)
    assert report.head_tile_density == pytest.approx(tiles / (np.ceil(lengths / 64) ** 2).sum(), abs=1e-12)
    assert report.density == pytest.approx(np.mean(report.head_density))
    assert report.causal == (not np.triu(lc.compile(pattern, 2048, 2).token_mask(), 1).any())
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == report.to_dict()


@pytest.mark.parametrize("name", ["longformer", "strided", "fixed_per_head"])
def test_equal_documents_that_fill_their_class_take_as_long_as_a_batch_of_them(name):
    sizes = {"heads": 16, "kv_heads": 4, "head_dim": 128}
    packed, batched = (
        lc.estimate(lc.load(name), documents=[8192] * 8, **sizes),
        lc.estimate(lc.load(name), 8192, 8, **sizes),
    )
    assert (packed.density, packed.tile_density) == pytest.approx((batched.density, batched.tile_density))
    assert packed.seconds["dense_fused"] == pytest.approx(batched.seconds["dense_fused"])
    assert packed.peak_bytes["dense_fused"] == batched.peak_bytes["dense_fused"]
    # Listing the work takes a few launches more.
    assert 0 < packed.seconds["fused"] - batched.seconds["fused"] < 30e-6


def test_a_window_saves_nothing_on_documents_shorter_than_itself():
    short, long = (lc.estimate(lc.window(last=1024), documents=[n] * (65536 // n), heads=16) for n in (1000, 16000))
    (warning,) = short.warnings
    assert "in 65 documents saves nothing" in str(warning) and "takes cu_seqlens" in str(warning)
    assert long.speedup["fused"] > 4 and not long.warnings


def test_thousands_of_documents_are_planned_once_for_each_class(monkeypatch):
    planned, planner = [], census.Planner
    monkeypatch.setattr(census, "Planner", lambda extent, *others: planned.append(extent) or planner(extent, *others))
    lengths = np.random.default_rng(0).integers(1, 4000, 5000)
    report = lc.estimate(lc.window(last=100), documents=lengths)
    assert sorted(extent.keys for extent in planned) == [64, 128, 256, 512, 1024, 2048, 4096]
    width = np.minimum(lengths, 100)
    pairs = lengths * width - width * (width - 1) // 2
    assert report.exact and report.density == pytest.approx(pairs.sum() / (lengths**2).sum(), abs=1e-12)


@pytest.mark.parametrize("name", ["longformer", "strided", "fixed"])
def test_a_sample_comes_close_to_the_whole(name, monkeypatch):
    documents = [16000, 9000, 5000, 300]
    whole = lc.estimate(lc.load(name), documents=documents, heads=2)
    monkeypatch.setattr(census.Census.__init__, "__defaults__", (None, 0))
    sampled = lc.estimate(lc.load(name), documents=documents, heads=2)
    assert (whole.exact, sampled.exact) == (True, False)
    for figure in ("density", "tile_density", "peak_bytes"):
        assert getattr(sampled, figure) == pytest.approx(getattr(whole, figure), rel=0.05), figure


def test_a_negative_at_counts_from_each_document_s_end(monkeypatch):
    pattern, documents = lc.causal() & NEAR | lc.rows(at=[-1, -2]), [*DOCUMENTS, *range(300, 500, 20)]
    pairs = pairs_by_head(pattern, documents) / sum(length**2 for length in documents)
    whole = lc.estimate(pattern, documents=documents, heads=2)
    assert whole.exact and whole.head_density == pytest.approx(pairs, abs=1e-12)
    monkeypatch.setattr(sequences, "_MOST_LENGTHS", 3)
    sampled = lc.estimate(pattern, documents=documents, heads=2)
    assert not sampled.exact and sampled.head_density == pytest.approx(pairs, rel=0.01)


def test_lengths_come_in_any_sequence_and_go_with_layers():
    pattern, expected = lc.layers(lc.random(1025), lc.causal()), lc.estimate(lc.causal(), documents=[100, 30])
    for lengths in ((100, 30), np.array([100, 30]), torch.tensor([0, 100, 130]).diff(), iter([100, 30])):
        assert lc.estimate(pattern, documents=lengths, layer=1) == expected


def test_a_report_has_no_staged_figures():
    report = lc.estimate(lc.causal(), documents=[100, 30])
    assert (report.block, report.block_density) == (None, None) and "staged" not in str(report) + str(report.to_dict())
    with pytest.raises(ValueError, match="staged path takes no packed documents"):
        report.warnings_for("staged")


@pytest.mark.parametrize(
    "pattern",
    [
        lc.random(1025),
        lc.neighborhood([8, 8], [3, 3]),
        lc.matrix(np.eye(64)),
        lc.rows(at=[-1]) | lc.random(1025),
        lc.rows(at=[-1]) | lc.block(4, lc.columns(at=[-1])),
    ],
)
def test_patterns_are_refused_as_a_packed_call_refuses_them(pattern):
    x = torch.zeros(1, 1, 64, 8)
    with pytest.raises(ValueError, match="the pattern has") as by_call:
        lc.attention(x, x, x, pattern, cu_seqlens=torch.tensor([0, 24, 64], dtype=torch.int32))
    with pytest.raises(ValueError, match=r"^documents") as by_estimate:
        lc.estimate(pattern, documents=[24, 40])
    assert str(by_estimate.value).partition(" but ")[2] == str(by_call.value).partition(" but ")[2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"documents": []}, ValueError, "at least one token"),
        ({"documents": [0, 0]}, ValueError, "at least one token"),
        ({"documents": [5, -1]}, ValueError, r"documents\[1\] must be at least 0"),
        ({"documents": [5, 2.0]}, TypeError, r"documents\[1\] must be an int"),
        ({"documents": np.ones((2, 2), int)}, TypeError, r"documents\[0\] must be an int"),
        ({"documents": 5}, TypeError, "list of lengths, got int"),
        ({"documents": "5,6"}, TypeError, "list of lengths, got str"),
        ({"documents": {5, 6}}, TypeError, "list of lengths, got set"),
        ({"documents": [1 << 23] * 3}, ValueError, "over the limit"),
        ({"seq_len": 11}, ValueError, "cannot go with seq_len"),
        ({"kv_len": 11}, ValueError, "cannot go with kv_len"),
        ({"ranks": 1}, ValueError, "cannot go with ranks"),
        ({"batch": 2}, ValueError, "batch of 1, got batch=2"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        lc.estimate(lc.causal(), **{"documents": [5, 6]} | arguments)


def test_a_layout_is_refused():
    with pytest.raises(ValueError, match="Pass its pattern instead"):
        lc.estimate(lc.compile(lc.causal(), 11), documents=[5, 6])
