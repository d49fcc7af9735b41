"""Turns a shard's tables, which span all the keys, into a layout over only the keys that they name.

Each KV head keeps its own named keys in ascending order, and is padded to the longest with keys that nothing sees.
Tiles keep their contents, so only their column numbers and the key orders change.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from layoutc.compiler.axis import natural_order
from layoutc.compiler.table import HOLE, TILE, assemble, triples
from layoutc.estimator.shards import NamedKeys, Shard
from layoutc.layout.contents import Contents
from layoutc.layout.layout import Layout
from layoutc.layout.passes import Pass, Plan


class _RenumberedLayout(Layout):
    """Its keys' indices are not their positions, so its masks cannot be worked out from the pattern."""

    formula = None


def compact(shard: Shard) -> Layout:
    whole = shard.contents
    length = max(1, *(len(named.positions) for named in shard.named_keys))
    renumberings = {named: _Renumbering(shard, named, length) for named in shard.named_keys}
    uses = [(shard.named_keys[head // shard.group], whole.plan_index(head)) for head in range(shard.request.heads)]
    index_of = {use: index for index, use in enumerate(dict.fromkeys(uses))}
    contents = Contents(
        replace(shard.request, kv_len=length),
        tuple(renumberings[named].apply(whole.plans[plan]) for named, plan in index_of),
        None if whole.head_plans is None else tuple(index_of[use] for use in uses),
    )
    keeps_positions = all(np.array_equal(named.positions, np.arange(length)) for named in renumberings)
    return Layout(contents) if keeps_positions else _RenumberedLayout(contents)


class _Renumbering:
    """For one KV head. Passes that shared a key order still do, which lets dK and dV take them in one launch."""

    def __init__(self, shard: Shard, named: NamedKeys, length: int) -> None:
        self._shard, self._named, self._length = shard, named, length
        self._orders: dict[int, tuple[np.ndarray | None, np.ndarray]] = {}

    def apply(self, plan: Plan) -> Plan:
        return tuple(map(self._renumber, plan))

    def _renumber(self, part: Pass) -> Pass:
        table, named_columns = part.table, self._named.columns[id(part.key_order)]
        if id(part.key_order) not in self._orders:
            self._orders[id(part.key_order)] = self._order(part.key_order)
        order, new_columns = self._orders[id(part.key_order)]

        def renumbered(columns: np.ndarray) -> np.ndarray:
            return new_columns[np.searchsorted(named_columns, columns)]

        (row, begin, end), partials = table.runs.T, table.partials
        runs = triples(row, renumbered(begin), renumbered(end - 1) + 1)
        partials = triples(partials[:, 0], renumbered(partials[:, 1]), partials[:, 2])
        grid = table.rows, -(-(self._length if order is None else len(order)) // TILE)
        return Pass(part.query_order, order, assemble((TILE, TILE), grid, runs, partials, table.masks))

    def _order(self, order: np.ndarray | None) -> tuple[np.ndarray | None, np.ndarray]:
        """An order of the compacted keys in which the named tiles of `order` are still tiles, and their columns."""
        tokens = self._shard.tokens_of(order, self._named.columns[id(order)])
        indices = np.where(tokens != HOLE, np.searchsorted(self._named.positions, tokens), HOLE)
        if order is None and not (indices[:, 0] % TILE).any():
            return None, indices[:, 0] // TILE
        others = np.setdiff1d(np.arange(self._length), indices)
        tail = natural_order(len(others))
        tail[: len(others)] = others
        slots = np.concatenate([indices.ravel(), tail]).astype(np.int32)
        return None if np.array_equal(slots, natural_order(self._length)) else slots, np.arange(len(tokens))
