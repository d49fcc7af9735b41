"""Sizes at which indices, launch grids and memory run out."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import layoutc as lc
import oracle
import reference
from memory import peak_tensor_bytes
from processes import ROOT
from random_specs import to_pattern
from targets import HOPPER_CUDA, TORCH_CPU, TORCH_CUDA, TRITON_CUDA, USUAL, only_on

SUITE = ROOT / "benchmarks" / "suite"
MIB = 1 << 20


def randn(target, *shape, count, dtype=None):
    """Drawn on the device, as copying so much would take longer than the test."""
    generator = torch.Generator(target.device).manual_seed(0)
    options = {"generator": generator, "device": target.device, "dtype": dtype or target.dtype}
    return [torch.randn(shape, **options) for _ in range(count)]


def run(target, pattern, q, k, v, grad_out):
    return reference.differentiate(lambda *x: target.attention(*x, pattern), q, k, v, grad_out)


def assert_accurate_at(index, results, q, k, v, grad_out, mask):
    sampled = {name: result[index] for name, result in results.items()}
    reference.assert_accurate(sampled, q[index], k[index], v[index], mask, grad_out[index])


@pytest.mark.long
@only_on(TORCH_CPU, TORCH_CUDA, TRITON_CUDA, HOPPER_CUDA)
@pytest.mark.parametrize("name", sorted({path.stem for path in SUITE.glob("*.yaml")} - {"documents"}))
def test_the_benchmark_patterns_in_bfloat16(target, name):
    height, width = (20, 30) if target.device == "cpu" else (50, 60)
    spec = oracle.read_spec(SUITE / f"{name}.yaml", height=height, width=width)
    target.check(*target.inputs(1, 4, height * width, 64, dtype=torch.bfloat16), spec)


@only_on(TORCH_CPU, TORCH_CUDA, TRITON_CUDA)
def test_a_batch_past_the_limit_of_a_grid_s_second_axis(target):
    batch = 65536 if target.device == "cuda" else 512
    tensors = randn(target, batch, 16, 80, count=4, dtype=torch.float32)
    results = run(target, lc.causal(), *tensors)
    assert all(result.isfinite().all() for result in results.values())
    for rows in (slice(64), slice(-64, None)):
        assert_accurate_at(rows, results, *tensors, oracle.allowed("causal", 16))


@only_on(TRITON_CUDA, HOPPER_CUDA)
def test_heads_past_the_limit_of_a_grid_s_second_axis(target):
    tensors = randn(target, 1, 65536, 16, 64, count=4)
    results = run(target, to_pattern(USUAL), *tensors)
    assert_accurate_at((slice(None), slice(-64, None)), results, *tensors, oracle.allowed(USUAL, 16))


def test_inputs_whose_offsets_pass_int32(target):
    """Each stride fits int32, and its product with an index does not. On a CPU the buffer is barely touched."""
    buffer = torch.empty(2**31 + 2**28, dtype=torch.float16, device=target.device)
    for shape, strides in (
        ((3, 1, 20, 64), (2**30, 0, 64, 1)),
        ((1, 3, 20, 64), (0, 2**30, 64, 1)),
        ((1, 1, 70, 64), (0, 0, 2**25, 1)),
        ((1, 1, 20, 64), (0, 0, 1, 2**25 + 2**20)),
    ):
        values = target.inputs(*shape, dtype=torch.float16)
        values.append(reference.random_like(values[0]))
        q, k, v, grad_out = (buffer.as_strided(shape, strides, n * 2048).copy_(x) for n, x in enumerate(values))
        results = run(target, to_pattern(USUAL), q, k, v, grad_out)
        reference.assert_accurate(results, *values[:3], oracle.allowed(USUAL, shape[2]), values[3])


@only_on(TRITON_CUDA, HOPPER_CUDA)
def test_results_whose_offsets_pass_int32(target):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    (x,) = randn(target, 2**16 + 2, 2, 256, 64, count=1)
    assert x[:-2].numel() == 2**31
    results = run(target, to_pattern(USUAL), x, x, x, x)
    for rows in (slice(2), slice(-4, None)):
        assert_accurate_at(rows, results, x, x, x, x, oracle.allowed(USUAL, 256))


@only_on(TORCH_CPU, TORCH_CUDA, TRITON_CUDA, HOPPER_CUDA)
def test_the_last_rows_of_a_sequence_whose_square_passes_int32(target):
    """The last tokens of a causal window meet nothing before the tail, so dense attention on the tail checks them."""
    tokens, keys, dim = (50_000, 100, 16) if target.device == "cpu" else (2**20, 1024, 64)
    if target.backend == "torch":
        tokens = 50_000
    spec, tail = {"window": {"last": keys}}, 2 * keys
    q, k, v, grad_out = randn(target, 1, 1, tokens, dim, count=4, dtype=torch.bfloat16)
    grad_out[:, :, :-keys] = 0
    results = run(target, to_pattern(spec), q, k, v, grad_out)
    results = {name: x[:, :, -tail if name in ("dk", "dv") else -keys :] for name, x in results.items()}
    inputs = q[:, :, -keys:], k[:, :, -tail:], v[:, :, -tail:]
    reference.assert_accurate(results, *inputs, oracle.allowed(spec, keys, tail), grad_out[:, :, -keys:])


@only_on(TRITON_CUDA, HOPPER_CUDA)
@pytest.mark.parametrize("name", ["causal", "longformer", "bigbird"])
def test_peak_memory_is_within_that_of_fused_dense_attention(target, name):
    tensors = randn(target, 2, 8, 8192, 64, count=4, dtype=torch.bfloat16)
    pattern = lc.load(SUITE / f"{name}.yaml")
    sparse = peak_tensor_bytes(lambda: run(target, pattern, *tensors), "cuda")
    dense = peak_tensor_bytes(lambda: reference.differentiate(scaled_dot_product_attention, *tensors), "cuda")
    assert 0 < sparse <= 1.05 * dense


@only_on(TORCH_CPU, TORCH_CUDA)
@pytest.mark.parametrize("shape", ["long rows", "many rows"])
def test_the_torch_backend_s_working_memory_is_bounded(target, shape):
    """The scores alone would take 64 MiB on the CPU, and 2 GiB on a GPU."""
    is_cpu = target.device == "cpu"
    heads, tokens = {"long rows": (1, 4096), "many rows": (64, 512)}[shape]
    tensors = randn(target, 1 if is_cpu else 2, heads, tokens if is_cpu else 4 * tokens, 16, count=4)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        peak = peak_tensor_bytes(lambda: run(target, lc.full(), *tensors), target.device)
    finally:
        torch.set_num_threads(threads)
    results = sum(x.nbytes for x in tensors)
    assert results <= peak <= results + (16 if is_cpu else 512) * MIB
