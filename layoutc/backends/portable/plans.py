"""Readies a layout for either family of fused kernels: a plan for each launch, with its tables on the device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.portable.variants import count_matrices
from layoutc.kernels.records import Tables
from layoutc.layout.layout import Layout
from layoutc.runtime.tables import DeviceTables, tables_for
from layoutc.runtime.target import Target
from layoutc.schedule import hopper, policy, portable
from layoutc.schedule.launches import Load, OwnedHead, Schedule, Tiling, WorkList, distinct_passes, launches_of
from layoutc.schedule.settings import HopperSettings, Kernel, Settings, slice_dim_for

Choices = tuple[Settings, ...] | HopperSettings


@dataclass(frozen=True)
class LaunchPlan:
    """One launch of one kernel, and the launch that combines its splits if it has any."""

    settings: Settings | HopperSettings
    tiling: Tiling
    tables: Tables
    # The results hold those of earlier launches, which this one extends.
    continues: bool
    items: int
    walks: int
    heavy_items: int
    combines: Tensor | None
    splits: int


def portable_choices(kernel: Kernel, call: Call, target: Target) -> tuple[Settings, ...]:
    itemsize = call.q.element_size()
    choices = target.settings(kernel, target.capability, slice_dim_for(call.q.shape[3], itemsize), itemsize)
    if not call.scoring_options and call.sequences is None:
        return choices
    others = (call.given.key_padding_mask, call.sequences, *call.given.bias[1:], *call.bias_gradients)
    options = len(call.scoring_options) + sum(other is not None for other in others)
    return (policy.beside_options(choices, options, count_matrices(call)),)


def launch_plans(kernel: Kernel, call: Call, choices: Choices, load: Load) -> list[LaunchPlan]:
    """For `call.sequences`, the items are every row of every head in order, for `fit_to_sequences` to choose from."""
    heads, for_sequences = call.q.shape[1], call.sequences is not None
    has_padding = call.given.key_padding_mask is not None and not for_sequences
    request = (kernel == "dkv", choices, None if for_sequences else load, heads, heads // call.k.shape[1], has_padding)
    return tables_for(call.layout, ("plans", *request), call.q.device, partial(_build, call.layout, *request))


def _build(
    layout: Layout,
    transposed: bool,
    choices: Choices,
    load: Load | None,
    heads: int,
    group: int,
    has_padding: bool,
    owner: DeviceTables,
) -> list[LaunchPlan]:
    plans, sides = [], (transposed, has_padding, load is None)
    for nth, owned in enumerate(launches_of(list(map(layout.contents.plan_of, range(heads))), group, transposed)):
        settings: Settings | HopperSettings
        if isinstance(choices, HopperSettings):
            settings, tiling = choices, Tiling(choices.height, choices.width, *sides, rows_per_item=choices.consumers)
        else:
            tokens = 0 if load is None else max(layout.seq_len, layout.kv_len)
            settings, one_loop = policy.cheapest(choices, distinct_passes(owned), transposed, tokens)
            tiling = Tiling(settings.height, settings.width, *sides, one_loop, settings.inline_runs)
        # Other batch sizes and kernels share the work list.
        listed = partial(_list_work, layout, owned, tiling, nth > 0)
        work, tables = owner.shared(layout, ("work", nth, tiling, heads, group), listed)
        if len(work.items):
            items, heavy_items, combines, splits = _balance(work, settings, load)
            tables, walks = tables._replace(items=owner.upload(items)), max(len(each.walked) for each in owned)
            combining = owner.upload(combines) if splits else None
            plans.append(
                LaunchPlan(settings, tiling, tables, nth > 0, len(items), walks, heavy_items, combining, splits)
            )
    return plans


def _list_work(
    layout: Layout, owned: list[OwnedHead], tiling: Tiling, continues: bool, owner: DeviceTables
) -> tuple[WorkList, Tables]:
    work = (hopper if tiling.rows_per_item > 1 else portable).list_work(owned, layout.contents, tiling, continues)
    owner.nbytes += work.items.nbytes
    return replace(work, tables={}), Tables(**{name: owner.upload(table) for name, table in work.tables.items()})


def _balance(work: WorkList, settings: Settings | HopperSettings, load: Load | None) -> Schedule:
    if load is None:
        return Schedule(work.items)
    if isinstance(settings, HopperSettings):
        return hopper.balance(work, settings, load)
    return portable.balance(work, settings, load)
