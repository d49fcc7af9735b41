"""`attention`, the one entry point to the fused op."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict, Unpack, overload

import torch
from torch import Tensor

from layoutc import registry
from layoutc.backends.availability import BACKEND_NAMES
from layoutc.backends.bounds import check_offset, longest_document
from layoutc.backends.call import TENSOR_COUNT, Arguments
from layoutc.backends.dispatch import find_replay
from layoutc.backends.paging import with_stand_ins
from layoutc.backends.staged.attention import refuse_unserved
from layoutc.language.nodes import Pattern
from layoutc.layout.layout import Layout
from layoutc.layout.request import checked_layer, not_a_pattern, whole_number
from layoutc.ops import checks
from layoutc.ops.fused_attention import attend, attend_eagerly
from layoutc.ops.score_mod import checked_score_mod
from layoutc.ops.staged_attention import staged_attention
from layoutc.ops.tracing import is_traced
from layoutc.runtime import replay

_LN_2 = math.log(2)
_SLOPES = Arguments._fields.index("alibi_slopes")


class _Options(TypedDict):
    layer: NotRequired[int | None]
    inputs: NotRequired[Mapping[str, Tensor] | None]
    scale: NotRequired[float | None]
    dropout_p: NotRequired[float]
    key_padding_mask: NotRequired[Tensor | None]
    cu_seqlens: NotRequired[Tensor | None]
    max_seqlen: NotRequired[int | None]
    starts: NotRequired[Tensor | None]
    q_offset: NotRequired[int | Tensor | None]
    page_table: NotRequired[Tensor | None]
    bias: NotRequired[Tensor | Sequence[Tensor] | None]
    alibi_slopes: NotRequired[Tensor | None]
    softcap: NotRequired[float | None]
    score_mod: NotRequired[Callable[..., Tensor] | None]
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
    inputs: Mapping[str, Tensor] | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    starts: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    page_table: Tensor | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    return_lse: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q @ k.T) @ v over the pairs that `pattern` allows. A query with no allowed key gives zeros.

    Args:
        q: [batch, heads, queries, dim], or [batch, queries, dim] for one head. Any strides.
        k, v: [batch, kv_heads, keys, dim]. Query head h reads KV head h // (heads // kv_heads). v may have a dim of its
            own, which the output takes.
        pattern: a pattern, which is compiled on first use and cached, or a layout for these lengths.
        layer: which layer this is, for a pattern that has `layers`.
        inputs: a tensor for each name that the pattern's nodes give as their `input`.
        scale: by default dim ** -0.5.
        dropout_p: the chance that a weight is dropped. Pass 0 outside training.
        key_padding_mask: bool [batch, keys], True for the keys to ignore. It does not shift positions.
        cu_seqlens: int32 [documents + 1], from 0. Each document of a batch of 1 attends as it would alone.
        max_seqlen: a bound on the documents' lengths. With it, the call does not wait for a GPU.
        starts: int32 [batch], each row's first real token. Positions count from there.
        q_offset: the position of the first query. By default the last query lines up with the last key.
            A tensor [batch] gives each row its own, and its keys then end with its last query.
        page_table: integers [batch, pages of a row], with a `q_offset`. k and v are then [pages, kv_heads, page size,
            dim], and there are no gradients.
        bias: up to four terms that are added to the scores. Each broadcasts to [batch, heads, queries, keys].
        alibi_slopes: [heads] or [batch, heads]. Subtracts slope * |query's position - key's| from each score.
        softcap: turns each scaled product s into softcap * tanh(s / softcap), before anything is added.
        score_mod: FlexAttention's function of (score, b, h, q_idx, kv_idx), after `softcap`, before ALiBi and `bias`.
            The tensors that it captures are read at each call, and get gradients.
        return_lse: also return the natural log of each query's normaliser, [batch, heads, queries].
        backend: "hopper", "triton", "staged", "torch", or "auto" for the fastest that applies.
    """
    if not isinstance(pattern, (Pattern, Layout)):
        raise not_a_pattern(pattern, "a Pattern or a Layout")
    if not isinstance(return_lse, bool):
        raise TypeError(f"return_lse must be a bool, got {type(return_lse).__name__}")
    offset: Any = (q_offset, None) if q_offset is not None and isinstance(q_offset, Tensor) else (None, q_offset)
    # Keywords would add a twentieth to a small call's time. The checks fill in the fields that are None here.
    fields = (
        q, k, v, bias, None, None, None, key_padding_mask, alibi_slopes, None, None, cu_seqlens, starts, offset[0],
        page_table, None, None, None, None, None, pattern.digest, layer, offset[1], max_seqlen, scale, softcap,
        dropout_p, backend, score_mod,
    )  # fmt: skip
    return attend_or_replay(fields, pattern, inputs, return_lse)


def attend_or_replay(fields: tuple[Any, ...], pattern: Pattern | Layout, inputs: Any, return_lse: bool) -> Any:
    """`fields` are those of `Arguments`, as the caller gave them."""
    q = fields[0]
    # Arguments that equal those of a recorded call are valid. The checks give slopes a shape that callers may not.
    if fields[_SLOPES] is None and inputs is None and fields[-1] is None and not is_traced():
        signature, tensors = replay.split(fields, TENSOR_COUNT)
        run = find_replay(replay.key_of(signature, tensors), signature)
        if run is not None and not checks.is_autocast(q):
            results = attend_eagerly(signature, tensors, pattern, return_lse, run)
            return with_natural_log(results) if return_lse else results

    given = checked(Arguments._make(fields), pattern, inputs)
    if given.backend == "staged":
        results = staged_attention(given._replace(backend="auto"))
    else:
        results = attend(given, pattern, return_lse)
        results = with_natural_log(results) if return_lse else (results,)
    if q.ndim == 3:
        results = [result.squeeze(1) for result in results[: 1 + return_lse]]
    return (results[0], results[1]) if return_lse else results[0]


