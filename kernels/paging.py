"""Keys and values that are not stored in order: in pages, or in the slots of a `KVCache`. See `backends.paging`."""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.records import Strided
from layoutc.kernels.tiles import PagedHead, Tokens, head_of
from layoutc.schedule import slots

_HEAD_FIELDS = tl.constexpr(len(slots.HeadSlots._fields))


class Paging(NamedTuple):
    """`V.page_size` is 1 for slots, and `pages` is then not used. For pages, `slot_heads` is None."""

    table: tl.tensor
    row_stride: tl.tensor
    entry_stride: tl.tensor
    pages: tl.tensor
    slot_heads: tl.tensor


@triton.jit
def stored_head(tensor: Strided, batch: tl.tensor, head: tl.tensor, V: tl.constexpr) -> tl.tuple:
    if V.page_size > 1:
        first = head_of(tensor, batch * 0, head, V)
        return PagedHead(first.pointer, tensor.token_stride, tensor.dim_stride, batch, head, tensor.batch_stride)
    else:  # noqa: RET505
        return head_of(tensor, batch, head, V)


@triton.jit
def slots_of(
    table: tl.tensor, row_stride: tl.tensor, slot_heads: tl.tensor, head: tl.tensor, keys: Tokens
) -> tl.tensor:
    own = slot_heads + head * _HEAD_FIELDS
    kind, first_slot, first_new, first_new_slot = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    is_new = keys.index >= first_new
    held = tl.load(table + kind.to(tl.int64) * row_stride + keys.position, keys.is_real & ~is_new, other=0)
    return tl.where(is_new, first_new_slot + keys.index - first_new, first_slot + held)


@triton.jit
def _pages_at(index: tl.tensor, is_real: tl.tensor, paging: Paging, batch: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Unsigned, so that a negative one is too large."""
    row, nth = paging.table + batch.to(tl.int64) * paging.row_stride, index.to(tl.uint32) // V.page_size
    pages = tl.load(row + nth.to(tl.int64) * paging.entry_stride, is_real, other=0)
    return pages.to(tl.uint64 if pages.dtype == tl.int64 else tl.uint32)


@triton.jit
def _in_page(index: tl.tensor, pages: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return (pages.to(tl.uint32) * V.page_size + index.to(tl.uint32) % V.page_size).to(tl.int32)


@triton.jit
def as_stored(keys: Tokens, paging: Paging, batch: tl.tensor, head: tl.tensor, V: tl.constexpr) -> Tokens:
    """With the indices that a `stored_head` takes. A key whose page does not exist is no longer real."""
    index, is_real = keys.index, keys.is_real
    if V.page_size == 1:
        index = slots_of(paging.table, paging.row_stride, paging.slot_heads, head, keys)
    elif V.page_size > 1:
        pages = _pages_at(index, is_real, paging, batch, V)
        index, is_real = _in_page(index, pages, V), is_real & (pages < paging.pages)
    return Tokens(keys.first_slot, index, is_real, keys.position)


@triton.jit
def spoil_missing(scores: tl.tensor, keys: Tokens, stored: Tokens, V: tl.constexpr) -> tl.tensor:
    """A kernel cannot raise. Masks come afterwards, so only a query that needs the key gets NaN."""
    if V.page_size > 1:
        scores = tl.where((keys.is_real & ~stored.is_real)[None, :], float("nan"), scores)
    return scores


@triton.jit
def _nearest_stored(
    index: tl.tensor, is_real: tl.tensor, paging: Paging, batch: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In the last page, if its own is missing. And whether it is."""
    pages = _pages_at(index, is_real, paging, batch, V)
    existing = tl.minimum(pages, paging.pages - 1)
    return _in_page(index, existing, V), pages != existing


@triton.jit
def _nearest_stored_tile(
    first: tl.tensor, end: tl.tensor, paging: Paging, batch: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Every thread looks up all the few runs of a tile, so that they share most of their addresses' arithmetic."""
    run: tl.constexpr = min(V.page_size & -V.page_size, V.width)
    lanes = tl.arange(0, V.width)
    index, is_missing = tl.zeros([V.width], tl.int32), tl.zeros([V.width], tl.int1)
    for nth in tl.static_range(V.width // run):
        start, lacks_page = _nearest_stored(first + nth * run, first + nth * run < end, paging, batch, V)
        index = tl.where(lanes // run == nth, (start & -run) | (lanes % run), index)
        is_missing |= (lanes // run == nth) & lacks_page
    return index, is_missing


@triton.jit
def as_stored_for_one_query(
    keys: Tokens, end: tl.tensor, paging: Paging, batch: tl.tensor, head: tl.tensor, V: tl.constexpr
) -> tuple[Tokens, tl.tensor]:
    """And which keys have no page. Any of those spoils the whole result, so it may as well be read from another."""
    if V.page_size > 1:
        if V.keys_in_tiles:
            index, is_missing = _nearest_stored_tile(keys.first_slot, end, paging, batch, V)
        else:
            index, is_missing = _nearest_stored(keys.index, keys.is_real, paging, batch, V)
        return Tokens(0, index, keys.is_real, keys.position), keys.is_real & is_missing
    else:  # noqa: RET505
        return as_stored(keys, paging, batch, head, V), tl.zeros([V.width], tl.int1)
