"""Chooses the passes of a head: which part of its predicate each covers, and in which token orders."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from layoutc.compiler.axis import Axis
from layoutc.compiler.cost import CostModel, HeadWork, Kernels, TileCounts, estimate_work
from layoutc.compiler.lower import Extent
from layoutc.compiler.ordering.clustering import clustering_arrangements, split_by_distance
from layoutc.compiler.ordering.orders import (
    NATURAL,
    Arrangement,
    SortKey,
    is_selection,
    packing_arrangements,
    selecting_arrangement,
)
from layoutc.compiler.ordering.sorting import sort_tokens
from layoutc.compiler.predicate import NEVER, And, Entries, Or, Predicate, conjoin, disjoin, factors, negate
from layoutc.compiler.table import TileTable
from layoutc.compiler.tiling import table_without_waste

MOST_PASSES = 4
# Bounds on the search. Past them a predicate is still compiled exactly, but planned as a whole.
_MOST_TERMS = 64
_MOST_PARTS = 8
_MOST_ORDERINGS = 20
_SINGLE_PASSES_TRIED = 3
_MOST_SWEEPS = 3
# With this share of the visited pairs allowed, no other order can gain enough to pay for its gathers.
_GOOD_ENOUGH = 0.85


@dataclass(frozen=True)
class Ordering:
    queries: Axis
    keys: Axis


@dataclass(frozen=True)
class PlannedPass:
    predicate: Predicate
    ordering: Ordering
    work: TileCounts
    # Where building it was quicker than estimating its work.
    table: TileTable | None = None


Plan = tuple[PlannedPass, ...]


def work_of(plan: Plan) -> HeadWork:
    return [(planned.work, planned.ordering.keys) for planned in plan]


class Planner:
    """Plans the heads of one layout, which share the orders that it has sorted.

    `heads` has each one's predicate, or a single one for all.
    """

    def __init__(self, extent: Extent, kernels: Kernels, heads: Sequence[Predicate]) -> None:
        self._extent, self._kernels, self._model, self._heads = extent, kernels, kernels.model, heads
        self._shortlists: dict[Predicate, list[Plan]] = {}
        self._by_keys: dict[object, Axis] = {}
        self._by_content: dict[tuple[int, ...], Axis] = {}
        self.natural = self._ordering(NATURAL)

    def plan(self, predicate: Predicate) -> Plan:
        plans = self._shortlist(predicate)
        if len(plans) > 1 and self._has_mixed_groups:
            return plans[self._picks_in_groups[predicate]]
        return min(plans, key=self.cost)

    def natural_plan(self, predicate: Predicate) -> Plan:
        if table := table_without_waste(predicate, self.natural.queries, self.natural.keys):
            return (PlannedPass(predicate, self.natural, TileCounts.of_full_tiles(table), table),)
        return (self._pass(predicate, self.natural),)

    def cost(self, plan: Plan) -> float:
        """If the other heads of its group have the same plan."""
        return self._model.of_group([work_of(plan)] * self._kernels.group)

    def candidates(self, predicate: Predicate) -> list[Plan]:
        """The natural order first, then the likeliest plans of each number of passes."""
        return list(self._search(predicate))

    def _shortlist(self, predicate: Predicate) -> list[Plan]:
        if predicate not in self._shortlists:
            plans = self._shortlists[predicate] = []
            for plan in self._search(predicate):
                plans.append(plan)
                if len(plan) == 1 and plan[0].work.useful_share >= _GOOD_ENOUGH:
                    break
        return self._shortlists[predicate]

    @cached_property
    def _has_mixed_groups(self) -> bool:
        return self._kernels.group > 1 and any(len(set(group)) > 1 for group in self._kernels.groups(self._heads))

    @cached_property
    def _picks_in_groups(self) -> dict[Predicate, int]:
        """Each predicate's place in its shortlist."""
        index = {predicate: nth for nth, predicate in enumerate(dict.fromkeys(self._heads))}
        groups = Counter(self._kernels.groups([index[predicate] for predicate in self._heads]))
        choices = [list(map(work_of, self._shortlist(predicate))) for predicate in index]
        return dict(zip(index, _pick_together(self._model, choices, groups), strict=True))

    def _search(self, predicate: Predicate) -> Iterator[Plan]:
        (natural,) = self.natural_plan(predicate)
        yield (natural,)
        if natural.work.useful_share >= _GOOD_ENOUGH or natural.work.pairs == 0:
            return
        parts, orderings = self._proposals(_terms(predicate))
        has_few_choices = len(parts) == 1 or len(orderings) <= 1 + _SINGLE_PASSES_TRIED
        if has_few_choices:
            yield from ((self._pass(predicate, ordering),) for ordering in orderings[1:])
        if len(parts) == 1 or len(orderings) == 1:
            return

        # Costing each part alone ignores their overlaps. That is enough to pick the few plans worth costing properly.
        alone = np.array([[self._walk_cost(part, ordering) for ordering in orderings] for part in parts])
        if not has_few_choices:
            likeliest = np.argsort(alone[:, 1:].sum(0), kind="stable")[:_SINGLE_PASSES_TRIED] + 1
            yield from ((self._pass(predicate, orderings[index]),) for index in likeliest)
        for count in range(2, min(MOST_PASSES, len(parts), len(orderings)) + 1):
            subsets = np.array(list(itertools.combinations(range(len(orderings)), count)))
            chosen = subsets[alone[:, subsets].min(2).sum(0).argmin()]
            home = chosen[alone[:, chosen].argmin(1)]
            if len(set(home)) == count:
                groups = [disjoin(itertools.compress(parts, home == index)) for index in chosen]
                yield self._disjoint_passes(groups, [orderings[index] for index in chosen])

    def _proposals(self, terms: list[Predicate]) -> tuple[list[Predicate], list[Ordering]]:
        """Groups the terms that ask for the same orders into parts, and lists those orders, the natural one first."""
        families: dict[tuple[tuple[Arrangement, ...], bool], list[Predicate]] = {}
        for term in terms:
            arrangements = packing_arrangements(term)
            for factor in factors(term):
                if isinstance(factor, Entries) and factor.shows_structure:
                    arrangements += clustering_arrangements(factor)
            families.setdefault((arrangements, is_selection(term)), []).append(term)
        parts = [disjoin(family) for family in families.values()]
        parts[_MOST_PARTS - 1 :] = [disjoin(parts[_MOST_PARTS - 1 :])] if len(parts) >= _MOST_PARTS else []

        # Taking turns lets every family be heard before the list is cut short.
        turns = itertools.zip_longest(*(arrangements for arrangements, _ in families))
        packings = [arrangement for turn in turns for arrangement in turn if arrangement is not None]
        selecting, merged = selecting_arrangement(terms[:_MOST_TERMS], False), selecting_arrangement(terms, True)
        one_sided = [Arrangement(query_keys=selecting.query_keys), Arrangement(key_keys=selecting.key_keys)]
        orderings: dict[Ordering, None] = {}
        for arrangement in (NATURAL, selecting, merged, *one_sided, *packings, *map(selecting.then, packings)):
            if len(orderings) < _MOST_ORDERINGS:
                orderings[self._ordering(arrangement)] = None
        return parts, list(orderings)

    def _disjoint_passes(self, groups: list[Predicate], orderings: list[Ordering]) -> Plan:
        """Pairs that several groups allow go to the first. A pass left with nothing is harmless, and never chosen."""
        return tuple(
            self._pass(conjoin([group, negate(disjoin(groups[:index]))]), ordering)
            for index, (group, ordering) in enumerate(zip(groups, orderings, strict=True))
        )

    def _walk_cost(self, part: Predicate, ordering: Ordering) -> float:
        work = self._pass(part, ordering).work
        return self._model(work) - work.rows * self._model.row

    def _pass(self, predicate: Predicate, ordering: Ordering) -> PlannedPass:
        work = estimate_work(predicate, ordering.queries, ordering.keys, is_gathered=ordering != self.natural)
        return PlannedPass(predicate, ordering, work)

    def _ordering(self, arrangement: Arrangement) -> Ordering:
        return Ordering(
            self._axis(arrangement.query_keys, arrangement.padded, self._extent.queries, self._extent.q_offset),
            self._axis(arrangement.key_keys, arrangement.padded, self._extent.keys, 0),
        )

    def _axis(self, keys: tuple[SortKey, ...], padded: bool, length: int, offset: int) -> Axis:
        """Equal orders give the same object, however they were asked for."""
        request = (keys, padded and bool(keys), length, offset)
        if request not in self._by_keys:
            shapes = sort_tokens(keys, padded, length, offset)
            content = shapes.digest()
            if content not in self._by_content:
                self._by_content[content] = Axis(shapes)
            self._by_keys[request] = self._by_content[content]
        return self._by_keys[request]


