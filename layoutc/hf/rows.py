"""Finds the sequences in a batch: where padded rows start, and where packed documents do.

It waits for the device once. Where it must not wait it assumes the general case, and the device checks the input.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from layoutc.hf.masks import MaskOutline
from layoutc.hf.passes import Pass, Rows

_UNCLEAR_MASK = (
    "attention_mask must hold 1 for real tokens and 0 for padding. It cannot be additive, "
    "and documents are packed with position_ids or cu_seq_lens_q"
)
_UNCLEAR_POSITIONS = (
    "position_ids must count up by one, or fall back to the row's lowest to begin a packed document. "
    "To give them another meaning, name the documents with cu_seq_lens_q"
)
_PACKED_CACHE = (
    "layoutc cannot serve packed documents (position_ids that restart) with a cache that holds tokens. "
    "For `generate`, pad on the left"
)
_PACKED_INDEXER = (
    "layoutc cannot serve position_ids that restart in a model with an indexer, which would pick keys of other "
    "documents. Name the documents with cu_seq_lens_q"
)
_UNCLEAR_BOUNDARIES = (
    "cu_seq_lens_q must rise from 0 to batch * tokens, padding included, with a boundary at the end of each row. "
    "cu_seq_lens_k must equal it"
)


def rows_of(forward: Pass, mask: MaskOutline, query: Tensor, options: dict[str, Any]) -> Rows:
    batch, _, queries, _ = query.shape
    rows = forward.rows.get(mask.reach.is_indexed)
    if rows is None or rows.batch != batch or rows.queries != queries:
        rows = _find_rows(forward, mask, query, options)
        if forward.keeps_findings:
            forward.rows[mask.reach.is_indexed] = rows
    return rows


def _find_rows(forward: Pass, mask: MaskOutline, query: Tensor, options: dict[str, Any]) -> Rows:
    (batch, _, queries, _), device = query.shape, query.device
    q_offset = mask.span.q_offset
    has_past = isinstance(q_offset, Tensor) or q_offset > 0
    faults: dict[str, Tensor] = {}
    facts: dict[str, Tensor] = {}

    given = forward.attention_mask
    if isinstance(given, Tensor) and given.dtype != torch.bool:
        faults[_UNCLEAR_MASK] = (given != given.bool()).any()
        if given.is_floating_point():
            faults[_UNCLEAR_MASK] |= ~given.any()
    if mask.padding is not None:
        assert mask.starts is not None and mask.cached is not None
        facts["shifted"] = mask.starts.any()
        facts["padded"] = mask.padding.any()

    begins, cu_seqlens = None, options.get("cu_seq_lens_q")
    positions = _position_ids(forward, options, batch, queries) if cu_seqlens is None else None
    if cu_seqlens is None and options.get("cu_seq_lens_k") is not None:
        raise ValueError(_UNCLEAR_BOUNDARIES)
    if cu_seqlens is not None:
        if has_past:
            raise NotImplementedError("layoutc cannot serve cu_seq_lens_q with a cache that holds tokens")
        faults[_UNCLEAR_BOUNDARIES] = _are_unclear(cu_seqlens, options.get("cu_seq_lens_k"), batch, queries)
        cu_seqlens = cu_seqlens.to(device)
        facts["documents"], facts["longest"] = (cu_seqlens.diff() > 0).sum(), cu_seqlens.diff().max()
    elif positions is not None and queries == 1:
        # One token has no other to follow, which spares a decoding step a dozen launches.
        if has_past:
            faults[_PACKED_CACHE] = _begins_in_the_cache(positions.to(device), mask, query)
    elif positions is not None:
        positions, real = positions.to(device), _real_queries(mask, query)
        restarts, faults[_UNCLEAR_POSITIONS] = find_restarts(positions, real)
        if has_past:
            faults[_PACKED_CACHE] = restarts.any() | _begins_in_the_cache(positions, mask, query)
        elif mask.reach.is_indexed:
            faults[_PACKED_INDEXER] = restarts.any()
        else:
            index = torch.arange(queries, device=device)
            begins = restarts | (index == 0) | (real & (real.cumsum(1) == 1))
            facts["restarts"], facts["documents"] = restarts.any(), begins.sum()
            facts["longest"] = (index - (index * begins).cummax(1).values).max() + 1

    # A step on layoutc's own cache has nothing to learn unless there is a mask.
    has_nothing_to_learn = forward.cache is not None and has_past and queries == 1 and given is None and not facts
    if has_nothing_to_learn or not mask.span.may_read(queries, device):
        for message, is_wrong in faults.items():
            torch._assert_async(~is_wrong, message)
        if begins is not None:
            cu_seqlens = pad(begins.flatten().nonzero()[:, 0], (0, 1), value=batch * queries)
        longest = options.get("max_length_q") if begins is None else None
        max_seqlen = None if cu_seqlens is None else longest if isinstance(longest, int) else queries
        is_padded = mask.padding is not None
        return Rows(batch, queries, is_padded, None if is_padded else False, cu_seqlens, max_seqlen)

    found = _read(faults | facts, device)
    for message in faults:
        if found[message]:
            raise NotImplementedError(message) if message in (_PACKED_CACHE, _PACKED_INDEXER) else ValueError(message)
    if begins is not None and found["restarts"]:
        firsts = torch.nonzero_static(begins.flatten(), size=found["documents"])[:, 0]
        cu_seqlens = pad(firsts, (0, 1), value=batch * queries)
    elif cu_seqlens is not None and found["documents"] == batch:
        cu_seqlens = None
    max_seqlen = None if cu_seqlens is None else found["longest"]
    return Rows(batch, queries, bool(found.get("padded")), bool(found.get("shifted")), cu_seqlens, max_seqlen)


def _read(scalars: dict[str, Tensor], device: torch.device) -> dict[str, int]:
    if not scalars:
        return {}
    values = torch.stack([scalar.to(device, non_blocking=scalar.is_cpu) for scalar in scalars.values()])
    return dict(zip(scalars, values.tolist(), strict=True))


def _position_ids(forward: Pass, options: dict[str, Any], batch: int, queries: int) -> Tensor | None:
    """None if the model made them up. A model with several rotary axes hands its layers the one for text."""
    if forward.position_ids is None:
        return None
    for ids in (forward.position_ids, options.get("position_ids")):
        if isinstance(ids, Tensor) and ids.ndim <= 2 and ids.shape[-1] == queries:
            return ids.expand(batch, queries)
    return None


def _real_queries(mask: MaskOutline, query: Tensor) -> Tensor:
    batch, _, queries, _ = query.shape
    if mask.padding is None:
        return query.new_ones((batch, queries), dtype=torch.bool)
    keys = torch.arange(queries, device=mask.padding.device) + mask.span.q_offset
    return ~mask.padding[:, keys].to(query.device)


def _begins_in_the_cache(positions: Tensor, mask: MaskOutline, query: Tensor) -> Tensor:
    """Whether some row's first query is real, and has a position that its cache already holds."""
    cached = mask.span.q_offset if mask.cached is None else mask.cached
    is_behind = positions[:, 0] < (cached.to(query.device) if isinstance(cached, Tensor) else cached)
    return (is_behind if mask.padding is None else is_behind & _real_queries(mask, query)[:, 0]).any()


