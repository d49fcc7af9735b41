"""Layouts that serve every length up to a capacity, for calls whose lengths change each time or lie on a device."""

from __future__ import annotations

import numpy as np

from layoutc import limits
from layoutc.compiler.planner import Planner
from layoutc.compiler.table import TILE
from layoutc.language import nodes
from layoutc.layout import visible
from layoutc.layout.build import build_contents
from layoutc.layout.layout import Layout
from layoutc.layout.request import Request
from layoutc.lru import LruCache

_natural_layouts = LruCache(limits.MAX_LAYOUTS_IN_MEMORY, limits.MAX_LAYOUT_BYTES_IN_MEMORY)


def capacity_for(length: int) -> int:
    return max(1 << (length - 1).bit_length(), TILE)


def natural_layout(pattern: nodes.Pattern, length: int, heads: int) -> Layout:
    """Square, in one pass and in natural order, so that a shorter sequence's tables are a corner of its own."""
    capacity = capacity_for(length)
    request = Request(pattern, capacity, capacity, 0, heads, None)
    return _natural_layouts.get(request, lambda: Layout(build_contents(request, Planner.natural_plan)))


def keys_seen_by_query(layout: Layout) -> np.ndarray:
    """Of a natural layout: one more than the last key that the query at each position sees."""
    return layout.derived("keys seen", lambda: visible.keys_seen_by_query(layout.contents))


def length_dependent_node(node: nodes.Pattern) -> str | None:
    """The name of a node whose pairs change with the sequence's length, if there is one."""
    match node:
        case nodes.Selected(axis, nodes.At(listed)) if min(listed, default=0) < 0:
            return f"`{axis}` with a negative `at`"
        case nodes.Random() if node.among != "past":
            return "`random` among all keys"
        case nodes.Neighborhood():
            return "`neighborhood`"
        case nodes.Matrix():
            return "`matrix`"
        case nodes.Not() | nodes.Block():
            return length_dependent_node(node.part)
        case nodes.Group():
            return next(filter(None, map(length_dependent_node, node.parts)), None)
    return None
