"""Dense attention, and the rule for how far from it a result may be.

The largest error of each result against float64 may be twice what plain PyTorch makes in the same dtype.
PyTorch can be exact by luck, as when a row has one key and the terms of its dQ cancel. Its error therefore counts as
at least one float32 rounding (2^-24) of the sum of the magnitudes of the terms that make up the result.
"""

import math
from collections import defaultdict
from unittest import mock

import torch

import layoutc as lc

FLOAT32_ROUNDING = 2.0**-24


def random_inputs(
    batch, heads, queries, dim, *, keys=None, kv_heads=None, value_dim=None, dtype=torch.float32, device="cpu", seed=0
):
    """q, k and v, with the same values on every device."""
    generator = torch.Generator().manual_seed(seed)
    kv_shape = (batch, kv_heads or heads, queries if keys is None else keys, dim)
    shapes = (batch, heads, queries, dim), kv_shape, (*kv_shape[:3], value_dim or dim)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def random_like(tensor, seed=1):
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed)).to(tensor.device, tensor.dtype)


def differentiate(attend, q, k, v, grad_out=None, grad_lse=None, bias=(), captured=()):
    """The results of `attend(q, k, v, *bias, *captured)` by name, with all gradients. Strides are kept.

    Those after `v` have a gradient only if they require one.
    """
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in (("dq", q), ("dk", k), ("dv", v))}
    for name, tensors in (("dbias", bias), ("dcaptured", captured)):
        leaves |= {f"{name}{nth}": x.detach().requires_grad_(x.requires_grad) for nth, x in enumerate(tensors)}
    returned = attend(*leaves.values())
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    results = dict(zip(("out", "lse"), returned, strict=True)) if isinstance(returned, tuple) else {"out": returned}
    upstream = {name: grad for name, grad in (("out", grad_out), ("lse", grad_lse)) if grad is not None}
    grads = torch.autograd.grad(
        [results[name] for name in upstream],
        list(leaves.values()),
        [grad.to(results[name].dtype) for name, grad in upstream.items()],
        materialize_grads=True,
    )
    return {name: result.detach() for name, result in results.items()} | dict(zip(leaves, grads, strict=True))


def dense_attention(q, k, v, allowed, scale, bias=(), softcap=None, kept=1, modify=None):
    """Output and log-normaliser in the inputs' dtype. `allowed` broadcasts to [batch, heads, queries, keys].

    `kept` multiplies the weights, as dropout does. `modify` turns the capped scores into others.
    """
    weights, lse = _softmax(q, k, allowed, scale, bias, softcap, modify)
    return (weights * kept).to(q.dtype) @ _per_query_head(v, q), lse


