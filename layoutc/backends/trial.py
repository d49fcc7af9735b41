"""Compares the Hopper kernels with the portable ones on a small, made-up call of a given kind."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

from layoutc.backends import fused
from layoutc.backends.call import Call, Dropout, Scoring, Sequences
from layoutc.backends.target import Target, target_of
from layoutc.backends.trust import Kind
from layoutc.language.constructors import chunks, global_, stride, window
from layoutc.layout.build import compile
from layoutc.layout.capacity import natural_layout

# Ragged, and long enough for the planner to reorder, for every ring to wrap and for each program to take many items.
TOKENS = 2000
MULTIPROCESSORS = 3
_HEADS, _KV_HEADS = 4, 2
_RESULTS = ("output", "dQ", "dK", "dV")
# The paths sum in different orders, which moves a token's vector by a few roundings at most.
_MOST_ROUNDINGS_APART = 4


class Unbuilt(Exception):
    """The Hopper kernels did not compile or launch."""


def compare_paths(kind: Kind, device: torch.device) -> str | None:
    """What is wrong with the Hopper kernels' results, or None."""
    call, grad_out = made_up_call(kind, device)
    target = replace(target_of(device), multiprocessors=MULTIPROCESSORS, card=None)
    expected = _results(call, grad_out, target)
    try:
        found = _results(replace(call, backend="hopper"), grad_out, target)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        raise Unbuilt(f"they raise {type(error).__name__}: {last_line}") from error
    for name, got, wanted in zip(_RESULTS, found, expected, strict=True):
        sizes = wanted.float().norm(dim=-1)
        worst = float(((got.float() - wanted.float()).norm(dim=-1) / (sizes + sizes.mean())).max())
        if not worst <= _MOST_ROUNDINGS_APART * torch.finfo(kind.dtype).eps:
            return f"their {name} differs from the portable kernels' by {worst:.0%}"
    return None


def _results(call: Call, grad_out: Tensor, target: Target) -> tuple[Tensor, ...]:
    fused.compile_ahead(call, target, with_backward=True)
    out, lse = fused.forward(call, target)
    return out, *fused.backward(call, out, lse, grad_out, None, target)


def made_up_call(kind: Kind, device: torch.device) -> tuple[Call, Tensor]:
    """And a gradient for its output. Leaves the global random stream alone."""
    generator = torch.Generator().manual_seed(0)
    # A global row is split only if it is long, and far longer than the others.
    tokens, period = (2 * TOKENS, 16) if kind.has_splits else (TOKENS, 4)

    def random(*shape: int, dtype: torch.dtype = kind.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    q, k, v, grad_out = (random(1, heads, tokens, kind.head_dim) for heads in (_HEADS, _KV_HEADS, _KV_HEADS, _HEADS))
    pattern = stride(period) if kind.is_reordered else window(before=300, after=70)
    if kind.has_passes:
        pattern = chunks(128) | stride(16)
    if kind.has_splits:
        pattern |= global_(first=8)
    padding = random(1, tokens) > 1 if kind.has_padding else None
    sequences = scoring = dropout = None
    if kind.has_sequences:
        bounds = torch.tensor([0, 90, tokens // 2, tokens - 10], dtype=torch.int32, device=device)
        sequences, layout = Sequences(bounds, None, 0, tokens), natural_layout(pattern, tokens, _HEADS)
    else:
        layout = compile(pattern, tokens, _HEADS)
    if kind.has_dropout:
        draw = functools.partial(torch.randint, -(1 << 31), 1 << 31, generator=generator, dtype=torch.int32)
        words = draw((1, _HEADS, 2 * tokens), device="cpu").to(device) | 1
        dropout = Dropout(0.25, words[:, :, :tokens, None], words[:, :, None, tokens:])
    if dropout or kind.bias_terms:
        bias = tuple(random(1, 1, 1, tokens, dtype=torch.float32) for _ in range(kind.bias_terms))
        scoring = Scoring(bias=bias, dropout=dropout, bias_gradients=(None,) * len(bias))
    return Call(q, k, v, padding, layout, kind.head_dim**-0.5, scoring, sequences), grad_out
