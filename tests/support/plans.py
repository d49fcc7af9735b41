"""Layouts with plans other than the cheapest, and what their tables say when read without layoutc's help."""

import numpy as np

from layoutc.compiler.table import HOLE
from layoutc.layout.build import build_contents
from layoutc.layout.layout import Layout
from layoutc.layout.request import Request


def candidate_layouts(case):
    """A layout for each plan that the planner weighs, the natural order first. Heads with fewer plans start over."""
    request = Request.checked(*case.arguments())
    candidates, layouts = {}, []

    def choose(planner, predicate):
        plans = planner.candidates(predicate)
        candidates[predicate] = len(plans)
        return plans[len(layouts) % len(plans)]

    while len(layouts) < max(candidates.values(), default=1):
        layouts.append(Layout(build_contents(request, choose)))
    return layouts


def forced_layout(case, *, passes, reordered=True):
    """Gives each head its cheapest plan of so many passes, with or without a reordered one among them."""

    def choose(planner, predicate):
        plans = [
            plan
            for plan in planner.candidates(predicate)
            if len(plan) == passes and any(part.ordering != planner.natural for part in plan) == reordered
        ]
        assert plans, f"the planner proposes no such plan for {case}"
        return min(plans, key=planner.cost)

    return Layout(build_contents(Request.checked(*case.arguments()), choose))


def slot_counts(table):
    """int [slots, slots]: how often a table lists each pair of slots."""
    counts = np.zeros((table.rows, table.height, table.columns, table.width), np.int8)
    for row, begin, end in table.runs.tolist():
        counts[row, :, begin:end] += 1
    bits = (table.masks[:, :, None] >> np.arange(table.width, dtype=np.uint64) & np.uint64(1)).astype(np.int8)
    for row, column, mask in table.partials.tolist():
        counts[row, :, column] += bits[mask]
    return counts.reshape(table.rows * table.height, table.columns * table.width)


def token_counts(table, orders, shape):
    """int `shape`: how often a table lists each pair of tokens. It must list no slot that holds no token."""
    by_slot = slot_counts(table)
    counts = by_slot
    for axis, (order, length) in enumerate(zip(orders, shape, strict=True)):
        order = np.arange(length) if order is None else order
        filled = np.flatnonzero(order != HOLE)
        assert sorted(order[filled].tolist()) == list(range(length)), "each token must have one slot"
        counts = counts.take(filled[np.argsort(order[filled])], axis)
    assert counts.sum() == by_slot.sum(), "a listed pair lies on a hole or past the end"
    return counts


def coverage(layout):
    """int [heads, queries, keys]: how many passes cover each pair."""
    shape = layout.seq_len, layout.kv_len
    per_plan = [sum(token_counts(part.table, part.orders(), shape) for part in plan) for plan in layout.contents.plans]
    return np.stack([per_plan[layout.contents.plan_index(head)] for head in range(layout.heads)])


def visited_per_allowed(layout):
    """The pairs in all listed tiles, over the allowed pairs."""
    tables = [part.table for head in range(layout.heads) for part in layout.contents.plan_of(head)]
    tiles = sum(int((table.runs[:, 2] - table.runs[:, 1]).sum()) + len(table.partials) for table in tables)
    allowed = layout.density * layout.heads * layout.seq_len * layout.kv_len
    return tiles * tables[0].height * tables[0].width / allowed
