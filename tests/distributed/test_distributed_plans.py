"""What the ranks work out before they talk: narrowed patterns, compacted layouts, and the count of bytes and work."""

from dataclasses import replace

import numpy as np
import pytest

import layoutc as lc
import oracle
import reference
from command_line import facts, fails, succeeds
from layoutc.distributed.compaction import compact
from layoutc.estimator.census import Census
from layoutc.estimator.ranks import Split
from layoutc.estimator.workload import Workload
from layoutc.layout.request import Request
from layoutc.layout.validate import validate
from layoutc.text import percent, readable_bytes
from processes import ROOT, run_python
from random_specs import random_case, to_pattern
from sweeps import sweep


@pytest.mark.parametrize("seed", sweep(range(40)))
def test_narrowing_keeps_each_heads_own_pairs(seed, tmp_path):
    case = random_case(seed, tmp_path, longest=100)
    pattern, queries, heads, *rest = case.arguments()
    start = heads // 2
    for stop in {start + 1, heads}:
        lc.save(lc.narrow_heads(pattern, start, stop), tmp_path / "narrowed.yaml")
        narrowed = lc.load(tmp_path / "narrowed.yaml")
        assert narrowed == lc.narrow_heads(pattern, start, stop)
        assert np.array_equal(lc.compile(narrowed, queries, stop - start, *rest).token_mask(), case.mask()[start:stop])


@pytest.mark.parametrize("seed", [0, 7, (1 << 64) - 1])
def test_narrowing_twice_and_as_text(seed):
    drawn = {"random": {"per_row": 2, "seed": seed, "per_head": True}}
    spec = {"heads": [drawn, {"not": drawn}, {"block": 2, "global": {"every": 7, "shift_per_head": -2}}]}
    narrowed = lc.loads(lc.dumps(lc.narrow_heads(lc.narrow_heads(to_pattern(spec), 2, 11), 2, 9)))
    assert np.array_equal(lc.compile(narrowed, 40, 7).token_mask(), oracle.allowed(spec, 40, heads=11)[4:])


def test_narrowing_leaves_alone_what_ignores_the_head():
    assert lc.narrow_heads(lc.load("longformer"), 4, 8) == lc.load("longformer")


def test_narrowing_refuses_by_name(tmp_path):
    np.save(tmp_path / "mask.npy", np.arange(48).reshape(3, 4, 4) % 5 == 0)
    matrix = lc.matrix(file=tmp_path / "mask.npy")
    with pytest.raises(lc.SpecError, match=r"matrix.*only in memory"):
        lc.dumps(lc.narrow_heads(matrix, 1, 3))
    for arguments, words in [
        ((matrix, 2, 4), "it has 3 heads, but stop is 4"),
        ((matrix, -1, 2), "start: must be at least 0"),
        ((matrix, 2, 2), "stop: must be at least 3"),
        (("local", 0, 1), "expected a pattern"),
    ]:
        with pytest.raises(lc.SpecError, match=words):
            lc.narrow_heads(*arguments)


def shard_of(request, kv_heads, rank, ranks):
    workload = Workload.checked(request, 1, request.heads, kv_heads, 8, None, "float32", True)
    return Split(workload, Census(request, request.heads), ranks).shard(rank)


