"""`attention`, the one entry point to the fused op."""

from __future__ import annotations

import math
from typing import Literal, NotRequired, TypedDict, Unpack, overload

from torch import Tensor

from layoutc.backends.choice import BACKEND_NAMES
from layoutc.language.nodes import Pattern
from layoutc.layout.layout import Layout
from layoutc.layout.request import checked_layer, not_a_pattern
from layoutc.ops import inputs
from layoutc.ops.library import attention_op


class _Options(TypedDict):
    layer: NotRequired[int | None]
    scale: NotRequired[float | None]
    key_padding_mask: NotRequired[Tensor | None]
    q_offset: NotRequired[int | Tensor | None]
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
    key_padding_mask: Tensor | None = None,
    q_offset: int | Tensor | None = None,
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
        key_padding_mask: bool [batch, keys], True for the keys to ignore. It does not shift positions.
        q_offset: the position of the first query. By default the last query lines up with the last key.
        return_lse: also return the natural log of each query's normaliser, [batch, heads, queries].
        backend: "triton", "torch", or "auto" for the fastest that applies.
    """
    if not isinstance(pattern, Pattern | Layout):
        raise not_a_pattern(pattern, "a Pattern or a Layout")
    if not isinstance(backend, str) or backend not in BACKEND_NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, BACKEND_NAMES))}, got {backend!r}")
    if not isinstance(return_lse, bool):
        raise TypeError(f"return_lse must be a bool, got {type(return_lse).__name__}")
    queries, keys, values = inputs.checked_qkv(q, k, v)
    if key_padding_mask is not None:
        inputs.check_key_padding_mask(key_padding_mask, keys)
    if isinstance(pattern, Pattern):
        layer = checked_layer(pattern, layer)
    elif layer is not None:
        layer = checked_layer(pattern.pattern, layer)
    scale, q_offset = inputs.checked_scale(scale, queries.shape[3]), inputs.checked_q_offset(q_offset, queries.shape[2])

    out, lse = attention_op(queries, keys, values, key_padding_mask, pattern.digest, layer, q_offset, scale, backend)
    if q.ndim == 3:
        out, lse = out.squeeze(1), lse.squeeze(1)
    return (out, lse * math.log(2)) if return_lse else out
