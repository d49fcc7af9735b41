"""Strides, ranks, padding and PyTorch's modes."""

import pytest
import torch

import layoutc as lc
import oracle
import reference
from memory import peak_tensor_bytes
from random_specs import to_pattern
from sweeps import sweep
from targets import HOPPER_CUDA, HOPPER_INTERPRETED, TARGETS, TRITON_CUDA, USUAL, only_on


def within_nan(x, *, before=(0, 0, 0, 0), step=(1, 1, 1, 1), axes=(0, 1, 2, 3), spare=16):
    """The values of x as a view into a larger buffer of NaN, whose axes lie in memory in the given order."""
    sizes = [start + size * stride for start, size, stride in zip(before, x.shape, step, strict=True)]
    sizes[2] += spare
    buffer = x.new_full([sizes[axis] for axis in axes], torch.nan).permute([axes.index(axis) for axis in range(4)])
    spans = zip(before, x.shape, step, strict=True)
    return buffer[tuple(slice(start, start + size * stride, stride) for start, size, stride in spans)].copy_(x)


def from_one_projection(q, k, v, grad_out):
    packed = torch.stack([x.transpose(1, 2) for x in (q, k, v)], dim=2)
    return *(x.transpose(1, 2) for x in packed.unbind(2)), grad_out.transpose(1, 2).contiguous().transpose(1, 2)


VIEWS = {
    "split from one projection": from_one_projection,
    "each with strides of its own": lambda q, k, v, grad_out: (
        within_nan(q, axes=(2, 0, 1, 3)),
        within_nan(k, before=(0, 0, 16, 0)),
        within_nan(v, step=(1, 2, 2, 1), before=(0, 0, 0, 16)),
        within_nan(grad_out, axes=(1, 2, 0, 3)),
    ),
    "unaligned, with gaps and transposed": lambda q, k, v, grad_out: (
        within_nan(q, before=(0, 0, 0, 1)),
        within_nan(k, axes=(0, 1, 3, 2)),
        within_nan(v, step=(1, 1, 1, 2)),
        grad_out.mT.contiguous().mT,
    ),
    "expanded keys and the gradient of a sum": lambda q, k, v, grad_out: (
        q,
        k[:1, :1].expand_as(k),
        v[:, :1].expand_as(v),
        grad_out.new_ones(()).expand_as(q),
    ),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_inputs_and_gradients(target, view):
    q, k, v = target.inputs(2, 2, 20 if target.is_interpreted else target.tokens, 64)
    q, k, v, grad_out = view(q, k, v, reference.random_like(q))
    originals = [x.clone() for x in (q, k, v, grad_out)]
    target.check(q, k, v, USUAL, grad_out=grad_out)
    assert all(map(torch.equal, (q, k, v, grad_out), originals))


def test_aligned_strides_from_an_unaligned_address(target):
    inputs = target.inputs(1, 1, target.tokens, 64)
    target.check(*(x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x) for x in inputs), USUAL)


@pytest.mark.long
@pytest.mark.parametrize("name", list(VIEWS)[:3])
def test_strided_tensors_take_no_more_memory_than_contiguous_ones(target, name):
    q, k, v = target.inputs(2, 2, 20 if target.is_interpreted else target.tokens, 64)
    contiguous, pattern = (q, k, v, reference.random_like(q)), to_pattern(USUAL)

    def peak(tensors):
        return peak_tensor_bytes(
            lambda: reference.differentiate(lambda *x: target.attention(*x, pattern), *tensors), target.device
        )

    peak(contiguous)  # The first call also uploads the tables.
    assert 0 < peak(VIEWS[name](*contiguous)) < peak(contiguous) + q.nbytes / 2


def test_three_dimensional_inputs_have_one_head(target):
    q, k, v = (x[:, 0] for x in target.inputs(3, 1, 20, 64, keys=50))
    padding = (torch.arange(50) >= torch.tensor([[50], [41], [7]])).to(target.device)
    results = target.check(q, k, v, USUAL, key_padding_mask=padding, return_lse=True)
    assert results["lse"].shape == (3, 20)


PADDING = {
    "on the right": lambda position: position >= len(position) - 9,
    "the whole first tile": lambda position: position < 64,
    "scattered": lambda position: position % 3 == 0,
    "every key": lambda position: position >= 0,
}


@only_on(*TARGETS, HOPPER_INTERPRETED)
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("is_padding", PADDING.values(), ids=PADDING)
@pytest.mark.parametrize("is_exact", sweep([False, True]), ids=["fitted", "exact"])
def test_padded_keys_count_for_nothing_whatever_they_hold(target, is_padding, is_exact):
    # Only 16-bit tiles come by TMA.
    q, k, v = target.inputs(2, 1, target.tokens, 64, dtype=torch.float16)
    layout = lc.compile(to_pattern(USUAL), target.tokens) if is_exact else None
    position = torch.arange(target.tokens, device=target.device)
    padding = torch.stack([position < 0, is_padding(position)], dim=1).T
    k, v = k.masked_fill(padding[:, None, :, None], torch.nan), v.masked_fill(padding[:, None, :, None], torch.inf)
    target.check(q, k, v, USUAL, layout=layout, key_padding_mask=padding)


