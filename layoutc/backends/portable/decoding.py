"""Launches the decoding kernel, on the tables of a band of rows, or of all where only the device knows the row."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.dtypes import empty_out
from layoutc.backends.portable.variants import (
    bounds_arguments,
    call_constants,
    scoring_arguments,
    stored_arguments,
    term_record,
    variant_of,
)
from layoutc.compiler.table import TILE
from layoutc.kernels.decode import MOST_SPLITS, attention_decode, combine_decode_splits
from layoutc.kernels.records import Tables, strided_of
from layoutc.runtime.tables import DeviceTables, tables_for
from layoutc.runtime.target import Target, launch_named
from layoutc.schedule.decoding import bundle_size, list_rows
from layoutc.schedule.settings import decoding_settings, slicing_for

# A row is split until the card is this busy, but not into splits too short to pay for the launch that joins them.
_PROGRAMS_PER_MULTIPROCESSOR = 2
_FEWEST_KEYS_PER_SPLIT = 16 * TILE


def decode(call: Call, target: Target) -> tuple[Tensor, Tensor]:
    """For a few queries of unpacked sequences. Reads only the keys that they may see."""
    assert call.sequences is not None
    batch, heads, queries, _ = call.q.shape
    contents, padding = call.layout.contents, call.given.key_padding_mask
    settings = decoding_settings(target.capability, call.widest_dim, call.q.element_size())
    group, width = heads // call.k.shape[1], settings.width
    slicing = slicing_for("forward", *call.dims, call.q.element_size())

    def upload_rows(owner: DeviceTables) -> tuple[Tables, Tensor, int, int]:
        rows = list_rows(contents, heads, width)
        tables = Tables(**{name: owner.upload(table) for name, table in rows.tables.items()})
        return tables, owner.upload(rows.loops), rows.most_steps, bundle_size(contents, heads, group)

    tables, loops, most_steps, bundle = tables_for(
        call.layout, ("rows", heads, group, width), call.q.device, upload_rows
    )
    passes = tables.items.shape[1]

    # A growing cache waits for the host, so nothing that follows from the loose key is left to its replay.
    is_like_q = call.v.shape[3] == call.q.shape[3]
    out = target.allocate(torch.empty_like, call.q) if is_like_q else target.allocate(empty_out, call.q, call.v)
    lse = target.allocate(partial(Tensor.new_empty, dtype=torch.float32), call.q, batch, heads, queries)
    stored, paging = stored_arguments(call)
    named = {"q": call.q, **stored, "out": out}
    tensors = {name: target.derive(strided_of, tensor) for name, tensor in named.items()}
    variant = call_constants(call, target, tensors.values(), reads_bytes=padding is not None)
    whole_rows = batch * queries * heads // bundle * passes * slicing.slices
    splits_that_fill = -(-target.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR // whole_rows)
    most_splits = min(most_steps * width // _FEWEST_KEYS_PER_SPLIT, MOST_SPLITS.value // passes)
    splits_per_pass = max(min(splits_that_fill, most_splits), 1)
    splits, dims = passes * splits_per_pass, slicing.slices * slicing.value_slice_dim
    # The tiles of a bias take shared memory too.
    buffers = 1 if call.given.bias else settings.buffers
    variant |= {"owns_keys": False, "height": settings.height, "width": width, "has_splits": splits > 1}
    variant |= {"has_full": True} | _loop_constants(buffers, call, tables.walk_orders is not None)
    scoring, functions = scoring_arguments(call, target)
    arguments: dict[str, Any] = {
        **tensors,
        **bounds_arguments(call, target),
        "queries": queries,
        "lse": lse,
        "paging": paging,
        "first_position": call.layout.q_offset,
        "split_out": target.allocate(Tensor.new_empty, lse, (lse.numel(), splits, dims)) if splits > 1 else None,
        "split_lse": target.allocate(Tensor.new_empty, lse, (lse.numel(), splits)) if splits > 1 else None,
        "padding": None if padding is None else target.derive(term_record, target.make(_as_bytes_by_key, padding)),
        "tables": tables,
        "loops": loops,
        "heads": heads,
        "group": group,
        "bundle": bundle,
        "passes": passes,
        "splits_per_pass": splits_per_pass,
        "splits": splits,
        **scoring,
        "V": variant_of(call, slicing, variant | functions),
    }
    launches = [
        (attention_decode, whole_rows * splits_per_pass),
        (combine_decode_splits, lse.numel() * slicing.slices),
    ]
    for kernel, programs in launches[: 1 + (splits > 1)]:
        launch_named(target, kernel, programs, arguments, warps=settings.warps)
    return out, lse


def _loop_constants(buffers: int, call: Call, is_ordered: bool) -> dict[str, int]:
    """Triton shares its stages among a chain of loads. A partial tile's mask is loaded beside its order or pages."""
    is_paged = call.stored is not None
    in_tiles = is_paged and not is_ordered and call.given.starts is None
    chains = {"full_stages": is_ordered + is_paged + 1, "partial_stages": 1 + (is_paged and not in_tiles) + 1}
    return {name: 1 + buffers * loads for name, loads in chains.items()} | {"keys_in_tiles": in_tiles}


def _as_bytes_by_key(padding: Tensor) -> Tensor:
    return padding.view(torch.uint8)[:, None, None]
