"""Layouts that serve every length up to a capacity, for calls whose lengths change each time or lie on a device."""

from __future__ import annotations

import numpy as np

from layoutc import limits
from layoutc.compiler.cost import Kernels
from layoutc.compiler.predicate import Predicate
from layoutc.compiler.table import TILE
from layoutc.language import nodes
from layoutc.layout import visible
from layoutc.layout.build import compile_for
from layoutc.layout.layout import Layout

_ANY_KERNELS = Kernels()


def capacity_for(length: int) -> int:
    return 1 << (length - 1).bit_length() if length > TILE else TILE


def layout_for(pattern: nodes.Pattern, length: int, heads: int, kernels: Kernels = _ANY_KERNELS) -> Layout:
    """That of the length's size class. A shorter sequence's pairs are a corner of its own."""
    return compile_for(kernels, pattern, capacity_for(length), heads)


def size_classes(layout: Layout) -> list[Layout]:
    """Those of every capacity up to this one's."""
    doublings, kernels = (layout.kv_len // TILE).bit_length() - 1, layout.contents.request.kernels
    return [*(layout_for(layout.pattern, TILE << nth, layout.heads, kernels) for nth in range(doublings)), layout]


def shared_formula(layout: Layout) -> Predicate | None:
    """Its `formula`, if every smaller size class has the same."""
    formula = layout.formula
    is_shared = layout.derived(
        "shares its formula", lambda: all(each.formula == formula for each in size_classes(layout))
    )
    return formula if is_shared else None


def keys_seen_by_query(layout: Layout) -> np.ndarray:
    """One more than the last key that the query at each position sees."""
    return layout.derived("keys seen", lambda: visible.keys_seen_by_query(layout.contents))


def sees_itself(layout: Layout) -> np.ndarray:
    return layout.derived("sees itself", lambda: visible.sees_itself(layout.contents))


def all_see_themselves(layout: Layout) -> bool:
    return layout.derived("all see themselves", lambda: bool(sees_itself(layout).all()))


def keys_seen_in(layout: Layout, q_offset: int, queries: int, keys: int) -> int | None:
    """`Layout.keys_seen` for those lengths. None if the tables cannot tell, as the queries would see further keys."""
    if q_offset + queries == keys and sees_itself(layout)[keys - 1]:
        return keys
    seen = int(keys_seen_by_query(layout)[q_offset : q_offset + queries].max())
    return seen if seen <= keys else None


def length_dependent_node(node: nodes.Pattern) -> str | None:
    """The name of a node whose pairs change with the sequence's length, if there is one."""
    match node:
        case nodes.Selected(axis, nodes.At(listed)) if min(listed, default=0) < 0:
            return f"`{axis}` with a negative `at`"
        case nodes.Selected(axis, nodes.Last(last)) if last:
            return f"`{axis}` with `last`"
        case nodes.Within(start, stop) if min(start, stop or 0) < 0:
            return "`within` with a negative bound"
        case nodes.Within(stop=None):
            return (part := length_dependent_node(node.part)) and f"{part} under a `within` without `stop`"
        case nodes.Random() if node.among != "past":
            many = f" with over {limits.MAX_DRAWS_ON_DEVICE:,} draws" * (node.per_row > limits.MAX_DRAWS_ON_DEVICE)
            return f"`random` among all keys{many}"
        case nodes.Neighborhood():
            return "`neighborhood`"
        case nodes.Matrix():
            return "`matrix`"
        case nodes.Where(program) if program.reads("n"):
            return "`where` with n"
        case nodes.Where(program) if program.reads("row"):
            return "a BlockMask that is not square"
        case nodes.Where(program) if program.may_end:
            return "a mask function that indexes a tensor by a position, or divides by one"
        case nodes.Not() | nodes.Block():
            return length_dependent_node(node.part)
        case nodes.Group():
            return next(filter(None, map(length_dependent_node, node.parts)), None)
    return None
