"""Dense attention, and the rule for how far from it a result may be.

The largest error of each result against float64 may be twice what plain PyTorch makes in the same dtype.
PyTorch can be exact by luck, as when a row has one key and the terms of its dQ cancel. Its error therefore counts as
at least one float32 rounding (2^-24) of the sum of the magnitudes of the terms that make up the result.
"""

import math

import torch

import layoutc as lc

FLOAT32_ROUNDING = 2.0**-24


def random_inputs(batch, heads, queries, dim, *, keys=None, kv_heads=None, dtype=torch.float32, device="cpu", seed=0):
    """q, k and v, with the same values on every device."""
    generator = torch.Generator().manual_seed(seed)
    kv_shape = (batch, kv_heads or heads, queries if keys is None else keys, dim)
    shapes = (batch, heads, queries, dim), kv_shape, kv_shape
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def random_like(tensor, seed=1):
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed)).to(tensor.device, tensor.dtype)


def differentiate(attend, q, k, v, grad_out=None, grad_lse=None):
    """The results of `attend(q, k, v)` by name, with the gradients of q, k and v. Strides are left as they are."""
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    returned = attend(*leaves)
    results = dict(zip(("out", "lse"), returned, strict=True)) if isinstance(returned, tuple) else {"out": returned}
    upstream = {name: grad for name, grad in (("out", grad_out), ("lse", grad_lse)) if grad is not None}
    grads = torch.autograd.grad(
        [results[name] for name in upstream],
        leaves,
        [grad.to(results[name].dtype) for name, grad in upstream.items()],
        materialize_grads=True,
    )
    return {name: result.detach() for name, result in results.items()} | dict(
        zip(("dq", "dk", "dv"), grads, strict=True)
    )


def dense_attention(q, k, v, allowed, scale):
    """Output and log-normaliser in the inputs' dtype. `allowed` broadcasts to [batch, heads, queries, keys]."""
    weights, lse = _softmax(q, k, allowed, scale)
    return weights @ _per_query_head(v, q), lse


def check_attention(q, k, v, pattern, mask, *, grad_out=None, **options):
    """Runs `lc.attention` forward and backward, holds it to the rule, and returns the results by name."""
    grad_out = random_like(q) if grad_out is None else grad_out
    grad_lse = random_like(q[..., 0], seed=2) if options.get("return_lse") else None
    results = differentiate(lambda *qkv: lc.attention(*qkv, pattern, **options), q, k, v, grad_out, grad_lse)
    for name, like in (("out", q), ("dq", q), ("dk", k), ("dv", v)):
        assert (results[name].shape, results[name].dtype) == (like.shape, like.dtype), name
    dense_options = {name: options.get(name) for name in ("scale", "key_padding_mask")}
    assert_accurate(results, q, k, v, mask, grad_out, grad_lse, **dense_options)
    return results


def assert_accurate(results, q, k, v, mask, grad_out=None, grad_lse=None, *, scale=None, key_padding_mask=None):
    """`results` holds any of out, lse, dq, dk and dv. `mask` is boolean [heads or 1, queries, keys]."""
    if q.ndim == 3:
        results = {name: result[:, None] for name, result in results.items()}
        q, k, v, grad_out, grad_lse = (None if x is None else x[:, None] for x in (q, k, v, grad_out, grad_lse))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    grad_out = torch.zeros_like(q) if grad_out is None else grad_out
    allowed = torch.as_tensor(mask, device=q.device)[None]
    if key_padding_mask is not None:
        allowed = allowed & ~key_padding_mask[:, None, None]
        k, v = (x.masked_fill(key_padding_mask[:, None, :, None], 0) for x in (k, v))

    def dense(*qkv):
        return differentiate(lambda *leaves: dense_attention(*leaves, allowed, scale), *qkv, grad_out, grad_lse)

    precise = [x.detach().double() for x in (q, k, v)]
    exact, plain = dense(*precise), dense(q, k, v)
    magnitudes = _magnitudes_of_terms(*precise, allowed, scale, grad_out.double(), grad_lse)
    empty_rows, unseen_keys = ~allowed.any(-1).expand(q.shape[:3]), _unseen_keys(allowed, q, k)
    misses = []
    for name, result in results.items():
        assert result.shape == exact[name].shape, name
        idle = unseen_keys if name in ("dk", "dv") else empty_rows
        assert (result[idle] == (-math.inf if name == "lse" else 0)).all(), f"{name} where nothing is attended"
        assert result[~idle].isfinite().all(), f"{name} is not finite"
        misses += misses_of_rule(name, *(x[~idle] for x in (result, plain[name], exact[name], magnitudes[name])))
    assert not misses, "; ".join(misses)


def misses_of_rule(name, result, plain, exact, magnitudes):
    """A description of how `result` breaks the rule, in a list that is empty if it does not."""
    error, baseline = (_largest(x.double() - exact) for x in (result, plain))
    floor = FLOAT32_ROUNDING * _largest(magnitudes)
    if error <= 2 * max(baseline, floor):
        return []
    return [f"{name}: error {error:.3g}, PyTorch's {baseline:.3g}, one rounding {floor:.3g}"]


def assert_same_bits(results, others):
    for name, result in results.items():
        assert torch.equal(result, others[name]), name


def _per_query_head(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _softmax(q, k, allowed, scale):
    is_empty = ~allowed.any(-1, keepdim=True)
    scores = (q @ _per_query_head(k, q).mT * scale).masked_fill(~allowed & ~is_empty, -math.inf)
    return scores.softmax(-1).masked_fill(is_empty, 0), scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


def _unseen_keys(allowed, q, k):
    seen = allowed.any(-2).expand(*q.shape[:2], k.shape[2])
    return ~seen.unflatten(1, (k.shape[1], -1)).any(2)


def _magnitudes_of_terms(q, k, v, allowed, scale, grad_out, grad_lse):
    def per_kv_head(x):
        return x.unflatten(1, (k.shape[1], -1)).sum(2)

    weights, lse = _softmax(q, k, allowed, scale)
    keys, values = _per_query_head(k, q).abs(), _per_query_head(v, q).abs()
    d_scores = grad_out.abs() @ values.mT
    if grad_lse is not None:
        d_scores += grad_lse.abs()[..., None]
    d_scores *= weights * abs(scale)
    return {
        "out": weights @ values,
        "lse": lse.abs(),
        "dq": d_scores @ keys,
        "dk": per_kv_head(d_scores.mT @ q.abs()),
        "dv": per_kv_head(weights.mT @ grad_out.abs()),
    }


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0
