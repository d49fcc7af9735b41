"""The staged backend of `attention` against dense attention, on the kernels and on the PyTorch path."""

import gc
import math

import pytest
import torch

import layoutc as lc
import oracle
from layoutc.backends.call import Arguments
from layoutc.layout.blocks import attention_blocks
from layoutc.ops.staged_attention import staged_attention
from random_specs import to_pattern
from reference import assert_accurate, assert_same_bits, differentiate, random_like
from staged_reference import differentiate as differentiate_operands
from staged_reference import hold_to_rule, random_tensor
from targets import TORCH_CPU, TORCH_CUDA, TRITON_CUDA, USUAL, only_on

pytestmark = pytest.mark.usefixtures("poisoned_memory")
BAND = {"window": {"before": 9, "after": 2}}


def attend(target, q, k, v, pattern, bias=(), **options):
    """With the target's backend for the stages, which `lc.attention` always chooses itself."""
    options |= {f"bias_{nth}": term for nth, term in enumerate(bias)}
    given = Arguments(q, k, v, digest=pattern.digest, backend=target.backend, **options)
    return staged_attention(given)


def check(target, q, k, v, spec, *, layout=None, q_offset=None, **options):
    mask = oracle.allowed(spec, q.shape[2], k.shape[2], heads=q.shape[1], q_offset=q_offset)
    grads, pattern = (random_like(q), random_like(q[..., 0], seed=2)), layout or to_pattern(spec)
    results = differentiate(lambda *qkv: attend(target, *qkv, pattern, q_offset=q_offset, **options), q, k, v, *grads)
    assert [results[name].dtype for name in ("out", "dq", "dk", "dv")] == [q.dtype] * 4
    assert_accurate(results, q, k, v, mask, *grads, **options)
    return results


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_dtype_at_a_ragged_length(target, dtype):
    check(target, *target.inputs(1, 1, target.tokens, 32, dtype=dtype), USUAL)


@pytest.mark.parametrize("dim", [1, 24, 512])
def test_any_head_size(target, dim):
    check(target, *target.inputs(1, 1, 20, dim, dtype=torch.float16), BAND)


def test_grouped_heads_that_each_have_their_own_pattern(target):
    spec = {"heads": [BAND, "causal", {"columns": {"first": 3}}, {"rows": {"first": 2}}]}
    check(target, *target.inputs(1, 4, 21, 16, kv_heads=2, keys=40), spec)


def test_a_one_head_layout_serves_many_heads_of_any_strides(target):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in target.inputs(2, 2, 30, 16, keys=20))
    results = check(
        target, q, k[:, :1], v.mT.contiguous().mT[:, 1:], BAND, layout=lc.compile(to_pattern(BAND), 30, 1, 20)
    )
    assert results["out"].stride() == q.stride()


def test_padded_keys_may_hold_nan_and_leave_rows_empty(target):
    q, k, v = target.inputs(2, 1, 40, 16)
    padding = torch.zeros(2, 40, dtype=torch.bool, device=target.device)
    padding[0, 5:30], padding[1] = True, True
    k, v = (x.masked_fill(padding[:, None, :, None], math.nan) for x in (k, v))
    check(target, q, k, v, BAND, key_padding_mask=padding, scale=-0.3, q_offset=3)


def test_scores_beyond_the_range_of_float16(target):
    q, k, v = target.inputs(1, 1, 16, 16, dtype=torch.float16)
    out, _ = attend(target, 300 * q, 300 * k, v, lc.full())
    assert torch.equal(out, v[:, :, ((300 * q).double() @ (300 * k).double().mT)[0, 0].argmax(1)])


