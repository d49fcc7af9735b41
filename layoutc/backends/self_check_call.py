"""Compares the Hopper kernels with the portable ones on a small, made-up call of a given kind."""

from __future__ import annotations

import importlib
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layoutc.backends.call import Arguments, Call, Sequences, Upstream
from layoutc.backends.portable import attention as portable
from layoutc.language.constructors import chunks, global_, stride, window
from layoutc.layout.build import compile
from layoutc.layout.capacity import layout_for
from layoutc.runtime.building import build_side_by_side
from layoutc.runtime.target import Target, target_of

# Ragged, and long enough for the planner to reorder, for every ring to wrap and for each program to take many items.
TOKENS = 2000
MULTIPROCESSORS = 3
_HEADS, _KV_HEADS = 4, 2
_RESULTS = ("output", "dQ", "dK", "dV")
# The families sum in different orders, which moves a token's vector by a few roundings at most.
_MOST_ROUNDINGS_APART = 4


class Kind(NamedTuple):
    """What decides the inner loops of a call's kernels."""

    dtype: torch.dtype
    head_dim: int
    is_reordered: bool
    has_passes: bool
    has_splits: bool
    has_padding: bool
    is_fitted: bool
    is_packed: bool
    has_dropout: bool
    bias_terms: int

    def __str__(self) -> str:
        features = {
            "reordered tokens": self.is_reordered,
            "several passes": self.has_passes,
            "split rows": self.has_splits,
            "padding": self.has_padding,
            "a fitted plan": self.is_fitted,
            "packed documents": self.is_packed,
            "dropout": self.has_dropout,
            f"bias terms: {self.bias_terms}": self.bias_terms,
        }
        basics = (str(self.dtype).removeprefix("torch."), f"head size {self.head_dim}")
        return ", ".join((*basics, *(name for name, is_used in features.items() if is_used)))


class Unbuilt(Exception):
    """The Hopper kernels did not compile or launch."""


def compare_families(kind: Kind, device: torch.device) -> str | None:
    """What is wrong with the Hopper kernels' results, or None."""
    call, grad_out = made_up_call(kind, device)
    target = replace(target_of(device), multiprocessors=MULTIPROCESSORS, card=None)
    expected = _results(portable, call, grad_out, target)
    try:
        found = _results(importlib.import_module("layoutc.backends.hopper.attention"), call, grad_out, target)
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


def _results(family: ModuleType, call: Call, grad_out: Tensor, target: Target) -> tuple[Tensor, ...]:
    def both_passes(target: Target) -> tuple[Tensor, ...]:
        out, lse = family.forward(call, target)
        backward_call = replace(call, bias_gradients=(None,) * len(call.given.bias))
        return out, *family.backward(backward_call, Upstream(grad_out, None, lse, out), target)

    build_side_by_side(both_passes, target, call.q.device)
    return both_passes(target)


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
    sequences, options = None, dict[str, Any]()
    if kind.is_packed:
        bounds = torch.tensor([0, 90, tokens // 2, tokens - 10], dtype=torch.int32, device=device)
        sequences, layout = Sequences(bounds, None, 0, tokens), layout_for(pattern, tokens, _HEADS)
    elif kind.is_fitted:
        sequences, layout = Sequences(None, None, 0, tokens, tokens), layout_for(pattern, tokens, _HEADS)
    else:
        layout = compile(pattern, tokens, _HEADS)
    if kind.has_dropout:
        shape = (1, _HEADS, 2 * tokens)
        words = torch.randint(-(1 << 31), 1 << 31, shape, generator=generator, dtype=torch.int32, device="cpu") | 1
        query_words, key_words = words.to(device).chunk(2, dim=2)
        options = {"dropout_p": 0.25, "query_words": query_words[..., None], "key_words": key_words[:, :, None]}
    options |= {f"bias_{nth}": random(1, 1, 1, tokens, dtype=torch.float32) for nth in range(kind.bias_terms)}
    return Call(Arguments(q, k, v, key_padding_mask=padding, backend="hopper", **options), layout, sequences), grad_out
