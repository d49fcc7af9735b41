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
def _pages_of(keys: Tokens, paging: Paging, batch: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Unsigned, so that a negative one is too large."""
    row, nth = paging.table + batch.to(tl.int64) * paging.row_stride, keys.index.to(tl.uint32) // V.page_size
    pages = tl.load(row + nth.to(tl.int64) * paging.entry_stride, keys.is_real, other=0)
    return pages.to(tl.uint64 if pages.dtype == tl.int64 else tl.uint32)


@triton.jit
def _in_page(keys: Tokens, pages: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return (pages.to(tl.uint32) * V.page_size + keys.index.to(tl.uint32) % V.page_size).to(tl.int32)


@triton.jit
def as_stored(keys: Tokens, paging: Paging, batch: tl.tensor, head: tl.tensor, V: tl.constexpr) -> Tokens:
    """With the indices that a `stored_head` takes. A key whose page does not exist is no longer real."""
    index, is_real = keys.index, keys.is_real
    if V.page_size == 1:
        index = slots_of(paging.table, paging.row_stride, paging.slot_heads, head, keys)
    elif V.page_size > 1:
        pages = _pages_of(keys, paging, batch, V)
        index, is_real = _in_page(keys, pages, V), is_real & (pages < paging.pages)
    return Tokens(keys.first_slot, index, is_real, keys.position)


@triton.jit
def spoil_missing(scores: tl.tensor, keys: Tokens, stored: Tokens, V: tl.constexpr) -> tl.tensor:
    """A kernel cannot raise. Masks come afterwards, so only a query that needs the key gets NaN."""
    if V.page_size > 1:
        scores = tl.where((keys.is_real & ~stored.is_real)[None, :], float("nan"), scores)
    return scores


@triton.jit
def as_stored_for_one_query(
    keys: Tokens, paging: Paging, batch: tl.tensor, head: tl.tensor, V: tl.constexpr
) -> tuple[Tokens, tl.tensor]:
    """And which keys have no page. Any of those spoils the whole result, so it may as well be read from the last."""
    if V.page_size > 1:
        pages = _pages_of(keys, paging, batch, V)
        existing = tl.minimum(pages, paging.pages - 1)
        return Tokens(0, _in_page(keys, existing, V), keys.is_real, keys.position), pages != existing
    else:  # noqa: RET505
        return as_stored(keys, paging, batch, head, V), tl.zeros([V.width], tl.int1)
