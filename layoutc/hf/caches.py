"""Caches that slide: which keys each layer still holds, and whether its pattern needs one that is gone."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin

from layoutc import registry
from layoutc.compiler.arrays import unpack_words
from layoutc.compiler.axis import Axis
from layoutc.compiler.predicate import disjoin
from layoutc.compiler.table import HOLE, TILE
from layoutc.compiler.tiling import build_table
from layoutc.hf.layers import Layer
from layoutc.hf.masks import MaskOutline, Reach
from layoutc.hf.passes import Pass, Span
from layoutc.language.nodes import Pattern
from layoutc.layout.request import Request


def spans_of(arguments: dict[str, Any]) -> tuple[Span, ...]:
    """Asks the cache among a stack's arguments, before its layers take the new tokens."""
    caches = [value for value in arguments.values() if isinstance(value, Cache)]
    tokens = [arguments[name] for name in ("input_ids", "inputs_embeds") if isinstance(arguments.get(name), Tensor)]
    if not caches or not tokens:
        return ()
    cache = getattr(caches[0], "self_attention_cache", caches[0])
    if not any(getattr(cache, "is_sliding", ())):
        return ()
    spans = []
    for layer in cache.layers:
        if isinstance(layer, CacheLayerMixin):
            (keys, kv_offset), q_offset = layer.get_mask_sizes(tokens[0].shape[1]), layer.get_seq_length()
            # The cache advances a tensor in place.
            spans.append(Span(keys, q_offset.clone() if isinstance(q_offset, Tensor) else q_offset, kv_offset))
    return tuple(spans)


def span_of(mask: MaskOutline, forward: Pass, keys: int) -> Span:
    """A mask has the sizes of one of the cache's layers. Layers that hold equally many keys hold the same ones."""
    if keys != mask.span.keys:
        for span in forward.spans:
            if span.keys == keys:
                return span
    return mask.span


def refuse_lost_keys(
    module: nn.Module, layer: Layer, reach: Reach, span: Span, padding: Tensor | None, query: Tensor, forward: Pass
) -> None:
    """For a span that begins after the first token. `padding` covers the dropped tokens too."""
    if hasattr(module, "has_relative_attention_bias"):
        raise NotImplementedError(
            f"layoutc cannot serve a sliding cache in {type(module).__name__}, "
            "whose position_bias takes the cache's first key for the first token"
        )
    chunk = None if reach.chunk is None else reach.chunk - 1
    _, heads, queries, _ = query.shape
    # A cache that has dropped keys is full, which spares reading an offset from the device.
    held = span.keys - queries
    for farthest in (reach.window, chunk, layer.farthest):
        if farthest is not None and farthest <= held:
            return
    # Inputs add no earlier key that the model's own cache would keep.
    digest = layer.within(Reach(reach.causal, reach.window, reach.chunk)).digest
    for known, kv_offset in forward.harmless_drops:
        if known == digest and kv_offset == span.kv_offset:
            return
    index = getattr(module, "layer_idx", None)
    name = type(module).__name__ if index is None else f"layer {index}"
    arguments = (padding, digest, heads, queries, span.kv_offset + held, span.kv_offset, name)
    if torch.compiler.is_compiling():
        # The op raises by itself. The assertion keeps it in the graph.
        torch._assert_async(_check_op(*arguments), "the cache has dropped a key that the pattern needs")
    else:
        _check(*arguments)
    if forward.keeps_findings:
        forward.harmless_drops.append((digest, span.kv_offset))


def _check(
    padding: Tensor | None, digest: str, heads: int, queries: int, q_offset: int, kv_offset: int, name: str
) -> Tensor:
    pattern, tokens = registry.lookup(digest), q_offset + queries
    assert isinstance(pattern, Pattern)
    is_real = np.ones((1, tokens), bool) if padding is None else ~padding[:, :tokens].cpu().numpy()
    for row, real in {real.tobytes(): (row, real) for row, real in enumerate(is_real)}.values():
        indices = np.flatnonzero(real)
        dropped, asking = indices[indices < kv_offset], indices[indices >= q_offset]
        if not (len(dropped) and len(asking)):
            continue
        start = indices[0]
        if pair := _allowed_pair(pattern, heads, asking - start, dropped - start):
            where = f" of row {row}" if len(is_real) > 1 else ""
            raise ValueError(
                f"the cache of {name} has dropped key {pair[1]}{where}, which the pattern lets query {pair[0]} see: "
                f"it keeps only the last {q_offset - kv_offset} tokens. Give that layer a cache that keeps every key "
                "(DynamicLayer or StaticLayer), or a sliding one that reaches as far back as the pattern."
            )
    return torch.ones((), dtype=torch.bool, device="cpu")


_check_op = torch.library.custom_op("layoutc::check_cache", _check, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
_check_op.register_fake(lambda *_: torch.empty((), dtype=torch.bool, device="cpu"))


def _allowed_pair(pattern: Pattern, heads: int, queries: np.ndarray, keys: np.ndarray) -> tuple[int, int] | None:
    """A query and a key, among these ascending positions, that some head allows."""
    first, end = int(queries[0]), int(queries[-1]) + 1
    predicates, _ = Request(pattern, end - first, end, first, heads, None).lower()
    table = build_table(disjoin(predicates), _axis(queries), _axis(keys))
    if len(table.runs):
        row, column, _ = table.runs[0]
        return queries[row * TILE], keys[column * TILE]
    if len(table.partials):
        row, column, mask = table.partials[0]
        query, key = np.argwhere(unpack_words(table.masks[mask], TILE))[0]
        return queries[row * TILE + query], keys[column * TILE + key]
    return None


def _axis(positions: np.ndarray) -> Axis:
    return Axis(np.pad(positions.astype(np.int32), (0, -len(positions) % TILE), constant_values=HOLE))
