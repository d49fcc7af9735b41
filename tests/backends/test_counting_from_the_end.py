"""A negative `at` on the layouts of a capacity."""

import math

import numpy as np
import pytest
import torch

import layoutc as lc
import oracle
from layoutc.layout.capacity import layout_for
from layoutc.layout.regions import tail_of
from random_specs import to_pattern
from sweeps import sweep
from targets import HOPPER_CUDA, HOPPER_INTERPRETED, TARGETS, TRITON_CUDA, TRITON_INTERPRETED, only_on
from test_attention_sequences import all_options, check_packed, check_started, indices

pytestmark = pytest.mark.usefixtures("poisoned_memory")

NEAR = {"window": {"before": 5, "after": 5}}
SPECS = {
    "both ends": {"any": [NEAR, {"global": {"at": [0, -1]}}]},
    "causal": {"all": ["causal", {"any": [NEAR, {"global": {"at": [-70]}}, {"stride": {"every": 16}}]}]},
    "blocks": {"block": 48, "any": [{"chunks": {"size": 1}}, {"global": {"at": [-1, -2]}}]},
    "taken away": {"all": [{"not": {"columns": {"at": [-2]}}}, {"any": [NEAR, {"columns": {"every": 4}}]}]},
    "heads": {"heads": [{"any": [NEAR, {"rows": {"at": [-1]}}]}, {"any": [NEAR, {"columns": {"at": [-1, -2]}}]}]},
}
EACH_SPEC = pytest.mark.parametrize("spec", sweep(list(SPECS.values()), 1), ids=SPECS)
FUSED = only_on(TRITON_INTERPRETED, HOPPER_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)
EVERYWHERE = only_on(*TARGETS, HOPPER_INTERPRETED)


def inputs(target, batch, queries, keys=None):
    return target.inputs(batch, 2, queries, 64, keys=keys, kv_heads=1, dtype=torch.float16)


def scale_of(target):
    return 1 if target.device == "cpu" else 9


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize("length", [1, 2, 48, 71, 97, 200])
def test_the_regions_hold_each_pair_once_and_write_each_token(spec, length):
    pattern = to_pattern(spec)
    regions = tail_of(pattern).regions(pattern, lambda each: layout_for(each, length, 2))
    for owns_keys, listed in enumerate((regions.by_queries, regions.by_keys)):
        counts, written = np.zeros((2, length, length), int), np.zeros(length, bool)
        for layout, block, *segments in listed:
            blocks = -(-length // block)
            queries, keys = (slice(*(min(max(blocks + edge, 0) * block, length) for edge in each)) for each in segments)
            counts[:, queries, keys] += layout.token_mask()[:, queries, keys]
            written[keys if owns_keys else queries] = True
        assert np.array_equal(counts, np.broadcast_to(oracle.allowed(spec, length, length, heads=2), counts.shape))
        assert written.all()


def test_regions_with_the_same_pairs_or_none_share_or_skip_their_launches():
    def count(pattern):
        regions = tail_of(pattern).regions(pattern, lambda each: layout_for(each, 128, 1))
        return len(regions.by_queries), len(regions.by_keys)

    near, last = to_pattern(NEAR), lc.global_(at=[-1, -2, -3])
    assert count(near | last) == (3, 3)
    assert count(near | lc.columns(at=[-1])) == (2, 2)
    assert count((near | last) & lc.causal()) == (2, 3)


@FUSED
@EACH_SPEC
def test_a_plain_call(target, spec):
    target.check(*inputs(target, 1, 150 * scale_of(target)), spec, return_lse=True)


@FUSED
@EACH_SPEC
@pytest.mark.parametrize("queries", sweep([40, 1], 1))
def test_the_last_chunk(target, spec, queries):
    target.check(*inputs(target, 1, queries, keys=150 * scale_of(target)), spec)


@pytest.mark.long
@EVERYWHERE
@EACH_SPEC
def test_packed_documents(target, spec):
    boundaries = [0, 1, 1, *(scale_of(target) * cut for cut in (135, 160))]
    check_packed(target, spec, boundaries, *inputs(target, 1, boundaries[-1] + 5))


@EVERYWHERE
@pytest.mark.parametrize("spec", sweep(list(SPECS.values()), 0), ids=SPECS)
def test_left_padded_rows(target, spec):
    tokens = 150 * scale_of(target)
    check_started(target, spec, [10, tokens - 20], *inputs(target, 2, tokens))


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize("dtype", sweep([torch.float32, torch.bfloat16], 1))
def test_every_option(target, dtype):
    q, k, v = target.inputs(1, 1, 60, 16, dtype=dtype)
    check_packed(target, SPECS["both ends"], [0, 20, 55], q, k, v, **all_options(q, k))


@EVERYWHERE
@pytest.mark.parametrize("queries", [1, 20])
def test_a_cache_of_one_size_that_is_partly_filled(target, queries):
    q, k, v = inputs(target, 1, queries, keys=100)
    k[:, :, 60 + queries :] = v[:, :, 60 + queries :] = math.nan
    check_started(target, SPECS["causal"], None, q, k, v, q_offset=indices(60, q))


@pytest.mark.parametrize(("spec", "offset"), [(SPECS["both ends"], 3), ({"not": {"columns": {"at": [-1]}}}, None)])
def test_left_padding_is_refused_where_the_last_key_may_be_unwritten(spec, offset):
    q, k = torch.zeros(1, 1, 10, 8), torch.zeros(1, 1, 20, 8)
    with pytest.raises(ValueError, match="with `starts`, a negative `at` needs the last query"):
        lc.attention(q, k, k, to_pattern(spec), starts=indices([2], q), q_offset=offset)


@only_on(TRITON_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)
def test_new_lengths_write_no_new_layouts(target, cache_folder):
    """The later ones are replays."""
    for tokens in (36, 35, 34, 33):
        target.check(*target.inputs(1, 1, tokens, 16, dtype=torch.float16), SPECS["both ends"])
    assert len(list(cache_folder.rglob("*.layout"))) == 2
