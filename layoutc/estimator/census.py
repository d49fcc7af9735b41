"""What a pattern or a layout amounts to, head by head: the passes that would run, and the blocks that it fills."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from layoutc.compiler.axis import Axis, natural_order
from layoutc.compiler.cost import TileCounts
from layoutc.compiler.planner import PlannedPass, Planner
from layoutc.compiler.predicate import (
    NEVER,
    UNBOUNDED,
    And,
    Band,
    Entries,
    Feature,
    Not,
    Or,
    Predicate,
    atoms,
    conjoin,
)
from layoutc.compiler.table import TILE
from layoutc.estimator.tiles import Tiles
from layoutc.layout.blocks import block_size_for
from layoutc.layout.layout import Layout
from layoutc.layout.request import Request
from layoutc.schedule import ordered_dq
from layoutc.schedule.launches import Load
from layoutc.schedule.settings import HopperSettings

# Masks to work out for each kind of count, over all heads. It keeps an estimate to about a second.
_BUDGET = 1 << 18
# Once this many random keys are drawn, heads that differ only in their draws are taken to be alike.
_MOST_DRAWS = 1 << 22
_FUTURE = Band(Feature(), Feature(), -UNBOUNDED, -1)


@dataclass(frozen=True, eq=False)
class CountedPass:
    """The orders are known only by a token that equal ones share. None is the natural order."""

    tiles: Tiles
    query_order: Hashable
    key_order: Hashable
    # None for a layout's.
    planned: PlannedPass | None = field(default=None, kw_only=True)

    @property
    def is_gathered(self) -> bool:
        return self.query_order is not None or self.key_order is not None

    @cached_property
    def work(self) -> TileCounts:
        return self.tiles.work(self.is_gathered)

    @cached_property
    def masks(self) -> float:
        return self.tiles.distinct_masks()


CountedPlan = tuple[CountedPass, ...]
# Each pass's counts and key order.
CountedWork = tuple[tuple[TileCounts, Hashable], ...]


class Census:
    """Everything is counted on first use. A `layout`, if given, is of `request` and gives the passes.

    `classes` are the censuses of the size classes whose tables the fused path holds, if it holds any in place of these.
    """

    def __init__(self, request: Request, heads: int, layout: Layout | None = None, budget: float = _BUDGET) -> None:
        self.request, self.heads = request, heads
        self._layout, self._budget = layout, budget
        self.classes: list[Census] = []
        self._counted: list[Tiles | Census] = []
        self._has_stand_ins = False
        self._suits: dict[tuple[int, HopperSettings, Load], bool] = {}

    def resized(self, tokens: int, share_of_budget: float = 1) -> Census:
        """Of the same pattern on so many queries and keys. What it samples makes this one inexact too."""
        request = replace(self.request, seq_len=tokens, kv_len=tokens, q_offset=0)
        self._counted.append(other := Census(request, self.heads, None, self._budget * share_of_budget))
        return other

    @property
    def is_exact(self) -> bool:
        """Of what has been counted so far."""
        return not self._has_stand_ins and all(each.is_exact for each in self._counted)

    @cached_property
    def plans(self) -> list[CountedPlan]:
        """Each head's. Heads with equal patterns share one."""
        if self._layout is None:
            planned = {predicate: self._count_plan(predicate) for predicate in self._distinct}
            return [planned[predicate] for predicate in self._predicates]
        contents = self._layout.contents
        plans = [
            tuple(
                CountedPass(
                    self._note(Tiles.of_table(part.table, self._budget / len(contents.plans) / len(plan))),
                    *(None if order is None else id(order) for order in part.orders()),
                )
                for part in plan
            )
            for plan in contents.plans
        ]
        return [plans[contents.plan_index(head)] for head in range(self.heads)]

    @cached_property
    def work(self) -> list[CountedWork]:
        """What each head computes for one batch row."""
        return [tuple((part.work, part.key_order) for part in plan) for plan in self.plans]

    def suits_adding_dq(self, group: int, settings: HopperSettings, load: Load) -> bool:
        """Kept, since it lists every tile, and each step of the search for a break-even asks."""
        if (key := (group, settings, load)) not in self._suits:
            lengths, spans = attrgetter("tiles.per_column"), attrgetter("tiles.spans_of_columns")
            self._suits[key] = ordered_dq.suits(self.plans, lengths, spans, *key)
        return self._suits[key]

    def by_head(self, count: Callable[[TileCounts], float]) -> list[float]:
        return [sum(count(work) for work, _ in plan) for plan in self.work]

    @cached_property
    def tiles(self) -> float:
        """Over every pass of every head."""
        return sum(self.by_head(lambda work: work.tiles))

    @cached_property
    def pairs(self) -> float:
        return sum(self.by_head(lambda work: work.pairs))

    @cached_property
    def copies(self) -> float:
        """How many patterns each one that was counted stands for."""
        return len(set(self._lowered)) / len(self._distinct) if self._layout is None else 1

    @cached_property
    def grid_pairs(self) -> int:
        """Of one head, allowed or not. So are its tiles and their rows."""
        return self.request.seq_len * self.request.kv_len

    @cached_property
    def tiles_outside_runs(self) -> float:
        """Those that three neighbouring rows do not all have in full. Heads with equal patterns count once."""
        passes = (part.tiles for plan in set(self.plans) for part in plan)
        return self.copies * sum(tiles.count - 3 * tiles.cta_runs(3, tiles.columns)[0] for tiles in passes)

    @cached_property
    def grid_tiles(self) -> int:
        return self.grid_rows * -(-self.request.kv_len // TILE)

    @cached_property
    def grid_rows(self) -> int:
        return -(-self.request.seq_len // TILE)

    @property
    def tile_density(self) -> float:
        return self.tiles / (self.heads * self.grid_tiles)

    @property
    def density(self) -> float:
        return min(self.pairs / (self.heads * self.grid_pairs), 1.0)

    @cached_property
    def in_natural_order(self) -> Counter[Tiles]:
        """The tiles of each distinct pattern without reordering, with how many heads have it."""
        heads_of = Counter(self._predicates)
        natural: Counter[Tiles] = Counter()
        for predicate, heads in heads_of.items():
            first, *others = self.plans[self._predicates.index(predicate)]
            is_natural = not others and not first.is_gathered
            natural[first.tiles if is_natural else self._note(self._count_naturally(predicate))] += heads
        return natural

    @cached_property
    def block(self) -> int:
        """The side of the blocks that the staged path stores."""
        return block_size_for(self._blocks_of_size)

    @cached_property
    def blocks(self) -> float:
        """How many it stores for one batch row."""
        return self._blocks_of_size(self.block)

    @cached_property
    def block_masks(self) -> float:
        return self.copies * sum(tiles.distinct_masks(self.block) for tiles in self.in_natural_order)

    @property
    def grid_blocks(self) -> int:
        """Of all heads, empty ones included."""
        return self.heads * -(-self.request.seq_len // self.block) * -(-self.request.kv_len // self.block)

    @property
    def block_density(self) -> float:
        return min(self.blocks / self.grid_blocks, 1.0)

    @property
    def varies_by_head(self) -> bool:
        return len(set(self._lowered)) > 1

    @cached_property
    def is_causal(self) -> bool:
        """Whether no query sees a later key, so that dense attention could skip those too."""
        for predicate in self._distinct:
            if (future := conjoin([predicate, _FUTURE])) != NEVER:
                tiles = self._count_naturally(future, share_of_budget=1 / 8)
                if tiles.count:
                    return False
                self._note(tiles)
        return True

    @property
    def sees_last_key(self) -> bool:
        """Whether the query at its position does, in any head."""
        last = Axis(natural_order(1), self.request.kv_len - 1)
        return any(Tiles.of_predicate(predicate, last, last, self._budget).count for predicate in self._distinct)

    @cached_property
    def causal_share(self) -> float:
        """The share of the grid's tiles that causal dense attention visits."""
        request = self.request
        ends = np.minimum(np.arange(TILE, request.seq_len + TILE, TILE), request.seq_len) + request.q_offset
        return int((-(-np.minimum(ends, request.kv_len) // TILE)).sum()) / self.grid_tiles

    @property
    def dense_share(self) -> float:
        return self.causal_share if self.is_causal else 1.0

    def _blocks_of_size(self, size: int) -> float:
        return sum(heads * tiles.blocks(size) for tiles, heads in self.in_natural_order.items())

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.request.extent, self.request.kernels, self._predicates)

    @cached_property
    def _lowered(self) -> list[Predicate]:
        predicates, depends_on_head = self.request.lower()
        return predicates if depends_on_head else predicates * self.heads

    @cached_property
    def _predicates(self) -> list[Predicate]:
        """Each head's, or that of an earlier head which stands for it."""
        chosen: dict[Predicate, Predicate] = {}
        alike: dict[Hashable, Predicate] = {}
        draws = 0
        for predicate in dict.fromkeys(self._lowered):
            earlier = alike.setdefault(_without_draws(predicate), predicate)
            if earlier is not predicate and draws > _MOST_DRAWS:
                chosen[predicate], self._has_stand_ins = earlier, True
            else:
                chosen[predicate] = predicate
                draws += sum(atom.matrix.nnz for atom in _random_atoms(predicate))
        return [chosen[predicate] for predicate in self._lowered]

    @cached_property
    def _distinct(self) -> list[Predicate]:
        return list(dict.fromkeys(self._predicates))

    def _count_plan(self, predicate: Predicate) -> CountedPlan:
        plan, natural = self._planner.plan(predicate), self._planner.natural
        budget = self._budget / len(self._distinct) / len(plan)
        return tuple(
            CountedPass(
                self._note(Tiles.of_predicate(part.predicate, part.ordering.queries, part.ordering.keys, budget)),
                None if part.ordering.queries is natural.queries else id(part.ordering.queries),
                None if part.ordering.keys is natural.keys else id(part.ordering.keys),
                planned=part,
            )
            for part in plan
        )

    def _count_naturally(self, predicate: Predicate, share_of_budget: float = 1) -> Tiles:
        natural, budget = self._planner.natural, share_of_budget * self._budget / len(self._distinct)
        return Tiles.of_predicate(predicate, natural.queries, natural.keys, budget)

    def _note(self, tiles: Tiles) -> Tiles:
        self._counted.append(tiles)
        return tiles


def _random_atoms(predicate: Predicate) -> Iterator[Entries]:
    return (atom for atom in set(atoms(predicate)) if isinstance(atom, Entries) and atom.is_random)


def _without_draws(predicate: Predicate) -> Hashable:
    """Equal for predicates that differ only in which head's stream their `random` nodes read."""
    match predicate:
        case And(parts) | Or(parts):
            return isinstance(predicate, And), *map(_without_draws, parts)
        case Not(atom):
            return "not", _without_draws(atom)
        case Entries(is_random=True):
            node_digest = predicate.name.split()[0]
            return node_digest, predicate.block
    return predicate
