"""Outputs and gradients against dense attention, for each dtype, size and option."""

import pytest
import torch

import layoutc as lc
import oracle
import reference
from random_specs import random_case, to_pattern
from sweeps import sweep
from targets import TORCH_CPU, TORCH_CUDA, TRITON_INTERPRETED, USUAL, only_on


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_dtypes(target, dtype):
    target.check(*target.inputs(2, 2, target.tokens, 64, dtype=dtype), USUAL)


@only_on(TORCH_CPU, TORCH_CUDA)
def test_float64_keeps_its_precision(target):
    q, k, v = target.inputs(2, 2, 200, 16, dtype=torch.float64)
    mask = torch.from_numpy(oracle.allowed(USUAL, 200)).to(target.device)[None]
    upstream = reference.random_like(q), reference.random_like(q[..., 0])
    pattern = to_pattern(USUAL)
    results = reference.differentiate(lambda *x: target.attention(*x, pattern, return_lse=True), q, k, v, *upstream)
    expected = reference.differentiate(lambda *x: reference.dense_attention(*x, mask, 0.25), q, k, v, *upstream)
    torch.testing.assert_close(results, expected, rtol=0, atol=1e-13)


HEAD_SIZES = {
    "one": 1,
    "below a dot's least": 8,
    "padded to 32": 24,
    "unaligned rows": 33,
    "padded to 128": 80,
    "three quarters of 128": 96,
    "128": 128,
    "padded to 256": 192,
    "a ragged second slice": 264,
    "the limit": 512,
}


@pytest.mark.parametrize("dim", sweep(list(HEAD_SIZES.values()), 5), ids=HEAD_SIZES)
def test_head_sizes(target, dim):
    dtype = torch.float16 if target.is_interpreted else None
    target.check(*target.inputs(1, 1 if target.is_interpreted else 4, target.tokens, dim, dtype=dtype), USUAL)


def test_float32_heads_too_large_for_one_slice(target):
    target.check(*target.inputs(1, 1, 65, 160, dtype=torch.float32), USUAL, return_lse=True)


LENGTHS = {
    "one token": (1, 1),
    "below a dot's least": (15, 15),
    "one past 16": (17, 17),
    "one past half a tile": (33, 33),
    "exactly a tile": (64, 64),
    "one past two tiles": (129, 129),
    "one query sees up to the last key": (1, 40),
    "few queries": (9, 150),
    "more queries than keys": (100, 30),
}


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("queries", "keys"), LENGTHS.values(), ids=LENGTHS)
def test_lengths(target, queries, keys):
    target.check(*target.inputs(1, 1 if target.is_interpreted else 4, queries, 64, keys=keys), USUAL)


def test_many_large_queries_on_one_key(target):
    q, k, v = (3 * x for x in target.inputs(1, 2, 40, 64, keys=1, dtype=torch.float16))
    target.check(q, k, v, USUAL)


def without(*specs):
    return {"all": [USUAL, *({"not": spec} for spec in specs)]}


GAPS = {
    "one empty row": without({"rows": {"at": [31]}}),
    "leading keys of a tile": without({"columns": {"first": 32}}),
    "a whole tile of rows": without({"rows": {"first": 64}}),
    "a whole tile of keys": without({"columns": {"first": 64}}),
    "an empty head": {"heads": [{"not": "full"}, USUAL]},
    "nothing at all": {"not": "full"},
}


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("spec", sweep(list(GAPS.values()), 3), ids=GAPS)
def test_rows_and_keys_with_nothing_to_attend_get_exact_zeros(target, spec):
    target.check(*target.inputs(1, 2, target.tokens, 64), spec, return_lse=True)


@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=["no batch", "no queries", "no keys"]
)
def test_empty_inputs(target, batch, queries, keys):
    q, k, v = target.inputs(batch, 2, queries, 16, keys=keys)
    results = reference.differentiate(
        lambda *x: target.attention(*x, lc.causal(), return_lse=True), q, k, v, torch.ones_like(q)
    )
    expected = {
        "out": 0 * q,
        "lse": torch.full_like(q[..., 0], -torch.inf).float(),
        "dq": 0 * q,
        "dk": 0 * k,
        "dv": 0 * v,
    }
    reference.assert_same_bits(results, expected)


