"""Bias, ALiBi, the soft cap and dropout, alone and together."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import layoutc as lc
import reference
from plans import forced_layout
from random_specs import Case, to_pattern
from sweeps import sweep
from targets import HOPPER_CUDA, HOPPER_INTERPRETED, TARGETS, TORCH_CPU, TORCH_CUDA, TRITON_CUDA, USUAL, only_on

TWO_PASSES = {"any": [{"chunks": {"size": 64}}, {"stride": {"every": 61}}]}


def term(like, *shape, dtype=None, learned=True, seed=5):
    return reference.random_like(like.new_empty(shape, dtype=dtype), seed).requires_grad_(learned)


def slopes_for(q, *shape):
    return torch.linspace(0.01, 0.3, math.prod(shape), device=q.device).view(shape)


@pytest.mark.parametrize("axes", sweep(["bhqk", "b11k", "qk", "hqk", "h1k", "bhq1", ""]))
def test_a_bias_of_each_shape_and_its_gradient(target, axes):
    q, k, v = target.inputs(2, 2, target.tokens - 3, 32, keys=target.tokens, kv_heads=1)
    sizes = {"b": 2, "h": 2, "q": q.shape[2], "k": k.shape[2], "1": 1}
    target.check(q, k, v, USUAL, bias=[term(q, *(sizes[axis] for axis in axes))], return_lse=True)


def test_four_terms_of_any_strides_and_dtypes(target):
    tokens = 64 if target.is_interpreted else 192
    q, k, v = target.inputs(2, 2, tokens, 32, dtype=torch.float16)
    bias = [
        term(q, tokens, tokens, dtype=torch.float32).detach().T.requires_grad_(),
        term(q, 2, 1, 1, 2 * tokens, learned=False)[..., ::2],
        term(q, 1, 2, 1, tokens, dtype=torch.float64).detach().expand(2, 2, tokens, tokens).requires_grad_(),
        term(q, 2, tokens, tokens, learned=False, seed=6),
    ]
    target.check(q, k, v, USUAL, bias=bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_minus_infinity_forbids_pairs_and_may_empty_a_row(target, dtype):
    q, k, v = target.inputs(1, 1, 130, 16, dtype=dtype)
    bias = term(q, 130, 130, learned=False)
    bias[:, :64], bias[7], bias[100] = -math.inf, -math.inf, -math.inf
    target.check(q, k, v, "full", bias=[bias.requires_grad_()])


@pytest.mark.long
@pytest.mark.parametrize("mask_value", [-1e4, -1e9, -1e30, torch.finfo(torch.float32).min])
def test_huge_finite_masks_match_padding_and_never_give_nan(target, mask_value):
    q, k, v = target.inputs(2, 1, target.tokens, 16)
    padding = torch.stack([torch.arange(target.tokens) < 66, torch.ones(target.tokens, dtype=torch.bool)]).to(q.device)
    bias = torch.where(padding, mask_value, 0.0)[:, None, None]
    grad_out = reference.random_like(q)
    results = reference.differentiate(lambda *qkv: target.attention(*qkv, lc.full(), bias=bias), q, k, v, grad_out)
    assert all(result.isfinite().all() for result in results.values())
    first_row = {name: result[:1] for name, result in results.items()}
    reference.assert_accurate(first_row, q[:1], k[:1], v[:1], True, grad_out[:1], key_padding_mask=padding[:1])


@pytest.mark.parametrize("tokens", [1, 15, 17, 129])
def test_a_bias_that_grows_with_distance_at_ragged_lengths(target, tokens):
    q, k, v = target.inputs(1, 1, tokens, 16, dtype=torch.float16)
    positions = torch.arange(tokens, device=q.device)
    target.check(q, k, v, "causal", bias=[(positions[:, None] - positions).abs().to(q.dtype)])


def test_a_bias_may_hold_nan_at_padded_keys(target):
    q, k, v = target.inputs(1, 1, target.tokens, 16)
    padding = (torch.arange(target.tokens, device=q.device) % 5 == 0)[None]
    bias = term(q, target.tokens, learned=False).masked_fill(padding[0], math.nan)
    target.check(q, k, v, USUAL, bias=[bias.requires_grad_()], key_padding_mask=padding)


def test_a_term_of_three_axes_follows_inputs_without_heads():
    q, k, v = (x[:, 0] for x in reference.random_inputs(3, 1, 20, 8))
    bias = torch.randn(3, 20, 20)
    expected = (q @ k.mT / 8**0.5 + bias).softmax(-1) @ v
    torch.testing.assert_close(lc.attention(q, k, v, lc.full(), bias=bias), expected)


@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=["per head", "per row and head"])
def test_alibi_counts_distance_both_ways_from_an_offset_query(target, shape):
    q, k, v = target.inputs(2, 2, target.tokens - 20, 32, keys=target.tokens, kv_heads=1)
    target.check(q, k, v, USUAL, alibi_slopes=slopes_for(q, *shape), q_offset=9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("softcap", "scale"), [(1.5, None), (50, -0.3)], ids=["tight", "loose, with a negative scale"])
def test_softcap(target, dtype, softcap, scale):
    target.check(*target.inputs(1, 2, target.tokens, 32, dtype=dtype), USUAL, softcap=softcap, scale=scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_gradients_follow_the_mask_recovered_under_another_pattern_and_backend(target, dtype):
    target.check(*target.inputs(2, 2, 96, 32, kv_heads=1, dtype=dtype), "causal", dropout_p=0.3, return_lse=True)


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 32), (torch.float32, 136)], ids=["half", "sliced float32"])
def test_everything_at_once_in_reordered_passes(target, dtype, dim):
    if target.is_interpreted and dim > 128:
        spec, tokens, layout = USUAL, 40, None
    else:
        spec, tokens = TWO_PASSES, 190 if target.is_interpreted else 700
        layout = forced_layout(Case(spec, tokens), passes=2)
    q, k, v = target.inputs(1, 2, tokens, dim, kv_heads=1, dtype=dtype)
    options = {"dropout_p": 0.2, "softcap": 3.0, "alibi_slopes": slopes_for(q, 2) / 10, "return_lse": True}
    padding = (torch.arange(tokens, device=q.device) % 7 == 3)[None]
    bias = [term(q, 1, 2, tokens, tokens), term(q, tokens)]
    target.check(q, k, v, spec, layout=layout, bias=bias, key_padding_mask=padding, **options)


@only_on(TORCH_CPU, TORCH_CUDA)
@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
def test_dropped_pairs_look_independent(target, dropout_p):
    q, k, _ = target.inputs(2, 2, 512, 1)
    kept = reference.recover_dropout(q, k, dropout_p, seed=0).double()
    noise = (kept - (1 - dropout_p)) / math.sqrt(dropout_p * (1 - dropout_p))
    rectangles = noise[..., 1::2, 1::2] * noise[..., ::2, 1::2] * noise[..., 1::2, ::2] * noise[..., ::2, ::2]
    for products in (noise, noise[0] * noise[1], noise[:, 0] * noise[:, 1], (noise * noise.mT).triu(1), rectangles):
        assert products.mean().abs() < 5 / math.sqrt(products.numel())
    # The singular values of independent noise end at 2 sqrt(n). Related rows or columns would stand out above that.
    assert torch.linalg.matrix_norm(noise, ord=2).max() < 2.1 * math.sqrt(512)


@only_on(TORCH_CPU)
def test_a_seed_keeps_its_dropout_mask(target):
    q, k, _ = target.inputs(1, 1, 4, 1, keys=16)
    rows = ["".join(map(str, row)) for row in reference.recover_dropout(q, k, 0.5, seed=0)[0, 0].int().tolist()]
    assert rows == ["0101110100000101", "1001110101011111", "0100011011100000", "0110011000100100"]


def test_no_dropout_draws_nothing_and_full_dropout_leaves_zeros(target):
    q, k, v = target.inputs(1, 1, 20, 16)
    generator = torch.cuda if q.is_cuda else torch
    before = generator.get_rng_state()
    target.attention(q, k, v, lc.causal(), dropout_p=0.0)
    assert torch.equal(generator.get_rng_state(), before)
    results = reference.differentiate(lambda *qkv: target.attention(*qkv, lc.causal(), dropout_p=1), q, k, v, q)
    assert not any(result.any() for result in results.values())


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("way", ["checkpoint", "reentrant checkpoint", "compiled checkpoint"])
def test_recomputation_draws_the_same_mask(target, way):
    q, k, v = (x.requires_grad_() for x in target.inputs(1, 2, 96, 32, dtype=torch.float32))
    pattern = to_pattern(USUAL)

    def attend(*qkv):
        def inner(*qkv):
            return target.attention(*qkv, pattern, dropout_p=0.5)

        return checkpoint(inner, *qkv, use_reentrant=way == "reentrant checkpoint")

    if way == "compiled checkpoint":
        attend = torch.compile(attend, fullgraph=True, backend="inductor" if q.is_cuda else "aot_eager")
    out, grad_out = attend(q, k, v), reference.random_like(q)
    out.backward(grad_out)
    # The output is linear in v, so these agree only if the backward pass saw the forward's mask.
    torch.testing.assert_close((v.grad * v).sum(2), (grad_out * out).sum(2), rtol=1e-3, atol=1e-4)


@only_on(TRITON_CUDA, HOPPER_CUDA)
def test_heads_draw_different_masks_at_lengths_whose_square_passes_32_bits(target):
    q = torch.zeros(1, 2, 65536, 64, dtype=torch.float16, device="cuda")
    v = torch.eye(64, dtype=q.dtype, device="cuda").repeat(1, 2, 1024, 1).requires_grad_()
    out = target.attention(q, q, v, lc.chunks(64), dropout_p=0.5)
    assert ((out[0, 0] != 0) == (out[0, 1] != 0)).float().mean().item() == pytest.approx(0.5, abs=0.005)
    (dv,) = torch.autograd.grad(out, v, v.detach())
    assert torch.equal(dv.unflatten(2, (-1, 64)).mT, out.unflatten(2, (-1, 64)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bias": torch.ones(8, 8, dtype=torch.bool)}, TypeError, "floating-point, got torch.bool"),
        ({"bias": torch.ones(8, 8, dtype=torch.int64)}, TypeError, "floating-point, got torch.int64"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor, got float"),
        ({"bias": torch.ones(3, 8, 8)}, ValueError, r"\[1, 2, 8, 8\], got \[3, 8, 8\]"),
        ({"bias": torch.ones(1, 1, 1, 8, 8)}, ValueError, r"got \[1, 1, 1, 8, 8\]"),
        ({"bias": [torch.ones(8)] * 5}, ValueError, "5 terms, over the limit of 4"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "must be on cpu"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"\[1, 2\], got \[3\]"),
        ({"alibi_slopes": [0.5, 0.25]}, TypeError, "must be a tensor"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, NotImplementedError, "no gradient"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"softcap": math.inf}, ValueError, "softcap must be finite"),
        ({"dropout_p": 1.5}, ValueError, "between 0 and 1"),
        ({"dropout_p": True}, TypeError, "dropout_p must be a number"),
        ({"dropout_p": 0.1, "backend": "staged"}, NotImplementedError, "'staged' does not take dropout_p"),
        ({"softcap": 1.0, "backend": "staged"}, NotImplementedError, "'staged' does not take softcap"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        lc.attention(*reference.random_inputs(1, 2, 8, 4), lc.causal(), **options)


def test_a_bias_may_hold_nan_at_forbidden_pairs(target):
    q, k, v = target.inputs(1, 1, target.tokens, 16)
    positions = torch.arange(target.tokens, device=q.device)
    target.check(q, k, v, "causal", bias=[-(positions[:, None] - positions).sqrt().requires_grad_()])


@only_on(*TARGETS, HOPPER_INTERPRETED)
def test_rows_with_a_single_key_under_dropout(target):
    """Their scores have no gradient, and dense attention's is exact."""
    spec = {"any": [{"window": {"last": 1}}, {"rows": {"at": [69]}}]}
    results = target.check(*target.inputs(1, 1, 70, 64, dtype=torch.float16), spec, dropout_p=0.3)
    assert results["dq"][:, :, :69].abs().max() < 1e-6
