"""Compiles a preset, runs attention forward and backward, and compares results and time with dense attention."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import layoutc as lc

KEYS, SINKS = 256, 4
HEADS, HEAD_DIM = 8, 64

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def main() -> None:
    if torch.cuda.is_available():
        device, name, tokens = "cuda", torch.cuda.get_device_name(), 16384
        dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    else:
        device, name, tokens, dtype = "cpu", "the CPU", 4096, torch.float32
    print(f"`streaming` preset: {tokens} tokens, {HEADS} heads of size {HEAD_DIM}, {dtype}, on {name}")

    layout = lc.compile(lc.load("streaming", keys=KEYS, sinks=SINKS), tokens, heads=HEADS)
    print(f"density   {layout.density:.2%} of all query-key pairs")

    def sparse(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return lc.attention(q, k, v, layout)

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=True)

    torch.manual_seed(0)
    tensors = [torch.randn(1, HEADS, tokens, HEAD_DIM, device=device, dtype=dtype) for _ in range(4)]
    check(forward_and_backward(sparse, *tensors), tensors)
    sparse_time, dense_time = (seconds_per_step(attend, tensors) for attend in (sparse, dense))
    print(
        f"speed-up  {dense_time / sparse_time:.1f}x over dense causal SDPA, forward + backward "
        f"({sparse_time * 1e3:.2f} ms against {dense_time * 1e3:.2f} ms)"
    )


def forward_and_backward(attend: Attend, q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad_out)]


def masked_attention(q: Tensor, k: Tensor, v: Tensor, first_query: int) -> Tensor:
    """The preset's meaning, written out on every pair."""
    i = torch.arange(q.shape[-2], device=q.device)[:, None] + first_query
    j = torch.arange(k.shape[-2], device=q.device)
    allowed = (j <= i) & ((i - j < KEYS) | (j < SINKS))
    return (q @ k.mT * HEAD_DIM**-0.5).masked_fill(~allowed, -torch.inf).softmax(-1) @ v


def dense_results(q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor, *, rows: int = 256) -> list[Tensor]:
    """A few queries at a time, so that the scores fit a small machine."""
    out, dq, dk, dv = (torch.zeros_like(x, dtype=torch.float64) for x in (q, q, k, v))
    for start in range(0, q.shape[2], rows):
        these, past = slice(start, start + rows), slice(start + rows)
        attend = functools.partial(masked_attention, first_query=start)
        parts = forward_and_backward(attend, q[:, :, these], k[:, :, past], v[:, :, past], grad_out[:, :, these])
        for total, span, part in zip((out, dq, dk, dv), (these, these, past, past), parts, strict=True):
            total[:, :, span] += part
    return [x.to(q.dtype) for x in (out, dq, dk, dv)]


def check(results: list[Tensor], tensors: list[Tensor]) -> None:
    """Exits unless each error against float64 is within twice what plain PyTorch makes in the same dtype."""
    exact, plain = dense_results(*(x.double() for x in tensors)), dense_results(*tensors)
    for name, result, baseline, expected in zip(("output", "dQ", "dK", "dV"), results, plain, exact, strict=True):
        error, baseline_error = ((x - expected).abs().max().item() for x in (result, baseline))
        print(f"error     {name:6} {error:.1e} against float64 (plain PyTorch: {baseline_error:.1e})")
        if not error <= 2 * baseline_error:
            raise SystemExit(f"FAILED: {name} does not match dense attention")


def seconds_per_step(attend: Attend, tensors: list[Tensor]) -> float:
    is_gpu = tensors[0].is_cuda
    steps, times = 20 if is_gpu else 1, []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(steps):
            forward_and_backward(attend, *tensors)
        if is_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / steps)
    return statistics.median(times[1:])


if __name__ == "__main__":
    main()