def find_restarts(positions: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Which tokens begin another document, and whether any step is unclear. Padding may have any position."""
    index = torch.arange(positions.shape[1], device=positions.device)
    previous = pad(torch.where(real, index, -1).cummax(1).values, (1, 0), value=-1)[:, :-1]
    follows = real & (previous >= 0)
    step = positions - positions.gather(1, previous.clamp(min=0))
    lowest = torch.where(real, positions, positions.max()).amin(1, keepdim=True)
    restarts = follows & (step <= 0)
    skips = follows & (step > index - previous)
    return restarts, (skips | (restarts & (positions != lowest))).any()


def _are_unclear(boundaries: Any, key_boundaries: Any, batch: int, queries: int) -> Tensor:
    key_boundaries = boundaries if key_boundaries is None else key_boundaries
    if not (isinstance(boundaries, Tensor) and isinstance(key_boundaries, Tensor)):
        raise TypeError("cu_seq_lens_q and cu_seq_lens_k must be tensors")
    if boundaries.ndim != 1 or boundaries.shape[0] < 2 or key_boundaries.shape != boundaries.shape:
        raise ValueError(f"{_UNCLEAR_BOUNDARIES}; got {list(boundaries.shape)} and {list(key_boundaries.shape)}")
    ends = torch.arange(batch + 1, device=boundaries.device) * queries
    is_complete = (boundaries == ends[:, None]).any(1).all() & (boundaries[0] == 0) & (boundaries[-1] == ends[-1])
    return ~is_complete | (boundaries.diff() < 0).any() | (boundaries != key_boundaries).any()
