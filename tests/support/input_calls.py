"""Calls with inputs, as the kernels that they would launch on a card that is not there."""

import torch

import layoutc as lc
from ahead_of_time import Launch
from layoutc.backends import dispatch
from layoutc.backends.call import Arguments, Upstream
from layoutc.backends.prepare import prepare
from layoutc.ops.attention import checked
from layoutc.runtime.target import Target
from score_functions import POSITIONS

TOKENS = 4096


def _integers(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


def _calls(tokens):
    """The pattern, its inputs, the heads and KV heads, and other options."""
    flags, causal = {"g": _integers(1, tokens, dtype=torch.bool)}, lc.causal()
    packed = {"cu_seqlens": torch.tensor([0, 100, tokens]), "max_seqlen": tokens}

    def top(queries, keys, heads, k):
        listed = {"top": _integers(1, heads, -(-tokens // queries), k, dtype=torch.int64)}
        return lc.selected(input="top", queries=queries, keys=keys) & causal, listed

    everything = (lc.random(3, among="past") | lc.matrix(input="m") | ~top(1, 8, 1, 4)[0]) & lc.groups(input="ids")
    ids, matrix = (
        {"ids": _integers(1, tokens)},
        {"m": _integers(1, 1, 1, 1, dtype=torch.bool).expand(1, 1, tokens, tokens)},
    )
    every_option = {
        "starts": torch.tensor([3]),
        "key_padding_mask": flags["g"],
        "dropout_p": 0.1,
        "bias_0": [torch.zeros(tokens)] * 4,
    }
    scored = {"score_mod": POSITIONS.make(*POSITIONS.options("cpu")["captured"])}
    return {
        "blocks": (*top(128, 128, 4, 8), 4, 4, {}),
        "small blocks": (*top(32, 32, 4, 8), 4, 2, {}),
        "flags": (lc.window(before=256, after=256) | lc.global_(input="g"), flags, 4, 4, {}),
        "groups": (lc.groups(input="ids") & causal, ids, 4, 2, {}),
        "by query": (*top(1, 64, 1, 16), 16, 1, {}),
        "by rank": (*top(1, 128, 4, 2), 4, 4, {}),
        "single keys": (*top(1, 1, 1, 256), 32, 1, {}),
        "every option": (lc.matrix(input="m") & lc.groups(input="ids"), ids | matrix, 2, 1, every_option),
        "scored groups": (lc.groups(input="ids") & causal, ids, 2, 1, packed | scored),
        "scored by query": (*top(1, 64, 1, 16), 16, 1, {"starts": torch.tensor([3])} | scored),
        "draws": (lc.load("bigbird"), None, 4, 4, packed),
        "everything": (
            lc.heads(everything, causal & lc.groups(input="ids")),
            ids | matrix | top(1, 8, 1, 4)[1],
            2,
            1,
            every_option,
        ),
    }


NAMES = list(_calls(128))


def launches_of(name, backend, head_dim=64, dtype="bfloat16", tokens=TOKENS, capability=90, value_dim=None, **changes):
    pattern, inputs, heads, kv_heads, options = _calls(tokens)[name]
    q, k = (torch.empty(1, each, tokens, head_dim, dtype=getattr(torch, dtype)) for each in (heads, kv_heads))
    v = k.new_empty((*k.shape[:3], value_dim or head_dim))
    given = checked(Arguments(q, k, v, digest=pattern.digest, backend=backend, **options), pattern, inputs)
    launches, call = [], prepare(given, may_decode=False, is_fused=True)
    target = Target(capability, 132, launch=lambda *launch: launches.append(Launch(*launch, capability)), **changes)
    out, lse = dispatch.fused_forward(call, target)
    wanted = sum(each.requires_grad << nth for nth, each in enumerate(given.learnable))
    dispatch.fused_backward(call, Upstream(out, None, lse, out, wanted), target)
    return launches
