"""One rank's shard of the queries, compiled against all the keys, and the keys that its tables name."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from layoutc.compiler.predicate import Predicate
from layoutc.compiler.table import HOLE, TILE, TileTable
from layoutc.layout.build import build_contents
from layoutc.layout.passes import Pass
from layoutc.layout.request import Request


@dataclass(frozen=True)
class ShardRequest(Request):
    """Has the whole sequence's predicates: lowered for a shard, a `matrix` could have its rows read another way."""

    lowered: tuple[list[Predicate], bool] = field(compare=False, repr=False, kw_only=True)

    def lower(self) -> tuple[list[Predicate], bool]:
        return self.lowered


@dataclass(frozen=True, eq=False)
class NamedKeys:
    """What the query heads of one KV head read.

    columns    for the id of each key order that they use, its tiles that any of them visits, ascending
    positions  the tokens of all those tiles, ascending
    """

    columns: dict[int, np.ndarray]
    positions: np.ndarray


class Shard:
    def __init__(self, request: ShardRequest, kv_heads: int) -> None:
        self.request = request
        self.contents = build_contents(request)
        self.group = request.heads // kv_heads

    @property
    def tiles(self) -> int:
        """How many it visits for one batch row, over all heads."""
        per_plan = [sum(_count_tiles(part.table) for part in plan) for plan in self.contents.plans]
        return sum(per_plan[self.contents.plan_index(head)] for head in range(self.request.heads))

    @cached_property
    def named_keys(self) -> list[NamedKeys]:
        """Each KV head's. Those whose query heads have the same plans share one."""
        heads = range(self.request.heads)
        kinds = [frozenset(map(self.contents.plan_index, heads[h : h + self.group])) for h in heads[:: self.group]]
        named = {
            kind: self._name_keys([part for index in kind for part in self.contents.plans[index]])
            for kind in set(kinds)
        }
        return [named[kind] for kind in kinds]

    def tokens_of(self, order: np.ndarray | None, columns: np.ndarray) -> np.ndarray:
        """[columns, TILE]: the key in each slot of these tiles, or HOLE."""
        if order is not None:
            return order.reshape(-1, TILE)[columns]
        tokens = columns[:, None] * TILE + np.arange(TILE)
        return np.where(tokens < self.request.kv_len, tokens, HOLE)

    def _name_keys(self, passes: list[Pass]) -> NamedKeys:
        columns, is_named = {}, np.zeros(self.request.kv_len, bool)
        for name, order in {id(part.key_order): part.key_order for part in passes}.items():
            columns[name] = np.flatnonzero(sum(_visits(part.table) for part in passes if part.key_order is order))
            tokens = self.tokens_of(order, columns[name])
            is_named[tokens[tokens != HOLE]] = True
        return NamedKeys(columns, np.flatnonzero(is_named))


def _count_tiles(table: TileTable) -> int:
    return int(table.full_per_row().sum()) + len(table.partials)


def _visits(table: TileTable) -> np.ndarray:
    """How many rows visit each column."""
    begun, ended = (np.bincount(table.runs[:, edge], minlength=table.columns + 1) for edge in (1, 2))
    return (begun - ended).cumsum()[:-1] + np.bincount(table.partials[:, 1], minlength=table.columns)
