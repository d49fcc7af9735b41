"""A sample of each kind of pattern that is planned on the device."""

import numpy as np

DRAWS = {
    "blocks": {
        "block": 16,
        "any": [{"random": {"per_row": 2, "per_head": True, "seed": 2**64 - 5}}, {"chunks": {"size": 1}}],
    },
    "tokens": {"random": {"per_row": 3, "seed": 7}},
    "most keys": {"block": 4, "random": {"per_row": 7}},
    "forbidden": {"not": {"block": 5, "random": {"per_row": 2}}},
}
LONGFORMER = {"any": [{"window": {"before": 9, "after": 9}}, {"global": {"input": "g"}}]}


def top(queries, keys):
    return {"causal": True, "pattern": {"selected": {"input": "top", "queries": queries, "keys": keys}}}


def lists(shape, blocks, seed=0):
    """With a first block that all share, so that no row is empty. Gaps and repeats come by chance."""
    listed = np.random.default_rng(seed).integers(-1, blocks, shape)
    listed[..., -1] = 0
    return {"top": listed}


def flags(batch, tokens, seed=0):
    return {"g": np.random.default_rng(seed).random((batch, tokens)) < 0.05}


def ids(*shape, seed=0):
    return {"ids": np.random.default_rng(seed).integers(-1, 3, shape)}


def kinds(tokens):
    """The spec, its inputs, the heads and the KV heads. Each takes another way through the kernels."""
    matrix = {"m": np.random.default_rng(0).random((1, 1, tokens, tokens)) < 0.3}
    return {
        "flags": (LONGFORMER, flags(1, tokens), 1, 1),
        "by query": (top(1, 16), lists((1, 1, tokens, 2), -(-tokens // 16)), 4, 1),
        "groups": ({"groups": {"input": "ids"}}, ids(1, 2, tokens), 2, 1),
        "matrix": ({"matrix": {"input": "m"}}, matrix, 2, 2),
        "by long rank": (top(1, 128), lists((1, 1, tokens, 2), -(-tokens // 128)), 1, 1),
        "blocks": (top(64, 64), lists((1, 1, -(-tokens // 64), 2), -(-tokens // 64)), 2, 1),
        "by rank": (top(1, 32), lists((1, 1, tokens, 3), -(-tokens // 32)), 1, 1),
        "by query in whole tiles": (top(1, 64), lists((1, 1, tokens, 2), -(-tokens // 64)), 16, 1),
        "blocks and a window": (
            {"any": [top(64, 64)["pattern"], {"window": {"last": 9}}]},
            lists((1, 1, -(-tokens // 64), 1), -(-tokens // 64)),
            1,
            1,
        ),
        "flags and a stride": ({"any": [{"stride": {"every": 8}}, {"global": {"input": "g"}}]}, flags(1, tokens), 1, 1),
        "single keys": (top(1, 1), lists((1, 1, tokens, 5), tokens), 2, 1),
    }


KINDS = list(kinds(64))


def call_of(target, kind, tokens=None, dim=16, **sizes):
    """The interpreter takes a program for each query of some kinds."""
    tokens = tokens or (20 if target.is_interpreted and kind.startswith(("by query", "single")) else target.tokens)
    spec, inputs, heads, kv_heads = kinds(tokens)[kind]
    return spec, inputs, *target.inputs(1, heads, tokens, dim, kv_heads=kv_heads, **sizes)
