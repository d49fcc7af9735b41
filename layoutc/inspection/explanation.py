"""The facts that `explain` prints, as JSON data. Lists of positions are Python ranges: [start, stop, step]."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from layoutc.compiler.axis import Axis, natural_order
from layoutc.compiler.cost import estimate_work
from layoutc.compiler.planner import PlannedPass
from layoutc.compiler.predicate import UNBOUNDED, Band, Feature, Predicate, conjoin
from layoutc.compiler.table import HOLE, TILE
from layoutc.compiler.tiling import build_table
from layoutc.inspection.reach import Direction, measure_reach
from layoutc.inspection.rows import Rows
from layoutc.inspection.variants import Built, count_pairs, count_tiles, wasted_share
from layoutc.inspection.words import describe_predicate, progressions
from layoutc.layout.passes import Pass

Facts = dict[str, Any]

_FUTURE = Band(Feature(), Feature(), -UNBOUNDED, -1)
_ITSELF = Band(Feature(), Feature(), 0, 0)
_SLOTS_SHOWN = 64
_MOST_TILES_COUNTED = 200_000


def mask_facts(built: Built, queries: Sequence[int]) -> Facts:
    """`queries` are positions."""
    variant, request = built.variant, built.variant.request
    rows = _rows(built, built.passes)
    keys_per_query = np.sum([part.counts() for part in rows], axis=0)

    def keys_of(query: int) -> Facts:
        return {"query": query, "keys": _positions(built.keys_of(query))}

    return {
        "label": variant.label(),
        "layers": variant.layers or None,
        "heads": variant.heads or None,
        "predicate": variant.describe(),
        "pairs": built.pairs,
        "density": built.density,
        "keys_per_query": {"min": int(keys_per_query.min()), "max": int(keys_per_query.max())},
        "tiles": built.tiles,
        "wasted": wasted_share(built.pairs, built.tiles),
        "passes": [_pass_facts(*both) for both in zip(built.planned, built.passes, strict=True)],
        "natural_order": _natural_order_facts(built),
        "empty_rows": _positions(np.flatnonzero(keys_per_query == 0) + request.q_offset),
        "future": _future_facts(built),
        "queries": [keys_of(query) for query in queries],
    }


def flow_facts(masks: Sequence[Built], sees_future: bool) -> Facts:
    """What holds of all heads and layers together. It needs the queries and the keys to be the same tokens."""
    tokens = masks[0].variant.request.seq_len
    by_key = [_rows(built, built.passes, transposed=True) for built in masks]
    is_seen = np.zeros(tokens, bool)
    for built, rows in zip(masks, by_key, strict=True):
        sees_itself = _rows(built, [_in_natural_order(built, conjoin([built.variant.predicate, _ITSELF]))])[0].counts()
        is_seen |= sum(part.counts() for part in rows) > sees_itself
    # That nothing sees the last token is the way of every decoder, those that read a prefix both ways included.
    is_seen[-1] |= not sees_future or is_seen[:-1].all()

    layers: list[int | None] = [*sorted({layer for built in masks for layer in built.variant.layers})] or [None]
    cycle = [
        [
            part
            for built, rows in zip(masks, by_key, strict=True)
            if layer is None or layer in built.variant.layers
            for part in rows
        ]
        for layer in layers
    ]
    reach = measure_reach(cycle, tokens, sees_future)
    return {
        "cut_off": _positions(np.flatnonzero(~is_seen)),
        "reach": {
            "exact": reach.is_exact,
            "sources": reach.sources,
            "past": _direction_facts(reach.past),
            "future": _direction_facts(reach.future) if sees_future else None,
        },
    }


def _rows(built: Built, passes: Iterable[Pass], transposed: bool = False) -> list[Rows]:
    return [Rows(part, built.variant.request.seq_len, built.variant.request.kv_len, transposed) for part in passes]


def _natural_axes(built: Built) -> tuple[Axis, Axis]:
    request = built.variant.request
    return Axis(natural_order(request.seq_len), request.q_offset), Axis(natural_order(request.kv_len))


def _in_natural_order(built: Built, predicate: Predicate) -> Pass:
    return Pass(None, None, build_table(predicate, *_natural_axes(built)))


def _positions(ascending: np.ndarray) -> Facts:
    return {"count": len(ascending), "ranges": list(progressions(ascending))}


def _pair(pair: tuple[int, int] | None) -> Facts | None:
    return None if pair is None else {"query": pair[0], "key": pair[1]}


def _direction_facts(direction: Direction) -> Facts:
    return {
        "layers": direction.layers,
        "slowest": _pair(direction.slowest),
        "unreachable": _pair(direction.unreachable),
    }


def _pass_facts(planned: PlannedPass, part: Pass) -> Facts:
    query_order, key_order = (
        None if order is None else order[order != HOLE][:_SLOTS_SHOWN].tolist() for order in part.orders()
    )
    pairs, tiles = count_pairs(part.table), count_tiles(part.table)
    return {
        "predicate": describe_predicate(planned.predicate),
        "first_queries": query_order,
        "first_keys": key_order,
        "pairs": pairs,
        "full_tiles": tiles - len(part.table.partials),
        "partial_tiles": len(part.table.partials),
        "wasted": wasted_share(pairs, tiles),
    }


def _natural_order_facts(built: Built) -> Facts:
    """What one pass would cost without reordering. Its table can be vast, which is why it was not chosen."""
    tiles, is_exact = built.tiles, True
    if built.is_reordered:
        work = estimate_work(built.variant.predicate, *_natural_axes(built), is_gathered=False)
        tiles = max(round(work.full_tiles + work.partial_tiles), -(-built.pairs // TILE**2))
        is_exact = tiles <= _MOST_TILES_COUNTED
        if is_exact:
            tiles = count_tiles(_in_natural_order(built, built.variant.predicate).table)
    return {"tiles": tiles, "wasted": wasted_share(built.pairs, tiles), "exact": is_exact}


def _future_facts(built: Built) -> Facts:
    """The pairs with j > i, and the first of them."""
    passes = []
    for planned, part in zip(built.planned, built.passes, strict=True):
        table = build_table(conjoin([planned.predicate, _FUTURE]), planned.ordering.queries, planned.ordering.keys)
        passes.append(Pass(part.query_order, part.key_order, table))
    rows = _rows(built, passes)
    counts = np.sum([part.counts() for part in rows], axis=0)
    first = None
    if counts.any():
        row = np.flatnonzero(counts)[:1]
        key = np.concatenate([part.partners(row) for part in rows]).min()
        first = (int(row[0]) + built.variant.request.q_offset, int(key))
    return {"pairs": int(counts.sum()), "first": _pair(first)}
