"""Compares the Hopper kernels with the `torch` backend on a small, made-up call of a given kind."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layoutc.backends.call import Arguments, Call, Upstream
from layoutc.backends.prepare import prepare
from layoutc.backends.torch import attention as torch_backend
from layoutc.language.constructors import chunks, columns, global_, selected, stride, window
from layoutc.language.nodes import Pattern
from layoutc.layout.build import compile
from layoutc.layout.capacity import capacity_for
from layoutc.runtime.building import build_side_by_side
from layoutc.runtime.target import Target, target_of
from layoutc.schedule.settings import HopperKernel, HopperSettings

# Ragged, and long enough for the planner to reorder, for every ring to wrap and for each program to take many items.
TOKENS = 2000
MULTIPROCESSORS = 3
_HEADS = 2
# A selection of so many such blocks has more partial tiles than there is room for bitmasks.
_BLOCK, _KEY_BLOCK, _TOP = 128, 32, 20
_RESULTS = ("output", "dQ", "dK", "dV")
# Half precision moves a token's vector by a few roundings at most.
_MOST_ROUNDINGS_APART = 4


class Kind(NamedTuple):
    """What decides the inner loops of a call's kernels."""

    dtype: torch.dtype
    dims: tuple[int, int]
    is_backward: bool = False
    has_dq: bool = False
    is_grouped: bool = False
    is_reordered: bool = False
    has_passes: bool = False
    has_splits: bool = False
    has_runs: bool = False
    has_padding: bool = False
    is_fitted: bool = False
    is_packed: bool = False
    has_regions: bool = False
    has_terms: bool = False
    has_dropout: bool = False
    bias_terms: int = 0
    adds_dq: bool = False
    has_score_function: bool = False
    # The number and dtype of each term of the bias that is a matrix.
    matrices: tuple[tuple[int, torch.dtype], ...] = ()

    def __str__(self) -> str:
        features = {
            "dK and dV": self.is_backward,
            "dQ": self.has_dq,
            "ordered adds to dQ": self.adds_dq,
            "grouped heads": self.is_grouped,
            "reordered tokens": self.is_reordered,
            "several passes": self.has_passes,
            "split rows": self.has_splits,
            "runs of tiles": self.has_runs,
            "padding": self.has_padding,
            "a fitted plan": self.is_fitted,
            "packed documents": self.is_packed,
            "a negative `at`": self.has_regions,
            "inputs": self.has_terms,
            "a score function": self.has_score_function,
            "dropout": self.has_dropout,
            f"bias terms: {self.bias_terms}": self.bias_terms,
            **{f"term {nth} a matrix of {dtype}": True for nth, dtype in self.matrices},
        }
        basics = (
            str(self.dtype).removeprefix("torch."),
            "head size " + " and ".join(map(str, dict.fromkeys(self.dims))),
        )
        return ", ".join((*basics, *(name for name, is_used in features.items() if is_used)))


class Unbuilt(Exception):
    """The Hopper kernels did not compile or launch."""


def start_building(kind: Kind, target: Target, device: torch.device) -> None:
    """For a target that only builds. What fails here fails again in `compare`, which reports it."""
    call, grad_out = made_up_call(kind, device)
    with contextlib.suppress(Exception):
        _on_hopper(kind, call, grad_out, target)


