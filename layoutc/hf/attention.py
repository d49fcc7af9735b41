"""The attention callback, which turns what a layer hands over into one call of `layoutc.attention`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from layoutc.hf.caches import refuse_lost_keys, span_of
from layoutc.hf.indexers import COUNTS_KEYWORD, checked_indices, outline_counts
from layoutc.hf.layers import INDICES, MARKS, TAG, Layer
from layoutc.hf.masks import MaskOutline, Reach
from layoutc.hf.passes import Pass, Rows, Span
from layoutc.hf.rows import rows_of
from layoutc.language.constructors import full
from layoutc.ops.attention import attention

PASS_KEYWORD = "layoutc_pass"

# Serves cross-attention, and modules that were given no pattern but share their config with some that were.
_DENSE = Layer(full(), 0, "auto")

_READ = {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "sliding_window"}
# Models hand these down to every backend, and they have no bearing on the result.
_IN_TRANSIT = {
    "cache_position",
    "deterministic",
    "encoder_attention_mask",
    "encoder_hidden_states",
    "input_ids",
    "logits_to_keep",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "position_embeddings",
    "return_dict",
    "seq_idx",
    "use_cache",
}


def attend(module: nn.Module, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    """While `fit` runs, a module's tag is a function that attends under several Layers."""
    tag = getattr(module, TAG, _DENSE)
    return tag(module, *arguments, **options) if callable(tag) else attend_under(tag, module, *arguments, **options)