def check_compaction(shard, mask):
    """`mask` is [heads, the shard's queries, all keys]."""
    layout = compact(shard)
    validate(layout.contents)
    for head, compacted in enumerate(layout.token_mask()):
        positions = shard.named_keys[head // shard.group].positions
        assert np.array_equal(compacted[:, : len(positions)], mask[head][:, positions])
        assert compacted.sum() == mask[head].sum()
    return layout


@pytest.mark.parametrize("seed", sweep(range(30)))
def test_a_compacted_layout_has_exactly_its_shards_pairs(seed, tmp_path):
    case = random_case(seed, tmp_path)
    pattern, queries, heads, keys, q_offset, layer = case.arguments()
    ranks = max(count for count in range(1, 6) if queries % count == keys % count == 0)
    request = Request.checked(pattern, queries, heads, keys, q_offset, layer)
    for rank, mask in enumerate(np.split(case.mask(), ranks, axis=1)):
        check_compaction(shard_of(request, 2 if heads == 4 else heads, rank, ranks), mask)


@pytest.mark.long
@pytest.mark.parametrize("name", ["strided", "fixed_per_head", "dilated", "axial", "natten", "bigbird", "longformer"])
def test_compaction_of_reordered_passes(name):
    request = Request.checked(lc.load(name), 4096, 2, None, None, None)
    mask = lc.compile(request.pattern, 4096, 2).token_mask()[:, 2048:3072]
    for kv_heads in (1, 2):
        check_compaction(shard_of(request, kv_heads, 2, 4), mask)


@pytest.mark.parametrize(
    ("spec", "has_formula"),
    [("causal", True), ({"not": "causal"}, False), ({"columns": {"every": 128, "offset": 70, "width": 58}}, False)],
)
def test_the_kernels_use_a_formula_only_where_keys_keep_their_positions(target, spec, has_formula):
    request = Request.checked(to_pattern(spec), 210, 1, None, None, None)
    shard, mask = shard_of(request, 1, 1, 3), oracle.allowed(spec, 210)[:, 70:140]
    layout = check_compaction(shard, mask)
    assert (layout.formula is not None) == has_formula
    q, k, v = target.inputs(1, 1, 70, 16, keys=layout.kv_len)
    reference.check_attention(q, k, v, layout, mask[..., shard.named_keys[0].positions], backend=target.backend)


def test_a_shard_is_not_warned_of_for_filling_the_keys_that_it_fetched(recwarn):
    request = Request.checked(lc.chunks(1024), 4096, 16, None, None, None)
    layout = compact(shard_of(request, 16, 1, 4))
    q, k, v = reference.random_inputs(1, 16, 1024, 64)
    assert layout.density == 1
    lc.attention(q, k, v, layout)
    assert not [warning for warning in recwarn if warning.category is lc.SparseSpeedWarning]


def test_a_window_exchanges_a_halo():
    halo = 2 * 16 * 1024 * 64 * 2
    ranks = lc.estimate(lc.window(last=1024), 65536, heads=16, training=False, ranks=4).ranks
    assert ranks.exchange == "keys"
    assert (ranks.sent_bytes["keys"], ranks.received_bytes["keys"]) == ((halo,) * 3 + (0,), (0,) + (halo,) * 3)
    assert ranks.all_gather_bytes == 2 * 16 * 49152 * 64 * 2
    assert max(ranks.received_bytes["keys"]) <= 0.05 * ranks.all_gather_bytes


def test_the_docs_table_is_the_count():
    page = (ROOT / "docs/distributed.md").read_text()
    for label, pattern in (
        ("`local`, keys=1024", lc.load("local", keys=1024)),
        ("`longformer`", lc.load("longformer")),
    ):
        for count in (4, 8, 64):
            ranks = lc.estimate(pattern, 65536, heads=32, kv_heads=8, head_dim=128, ranks=count).ranks
            most, balance = max(ranks.received_bytes[ranks.exchange]), ranks.balance[ranks.exchange]
            figures = f"{readable_bytes(most)} | {percent(most / ranks.all_gather_bytes)} | {percent(balance)}"
            assert f"| {label} | {count} | {ranks.exchange} | {figures} |" in page


def test_scattered_columns_are_fetched_alone_and_by_the_heads_that_see_them():
    pattern = lc.columns(every=64, shift_per_head=1)
    ranks = lc.estimate(pattern, 16384, heads=4, training=False, ranks=4).ranks
    assert ranks.received_bytes["keys"] == (ranks.all_gather_bytes // 64,) * 4


def test_heads_are_exchanged_where_keys_would_load_the_ranks_unevenly():
    ranks = lc.estimate(lc.causal(), 65536, heads=8, kv_heads=1, ranks=4).ranks
    assert max(ranks.received_bytes["keys"]) < max(ranks.received_bytes["heads"])
    assert ranks.balance == {"keys": pytest.approx(4 / 7, abs=1e-3), "heads": 1}
    assert ranks.exchange == "heads"
    # A single head cannot be shared out.
    assert lc.estimate(lc.causal(), 65536, ranks=4).ranks.exchange == "keys"


def test_the_rest_of_the_report_stays_and_a_layout_counts_as_its_pattern():
    pattern = lc.load("longformer")
    report = lc.estimate(pattern, 2048, heads=4, ranks=2)
    assert replace(report, ranks=None) == lc.estimate(pattern, 2048, heads=4)
    assert lc.estimate(lc.compile(pattern, 2048), heads=4, ranks=2).ranks == report.ranks
    assert f"On 2 ranks, {report.ranks.exchange} are exchanged" in str(report)


@pytest.mark.parametrize(("ranks", "words"), [(3, "multiple of ranks.*256 and 3"), (0, "at least 1"), (2.0, "an int")])
def test_wrong_ranks_are_refused(ranks, words):
    with pytest.raises((TypeError, ValueError), match=words):
        lc.estimate(lc.causal(), 256, ranks=ranks)


def test_the_command():
    command = "estimate", "streaming", "--seq-len", "8k", "--heads", 2, "--ranks"
    ranks = lc.estimate(lc.load("streaming"), 8192, heads=2, ranks=8).ranks
    assert facts(*command, 8)["ranks"] == ranks.to_dict()
    assert f"1-6 288 KiB 288 KiB {ranks.tiles['keys'][2]}" in " ".join(succeeds(*command, 8).split())
    assert "multiple of ranks" in fails(*command, 3)


def test_counting_needs_no_torch():
    source = """
        import json, sys
        import layoutc as lc

        lc.estimate(lc.narrow_heads(lc.load("bigbird"), 2, 4), 1024, heads=2, ranks=4)
        print(json.dumps("torch" in sys.modules))
    """
    assert run_python(source) is False
