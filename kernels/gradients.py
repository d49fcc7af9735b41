"""What the backward kernels share: where the statistics lie, and writing a gradient's tile, whole or in splits."""

import triton
import triton.language as tl

from layoutc.kernels.records import Strided, Tables
from layoutc.kernels.tiles import Tokens, head_of, load_tile, store_tile, with_padded_keys
from layoutc.kernels.work import (
    SIZES,
    SPLITS_IN_FLIGHT,
    Item,
    find_item,
    head_index,
    is_spare,
    scratch_rows,
    scratch_tile,
    splits_of,
)


@triton.jit
def statistics_row(
    batch: tl.tensor, head: tl.tensor, nth_pass: tl.tensor, heads: tl.tensor, passes: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """The row of lse in [batch, heads, passes, statistic, slots]. Delta follows, then any correction of the weights."""
    row = head_index(batch, head, heads) * passes + (0 if V.has_sequences else nth_pass)
    return row * (3 if V.renormalises else 2)


@triton.jit
def statistics_slots(queries: Tokens, lanes: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A pass's slots, but for sequences, which have no room for those of their whole capacity."""
    return queries.index if V.has_sequences else queries.first_slot + lanes


@triton.jit
def _write(gradient: Strided, item: Item, length: tl.tensor, tile: tl.tensor, V: tl.constexpr) -> None:
    head = head_of(gradient, item.batch, item.head, V)
    tokens = item.tokens
    if V.has_padding and V.owns_keys:
        # A padded key took no part, and its rows of the tile may hold anything. Its gradient is still written: zero.
        tile = tl.where(tokens.is_real[:, None], tile, 0.0)
        tokens = with_padded_keys(tokens, length)
    if V.continues:
        tile += load_tile(head, tokens, item.first_dim, V).to(tl.float32)
    store_tile(head, tokens, item.first_dim, tile, V)


@triton.jit
def finish_gradient(
    gradient: Strided,
    scratch: tl.tensor,
    splits: tl.tensor,
    item: Item,
    length: tl.tensor,
    tile: tl.tensor,
    V: tl.constexpr,
) -> None:
    if V.has_splits and item.split >= 0:
        tl.store(scratch_tile(scratch, scratch_rows(item.batch, item.split, splits, V), item.first_dim, V), tile)
    else:
        _write(gradient, item, length, tile, V)


@triton.jit(do_not_specialize=SIZES)
def combine_gradient_splits(
    gradient: Strided,
    scratch: tl.tensor,
    second_gradient: Strided,
    second_scratch: tl.tensor,
    tables: Tables,
    list_start: tl.tensor,
    batches: tl.tensor,
    items: tl.tensor,
    splits: tl.tensor,
    length: tl.tensor,
    order_batch_stride: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Adds up the splits of each split row, always in the same order. The second gradient is dV, or None."""
    if V.has_sequences:  # noqa: SIM102
        if is_spare(tables, list_start, batches, V):
            return
    item = find_item(tables, list_start, batches, items, 0, 1, order_batch_stride, length, V)
    first_split, end_split = splits_of(item, V)
    tile = tl.zeros([V.height, V.slice_dim], tl.float32)
    second = tl.zeros([V.height, V.for_values.slice_dim], tl.float32)
    for split in tl.range(first_split, end_split, loop_unroll_factor=SPLITS_IN_FLIGHT):
        rows = scratch_rows(item.batch, split, splits, V)
        tile += tl.load(scratch_tile(scratch, rows, item.first_dim, V))
        if second_scratch is not None:
            second += tl.load(scratch_tile(second_scratch, rows, item.first_dim, V.for_values))
    _write(gradient, item, length, tile, V)
    if second_scratch is not None:
        _write(second_gradient, item, length, second, V.for_values)
