"""Fits a launch plan for the longest sequence to those of one call, without reading their bounds on the host."""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.portable.plans import LaunchPlan
from layoutc.backends.portable.variants import bounds_arguments
from layoutc.kernels.hopper.sequence_work import list_sequence_ctas
from layoutc.kernels.records import constants
from layoutc.kernels.sequence_work import SLOTS_PER_PROGRAM, Listing, list_sequence_work
from layoutc.layout.capacity import keys_seen_by_query
from layoutc.runtime.launching import check_programs
from layoutc.runtime.tables import tables_for
from layoutc.runtime.target import Target
from layoutc.schedule.portable import EDGE_FIELDS, SPAN_FIELDS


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


def fit_to_sequences(plan: LaunchPlan, call: Call, target: Target) -> LaunchPlan:
    sequences, tiling = call.sequences, plan.tiling
    assert sequences is not None
    # `height` is the number of tokens that an item owns.
    owns_keys, height, for_ctas = tiling.transposed, tiling.rows_per_item * tiling.height, tiling.rows_per_item > 1
    added_fields = len(SPAN_FIELDS) + (0 if for_ctas else plan.walks * len(EDGE_FIELDS))
    batch, heads, own_tokens, _ = (call.k if owns_keys else call.q).shape
    cut_count = 2 if sequences.cu_seqlens is None else sequences.cu_seqlens.shape[-1]
    # A segment ends within a tile. Queries that are offset may also begin within one.
    spare_slots = 1 if owns_keys or sequences.cu_seqlens is not None else 2
    slots = own_tokens // height + spare_slots * (cut_count + 1)
    fields = plan.tables.items.shape[1] + added_fields
    items = target.allocate(Tensor.new_empty, plan.tables.items, (batch, heads, slots, fields))
    check_programs(batch * heads * slots)
    arguments = {
        "items": items,
        "tables": plan.tables,
        "keys_seen": _keys_seen_on_device(call) if may_end_early(call) else None,
        "heads": heads,
        "rows": plan.items // heads,
        "slots": slots,
        "walks": plan.walks,
        "cut_count": cut_count,
        "longest": sequences.longest,
        "queries": call.q.shape[2],
        "keys": call.k.shape[2],
        "halvings": max(cut_count, call.layout.kv_len // tiling.width).bit_length(),
        "L": constants(Listing, owns_keys=owns_keys, height=height, width=tiling.width, spare_slots=spare_slots),
    }
    programs = batch * heads * -(-slots // SLOTS_PER_PROGRAM.value)
    target.launch(
        list_sequence_ctas if for_ctas else list_sequence_work, programs, arguments | bounds_arguments(sequences)
    )

    tables = plan.tables._replace(items=items)
    if call.given.key_padding_mask is not None:
        keys = target.make(functools.partial(torch.arange, call.k.shape[2], dtype=torch.int32, device=call.q.device))
        tables = tables._replace(**{"own_orders" if owns_keys else "walk_orders": keys})
    return replace(plan, tables=tables, items=heads * slots)
