"""Allocates a KV cache as a compiler allocates registers: a key holds its slot until the last query that sees it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from layoutc.compiler.table import HOLE
from layoutc.layout import visible
from layoutc.layout.layout import Layout
from layoutc.schedule.policy import MOST_DECODING_QUERIES

# An eighth more slots than are needed, up to so many, let rejected speculative tokens be taken back.
_MOST_SPARE_SLOTS = 24


class Allocation(NamedTuple):
    """For one kind of KV head. The arrays are int32, by a key's position."""

    size: int
    slots: np.ndarray
    # The next key to take its slot, or HOLE.
    successors: np.ndarray
    # The last query that sees it, or itself.
    last_uses: np.ndarray

    def can_go_back(self, position: int, written: int) -> bool:
        """Whether every key that queries from `position` on see is still there, once so many have been `written`."""
        return not ((self.successors[:position] < written) & (self.last_uses[:position] >= position)).any()


class HeadSlots(NamedTuple):
    """Where a KV head's keys lie among a batch row's slots. Those from the index `first_new` on follow each other."""

    kind: int
    first_slot: int
    first_new: int = HOLE
    first_new_slot: int = 0


class Slots(NamedTuple):
    kinds: list[Allocation]
    heads: list[HeadSlots]
    size: int

    @property
    def nbytes(self) -> int:
        return sum(3 * each.slots.nbytes for each in self.kinds)


def slots_for(layout: Layout, tokens: int, heads: int, kv_heads: int) -> Slots:
    """`layout` is square, and holds `tokens`."""
    return layout.derived(("slots", tokens, heads, kv_heads), lambda: _slots_for(layout, tokens, heads, kv_heads))


def _slots_for(layout: Layout, tokens: int, heads: int, kv_heads: int) -> Slots:
    contents = layout.contents
    groups = np.broadcast_to(contents.head_plans or 0, heads).reshape(kv_heads, -1).tolist()
    kind_of: dict[frozenset[int], int] = {}
    own_kinds = [kind_of.setdefault(frozenset(group), len(kind_of)) for group in groups]
    kinds = []
    for plans in kind_of:
        passes = [part for plan in sorted(plans) for part in contents.plans[plan]]
        ends = [visible.queries_seen_by_key(part, layout.kv_len, tokens)[:tokens] for part in passes]
        order = next((part.key_order for part in passes if part.key_order is not None), None)
        kinds.append(allocate(np.max([np.arange(tokens) + 1, *ends], 0) - 1, order))
    firsts = np.cumsum([0, *(kinds[kind].size for kind in own_kinds)]).tolist()
    return Slots(kinds, list(map(HeadSlots, own_kinds, firsts)), firsts[-1])


def count_slots(last_uses: np.ndarray) -> int:
    """A step writes its keys before it attends, so each key stays for a whole step after its last use."""
    tokens = len(last_uses)
    freed = np.bincount(np.minimum(last_uses + MOST_DECODING_QUERIES, tokens), minlength=tokens).cumsum()[:tokens]
    needed = int((np.arange(1, tokens + 1) - freed).max())
    return min(needed + min(needed // 8, _MOST_SPARE_SLOTS), tokens)


def allocate(last_uses: np.ndarray, key_order: np.ndarray | None) -> Allocation:
    """Each key takes the slot that has been free for longest. If that saves little, keys lie in the plan's order."""
    tokens, count = len(last_uses), count_slots(last_uses)
    successors = np.full(tokens, HOLE, np.int32)
    if key_order is not None and count >= tokens - tokens // 8:
        listed = key_order[key_order < tokens]
        count, slots = tokens, np.argsort(np.r_[listed, np.setdiff1d(np.arange(tokens), listed)])
    else:
        slots = np.r_[np.arange(count), np.argsort(last_uses, kind="stable")[: tokens - count]]
        successors[slots[count:]] = np.arange(count, tokens)
        # Each names the key before it in its slot, and the first keys name their slots.
        while slots.max() >= count:
            slots = slots[slots]
    return Allocation(count, slots.astype(np.int32), successors, last_uses.astype(np.int32))
