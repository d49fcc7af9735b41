"""`attention`, the one entry point to the fused op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict, Unpack, cast, overload

import torch
from torch import Tensor

from layoutc import registry
from layoutc.backends.bounds import longest_document
from layoutc.backends.choice import BACKEND_NAMES
from layoutc.language.nodes import Pattern
from layoutc.layout.layout import Layout
from layoutc.layout.request import checked_layer, not_a_pattern, whole_number
from layoutc.ops import inputs, repeats
from layoutc.ops.library import attend
from layoutc.ops.request import Arguments, bias_fields, draw_dropout_words
from layoutc.ops.staged_attention import staged_attention
from layoutc.ops.tracing import is_traced


class _Options(TypedDict):
    layer: NotRequired[int | None]
    scale: NotRequired[float | None]
    dropout_p: NotRequired[float]
    key_padding_mask: NotRequired[Tensor | None]
    cu_seqlens: NotRequired[Tensor | None]
    max_seqlen: NotRequired[int | None]
    starts: NotRequired[Tensor | None]
    q_offset: NotRequired[int | Tensor | None]
    bias: NotRequired[Tensor | Sequence[Tensor] | None]
    alibi_slopes: NotRequired[Tensor | None]
    softcap: NotRequired[float | None]
    backend: NotRequired[str]


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | Layout,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | Layout,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | Layout,
    *,
    layer: int | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    starts: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q @ k.T) @ v over the pairs that `pattern` allows. A query with no allowed key gives zeros.

    Args:
        q: [batch, heads, queries, dim], or [batch, queries, dim] for one head. Any strides.
        k, v: [batch, kv_heads, keys, dim]. Query head h reads KV head h // (heads // kv_heads).
        pattern: a pattern, which is compiled on first use and cached, or a layout for these lengths.
        layer: which layer this is, for a pattern that has `layers`.
        scale: by default dim ** -0.5.
        dropout_p: the chance that a weight is dropped. Pass 0 outside training.
        key_padding_mask: bool [batch, keys], True for the keys to ignore. It does not shift positions.
        cu_seqlens: int32 [documents + 1], from 0. Each document of a batch of 1 attends as it would alone.
        max_seqlen: a bound on the documents' lengths. With it, the call does not wait for a GPU.
        starts: int32 [batch], each row's first real token. Positions count from there.
        q_offset: the position of the first query. By default the last query lines up with the last key.
        bias: up to four terms that are added to the scores. Each broadcasts to [batch, heads, queries, keys].
        alibi_slopes: [heads] or [batch, heads]. Subtracts slope * |query's position - key's| from each score.
        softcap: turns each scaled product s into softcap * tanh(s / softcap), before anything is added.
        return_lse: also return the natural log of each query's normaliser, [batch, heads, queries].
        backend: "hopper", "triton", "staged", "torch", or "auto" for the fastest that applies.
    """
    if not isinstance(pattern, (Pattern, Layout)):
        raise not_a_pattern(pattern, "a Pattern or a Layout")
    key = extras = None
    # Without max_seqlen, the layout depends on the values of cu_seqlens.
    if not is_traced() and bias is None and alibi_slopes is None and (cu_seqlens is None or max_seqlen is not None):
        on_host, on_device = (q_offset, None) if q_offset is None or type(q_offset) is int else (None, q_offset)
        if not (key_padding_mask is None and cu_seqlens is None and starts is None and on_device is None):
            extras = repeats.Extras(key_padding_mask, None, cu_seqlens, starts, cast("Tensor | None", on_device))
        options = (layer, scale, dropout_p, max_seqlen, on_host, softcap, return_lse, backend)
        key = repeats.key_of(q, k, v, pattern, extras, options)
        if key is not None and (returned := repeats.repeat(key, q, k, v, pattern, extras, return_lse)) is not None:
            return returned

    inputs.check_choice("backend", backend, BACKEND_NAMES)
    if not isinstance(return_lse, bool):
        raise TypeError(f"return_lse must be a bool, got {type(return_lse).__name__}")
    queries, keys, values = inputs.checked_qkv(q, k, v)
    if key_padding_mask is not None:
        inputs.check_key_padding_mask(key_padding_mask, keys)
    if isinstance(pattern, Pattern):
        layer = checked_layer(pattern, layer)
        if not torch.compiler.is_compiling():
            registry.register(pattern.digest, pattern)  # So that an error names this one's file.
    elif layer is not None:
        layer = checked_layer(pattern.pattern, layer)
    dropout_p = inputs.checked_dropout(dropout_p)
    if backend == "staged":
        unserved = {"dropout_p": dropout_p or None, "cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen}
        _refuse_for_staged(unserved | {"starts": starts, "alibi_slopes": alibi_slopes, "softcap": softcap})
    cu_seqlens, max_seqlen = _checked_packing(cu_seqlens, max_seqlen, starts, q_offset, queries, keys)
    offset_tensor, offset = _checked_offset(q_offset, queries)
    given = Arguments(
        queries,
        keys,
        values,
        **bias_fields(inputs.checked_bias(bias, queries, keys, has_heads=q.ndim == 4)),
        key_padding_mask=key_padding_mask,
        alibi_slopes=None if alibi_slopes is None else inputs.checked_slopes(alibi_slopes, queries),
        cu_seqlens=cu_seqlens,
        starts=None if starts is None else inputs.checked_starts(starts, queries),
        q_offset_tensor=offset_tensor,
        digest=pattern.digest,
        layer=layer,
        q_offset=offset,
        max_seqlen=max_seqlen,
        scale=inputs.checked_scale(scale),
        softcap=inputs.checked_softcap(softcap),
        dropout_p=dropout_p,
        backend="auto" if backend == "staged" else backend,
        dropout_words=draw_dropout_words(queries, keys) if dropout_p > 0 else None,
    )
    lse: Tensor | None
    if backend == "staged":
        out, lse = staged_attention(given)
    else:
        out, lse = attend(given) if key is None else repeats.attend_and_learn(key, (q, k, v), extras, given)
    lse = None if not return_lse else lse if backend == "staged" else lse * math.log(2)
    if q.ndim == 3:
        out, lse = out.squeeze(1), None if lse is None else lse.squeeze(1)
    return out if lse is None else (out, lse)


def _refuse_for_staged(options: dict[str, object]) -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"backend='staged' does not take {name}. The other backends do.")