def attend_under(
    layer: Layer | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, queries, heads, dim] and no weights."""
    indices = None
    if (counts := options.pop(COUNTS_KEYWORD, None)) is not None:
        indices = checked_indices(module, options.pop("indices", None))
        # The mask that came with the indices holds the same pairs.
        attention_mask = outline_counts(counts, options.get(PASS_KEYWORD), query, key.shape[2])
    mask = _checked_mask(module, attention_mask, query, is_causal, options.get("sliding_window"))
    forward = options.pop(PASS_KEYWORD, None) or _unannounced_pass(mask, options)
    _refuse_unknown(module, options, forward)
    reach = Reach(mask.reach.causal or bool(is_causal), *mask.reach[1:])
    if forward.cache is not None and layer is not None:
        if dropout:
            raise NotImplementedError("layoutc.hf.Cache cannot serve attention dropout: call model.eval() first")
        rows = rows_of(forward, mask, query, options)
        attend_to_cache, of_padding = forward.cache._attention(module, layer, reach, mask, rows, query.device)
        of_scores = {"scale": scaling, "softcap": softcap, "bias": position_bias, "backend": layer.backend}
        return _weighted_values(query, key, value, s_aux, of_scores | of_padding, attend_to_cache), None
    span = mask.span if attention_mask is None or layer is None else span_of(mask, forward, key.shape[2])
    padding = _checked_padding(module, mask, span, key)
    scoring: dict[str, Any] = {"dropout_p": dropout, "scale": scaling, "softcap": softcap}

    may_be_packed = forward.position_ids is not None or options.get("cu_seq_lens_q") is not None
    is_plain = reach == Reach(causal=False) and not (may_be_packed and query.shape[2] == key.shape[2])
    if layer is None or (layer is _DENSE and is_plain):
        if options.get("cu_seq_lens_q") is not None:
            raise NotImplementedError("layoutc cannot serve cu_seq_lens_q in cross-attention")
        if reach.causal or reach.window is not None:
            raise NotImplementedError("layoutc cannot serve cross-attention with a causal or sliding mask")
        if softcap is None and s_aux is None:
            allowed = None if padding is None else ~padding[:, None, None]
            arguments = (module, query, key, value, allowed, dropout, scaling)
            return sdpa_attention_forward(*arguments, is_causal=False, position_bias=position_bias)
        scoring |= {"pattern": _DENSE.within(reach), "key_padding_mask": padding, "bias": position_bias}
        return _weighted_values(query, key, value, s_aux, scoring), None

    _check_lengths(module, mask, span, reach, layer, query.shape[2], key.shape[2])
    rows = rows_of(forward, mask, query, options)
    if span.kv_offset and layer is not _DENSE:
        refuse_lost_keys(module, layer, reach, span, mask.padding if rows.is_padded else None, query, forward)
    keys = _Keys(key, value, padding if rows.is_padded else None, position_bias, _marks(mask, span, key), indices)
    if not isinstance(span.q_offset, Tensor):
        # A static cache is longer than what it holds.
        keys.keep_first(span.q_offset - span.kv_offset + query.shape[2])
    scoring |= {"pattern": layer.within(reach), "backend": layer.backend}
    if rows.cu_seqlens is not None:
        return _attend_in_documents(query, keys, s_aux, rows, layer, scoring), None
    scoring |= _align(keys, mask, span, rows, layer, is_relative=layer.is_relative and reach.chunk is None)
    scoring |= {"key_padding_mask": keys.padding, "bias": keys.bias, "inputs": keys.inputs()}
    return _weighted_values(query, keys.key, keys.value, s_aux, scoring), None


def _unannounced_pass(mask: MaskOutline, options: dict[str, Any]) -> Pass:
    """The caller went round the hook, as `model.forward(...)` does, or the model drops keywords on their way."""
    forward = mask.forward or Pass(None, options.get("position_ids"), ())
    if not torch.compiler.is_compiling():
        mask.forward = forward
    return forward


@dataclass
class _Keys:
    """Everything that has an axis of keys, or points into it. A layer with `indices` drops no keys."""

    key: Tensor
    value: Tensor
    padding: Tensor | None
    bias: Tensor | None
    marks: Tensor | None
    indices: Tensor | None

    def inputs(self) -> dict[str, Tensor] | None:
        named = ((MARKS, self.marks), (INDICES, self.indices))
        return {name: tensor for name, tensor in named if tensor is not None} or None

    def keep_first(self, count: int) -> None:
        if count < self.key.shape[2]:
            self.key, self.value = self.key[:, :, :count], self.value[:, :, :count]
            self.padding = None if self.padding is None else self.padding[:, :count]
            self.bias = None if self.bias is None else self.bias[..., :count]
            self.marks = None if self.marks is None else self.marks[:, :count]

    def prepend_zeros(self, count: int) -> None:
        self.key, self.value = pad(self.key, (0, 0, count, 0)), pad(self.value, (0, 0, count, 0))
        self.padding = None if self.padding is None else pad(self.padding, (count, 0), value=True)
        self.bias = None if self.bias is None else pad(self.bias, (count, 0))
        self.marks = None if self.marks is None else pad(self.marks, (count, 0), value=-1)


def _align(keys: _Keys, mask: MaskOutline, span: Span, rows: Rows, layer: Layer, is_relative: bool) -> dict[str, Any]:
    """The `q_offset` and `starts` that count each row's positions from its first real token."""
    if is_relative:
        return {"q_offset": span.q_offset - span.kv_offset if span.kv_offset else span.q_offset}
    if span.kv_offset:
        # Zeros stand for the keys that a sliding cache has dropped. No query sees one that was real.
        keys.prepend_zeros(span.kv_offset)
    if mask.starts is None or rows.is_shifted is False:
        return {"q_offset": span.q_offset}
    # Rows that may turn out to need no `starts` must not be refused for them.
    if layer.obstacle_to_sequences is None and (rows.is_shifted or not layer.may_refuse_starts):
        starts = mask.starts.to(keys.key.device).clamp(max=keys.key.shape[2])
        return {"q_offset": span.q_offset, "starts": starts}
    if rows.is_shifted:
        raise NotImplementedError(f"layoutc cannot serve left padding: {layer.obstacle_to_sequences}")
    torch._assert_async(~mask.starts.any(), _needs_one_length(layer, "left padding"))
    return {"q_offset": span.q_offset}


def _attend_in_documents(
    query: Tensor, keys: _Keys, sinks: Tensor | None, rows: Rows, layer: Layer, scoring: dict[str, Any]
) -> Tensor:
    assert rows.cu_seqlens is not None
    if layer.obstacle_to_sequences is not None:
        raise NotImplementedError(f"layoutc cannot serve packed documents: {layer.obstacle_to_sequences}")
    for name, tensor in (("position_bias", keys.bias), ("indices", keys.indices)):
        if tensor is not None and rows.batch > 1:
            raise NotImplementedError(f"layoutc can serve {name} with packed documents only in a batch of 1")
    keys.marks = None if keys.marks is None else keys.marks.reshape(1, -1)
    q, k, v = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (query, keys.key, keys.value))
    packing = {
        "cu_seqlens": rows.cu_seqlens.to(q.device),
        "max_seqlen": rows.max_seqlen,
        "key_padding_mask": None if keys.padding is None else keys.padding.reshape(1, -1),
        "bias": keys.bias,
        "inputs": keys.inputs(),
    }
    return _weighted_values(q, k, v, sinks, scoring | packing)[0].unflatten(0, (rows.batch, rows.queries))


