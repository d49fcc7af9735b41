"""Keys and values that are not stored in order.

With a `page_table` [batch, pages of a row], they are [pages, kv_heads, page size, dim]. With `slot_heads` too, they are
a `KVCache`'s [batch, 1, slots, dim]. The table is then [kinds of head, positions], and `slot_heads` has each KV head's
`schedule.slots.HeadSlots`. Whatever only needs their shape gets stand-ins of the usual form.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from layoutc.backends.call import Arguments, Call


def with_stand_ins(given: Arguments) -> Arguments:
    """Their values mean nothing."""
    if (table := given.page_table) is None:
        return given
    kv_heads = given.k.shape[1] if given.slot_heads is None else len(given.slot_heads)
    shape = (len(given.q), kv_heads, table.shape[1] * page_size_of(given))
    k, v = (x.new_empty(()).expand(*shape, x.shape[3]) for x in (given.k, given.v))
    return given._replace(k=k, v=v)


def page_size_of(given: Arguments) -> int:
    """1 for slots, and 0 for keys in order. `given` has no stand-ins."""
    return 0 if given.page_table is None else given.k.shape[2] if given.slot_heads is None else 1


class Lookup(NamedTuple):
    """Indices that broadcast to one shape: batch rows, KV heads and keys. `starts` are those of the rows."""

    rows: Tensor
    heads: Tensor
    keys: Tensor
    starts: Tensor | int


def gather(call: Call, lookup: Lookup, is_wanted: Tensor | bool = True) -> tuple[Tensor, Tensor]:
    """Those keys and values, in plain PyTorch. Those that are not wanted may be any."""
    rows, heads, keys, starts = lookup
    if (stored := call.stored) is None:
        return call.k[rows, heads, keys], call.v[rows, heads, keys]
    assert stored.page_table is not None
    if stored.slot_heads is None:
        size, pages = stored.k.shape[2], stored.page_table[rows, keys // stored.k.shape[2]]
        if (is_bad := is_wanted & ((pages < 0) | (pages >= len(stored.k)))).any():
            raise ValueError(f"page_table names page {int(pages[is_bad][0])}, but k and v have {len(stored.k)} pages")
        place = pages.clamp(0, len(stored.k) - 1), heads, keys % size
    else:
        kind, first_slot, first_new, first_new_slot = stored.slot_heads[heads].unbind(-1)
        held = first_slot + stored.page_table[kind, (keys - starts).clamp(min=0)]
        place = rows, heads * 0, torch.where(keys >= first_new, first_new_slot + keys - first_new, held)
    return stored.k[place], stored.v[place]