def _pick_together(model: CostModel, choices: list[list[HeadWork]], groups: Counter[tuple[int, ...]]) -> list[int]:
    """One of each predicate's `choices`, for groups that list their heads' predicates. They share their key orders.

    Changes one pick at a time while that helps. No single change gives up an order that several heads use, or pays
    for one that several would, so this starts from the natural orders, and from what each head likes best with
    and without the launches for its orders.
    """
    unshared = [list(map(model.unshared, each)) for each in choices]
    groups_with = [[group for group in groups if nth in group] for nth in range(len(choices))]

    def cost(picks: list[int], of: Iterable[tuple[int, ...]]) -> float:
        return sum(
            groups[group] * sum(unshared[nth][picks[nth]] for nth in group)
            + groups[group] * len(group) * model.shared([choices[nth][picks[nth]] for nth in group])
            for group in of
        )

    def improved(picks: list[int]) -> list[int]:
        for _ in range(_MOST_SWEEPS):
            before = picks
            for nth, each in enumerate(choices):
                changed = ([*picks[:nth], pick, *picks[nth + 1 :]] for pick in range(len(each)))
                picks = min(changed, key=partial(cost, of=groups_with[nth]))
            if picks == before:
                break
        return picks

    alone = [[model.of_group([choice]) for choice in each] for each in choices]
    starts = [[0] * len(choices), *([costs.index(min(costs)) for costs in each] for each in (alone, unshared))]
    return min(map(improved, starts), key=partial(cost, of=groups))


def _terms(predicate: Predicate) -> list[Predicate]:
    """Intersections whose union is the predicate. Inner unions are multiplied out while that is cheap."""
    match predicate:
        case Or(parts):
            return [term for part in parts for term in _terms(part)]
        case And(parts):
            choices: list[list[Predicate]] = []
            for part in parts:
                terms = _terms(part)
                choices.append(terms if math.prod(map(len, choices)) * len(terms) <= _MOST_TERMS else [part])
            return [term for term in map(conjoin, itertools.product(*choices)) if term != NEVER]
        case Entries(shows_structure=True):
            return list(split_by_distance(predicate))
    return [predicate]