def test_nan_that_comes_back_for_an_empty_row_goes_no_further(target):
    q, k, v = target.inputs(1, 1, 20, 16)
    grad_lse = torch.ones_like(q[..., 0])
    grad_lse[..., 2:] = math.nan
    results = differentiate(lambda *qkv: attend(target, *qkv, lc.rows(first=2)), q, k, v, grad_lse=grad_lse)
    assert_accurate(results, q, k, v, oracle.allowed({"rows": {"first": 2}}, 20, 20), None, grad_lse.nan_to_num())


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0), (1, 5, 5)])
def test_nothing_to_attend_gives_zeros(target, batch, queries, keys):
    leaves = [*target.inputs(batch, 2, queries, 8, keys=keys), random_tensor(target, 1, 1, queries, keys)]
    q, k, v, bias = (leaf.requires_grad_() for leaf in leaves)
    out, lse = attend(target, q, k, v, lc.not_(lc.full()), bias=(bias,))
    assert (lse.shape, out.shape) == (q.shape[:3], q.shape)
    assert (lse == -math.inf).all()
    assert all((x == 0).all() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_several_strided_bias_terms_and_their_gradients(target, dtype):
    q, k, v = target.inputs(2, 2, 21, 16, keys=35, dtype=dtype)
    per_key = random_tensor(target, 2, 1, 1, 35, dtype=torch.float32, seed=3)
    per_key[1, ..., 18:22] = -math.inf
    per_pair = random_tensor(target, 1, 2, 35, 21, dtype=dtype, seed=4).mT
    constant = random_tensor(target, 1, 1, 21, 35, dtype=torch.float64, seed=5).to(dtype).double()
    allowed = torch.tensor(oracle.allowed(BAND, 21, 35), device=target.device)

    def staged(q, k, v, per_key, per_pair):
        return attend(target, q, k, v, to_pattern(BAND), bias=(per_key, constant, per_pair))[0]

    def scores(q, k, per_key, per_pair):
        return q @ k.mT * 0.25 + per_key.to(q.dtype) + constant.to(q.dtype) + per_pair

    def weights(*operands):
        return scores(*operands).masked_fill(~allowed, -math.inf).softmax(-1)

    operands, grad = [q, k, v, per_key, per_pair], random_like(q)
    q, k, v, *terms, upstream = (x.double() for x in (*operands, grad))
    exact = weights(q, k, *terms)
    d_scores = exact * (upstream.abs() @ v.abs().mT)
    _, dq, dk, *d_terms = differentiate_operands(scores, [q.abs(), k.abs(), *terms], d_scores)
    hold_to_rule(
        ["out", "dq", "dk", "dv", "per key", "per pair"],
        differentiate_operands(staged, operands, grad),
        lambda q, k, v, *terms: weights(q, k, *terms) @ v,
        operands,
        grad,
        [exact @ v.abs(), dq, dk, exact.mT @ upstream.abs(), *d_terms],
    )


@only_on(TORCH_CPU, TORCH_CUDA, TRITON_CUDA)
@pytest.mark.filterwarnings("ignore::layoutc.SparseMemoryWarning", "ignore::layoutc.SparseSpeedWarning")
def test_bias_is_never_spelt_out(target):
    """The first term would take 250 GB."""
    tokens = 250_001
    q, k, v = target.inputs(1, 1, tokens, 1, dtype=torch.float32)
    by_sum = random_tensor(target, 2 * tokens, dtype=torch.float32).as_strided((1, 1, tokens, tokens), (0, 0, 1, 1))
    per_key = torch.zeros_like(k.mT).requires_grad_()
    _, lse = attend(target, q, k, v, lc.window(last=1), bias=(by_sum, per_key))
    torch.testing.assert_close(lse, (q * k)[..., 0] + by_sum.diagonal(0, 2, 3))
    assert (torch.autograd.grad(lse.sum(), per_key)[0] == 1).all()


@pytest.mark.parametrize(
    ("pattern", "size"), [(lc.causal(), 64), (lc.window(last=128), 32), (lc.window(last=20), 16)], ids=str
)
def test_blocks_are_as_large_as_wastes_little(pattern, size):
    assert attention_blocks(lc.compile(pattern, 1024), 1).size == size


def test_a_layout_for_other_lengths_is_refused():
    q = torch.zeros(1, 1, 20, 8)
    with pytest.raises(ValueError, match="seq_len=32, but this call has seq_len=20"):
        lc.attention(q, q, q, lc.compile(lc.causal(), 32), backend="staged")


@only_on(TORCH_CPU)
def test_backward_outlives_the_pattern_and_has_no_derivative(target):
    q, k, v = (x.requires_grad_() for x in target.inputs(1, 1, 20, 8))
    out = lc.attention(q, k, v, lc.window(last=13), backend="staged")
    gc.collect()
    (d_q,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        d_q.sum().backward()


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("compiled", [False, True])
def test_it_traces_as_one_graph(target, compiled):
    pattern = lc.compile(lc.window(last=9), 40) if compiled else lc.window(last=9)

    def step(q, k, v):
        return attend(target, q, k, v, pattern, bias=(k[..., 0][:, :1, None],), scale=0.5)

    traced = torch.compile(step, backend="aot_eager", fullgraph=True)
    for batch, tokens in ((2, 40), (3, 40 if compiled else 70)):
        q, k, v = target.inputs(batch, 2, tokens, 16)
        grads = random_like(q), random_like(q[..., 0])
        assert_same_bits(differentiate(traced, q, k, v, *grads), differentiate(step, q, k, v, *grads))