@pytest.mark.long
@pytest.mark.parametrize("scale", [0.3, 1, -0.2, 0.0, 1e-42], ids=["given", "an int", "negative", "zero", "subnormal"])
def test_scales(target, scale):
    target.check(*target.inputs(1, 2, target.tokens, 64), USUAL, scale=scale)


def test_scores_far_below_zero_do_not_overflow_on_a_ragged_edge(target):
    """A slot past the end loads zeros, and its score of 0 is then far above the row's normaliser."""
    q, k, v = target.inputs(1, 2, target.tokens, 64)
    q[..., 0], k[..., 0] = 40, -40
    target.check(q, k, v, USUAL)


def test_the_normaliser_and_its_gradient(target):
    results = target.check(*target.inputs(2, 1, target.tokens, 64), USUAL, return_lse=True)
    assert results["lse"].dtype == torch.float32


def test_a_loss_on_the_normaliser_alone(target):
    q, k, v = target.inputs(1, 2, target.tokens, 64)
    pattern, grad_lse = to_pattern(USUAL), q.new_ones(()).expand(q.shape[:3])
    results = reference.differentiate(
        lambda *x: target.attention(*x, pattern, return_lse=True), q, k, v, None, grad_lse
    )
    reference.assert_accurate(results, q, k, v, oracle.allowed(USUAL, target.tokens), None, grad_lse)


@pytest.mark.parametrize("q_offset", [0, 37, 500], ids=["top left", "within a tile", "past the keys"])
def test_query_offsets(target, q_offset):
    q, k, v = target.inputs(1, 1, 40, 64, keys=100)
    results = target.check(q, k, v, USUAL, q_offset=q_offset)
    pattern, tensor = to_pattern(USUAL), torch.tensor([q_offset], dtype=torch.int32, device=target.device)
    # A tensor on a GPU is never read, so the keys must bound it. The tests of sequences cover one that they do not.
    tensor = tensor if q_offset + 40 <= 100 else tensor.cpu()
    assert torch.equal(target.attention(q, k, v, pattern, q_offset=tensor), results["out"])
    assert torch.equal(
        target.attention(q, k, v, lc.compile(pattern, 40, kv_len=100, q_offset=q_offset)), results["out"]
    )


@pytest.mark.parametrize(
    "spec",
    [{"window": {"before": 3, "after": 9, "dilation": 4}}, {"columns": {"every": 4, "offset": 7, "width": 2}}],
    ids=["window", "columns"],
)
def test_remainders_where_the_difference_of_positions_is_negative(target, spec):
    target.check(*target.inputs(1, 2, 48, 64, keys=64), spec, q_offset=3)


def test_a_later_token_changes_no_bit_of_earlier_outputs(target):
    pattern = lc.block(16, lc.causal()) & lc.causal()
    q, k, v = target.inputs(1, 2, 40, 64)
    before = target.attention(q, k, v, pattern)
    for x in (q, k, v):
        x[:, :, 9] += 100
    after = target.attention(q, k, v, pattern)
    assert torch.equal(after[:, :, :9], before[:, :, :9])
    assert not torch.equal(after[:, :, 10], before[:, :, 10])


def test_each_layer_follows_its_own_pattern(target):
    spec = {"layers": [USUAL, without({"stride": {"every": 2}})]}
    for layer in (3, 0):
        target.check(*target.inputs(1, 1, 40, 64), spec, layer=layer)


def check_random_case(target, case):
    inputs = target.inputs(1, case.heads, case.queries, 32, keys=case.keys)
    target.check(*inputs, case.spec, q_offset=case.q_offset, layer=case.layer)


@only_on(TORCH_CPU)
@pytest.mark.parametrize("seed", sweep(range(500, 560)))
def test_randomly_composed_patterns(target, seed, tmp_path):
    check_random_case(target, random_case(seed, tmp_path))


@only_on(TRITON_INTERPRETED, TORCH_CUDA)
@pytest.mark.parametrize("seed", sweep(range(600, 610)))
def test_short_randomly_composed_patterns(target, seed, tmp_path):
    check_random_case(target, random_case(seed, tmp_path, longest=70))