def with_natural_log(results: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return results[0], results[1] * _LN_2


def checked(given: Arguments, pattern: Pattern | Layout, inputs: Any = None) -> Arguments:
    """From what the caller gave. Whatever already has the form that backends take is left as it is."""
    checks.check_choice("backend", given.backend, BACKEND_NAMES)
    if given.page_table is not None:
        return _checked_paged(given, pattern, inputs)
    q, k, v = checks.checked_qkv(given.q, given.k, given.v)
    if inputs is not None:
        given = given._replace(**checks.checked_inputs(inputs, pattern if isinstance(pattern, Pattern) else None, q))
    if given.backend == "staged":
        refuse_unserved(given)
    if given.key_padding_mask is not None:
        checks.check_key_padding_mask(given.key_padding_mask, k)
    if isinstance(pattern, Pattern):
        checked_layer(pattern, given.layer)
        layer = None if given.layer is None else whole_number(given.layer, "layer", 0)
        if not torch.compiler.is_compiling():
            registry.register(pattern.digest, pattern)  # So that an error names this one's file.
    else:
        layer = None if given.layer is None else checked_layer(pattern.pattern, given.layer)
    terms = checks.checked_bias(given.bias_0, q, k, has_heads=given.q.ndim == 4)
    fields: dict[str, Any] = {"q": q, "k": k, "v": v, "bias_0": None, "layer": layer}
    fields.update({f"bias_{nth}": term for nth, term in enumerate(terms)})
    fields.update(_checked_packing(given, q, k) | _checked_offset(given, q))
    fields.update(
        alibi_slopes=None if given.alibi_slopes is None else checks.checked_slopes(given.alibi_slopes, q),
        starts=None if given.starts is None else checks.checked_starts(given.starts, q),
        scale=checks.checked_scale(given.scale),
        softcap=checks.checked_softcap(given.softcap),
        dropout_p=checks.checked_dropout(given.dropout_p),
    )
    if given.score_mod is not None:
        fields["score_mod"] = checked_score_mod(given.score_mod, q)
    if fields["dropout_p"] > 0:
        fields.update(draw_dropout_words(q, k))
    return given._replace(**fields)


def _checked_paged(given: Arguments, pattern: Pattern | Layout, inputs: Any) -> Arguments:
    if given.backend == "staged":
        refuse_unserved(given)
    if given.slot_heads is None:
        checks.check_pages(given.q, given.k, given.v, given.page_table)
    if given.q_offset is None and given.q_offset_tensor is None:
        raise ValueError("page_table needs q_offset, which says where each row's keys end")
    usual = checked(with_stand_ins(given)._replace(page_table=None), pattern, inputs)
    if usual.q.dtype != given.k.dtype:
        raise TypeError(
            f"under autocast q becomes {usual.q.dtype}, but the pages are {given.k.dtype} and are not copied"
        )
    q, offset = usual.q, usual.q_offset_tensor
    if offset is None:
        assert usual.q_offset is not None
        check_offset(usual.q_offset, q.shape[2], usual.k.shape[2])
        offset = torch.full((), usual.q_offset, device=q.device)
    if offset.shape != q.shape[:1] or offset.device != q.device:
        offset = offset.to(q.device).flatten().expand(len(q)).contiguous()
    return usual._replace(k=given.k, v=given.v, page_table=given.page_table, q_offset=None, q_offset_tensor=offset)


def draw_dropout_words(q: Tensor, k: Tensor) -> dict[str, Any]:
    """Torch's generator draws them, so checkpoints and CUDA graphs handle them."""
    queries = q.shape[2]
    words = torch.randint(-(1 << 31), 1 << 31, (*q.shape[:2], queries + k.shape[2]), dtype=torch.int32, device=q.device)
    words = words | 1
    return {"query_words": words[:, :, :queries, None], "key_words": words[:, :, None, queries:]}


def _checked_packing(given: Arguments, q: Tensor, k: Tensor) -> dict[str, Any]:
    longest = given.max_seqlen
    if given.cu_seqlens is None:
        if longest is not None:
            raise ValueError("max_seqlen bounds the documents of cu_seqlens, which was not given")
        return {}
    if given.starts is not None or given.q_offset is not None or given.q_offset_tensor is not None:
        raise ValueError("cu_seqlens sets every position, so it cannot go with starts or q_offset")
    cu_seqlens = checks.checked_cu_seqlens(given.cu_seqlens, q, k)
    # Under torch.jit.trace, a tensor's value would be fixed.
    if longest is not None and not (isinstance(longest, Tensor) and torch.jit.is_tracing()):
        return {"cu_seqlens": cu_seqlens, "max_seqlen": whole_number(longest, "max_seqlen", 1)}
    # Reading it here spares the backward pass a second wait. A tracer cannot, and leaves it to the op.
    return {"cu_seqlens": cu_seqlens, "max_seqlen": None if is_traced() else longest_document(cu_seqlens, k.shape[2])}


def _checked_offset(given: Arguments, q: Tensor) -> dict[str, Any]:
    tensor = given.q_offset_tensor
    if tensor is not None and tensor.ndim == 1 and len(tensor) == len(q) != 1:
        return {"q_offset_tensor": checks.checked_row_offsets(tensor, q)}
    if tensor is None or (tensor.is_cpu and not is_traced()):
        offset = checks.checked_q_offset(given.q_offset if tensor is None else tensor, q)
        return {"q_offset": offset, "q_offset_tensor": None}
    checks.check_q_offset_tensor(tensor)
    return {"q_offset_tensor": tensor if tensor.is_cpu else tensor.to(q.device)}