@only_on(*TARGETS, HOPPER_INTERPRETED)
@pytest.mark.parametrize(("option", "bounds"), [("cu_seqlens", [0, 3, 70]), ("starts", [3])])
def test_padded_keys_within_sequences_may_hold_nan(target, option, bounds):
    q, k, v = target.inputs(1, 1, 70, 64, dtype=torch.float16)
    padding = (torch.arange(70, device=target.device) % 9 == 4)[None]
    k, v = (x.masked_fill(padding[:, None, :, None], torch.nan) for x in (k, v))
    mask = torch.block_diag(torch.full((3, 3), option == "cu_seqlens"), torch.ones(67, 67, dtype=torch.bool))[None]
    options = {"key_padding_mask": padding, option: torch.tensor(bounds, device=target.device)}
    reference.check_attention(q, k, v, lc.full(), mask.numpy(), backend=target.backend, **options)


def test_causal_with_left_padding_shared_by_grouped_heads(target):
    padding = (torch.arange(40, device=target.device) < 11).expand(2, 40)
    target.check(*target.inputs(2, 2, 40, 64, kv_heads=1), "causal", key_padding_mask=padding, return_lse=True)


def test_padding_is_read_afresh_at_each_call(target):
    inputs, padding = target.inputs(1, 1, 30, 64), torch.zeros(1, 30, dtype=torch.bool, device=target.device)
    for key in (4, 17):
        padding[0, key] = True
        target.check(*inputs, USUAL, key_padding_mask=padding)


def test_autocast_casts_mixed_inputs_as_sdpa_does(target):
    half = target.inputs(1, 2, target.tokens, 64, dtype=torch.bfloat16)
    pattern, upstream = to_pattern(USUAL), reference.random_like(half[0])
    with torch.autocast(target.device, torch.bfloat16):
        mixed = half[0].float(), half[1].float(), half[2]
        results = reference.differentiate(lambda *x: target.attention(*x, pattern), *mixed, upstream)
    assert [results[name].dtype for name in ("out", "dq", "dv")] == [torch.bfloat16, torch.float32, torch.bfloat16]
    reference.assert_accurate(results, *half, oracle.allowed(USUAL, target.tokens), upstream)


def test_a_float32_backward_pass_under_autocast_stays_in_float32(target):
    q, k, v = (x.requires_grad_() for x in target.inputs(1, 1, target.tokens, 64, dtype=torch.float32))
    out, upstream = target.attention(q, k, v, to_pattern(USUAL)), reference.random_like(q)
    with torch.autocast(target.device, torch.bfloat16):
        out.backward(upstream)
    results = {"dq": q.grad, "dk": k.grad, "dv": v.grad}
    reference.assert_accurate(results, q, k, v, oracle.allowed(USUAL, target.tokens), upstream)


@pytest.mark.usefixtures("cache_folder")
def test_tables_first_made_under_inference_mode_serve_training(target):
    q, k, v = target.inputs(1, 1, target.tokens, 64)
    with torch.inference_mode():
        out = target.attention(q.clone(), k.clone(), v.clone(), to_pattern(USUAL))
    assert torch.equal(out, target.check(q, k, v, USUAL)["out"])


@pytest.mark.usefixtures("cache_folder")
def test_the_default_device_and_dtype_do_not_reach_the_result(target):
    q, k, v = target.inputs(1, 1, 30, 64)
    pattern, upstream = to_pattern(USUAL), reference.random_like(q)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            results = reference.differentiate(lambda *x: target.attention(*x, pattern), q, k, v, upstream)
    finally:
        torch.set_default_dtype(torch.float32)
    reference.assert_accurate(results, q, k, v, oracle.allowed(USUAL, 30), upstream)


def test_a_one_head_layout_serves_any_number_of_heads(target):
    layout = lc.compile(to_pattern(USUAL), 30)
    for heads, kv_heads in ((3, 3), (2, 1)):
        target.check(*target.inputs(1, heads, 30, 64, kv_heads=kv_heads), USUAL, layout=layout)


@only_on(TRITON_CUDA, HOPPER_CUDA)
def test_a_stream_other_than_the_default(target):
    with torch.cuda.stream(torch.cuda.Stream()):
        target.check(*target.inputs(2, 2, target.tokens, 64), USUAL)


@only_on(TRITON_CUDA)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_other_than_the_current_one(target):
    inputs = target.inputs(2, 2, target.tokens, 64)
    for device in ("cuda:0", "cuda:1"):
        target.check(*(x.to(device) for x in inputs), USUAL)