def _weighted_values(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: dict[str, Any], run: Callable[..., Any] = attention
) -> Tensor:
    """As [batch, queries, heads, dim]."""
    if sinks is None:
        out = run(q, k, v, **options)
    else:
        # A sink is a key with a learned logit and no value, so it only takes its share of the normaliser.
        out, lse = run(q, k, v, return_lse=True, **options)
        out = (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(out.dtype)
    return out.transpose(1, 2).contiguous()


def _refuse_unknown(module: nn.Module, options: dict[str, Any], forward: Pass) -> None:
    """A keyword that the model itself adds is meant to change the result. A caller's own is only passing through."""
    for name, value in options.items():
        if value is None or value is False or name in _READ or name in _IN_TRANSIT:
            continue
        if name not in forward.keywords:
            raise NotImplementedError(f"layoutc cannot serve `{name}`, which {type(module).__name__} passes")


def _checked_mask(
    module: nn.Module, mask: Any, query: Tensor, is_causal: bool | None, window: int | None
) -> MaskOutline:
    (batch, _, queries, _), name = query.shape, type(module).__name__
    if mask is None:
        if window is not None:
            raise NotImplementedError(f"layoutc cannot serve `sliding_window` without a mask, as {name} passes it")
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        causal = bool(causal) and getattr(module, TAG, _DENSE) is not None
        # Without a mask, nothing tells where the queries lie in a cache.
        return MaskOutline((batch, 1, queries, queries), Reach(causal), Span(queries, 0, 0))
    if not isinstance(mask, MaskOutline):
        raise ValueError(
            f"{name} got a ready-made attention mask {list(getattr(mask, 'shape', ()))}, which does not say where "
            "sequences start. Pass a [batch, tokens] mask for padding, and put the rest in the pattern."
        )
    return mask


def _checked_padding(module: nn.Module, mask: MaskOutline, span: Span, key: Tensor) -> Tensor | None:
    """Bool [batch, keys], for the keys that this layer holds."""
    if mask.padding is None:
        return None
    (batch, _, keys, _), padding = key.shape, mask.padding
    if padding.shape[0] != batch or span.keys != keys:
        raise ValueError(
            f"attention_mask must be [batch, tokens] = {[batch, span.kv_offset + keys]} for {type(module).__name__}, "
            f"got {list(padding.shape)}"
        )
    if span.keys != mask.span.keys:
        # Static caches differ in the room that they have left.
        padding = pad(padding, (0, span.kv_offset + keys - padding.shape[1]), value=True)
    return padding[:, span.kv_offset :].to(key.device)


def _marks(mask: MaskOutline, span: Span, key: Tensor) -> Tensor | None:
    """[batch, keys], for the keys that this layer holds."""
    if (marks := mask.marks) is None:
        return None
    if (missing := span.kv_offset + span.keys - marks.shape[1]) != 0:
        marks = pad(marks, (0, missing), value=-1)
    return marks[:, span.kv_offset :].expand(key.shape[0], -1).to(key.device)


def _check_lengths(
    module: nn.Module, mask: MaskOutline, span: Span, reach: Reach, layer: Layer, queries: int, keys: int
) -> None:
    is_static = isinstance(span.q_offset, Tensor)
    is_filled = not is_static and span.q_offset + queries == span.kv_offset + keys
    if (mask.shape[2], span.keys) != (queries, keys) or not (reach.causal or is_static or is_filled):
        raise NotImplementedError(
            f"layoutc cannot tell where the {queries} queries of {type(module).__name__} lie among its {keys} keys"
        )
    if is_static and not reach.causal:
        raise NotImplementedError("layoutc cannot serve a static cache in attention that is not causal")
    if layer.length_dependent_node is not None and (is_static or span.q_offset > 0):
        raise NotImplementedError(_needs_one_length(layer, "a cache that holds tokens"))


def _needs_one_length(layer: Layer, feature: str) -> str:
    return (
        f"layoutc cannot serve {feature} under a pattern with {layer.length_dependent_node}: it depends on the length"
    )