def recover_dropout(q, k, dropout_p, seed, backend="torch"):
    """bool [batch, heads, queries, keys]: what a call of these sizes keeps after `torch.manual_seed(seed)`."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    zeros = q.new_zeros(batch, heads, max(queries, keys), 64, dtype=torch.float32)
    kept = []
    for first in range(0, keys, 64):
        identity = torch.arange(keys, device=q.device)[:, None] == first + torch.arange(64, device=q.device)
        inputs = zeros[:, :, :queries], zeros[:, :, :keys], zeros[:, :, :keys] + identity
        torch.manual_seed(seed)
        kept.append(lc.attention(*inputs, lc.full(), dropout_p=dropout_p, backend=backend) != 0)
    return torch.cat(kept, dim=-1)[..., :keys]


def check_attention(q, k, v, pattern, mask, *, grad_out=None, bias=(), make_score_mod=None, captured=(), **options):
    """Runs `lc.attention` forward and backward, holds it to the rule, and returns the results by name.

    `make_score_mod` takes the `captured` tensors. Its function must also work on vectors of pairs.
    """
    like_out = q.new_empty(*q.shape[:-1], v.shape[-1])
    grad_out = random_like(like_out) if grad_out is None else grad_out
    grad_lse = random_like(q[..., 0], seed=2) if options.get("return_lse") else None
    dense_options = {name: options.get(name) for name in ("scale", "key_padding_mask", "softcap")}
    if dropout_p := options.get("dropout_p"):
        dense_options["kept"] = recover_dropout(q, k, dropout_p, seed=3).double() / (1 - dropout_p)
        torch.manual_seed(3)
    if make_score_mod is not None:
        dense_options |= {
            "make_score_mod": make_score_mod,
            "captured": captured,
            "positions": _positions(q, k, options),
        }
    if (slopes := options.get("alibi_slopes")) is not None:
        offset = int(options.get("q_offset", max(k.shape[2] - q.shape[2], 0)))
        distances = (torch.arange(q.shape[2])[:, None] + offset - torch.arange(k.shape[2])).abs()
        dense_options["alibi"] = -slopes.double()[..., None, None] * distances.to(q.device)

    def attend(q, k, v, *terms):
        score_mod = make_score_mod and make_score_mod(*terms[len(bias) :])
        return lc.attention(q, k, v, pattern, bias=terms[: len(bias)], score_mod=score_mod, **options)

    results = differentiate(attend, q, k, v, grad_out, grad_lse, bias, captured)
    learned = [(f"dbias{nth}", term) for nth, term in enumerate(bias) if term.requires_grad]
    learned += [(f"dcaptured{nth}", tensor) for nth, tensor in enumerate(captured) if tensor.requires_grad]
    for name, like in (("out", like_out), ("dq", q), ("dk", k), ("dv", v), *learned):
        assert (results[name].shape, results[name].dtype) == (like.shape, like.dtype), name
    assert_accurate(results, q, k, v, mask, grad_out, grad_lse, bias=bias, **dense_options)
    return results


def _positions(q, k, options):
    """[batch, tokens], of the queries and of the keys."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    origins = torch.zeros(batch, keys, dtype=torch.int64)
    for start in options["cu_seqlens"].tolist() if "cu_seqlens" in options else ():
        origins[:, start:] = start
    if options.get("starts") is not None:
        origins += options["starts"].cpu()[:, None]
    beside = torch.arange(queries) + int(options.get("q_offset", max(keys - queries, 0)))
    return beside - origins[:, beside.clamp(max=keys - 1)], torch.arange(keys) - origins


def assert_accurate(
    results,
    q,
    k,
    v,
    mask,
    grad_out=None,
    grad_lse=None,
    *,
    scale=None,
    key_padding_mask=None,
    bias=(),
    alibi=None,
    softcap=None,
    kept=1,
    make_score_mod=None,
    captured=(),
    positions=None,
):
    """`results` holds any that `differentiate` gives. `mask` broadcasts to [batch, heads, queries, keys]."""
    if q.ndim == 3:
        results = {name: result[:, None] for name, result in results.items()}
        q, k, v, grad_out, grad_lse = (None if x is None else x[:, None] for x in (q, k, v, grad_out, grad_lse))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    grad_out = q.new_zeros(*q.shape[:3], v.shape[3]) if grad_out is None else grad_out
    allowed = torch.as_tensor(mask, device=q.device).expand(*q.shape[:3], k.shape[2])
    if key_padding_mask is not None:
        allowed = allowed & ~key_padding_mask[:, None, None]
    for term in bias:
        allowed = allowed & (term != -math.inf)
    empty_rows, unseen_keys = ~allowed.any(-1), _unseen_keys(allowed, q, k)
    # What nothing attends to may hold NaN.
    q, grad_out = (x.masked_fill(empty_rows[..., None], 0) for x in (q, grad_out))
    k, v = (x.masked_fill(unseen_keys[..., None], 0) for x in (k, v))
    bias = [term.detach().nan_to_num(0, neginf=0).requires_grad_(term.requires_grad) for term in bias]
    bias += [] if alibi is None else [alibi]

    def modifier(tensors):
        return make_score_mod and _on_allowed_pairs(
            make_score_mod(*tensors), allowed, positions or _positions(q, k, {})
        )

    def attend(q, k, v, *terms):
        modify = modifier(terms[len(bias) :])
        return dense_attention(q, k, v, allowed, scale, terms[: len(bias)], softcap, kept, modify)

    precise, precise_bias = [x.detach().double() for x in (q, k, v)], [term.double() for term in bias]
    precise_captured = [x.double() if x.is_floating_point() else x for x in captured]
    exact = differentiate(attend, *precise, grad_out, grad_lse, precise_bias, precise_captured)
    plain = differentiate(attend, q, k, v, grad_out, grad_lse, bias, captured)
    with torch.no_grad():
        weights, lse = _softmax(*precise[:2], allowed, scale, precise_bias, softcap, modifier(precise_captured))
    magnitudes = _magnitudes_of_terms(*precise, weights, lse, kept, scale, grad_out.double(), grad_lse, bias)
    if learnt := {f"dcaptured{nth}": x for nth, x in enumerate(precise_captured) if x.requires_grad}:
        scores = _capped(*precise[:2], scale, softcap)
        sums = torch.autograd.grad(
            modifier(precise_captured)(scores), list(learnt.values()), magnitudes["dscores"], materialize_grads=True
        )
        magnitudes |= dict(zip(learnt, sums, strict=True))
    misses = []
    for name, result in results.items():
        assert result.shape == exact[name].shape, name
        idle = unseen_keys if name in ("dk", "dv") else empty_rows
        if name.startswith("dbias"):
            idle = allowed.sum_to_size(result.shape) == 0
        elif name.startswith("dcaptured"):
            idle = (magnitudes[name] == 0) & (exact[name] == 0)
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


