"""v may have a head size of its own, which the output takes."""

import numpy as np
import pytest
import torch

import layoutc as lc
import oracle
import reference
import with_inputs
from random_specs import to_pattern
from sweeps import sweep
from targets import HOPPER_INTERPRETED, QUICK_OR_LONG, TARGETS, TORCH_CPU, TRITON_CUDA, USUAL, only_on

pytestmark = pytest.mark.usefixtures("poisoned_memory")
# Latent attention in training and in decoding; odd sizes; and each of the two in slices beside a narrow other.
DIMS = [(192, 128), (24, 72), (576, 512), (16, 300), (300, 16), (128, 64), (64, 128), (7, 1)]
CAUSAL = {"causal": True, "pattern": {"any": [{"window": {"last": 20}}, {"columns": {"first": 3}}]}}


def inputs(target, dims, heads=1, tokens=None, **sizes):
    return target.inputs(1, heads, tokens or target.tokens, dims[0], value_dim=dims[1], dtype=torch.float16, **sizes)


@only_on(*TARGETS, HOPPER_INTERPRETED)
@pytest.mark.parametrize("dims", sweep(DIMS, 2), ids=str)
def test_a_plain_call(target, dims):
    target.check(*inputs(target, dims), USUAL, return_lse=True)


@only_on(*QUICK_OR_LONG)
@pytest.mark.parametrize("dims", sweep(DIMS[:5]), ids=str)
def test_grouped_heads_with_padding_dropout_and_bias(target, dims):
    q, k, v = inputs(target, dims, heads=2, kv_heads=1)
    padding = (torch.arange(k.shape[2], device=q.device) % 7 == 3)[None]
    bias = [reference.random_like(q[:, :, None, :, 0])]
    target.check(q, k, v, USUAL, key_padding_mask=padding, dropout_p=0.2, bias=bias)


@only_on(*QUICK_OR_LONG)
@pytest.mark.parametrize("dims", sweep(DIMS[:2]), ids=str)
def test_packed_documents_and_their_slack(target, dims):
    q, k, v = inputs(target, dims)
    bounds = [0, 9, target.tokens - 4]
    mask = with_inputs.mask_of_sequences(CAUSAL, {}, q, k, with_inputs.documents(bounds))
    packing = {"cu_seqlens": torch.tensor(bounds, device=q.device), "backend": target.backend}
    reference.check_attention(q, k, v, to_pattern(CAUSAL), mask, **packing)


@pytest.mark.long
@only_on(*QUICK_OR_LONG)
@pytest.mark.parametrize("dims", [(192, 128), (16, 300)], ids=str)
def test_passes_and_split_rows(target, dims):
    spec = {"any": [{"chunks": {"size": 64}}, {"stride": {"every": 16}}, {"global": {"first": 2}}]}
    target.check(*inputs(target, dims, tokens=1100 if target.is_interpreted else 4000), spec)


@pytest.mark.parametrize("keys", sweep([100, 2500]))
def test_decoding_where_v_is_a_view_of_k(target, keys):
    q, k, _ = target.inputs(1, 4, 1, 576, keys=keys, kv_heads=1, dtype=torch.float16)
    out = target.attention(q, k, k[..., :512], lc.causal())
    reference.assert_accurate({"out": out}, q, k, k[..., :512], np.ones((1, keys), bool))


@only_on(*QUICK_OR_LONG)
@pytest.mark.parametrize("keys", [1, 16])
@pytest.mark.parametrize("dims", sweep([(24, 72), (16, 300)]), ids=str)
def test_selections(target, dims, keys):
    torch.use_deterministic_algorithms(False)  # So that dQ adds to single keys.
    q, k, v = inputs(target, dims, heads=2, tokens=20, kv_heads=1)
    listed = {"top": np.random.default_rng(0).integers(20 // keys + (keys > 1), size=(1, 1, 20, 6))}
    with_inputs.check(target, {"selected": {"input": "top", "queries": 1, "keys": keys}}, listed, q, k, v)


@only_on(TORCH_CPU, TRITON_CUDA)
def test_the_staged_backend(target):
    q, k, v = inputs(target, (24, 72), heads=2, kv_heads=1)
    reference.check_attention(q, k, v, to_pattern(USUAL), oracle.allowed(USUAL, 200, 200), backend="staged")


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("backend", ["auto", "staged"])
def test_the_output_keeps_tokens_first_eagerly_and_compiled(target, backend):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs(target, (24, 8), heads=2))

    def attend(q, k, v):
        return lc.attention(q, k, v, pattern, backend=backend).transpose(1, 2).view(1, 200, 16)

    pattern = to_pattern(USUAL)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    gradient = reference.random_like(q.new_empty(1, 200, 16))
    reference.assert_same_bits(*(reference.differentiate(each, q, k, v, gradient) for each in (attend, compiled)))


def test_no_keys_and_no_heads_axis():
    q, k, v = torch.ones(2, 5, 8), torch.ones(2, 0, 8), torch.ones(2, 0, 3)
    assert torch.equal(lc.attention(q, k, v, lc.full()), torch.zeros(2, 5, 3))


def test_a_head_size_that_equals_the_length_by_chance(target, cache_folder):
    for tokens in (40, 48, 56):
        target.check(*inputs(target, (16, tokens), tokens=tokens), CAUSAL)


@pytest.mark.parametrize("value_dim", [0, 577])
def test_its_limits(value_dim):
    with pytest.raises(ValueError, match=rf"1 to 576.*v \[1, 1, 4, {value_dim}\]"):
        lc.attention(torch.ones(1, 1, 4, 8), torch.ones(1, 1, 4, 8), torch.ones(1, 1, 4, value_dim), lc.full())
    with pytest.raises(ValueError, match="value_dim"):
        lc.estimate(lc.full(), 64, value_dim=value_dim)


def test_a_gradient_of_the_normaliser_alone(target):
    q, k, v = inputs(target, (24, 8))
    gradient = reference.random_like(q[..., 0])
    attend = lambda *qkv: target.attention(*qkv, lc.causal(), return_lse=True)  # noqa: E731
    results = reference.differentiate(attend, q, k, v, None, gradient)
    reference.assert_accurate(results, q, k, v, oracle.allowed("causal", q.shape[2], q.shape[2]), None, gradient)