def _checked_packing(
    cu_seqlens: Tensor | None, max_seqlen: int | None, starts: object, q_offset: object, q: Tensor, k: Tensor
) -> tuple[Tensor | None, int | None]:
    if cu_seqlens is None:
        if max_seqlen is not None:
            raise ValueError("max_seqlen bounds the documents of cu_seqlens, which was not given")
        return None, None
    if starts is not None or q_offset is not None:
        raise ValueError("cu_seqlens sets every position, so it cannot go with starts or q_offset")
    cu_seqlens = inputs.checked_cu_seqlens(cu_seqlens, q, k)
    # Under torch.jit.trace, a tensor's value would be fixed.
    if max_seqlen is not None and not (isinstance(max_seqlen, Tensor) and torch.jit.is_tracing()):
        return cu_seqlens, whole_number(max_seqlen, "max_seqlen", 1)
    # Reading it here spares the backward pass a second wait. A tracer cannot, and leaves it to the op.
    return cu_seqlens, None if is_traced() else longest_document(cu_seqlens, k.shape[2])


def _checked_offset(q_offset: int | Tensor | None, q: Tensor) -> tuple[Tensor | None, int | None]:
    if not isinstance(q_offset, Tensor) or (q_offset.is_cpu and not is_traced()):
        return None, inputs.checked_q_offset(q_offset, q)
    inputs.check_q_offset_tensor(q_offset)
    return q_offset if q_offset.is_cpu else q_offset.to(q.device), None
