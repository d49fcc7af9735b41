"""Launches the decoding kernel, on tables that a layout of a whole capacity gives once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layoutc.backends import replay
from layoutc.backends.bundles import MOST_HEADS_PER_BUNDLE, bundle_size, slots_of_tokens
from layoutc.backends.call import Call, empty_lse
from layoutc.backends.launching import check_programs, strided_of
from layoutc.backends.lookups import LOOP_FIELDS, join_orders, join_tables
from layoutc.backends.settings import decoding_width
from layoutc.backends.tables import DeviceTables, tables_for
from layoutc.backends.target import Target
from layoutc.backends.variants import (
    bounds_arguments,
    call_constants,
    score_scale,
    scoring_record,
    term_record,
    variant,
)
from layoutc.compiler.table import TILE
from layoutc.kernels.decode import MOST_PIECES, attention_decode, merge_decode_pieces
from layoutc.kernels.records import Tables
from layoutc.layout.contents import Contents

# A row is split until the card is this busy, but not into pieces too short to pay for the launch that joins them.
_PROGRAMS_PER_MULTIPROCESSOR = 2
_FEWEST_KEYS_PER_PIECE = 16 * TILE


@dataclass(frozen=True)
class _Rows:
    """`loops` [rows, 2, LOOP_FIELDS] holds the rows of every pass, after row 0, which is empty.

    `tables.items` [heads, passes, 3] gives a pass's first row (0 if the head has no such pass), and where it begins in
    `own_orders`, which here give each query's slot, and in `walk_orders`.
    """

    tables: Tables
    loops: Tensor
    bundle: int
    passes: int
    most_steps: int


def decode(call: Call, target: Target | None = None) -> tuple[Tensor, Tensor]:
    return replay.run(_decode, call, target=target)


def _decode(call: Call, target: Target) -> tuple[Tensor, Tensor]:
    assert call.sequences is not None
    (batch, heads, queries, head_dim), device, padding = call.q.shape, call.q.device, call.key_padding_mask
    shape = (heads, heads // call.k.shape[1], decoding_width(head_dim, call.q.element_size()))
    rows = tables_for(call.layout, ("decoding", *shape), device, partial(_build_rows, call.layout.contents, *shape))
    _, group, width = shape

    out, lse = target.make(torch.empty_like, call.q), target.make(empty_lse, call.q)
    tensors = {name: strided_of(x) for name, x in (("q", call.q), ("k", call.k), ("v", call.v), ("out", out))}
    constants = call_constants(call, target, tensors.values(), reads_bytes=padding is not None)
    whole_rows = batch * queries * heads // rows.bundle * rows.passes * constants["slices"]
    splits_that_fill = -(-target.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR // whole_rows)
    most_splits = min(rows.most_steps * width // _FEWEST_KEYS_PER_PIECE, MOST_PIECES.value // rows.passes)
    splits = max(min(splits_that_fill, most_splits), 1)
    pieces, dims = rows.passes * splits, constants["slices"] * constants["slice_dim"]
    lookups = (rows.tables.full_columns is not None) + (rows.tables.walk_orders is not None)
    arguments: dict[str, Any] = {
        **tensors,
        **bounds_arguments(call.sequences),
        "lse": lse,
        "piece_out": target.make(Tensor.new_empty, lse, (lse.numel(), pieces, dims)) if pieces > 1 else None,
        "piece_lse": target.make(Tensor.new_empty, lse, (lse.numel(), pieces)) if pieces > 1 else None,
        "padding": None if padding is None else term_record(target.make(_as_bytes_by_key, padding)),
        "tables": rows.tables,
        "loops": rows.loops,
        "heads": heads,
        "group": group,
        "bundle": rows.bundle,
        "passes": rows.passes,
        "splits": splits,
        "pieces": pieces,
        "queries": queries,
        "keys": call.k.shape[2],
        "score_scale": score_scale(call),
        "scoring": scoring_record(call, target),
        "V": variant(
            **constants,
            owns_keys=False,
            height=MOST_HEADS_PER_BUNDLE,
            width=width,
            has_full=True,
            full_stages=2 + lookups,
            partial_stages=4 + lookups,
            has_pieces=pieces > 1,
            continues=False,
            measures=False,
            own_all_real=False,
        ),
    }
    launches = [(attention_decode, whole_rows * splits), (merge_decode_pieces, lse.numel() * constants["slices"])]
    for kernel, programs in launches[: 1 + (pieces > 1)]:
        check_programs(programs)
        target.launch(kernel, programs, {name: arguments[name] for name in kernel.arg_names})
    return out, lse


def _as_bytes_by_key(padding: Tensor) -> Tensor:
    return padding.view(torch.uint8)[:, None, None]


def _build_rows(contents: Contents, heads: int, group: int, width: int, owner: DeviceTables) -> _Rows:
    capacity = contents.request.kv_len
    passes = [part for plan in contents.plans for part in plan]
    tables = [part.tiles(TILE, width) for part in passes]
    lookups = join_tables(tables, masks_every_tile=False, inline_runs=True)
    inverses = {
        id(part.query_order): slots_of_tokens(part.query_order, capacity)
        for part in passes
        if part.query_order is not None
    }
    slots, slot_starts = join_orders([inverses.get(id(part.query_order)) for part in passes], capacity, TILE, False)
    key_orders, key_starts = join_orders([part.key_order for part in passes], capacity, TILE, False)
    entries = dict(zip(passes, zip(np.add(lookups.first_rows, 1), slot_starts, key_starts, strict=False), strict=True))
    items = np.zeros((heads, max(map(len, contents.plans)), 3), np.int32)
    for head in range(heads):
        items[head, : len(contents.plan_of(head))] = [entries[part] for part in contents.plan_of(head)]

    arrays = (items, lookups.full.columns, lookups.partial.columns, lookups.mask_ids, lookups.masks, slots, key_orders)
    uploaded = Tables(*(owner.upload(array) for array in arrays))
    records = np.r_[np.zeros((1, 2 * LOOP_FIELDS), np.int32), np.c_[lookups.full.records, lookups.partial.records]]
    most_steps = max(int((table.full_per_row() + table.partial_per_row()).max()) for table in tables)
    bundle = bundle_size(contents, heads, group)
    return _Rows(uploaded, owner.upload(records), bundle, items.shape[1], most_steps)
