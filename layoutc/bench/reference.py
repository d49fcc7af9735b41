"""Dense masked attention in plain PyTorch, and the check of a result against it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from layoutc.bench.masks import MaskMod

TENSOR_NAMES = ("out", "dq", "dk", "dv")
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
# One wrong row hardly moves the error of a whole head, so rows have a limit of their own.
_ROW_TOLERANCE_FACTOR = 15
NEGLIGIBLE = 1e-10
_SCORES_PER_CHUNK = 1 << 23


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor

    @classmethod
    def random(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        kv_heads: int | None = None,
        tokens_first: bool = False,
        value_dim: int | None = None,
    ) -> Inputs:
        """With `tokens_first`, each has the strides of a view of [batch, tokens, heads, dim].

        `value_dim` is the head size of v and the output, where that is not q's.
        """
        batch, heads, tokens, head_dim = shape
        kv_heads, value_dim = kv_heads or heads, value_dim or head_dim
        order = (0, 2, 1, 3) if tokens_first else (0, 1, 2, 3)
        q, k, v, grad_out = (
            torch.empty_permuted((batch, count, tokens, size), order, dtype=dtype, device=device).normal_()
            for count, size in ((heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim), (heads, value_dim))
        )
        return cls(q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), grad_out)

    def with_tokens_first(self) -> Inputs:
        """The same values as views of [batch, tokens, heads, dim]. Those that already are such views are not copied."""
        q, k, v, grad_out = (tensor.detach().transpose(1, 2).contiguous().transpose(1, 2) for tensor in self)
        return Inputs(q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), grad_out)


@dataclass(frozen=True)
class Check:
    errors: dict[str, float]
    """By tensor, the relative error against float64 of the worst head that was sampled."""
    failures: list[str]


class Reference:
    """The expected output and gradients on the `sampled_heads`."""

    def __init__(self, inputs: Inputs, allowed: MaskMod) -> None:
        self._samples = sampled_heads(inputs)
        self._tolerance = TOLERANCE[inputs.q.dtype]
        self._expected = self._dense(inputs, allowed, torch.float64)

    def _dense(self, inputs: Inputs, allowed: MaskMod, dtype: torch.dtype) -> list[Tensor]:
        heads = [dense_head([t[sample] for t in inputs], partial(allowed, *sample), dtype) for sample in self._samples]
        return [torch.stack(tensors) for tensors in zip(*heads, strict=True)]

    def _sampled(self, result: Tensor) -> Tensor:
        return torch.stack([result.detach()[sample] for sample in self._samples])

    def check(self, results: Sequence[Tensor]) -> Check:
        """`results` holds the output, then dQ, dK and dV if there was a backward pass."""
        errors, failures = {}, []
        row_tolerance = self._tolerance * _ROW_TOLERANCE_FACTOR
        for name, result, expected in zip(TENSOR_NAMES, results, self._expected, strict=False):
            errors[name], row_error = relative_errors(self._sampled(result), expected)
            if not result.isfinite().all():
                failures.append(f"{name} holds NaN or infinity")
            elif not errors[name] <= self._tolerance:
                failures.append(f"{name} is off by {errors[name]:.1e}, over the limit of {self._tolerance:.1e}")
            elif not row_error <= row_tolerance:
                failures.append(f"a row of {name} is off by {row_error:.1e}, over {row_tolerance:.1e}")
        return Check(errors, failures)


def sampled_heads(inputs: Inputs) -> list[tuple[int, int]]:
    """Batch row and head: the first, the last and two between."""
    batch, heads = inputs.q.shape[:2]
    return sorted({(0, 0), (batch // 3, heads // 3), (batch // 2, 5 * heads // 8), (batch - 1, heads - 1)})


def masked_softmax(scores: Tensor, mask: Tensor, *positions: Tensor) -> Tensor:
    return scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1)


def dense_head(
    inputs: Sequence[Tensor],
    allowed: Callable[[Tensor, Tensor], Tensor],
    dtype: torch.dtype,
    weigh: Callable[..., Tensor] = masked_softmax,
) -> list[Tensor]:
    """Output, dQ, dK and dV from one head of the `Inputs`, computed in `dtype` a few queries at a time."""
    q, k, v, grad_out = (tensor.detach().to(dtype) for tensor in inputs)
    tokens, head_dim = q.shape
    positions = torch.arange(tokens, device=q.device, dtype=torch.int32)
    # Summing the chunks in a low precision would add an error that one large product does not have.
    out, dq, dk, dv = (torch.zeros_like(tensor, dtype=torch.float64) for tensor in (grad_out, q, k, v))
    step = max(_SCORES_PER_CHUNK // tokens, 1)
    for start in range(0, tokens, step):
        chunk = slice(start, start + step)
        mask = allowed(positions[chunk, None], positions[None]).expand(len(q[chunk]), tokens)
        # Leaving out the keys that no query here sees saves the CPU most of its work, and would make a GPU wait.
        seen = mask.any(0) if q.is_cpu else slice(None)
        queries, keys, values = leaves = [tensor.detach().requires_grad_() for tensor in (q[chunk], k[seen], v[seen])]
        weights = weigh(queries @ keys.T * head_dim**-0.5, mask[:, seen], positions[chunk, None], positions[None, seen])
        chunk_out = (weights @ values).masked_fill(~mask.any(1, keepdim=True), 0)
        # Autograd's thread has no CUDA context until it runs a kernel, and cuBLAS warns if it has to come first.
        chunk_dq, chunk_dk, chunk_dv = torch.autograd.grad((chunk_out * grad_out[chunk]).sum(), leaves)
        out[chunk], dq[chunk] = chunk_out.detach(), chunk_dq
        dk[seen] += chunk_dk
        dv[seen] += chunk_dv
    return [tensor.to(dtype) for tensor in (out, dq, dk, dv)]


def relative_errors(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """Of the worst head and of the worst row, for [heads, tokens, head size]."""
    distance, size = (actual.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    # Where the right answer is zero, as dQ is for queries with one key, the unit-normal inputs give the scale.
    size = size.where(size.amax(-1, keepdim=True) > NEGLIGIBLE, expected.shape[-1] ** 0.5)
    typical_size = size.square().mean(-1, keepdim=True).sqrt()
    by_head = distance.norm(dim=-1) / size.norm(dim=-1)
    return by_head.max().item(), (distance / size.maximum(typical_size)).max().item()
