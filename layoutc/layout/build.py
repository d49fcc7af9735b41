"""`compile`: from a pattern and lengths to a layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from layoutc import limits
from layoutc.compiler import planner
from layoutc.compiler.cost import Kernels
from layoutc.compiler.predicate import Predicate
from layoutc.compiler.size import check_room
from layoutc.compiler.tiling import build_table
from layoutc.language.nodes import Pattern
from layoutc.language.unused import warn_of_unused_heads
from layoutc.layout.cache import cached_layout
from layoutc.layout.contents import Contents
from layoutc.layout.layout import Layout
from layoutc.layout.passes import Pass
from layoutc.layout.request import Request, checked_group


def compile(
    pattern: Pattern,
    seq_len: int,
    heads: int = 1,
    kv_len: int | None = None,
    q_offset: int | None = None,
    layer: int | None = None,
    *,
    kv_heads: int | None = None,
    inputs: Mapping[str, Any] | None = None,
) -> Layout:
    """Plans `pattern` for `seq_len` queries and `kv_len` keys (as many, by default). Cached in memory and on disk.

    Query row r has position r + `q_offset`, by default such that the last query lines up with the last key.
    `layer` is required if the pattern has `layers`. `kv_heads` gives the plans that are quickest with so many KV
    heads; the layout is right for any number. `inputs` holds one sample's arrays or tensors, each with a batch axis
    of 1, for the pattern's inputs. They are copied into the layout.
    """
    kernels = Kernels("portable", checked_group(heads, kv_heads))
    request = Request.checked(pattern, seq_len, heads, kv_len, q_offset, layer, kernels)
    return cached_layout(request.bound(inputs, kernels.group), build_contents)


def compile_for(
    kernels: Kernels,
    pattern: Pattern,
    seq_len: int,
    heads: int = 1,
    kv_len: int | None = None,
    q_offset: int | None = None,
    layer: int | None = None,
) -> Layout:
    """`compile`, with the plans that are quickest on these kernels. Any others can run them too."""
    return cached_layout(Request.checked(pattern, seq_len, heads, kv_len, q_offset, layer, kernels), build_contents)


def build_contents(
    request: Request, choose: Callable[[planner.Planner, Predicate], planner.Plan] = planner.Planner.plan
) -> Contents:
    """Compiles without the caches. Tests and calibration pass `choose` to get plans other than the cheapest."""
    warn_of_unused_heads(request.pattern, request.heads, request.layer)
    predicates, depends_on_head = request.lower()
    plan_indices = {predicate: index for index, predicate in enumerate(dict.fromkeys(predicates))}
    shared = planner.Planner(request.extent, request.kernels, predicates)

    def tabulate(part: planner.PlannedPass) -> Pass:
        queries, keys = part.ordering.queries, part.ordering.keys
        return Pass(
            None if queries is shared.natural.queries else queries.order,
            None if keys is shared.natural.keys else keys.order,
            part.table or build_table(part.predicate, queries, keys),
        )

    plans, size = [], 0
    for nth, predicate in enumerate(plan_indices):
        plan = choose(shared, predicate)
        check_room(plan, size, plans_left=len(plan_indices) - nth)
        plans.append(tuple(map(tabulate, plan)))
        size += sum(part.table.nbytes for part in plans[-1])
        limits.check_table_bytes(size, "the pattern's tables")
    head_plans = tuple(plan_indices[predicate] for predicate in predicates) if depends_on_head else None
    return Contents(request, tuple(plans), head_plans)