def compare(kind: Kind, device: torch.device) -> str | None:
    """What is wrong with the Hopper kernels' results, or None."""
    call, grad_out = made_up_call(kind, device)
    try:
        build_side_by_side(lambda target: _on_hopper(kind, call, grad_out, target), target_of(device), device)
        found = _on_hopper(kind, call, grad_out, target_of(device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        raise Unbuilt(f"they raise {type(error).__name__}: {last_line}") from error
    for name, got, wanted in zip(_RESULTS, found, _on_the_cpu(kind, call.given, grad_out), strict=False):
        sizes = wanted.norm(dim=-1)
        worst = float(((got.cpu().float() - wanted).norm(dim=-1) / (sizes + sizes.mean())).max())
        if not worst <= _MOST_ROUNDINGS_APART * torch.finfo(kind.dtype).eps:
            return f"their {name} differs from plain PyTorch's by {worst:.0%}"
    return None


def small_card(kind: Kind, target: Target) -> Target:
    """On which so short a call has the launches of a long one."""

    def settings(kernel: HopperKernel, width: int) -> HopperSettings:
        recorded = target.hopper_settings(kernel, width)
        return replace(recorded, always_has_runs=kind.has_runs, fewest_steps=0 if kind.adds_dq else math.inf)

    return replace(target, multiprocessors=MULTIPROCESSORS, card=None, hopper_settings=settings)


def _on_hopper(kind: Kind, call: Call, grad_out: Tensor, target: Target) -> tuple[Tensor, ...]:
    hopper, target = importlib.import_module("layoutc.backends.hopper.attention"), small_card(kind, target)
    out, lse = hopper.forward(call, target)
    if not kind.is_backward:
        return (out,)
    return out, *hopper.backward(_without_bias_gradients(call), Upstream(grad_out, None, lse, out), target)


def _on_the_cpu(kind: Kind, given: Arguments, grad_out: Tensor) -> tuple[Tensor, ...]:
    """In float32. It compiles nothing, and shares no toolchain with the kernels."""

    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to("cpu", torch.float32 if value.is_floating_point() else None)

    call = prepare(Arguments(*map(moved, given)), may_decode=False, is_fused=False)
    assert call is not None
    out, lse = torch_backend.forward(call)
    if not kind.is_backward:
        return (out,)
    return out, *torch_backend.backward(_without_bias_gradients(call), Upstream(moved(grad_out), None, lse, out))


def _without_bias_gradients(call: Call) -> Call:
    return replace(call, bias_gradients=(None,) * len(call.given.bias))


@functools.cache
def _pattern(kind: Kind) -> Pattern:
    """Kept, since the registry holds patterns weakly."""
    pattern = stride(16 if kind.has_splits else 4) if kind.is_reordered else window(before=300, after=70)
    if kind.adds_dq:
        pattern = window(before=900, after=70)
    if kind.has_passes:
        pattern = chunks(128) | stride(16)
    if kind.has_splits:
        pattern |= global_(first=8)
    if kind.has_terms:
        pattern |= columns(input="flags") | selected(input="top", queries=_BLOCK, keys=_KEY_BLOCK)
    return pattern | columns(at=[-1]) if kind.has_regions else pattern


def made_up_call(kind: Kind, device: torch.device) -> tuple[Call, Tensor]:
    """And a gradient for its output. Leaves the global random stream alone."""
    generator = torch.Generator().manual_seed(0)
    # A global row is split only if it is long, and far longer than the others.
    tokens, kv_heads = 2 * TOKENS if kind.has_splits else TOKENS, 1 if kind.is_grouped else _HEADS
    if kind.has_terms and not kind.is_fitted:
        tokens = capacity_for(tokens)  # A layout takes no inputs, and a pattern is exact only at such a length.

    def random(*shape: int, dtype: torch.dtype = kind.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    q, k, grad_out, v = (random(1, heads, tokens, dim) for dim in kind.dims for heads in (_HEADS, kv_heads))
    if not kind.is_backward:
        k[:, :, ::150] *= 5  # So that peaks rise in the middle of a row.
    source = _pattern(kind) if kind.is_fitted or kind.has_terms else compile(_pattern(kind), tokens, _HEADS)
    options: dict[str, Any] = {"digest": source.digest, "backend": "hopper" if kind.has_dq else "auto"}
    if kind.has_padding:
        options["key_padding_mask"] = random(1, tokens) > 1
    if kind.has_terms:
        shape = (1, kv_heads, -(-tokens // _BLOCK), _TOP)
        top = torch.randint(tokens // _KEY_BLOCK, shape, generator=generator, device="cpu")
        options |= {"inputs_0": random(1, tokens) > 2, "inputs_1": top.to(device)}
    if kind.is_packed:
        bounds = torch.tensor([0, 90, tokens // 2, tokens - 10], dtype=torch.int32, device=device)
        options |= {"cu_seqlens": bounds, "max_seqlen": tokens}
    if kind.has_dropout:
        size = (1, _HEADS, 2 * tokens)
        words = torch.randint(-(1 << 31), 1 << 31, size, generator=generator, dtype=torch.int32, device="cpu") | 1
        query_words, key_words = words.to(device).chunk(2, dim=2)
        options |= {"dropout_p": 0.25, "query_words": query_words[..., None], "key_words": key_words[:, :, None]}
    if kind.has_score_function:
        options |= {"softcap": 3.0, "alibi_slopes": random(1, _HEADS, 1, 1, dtype=torch.float32).abs() / tokens * 4}
    options |= {f"bias_{nth}": random(1, 1, 1, tokens, dtype=torch.float32) for nth in range(kind.bias_terms)}
    options |= {f"bias_{nth}": random(1, 1, tokens, tokens, dtype=dtype) for nth, dtype in kind.matrices}
    call = prepare(Arguments(q, k, v, **options), may_decode=False, is_fused=True)
    assert call is not None
    return call, grad_out
