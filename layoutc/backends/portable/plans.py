"""Readies a layout for either family of fused kernels: a plan for each launch, with its tables on the device."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.portable.variants import matrix_terms
from layoutc.kernels.records import Tables
from layoutc.layout.capacity import size_classes
from layoutc.layout.layout import Layout
from layoutc.layout.regions import Region
from layoutc.runtime.tables import DeviceTables, tables_for
from layoutc.runtime.target import Target
from layoutc.schedule import hopper, policy, portable
from layoutc.schedule.launches import Load, OwnedHead, Tiling, WorkList, distinct_passes, launches_of
from layoutc.schedule.routes import Route
from layoutc.schedule.settings import HopperSettings, Kernel, Settings, slice_dim_for
from layoutc.schedule.templates import Template

Choices = tuple[Settings, ...] | HopperSettings


class Items(NamedTuple):
    """A list on the device, from field `start` of `records` on. Of a fitted one, the host knows only a bound."""

    records: Tensor
    most: int
    heavy: int = 0
    start: int = 0
    # Otherwise every batch row runs every item.
    names_rows: bool = False


class TermPlan(NamedTuple):
    route: Route
    # The generated function that masks a tile.
    allowed: Any


@dataclass(frozen=True)
class LaunchPlan:
    """One launch of one kernel, and the launch that combines its splits if it has any."""

    settings: Settings | HopperSettings
    tiling: Tiling
    tables: Tables
    # The results hold those of earlier launches, which this one extends.
    continues: bool
    walks: int
    # For each batch row.
    splits: int
    # The items, and those that combine. For sequences, `fit_plans` makes each call's own from `templates`.
    lists: tuple[Items, ...]
    templates: tuple[Template, ...]
    name: Hashable
    region: Region | None = None
    # For a launch whose work the device has listed from the call's data.
    term: TermPlan | None = None

    @property
    def adds_to_keys(self) -> bool:
        return self.term is not None and self.term.route.adds_to_keys


class _Request(NamedTuple):
    transposed: bool
    choices: Choices
    load: Load
    heads: int
    group: int
    has_padding: bool
    is_fitted: bool
    has_smaller_classes: bool


def portable_choices(kernel: Kernel, call: Call, target: Target, for_term: bool = False) -> tuple[Settings, ...]:
    itemsize = call.q.element_size()
    choices = target.settings(kernel, target.capability, slice_dim_for(call.widest_dim, itemsize), itemsize)
    if not call.scoring_options and call.sequences is None and not for_term:
        return choices
    others = (
        call.given.key_padding_mask,
        call.sequences,
        *call.given.bias[1:],
        *call.given.captured,
        *call.bias_gradients,
    )
    # A term has the bounds of sequences, and a predicate.
    options = len(call.scoring_options) + sum(other is not None for other in others) + 2 * for_term
    matrices = len(matrix_terms(call)) + (kernel == "dq" and call.learns_captured)
    return (policy.beside_options(choices, options, matrices),)


def load_of(call: Call, target: Target) -> Load:
    """Fitted sequences run one after another, so none can count on the others' work to hide its long rows."""
    return Load.of(len(call.q) if call.sequences is None else 1, target.multiprocessors)


def launch_plans(kernel: Kernel, call: Call, choices: Choices, load: Load) -> list[LaunchPlan]:
    if not call.has_static_pairs:
        return []
    heads, is_fitted = call.q.shape[1], call.sequences is not None
    has_padding = call.given.key_padding_mask is not None and not is_fitted
    sharing = (heads, heads // call.k.shape[1])
    request = _Request(kernel == "dkv", choices, load, *sharing, has_padding, is_fitted, call.has_size_classes)

    def plans_of(layout: Layout) -> list[LaunchPlan]:
        return tables_for(layout, request, call.q.device, partial(_build, layout, request))

    if call.regions is None:
        return plans_of(call.layout)
    regions = call.regions.by_keys if request.transposed else call.regions.by_queries
    return [
        replace(
            plan,
            region=region,
            continues=plan.continues or nth > 0,
            name=(plan.name, region.layout.digest, *region[1:]),
        )
        for _, of_segment in itertools.groupby(regions, lambda region: region.owned(request.transposed))
        for nth, region in enumerate(of_segment)
        for plan in plans_of(region.layout)
    ]


def most_launches(plans: list[LaunchPlan]) -> int:
    """That write one token's result."""
    return max(Counter(plan.region and plan.region.owned(plan.tiling.transposed) for plan in plans).values(), default=0)


def _build(layout: Layout, request: _Request, owner: DeviceTables) -> list[LaunchPlan]:
    transposed, choices, load, heads, group, has_padding, is_fitted, has_smaller_classes = request
    layouts = size_classes(layout) if has_smaller_classes else [layout]
    launches = [
        launches_of(list(map(each.contents.plan_of, range(heads))), group, transposed, size_class=nth)
        for nth, each in enumerate(layouts)
    ]
    plans, sides = [], (transposed, has_padding, is_fitted)
    for nth, classes in enumerate(itertools.zip_longest(*launches, fillvalue=list[OwnedHead]())):
        owned = list(itertools.chain(*classes))
        settings: Settings | HopperSettings
        if isinstance(choices, HopperSettings):
            settings, has_runs = choices, hopper.wants_runs(distinct_passes(owned), choices, transposed, is_fitted)
            tiling = Tiling(choices.height, choices.width, *sides, False, has_runs, choices.consumers, choices.adds_dq)
        else:
            # Any number of short sequences may share a call.
            tokens = None if has_smaller_classes else max(layout.seq_len, layout.kv_len)
            settings, one_loop = policy.cheapest(choices, distinct_passes(owned), transposed, tokens)
            tiling = Tiling(settings.height, settings.width, *sides, one_loop, settings.inline_runs)
        # Other batch sizes and kernels share the work list.
        listed = partial(_list_work, layout, owned, tiling, nth > 0)
        work, tables = owner.shared(layout, ("work", nth, tiling, heads, group, len(layouts)), listed)
        if not len(work.items):
            continue
        family = hopper if isinstance(settings, HopperSettings) else portable
        schedules = [family.balance(work.of_class(each), settings, load) for each in range(len(layouts))]
        splits, walks = [each.splits for each in schedules], max(len(each.walked) for each in owned)
        wanted = [([each.items for each in schedules], family.format_of(tiling), schedules[0].heavy_items)]
        if any(splits):
            wanted.append(([each.combines for each in schedules], portable.COMBINE_FORMAT, 0))
        lists, templates, capacities = list[Items](), list[Template](), [each.kv_len for each in layouts]
        for by_class, form, heavy in wanted:
            if is_fitted:
                templates.append(Template(capacities, by_class, splits, form, work, tiling))
                owner.nbytes += templates[-1].nbytes
            else:
                lists.append(Items(owner.upload(by_class[0]), len(by_class[0]), heavy))
        made = (tuple(lists), tuple(templates), (request, nth))
        plans.append(LaunchPlan(settings, tiling, tables, nth > 0, walks, max(splits), *made))
    return plans


def _list_work(
    layout: Layout, owned: list[OwnedHead], tiling: Tiling, continues: bool, owner: DeviceTables
) -> tuple[WorkList, Tables]:
    work = (hopper if tiling.rows_per_item > 1 else portable).list_work(owned, layout.contents, tiling, continues)
    tables = Tables(**{name: owner.upload(table) for name, table in work.tables.items()})
    owner.nbytes += work.items.nbytes
    return replace(work, tables={"own_orders": work.tables["own_orders"] if tiling.is_fitted else None}), tables
