"""Dense masked attention in plain PyTorch, and the check of a result against it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from layoutc.bench.masks import MaskMod

TENSOR_NAMES = ("out", "dq", "dk", "dv")
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
# One wrong row hardly moves the error of a whole head, so rows have a limit of their own.
_ROW_TOLERANCE_FACTOR = 15
_NEGLIGIBLE = 1e-10
_SCORES_PER_CHUNK = 1 << 23


PairMod = Callable[[Tensor, int, int, Tensor, Tensor], Tensor]
"""(values, batch row, head, query positions, key positions) -> new values."""


@dataclass(frozen=True)
class Extras:
    """What attention does beyond its mask, to the scaled scores and to the weights after softmax."""

    scores: PairMod = lambda values, *_: values
    weights: PairMod = lambda values, *_: values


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
    ) -> Inputs:
        """With `tokens_first`, each has the strides of a view of [batch, tokens, heads, dim]."""
        kv_shape = (shape[0], kv_heads or shape[1], *shape[2:])
        order = (0, 2, 1, 3) if tokens_first else (0, 1, 2, 3)
        q, k, v, grad_out = (
            torch.empty_permuted(size, order, dtype=dtype, device=device).normal_()
            for size in (shape, kv_shape, kv_shape, shape)
        )
        return cls(q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), grad_out)

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.q.shape[1] // self.k.shape[1]


@dataclass(frozen=True)
class Check:
    """Relative errors against float64, by tensor: of the worst head that was sampled, and of the worst row."""

    errors: dict[str, float]
    row_errors: dict[str, float]
    over_plain: float
    """The largest ratio of an error to that of plain PyTorch in the same dtype."""
    failures: list[str]


class Reference:
    """The expected output and gradients on the `sampled_heads`.

    With `rows`, only those tokens are compared.
    """

    def __init__(
        self, inputs: Inputs, allowed: MaskMod, rows: slice = slice(None), extras: Extras | None = None
    ) -> None:
        self._samples = sampled_heads(inputs)
        self._group = inputs.group
        self._extras = extras or Extras()
        self._rows = rows
        self._tolerance = TOLERANCE[inputs.q.dtype]
        self._expected = self._dense(inputs, allowed, torch.float64)
        plain = self._dense(inputs, allowed, inputs.q.dtype)
        self._plain_errors = [_errors(*pair)[0] for pair in zip(plain, self._expected, strict=True)]

    def _dense(self, inputs: Inputs, allowed: MaskMod, dtype: torch.dtype) -> list[Tensor]:
        by_sample = [self._sample(inputs, allowed, row, head, dtype) for row, head in self._samples]
        return [torch.stack(tensors)[:, self._rows] for tensors in zip(*by_sample, strict=True)]

    def _sample(self, inputs: Inputs, allowed: MaskMod, row: int, head: int, dtype: torch.dtype) -> list[Tensor]:
        """The head's output and dQ, and the dK and dV that its whole group adds up to."""
        nth = head % self._group
        group = [dense_head(inputs, allowed, self._extras, row, head - nth + n, dtype) for n in range(self._group)]
        outs, dqs, dks, dvs = zip(*group, strict=True)
        return [outs[nth], dqs[nth], torch.stack(dks).sum(0), torch.stack(dvs).sum(0)]

    def check(self, results: Sequence[Tensor]) -> Check:
        """`results` holds the output, then dQ, dK and dV if there was a backward pass."""
        errors, row_errors, ratios, failures = {}, {}, [], []
        row_tolerance = self._tolerance * _ROW_TOLERANCE_FACTOR
        for index, result in enumerate(results):
            name = TENSOR_NAMES[index]
            group = self._group if name in ("dk", "dv") else 1
            sampled = torch.stack([result.detach()[row, head // group, self._rows] for row, head in self._samples])
            errors[name], row_errors[name] = _errors(sampled, self._expected[index])
            ratios.append(errors[name] / max(self._plain_errors[index], _NEGLIGIBLE))
            if not result.isfinite().all():
                failures.append(f"{name} holds NaN or infinity")
            elif not errors[name] <= self._tolerance:
                failures.append(f"{name} is off by {errors[name]:.1e}, over the limit of {self._tolerance:.1e}")
            elif not row_errors[name] <= row_tolerance:
                failures.append(f"a row of {name} is off by {row_errors[name]:.1e}, over {row_tolerance:.1e}")
        return Check(errors, row_errors, max(ratios), failures)


def sampled_heads(inputs: Inputs) -> list[tuple[int, int]]:
    """Batch row and head: the first, the last and two between."""
    batch, heads = inputs.q.shape[:2]
    return sorted({(0, 0), (batch // 3, heads // 3), (batch // 2, 5 * heads // 8), (batch - 1, heads - 1)})


def dense_head(
    inputs: Inputs, allowed: MaskMod, extras: Extras, row: int, head: int, dtype: torch.dtype
) -> list[Tensor]:
    """Output, dQ, dK and dV of one query head, computed in `dtype` a few queries at a time."""
    q, grad_out = (tensor.detach()[row, head].to(dtype) for tensor in (inputs.q, inputs.grad_out))
    k, v = (tensor.detach()[row, head // inputs.group].to(dtype) for tensor in (inputs.k, inputs.v))
    tokens, head_dim = q.shape
    positions = torch.arange(tokens, device=q.device, dtype=torch.int32)
    # Summing the chunks in a low precision would add an error that one large product does not have.
    out, dq, dk, dv = (torch.zeros_like(q, dtype=torch.float64) for _ in range(4))
    step = max(_SCORES_PER_CHUNK // tokens, 1)
    for start in range(0, tokens, step):
        chunk = slice(start, start + step)
        mask = allowed(row, head, positions[chunk, None], positions[None]).expand(len(q[chunk]), tokens)
        # Leaving out the keys that no query here sees saves the CPU most of its work, and would make a GPU wait.
        seen = mask.any(0) if q.is_cpu else slice(None)
        queries, keys, values = leaves = [tensor.detach().requires_grad_() for tensor in (q[chunk], k[seen], v[seen])]
        where = row, head, positions[chunk, None], positions[None, seen]
        scores = extras.scores(queries @ keys.T * head_dim**-0.5, *where).to(dtype)
        weights = scores.masked_fill(~mask[:, seen], torch.finfo(dtype).min).softmax(-1)
        chunk_out = (extras.weights(weights, *where) @ values).masked_fill(~mask.any(1, keepdim=True), 0)
        # Autograd's thread has no CUDA context until it runs a kernel, and cuBLAS warns if it has to come first.
        chunk_dq, chunk_dk, chunk_dv = torch.autograd.grad((chunk_out * grad_out[chunk]).sum(), leaves)
        out[chunk], dq[chunk] = chunk_out.detach(), chunk_dq
        dk[seen] += chunk_dk
        dv[seen] += chunk_dv
    return [tensor.to(dtype) for tensor in (out, dq, dk, dv)]


def _errors(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """Of the worst head and of the worst row, for [heads, tokens, head size]."""
    distance, size = (actual.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    # Where the right answer is zero, as dQ is for queries with one key, the unit-normal inputs give the scale.
    size = size.where(size.amax(-1, keepdim=True) > _NEGLIGIBLE, expected.shape[-1] ** 0.5)
    typical_size = size.square().mean(-1, keepdim=True).sqrt()
    by_head = distance.norm(dim=-1) / size.norm(dim=-1)
    return by_head.max().item(), (distance / size.maximum(typical_size)).max().item()