def check_draws(check, draws):
    """Calls `check(seed)` for each. A learnt tensor's gradients from all of them meet the rule together.

    Such a gradient can be one or two long sums. PyTorch's error in so few is often a fraction of its usual one by luck.
    """
    learnt, rule = defaultdict(list), misses_of_rule

    def put_aside(name, *values):
        if not name.startswith("dcaptured"):
            return rule(name, *values)
        learnt[name].append(values)
        return []

    with mock.patch(f"{__name__}.misses_of_rule", put_aside):
        for seed in range(draws):
            check(seed)
    misses = [miss for name, each in learnt.items() for miss in rule(name, *map(torch.cat, zip(*each, strict=True)))]
    assert not misses, "; ".join(misses)


def assert_same_bits(results, others):
    for name, result in results.items():
        assert torch.equal(result, others[name]), name


def _per_query_head(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _on_allowed_pairs(score_mod, allowed, positions):
    b, h, row, column = pairs = allowed.nonzero(as_tuple=True)
    i, j = (each.to(allowed.device)[b, tokens] for each, tokens in zip(positions, (row, column), strict=True))
    return lambda scores: scores.index_put(pairs, score_mod(scores[pairs], b, h, i, j).to(scores.dtype))


def _capped(q, k, scale, softcap):
    scores = q @ _per_query_head(k, q).mT * scale
    return scores if softcap is None else softcap * (scores / softcap).tanh()


def _softmax(q, k, allowed, scale, bias=(), softcap=None, modify=None):
    is_empty = ~allowed.any(-1, keepdim=True)
    scores = _capped(q, k, scale, softcap)
    scores = scores if modify is None else modify(scores)
    scores = sum((term.to(q.dtype) for term in bias), scores).masked_fill(~allowed & ~is_empty, -math.inf)
    return scores.softmax(-1).masked_fill(is_empty, 0), scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


def _unseen_keys(allowed, q, k):
    seen = allowed.any(-2).expand(*q.shape[:2], k.shape[2])
    return ~seen.unflatten(1, (k.shape[1], -1)).any(2)


def _magnitudes_of_terms(q, k, v, weights, lse, kept, scale, grad_out, grad_lse, bias):
    def per_kv_head(x):
        return x.unflatten(1, (k.shape[1], -1)).sum(2)

    keys, values = _per_query_head(k, q).abs(), _per_query_head(v, q).abs()
    d_scores = grad_out.abs() @ values.mT * kept
    if grad_lse is not None:
        d_scores += grad_lse.abs()[..., None]
    d_scores *= weights
    d_bias = {f"dbias{nth}": d_scores.sum_to_size(term.shape) for nth, term in enumerate(bias)}
    d_bias["dscores"] = d_scores
    d_scores, weights = d_scores * abs(scale), weights * kept
    return d_bias | {
        "out": weights @ values,
        "lse": lse.abs(),
        "dq": d_scores @ keys,
        "dk": per_kv_head(d_scores.mT @ q.abs()),
        "dv": per_kv_head(weights.mT @ grad_out.abs()),
    }


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0
