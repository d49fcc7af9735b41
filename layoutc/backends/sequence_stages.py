"""Fits a stage for the longest sequence to the sequences of one call, without reading their bounds on the host."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from layoutc.backends import schedule
from layoutc.backends.call import Call
from layoutc.backends.crew_stages import CrewStage
from layoutc.backends.launching import check_programs
from layoutc.backends.stages import Stage
from layoutc.backends.tables import tables_for
from layoutc.backends.target import Target
from layoutc.backends.variants import bounds_arguments
from layoutc.kernels.hopper.sequence_work import list_sequence_crews
from layoutc.kernels.sequence_work import SLOTS_PER_PROGRAM, Listing, list_sequence_work
from layoutc.layout.capacity import keys_seen_by_query


def may_end_early(call: Call) -> bool:
    """Whether a row of unpacked sequences may hold keys past the last that its queries see, as a static cache does."""
    if (sequences := call.sequences) is None or sequences.cu_seqlens is not None:
        return False
    if isinstance(sequences.q_offset, Tensor) or sequences.q_offset + call.q.shape[2] < call.k.shape[2]:
        return True
    seen = keys_seen_by_query(call.layout)
    return bool(call.layout.derived("falls short", lambda: (seen <= np.arange(len(seen))).any()))


def _keys_seen_on_device(call: Call) -> Tensor:
    seen = keys_seen_by_query(call.layout)
    return tables_for(call.layout, "keys seen", call.q.device, lambda owner: owner.upload(seen))


def fit_to_sequences(stage: Stage, owns_keys: bool, call: Call, target: Target) -> Stage:
    added_fields = len(schedule.SPAN_FIELDS) + stage.walks * len(schedule.EDGE_FIELDS)
    arguments = {"tables": stage.tables}
    return _fit(stage, owns_keys, stage.height, added_fields, list_sequence_work, arguments, call, target)


def fit_crews_to_sequences(stage: CrewStage, owns_keys: bool, call: Call, target: Target) -> Stage:
    height, arguments = (
        stage.settings.members * stage.height,
        {"longest_items": stage.tables.items, "steps": stage.steps},
    )
    return _fit(stage, owns_keys, height, len(schedule.SPAN_FIELDS), list_sequence_crews, arguments, call, target)


def _fit(
    stage: Stage,
    owns_keys: bool,
    height: int,
    added_fields: int,
    kernel: Any,
    its_arguments: Mapping[str, Any],
    call: Call,
    target: Target,
) -> Stage:
    """`height` is the number of tokens that an item owns."""
    sequences = call.sequences
    assert sequences is not None
    batch, heads, own_tokens, _ = (call.k if owns_keys else call.q).shape
    cut_count = 2 if sequences.cu_seqlens is None else sequences.cu_seqlens.shape[-1]
    # A segment ends within a tile. Queries that are offset may also begin within one.
    spare_slots = 1 if owns_keys or sequences.cu_seqlens is not None else 2
    slots = own_tokens // height + spare_slots * (cut_count + 1)
    fields = stage.tables.items.shape[1] + added_fields
    items = target.make(Tensor.new_empty, stage.tables.items, (batch, heads, slots, fields))
    check_programs(batch * heads * slots)
    arguments = {
        "items": items,
        "keys_seen": _keys_seen_on_device(call) if may_end_early(call) else None,
        "heads": heads,
        "rows": stage.items // heads,
        "slots": slots,
        "walks": stage.walks,
        "cut_count": cut_count,
        "longest": sequences.longest,
        "queries": call.q.shape[2],
        "keys": call.k.shape[2],
        "halvings": max(cut_count, call.layout.kv_len // stage.width).bit_length(),
        "L": _listing(owns_keys, height, stage.width, spare_slots),
    }
    programs = batch * heads * -(-slots // SLOTS_PER_PROGRAM.value)
    target.launch(kernel, programs, {**its_arguments, **arguments, **bounds_arguments(sequences)})

    tables = stage.tables._replace(items=items)
    if call.key_padding_mask is not None:
        keys = target.make(functools.partial(torch.arange, call.k.shape[2], dtype=torch.int32, device=call.q.device))
        tables = tables._replace(**{"own_orders" if owns_keys else "walk_orders": keys})
    return replace(stage, tables=tables, items=heads * slots)


@functools.cache
def _listing(*constants: int) -> Listing:
    return Listing(*map(tl.constexpr, constants))
