"""Readies a layout for the portable kernels: picks each launch's tiles, and keeps its tables on the device."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from layoutc.backends import schedule
from layoutc.backends.call import Call, Scoring
from layoutc.backends.schedule import Stint, Tiling
from layoutc.backends.settings import (
    FEWEST_KEYS_PER_PIECE,
    LONGEST_UNSPECIALISED,
    PROGRAMS_PER_MULTIPROCESSOR,
    CrewSettings,
    Kernel,
    Settings,
    slice_dim_for,
)
from layoutc.backends.tables import DeviceTables, tables_for
from layoutc.backends.target import Target
from layoutc.backends.variants import count_matrices
from layoutc.codegen.formula import comparisons, jitted_formula
from layoutc.kernels.records import Tables
from layoutc.layout.layout import Layout


@dataclass(frozen=True)
class Stage:
    """One launch of one kernel, and the launch that joins its pieces if it has any."""

    settings: Settings | CrewSettings
    tables: Tables
    continues: bool
    items: int
    walks: int
    heavy_items: int
    merges: Tensor | None
    pieces: int

    @property
    def height(self) -> int:
        return self.settings.height

    @property
    def width(self) -> int:
        return self.settings.width


@dataclass(frozen=True)
class PortableStage(Stage):
    settings: Settings
    has_full: bool
    formula: Any

    def pipeline_stages(self, partial: bool) -> int:
        """Triton shares its stages among the loads of a chain, so each lookup ahead of a tile's load needs its own."""
        columns = self.tables.partial_columns if partial else self.tables.full_columns
        lookups = (columns is not None) + (self.tables.walk_orders is not None)
        if partial and self.formula is None:
            lookups = max(lookups, 1)
        return 1 + (self.settings.buffers - 1) * (1 + lookups)


@dataclass(frozen=True)
class _Work:
    """What a launch needs whatever the batch size."""

    tables: Tables
    items: np.ndarray = field(repr=False)


def stages_for(kernel: Kernel, call: Call, target: Target, may_cut: bool = True) -> list[Stage]:
    """For `call.sequences`, the items are every row of every head in order, for `fit_to_sequences` to choose from."""
    batch, heads, _, _ = call.q.shape
    # Batch sizes within a factor of two share their work lists.
    rows_per_program = (1 << batch.bit_length() - 1) / (target.multiprocessors * PROGRAMS_PER_MULTIPROCESSOR)
    for_sequences = call.sequences is not None
    has_padding = call.key_padding_mask is not None and not for_sequences
    shape = (heads, heads // call.k.shape[1], has_padding, for_sequences)
    cutting = rows_per_program if may_cut and not for_sequences else None
    request = (kernel == "dkv", _choices(kernel, call, target), cutting, *shape)
    return tables_for(
        call.layout, ("stages", *request), call.q.device, functools.partial(_build_stages, call.layout, *request)
    )


def _choices(kernel: Kernel, call: Call, target: Target) -> tuple[Settings, ...]:
    itemsize = call.q.element_size()
    choices = target.settings(kernel, target.capability, slice_dim_for(call.q.shape[3], itemsize), itemsize)
    if call.scoring is None and call.sequences is None:
        return choices
    # The later choices suit the bare kernel alone. A cap on registers has room for one light option.
    settings, scoring, matrices = choices[0], call.scoring or Scoring(), count_matrices(call)
    options = (scoring.softcap, scoring.alibi_slopes, scoring.dropout, call.key_padding_mask, call.sequences)
    used = [option for option in (*options, *scoring.bias, *scoring.bias_gradients) if option is not None]
    if len(used) > 1 or matrices:
        settings = replace(settings, registers=None)
    if matrices:
        # Their tiles go through shared memory too.
        settings = replace(settings, width=min(settings.width, 32), buffers=2 if matrices == 1 else 1)
    return (settings,)


def _build_stages(
    layout: Layout,
    transposed: bool,
    choices: tuple[Settings, ...],
    rows_per_program: float | None,
    heads: int,
    group: int,
    has_padding: bool,
    for_sequences: bool,
    owner: DeviceTables,
) -> list[Stage]:
    launches = (schedule.key_launches if transposed else schedule.query_launches)(layout.contents, heads, group)
    is_long = max(layout.seq_len, layout.kv_len) > LONGEST_UNSPECIALISED and not for_sequences
    stages: list[Stage] = []
    for nth, stints in enumerate(launches):
        settings, partial_share = _cheapest(choices if is_long else choices[:1], stints, transposed)
        one_loop = partial_share >= settings.one_loop_from and is_long
        tiling = Tiling(
            settings.height, settings.width, transposed, has_padding, for_sequences, one_loop, settings.inline_runs
        )
        build = functools.partial(_upload_work, layout, stints, tiling, nth > 0)
        work = owner.shared(layout, ("work", nth, tiling, heads, group), build)
        if len(work.items) == 0:
            continue
        steps = int(schedule.count_steps(work.items).sum())
        even_share = steps if rows_per_program is None else int(steps * rows_per_program)
        if for_sequences:
            balanced = schedule.Schedule(work.items, heavy_items=0, merges=work.items[:0], pieces=0)
        else:
            most_steps = max(even_share, FEWEST_KEYS_PER_PIECE // settings.width)
            balanced = schedule.balance(work.items, most_steps)
        formula = layout.formula
        uses_formula = formula is not None and comparisons(formula) <= settings.formula_comparisons
        stages.append(
            PortableStage(
                settings=settings,
                tables=work.tables._replace(items=owner.upload(balanced.items)),
                has_full=not one_loop,
                continues=nth > 0,
                formula=jitted_formula(formula) if uses_formula else None,
                items=len(balanced.items),
                walks=max(len(stint.visits) for stint in stints),
                heavy_items=balanced.heavy_items,
                merges=owner.upload(balanced.merges) if balanced.pieces else None,
                pieces=balanced.pieces,
            )
        )
    return stages


def _cheapest(choices: tuple[Settings, ...], stints: list[Stint], transposed: bool) -> tuple[Settings, float]:
    """The settings under which these passes take least time, and the share of their tiles that is then partial."""
    passes = schedule.distinct_passes(stints)

    def count_tiles(settings: Settings) -> tuple[int, int]:
        tables = [part.tiles(settings.height, settings.width, transposed) for part in passes]
        return sum(int(table.full_per_row().sum()) for table in tables), sum(len(table.partials) for table in tables)

    best = min(choices, key=lambda choice: sum(count_tiles(choice)) * choice.height * choice.width * choice.cost)
    full, partial = count_tiles(best)
    return best, partial / max(full + partial, 1)


def _upload_work(layout: Layout, stints: list[Stint], tiling: Tiling, continues: bool, owner: DeviceTables) -> _Work:
    work = schedule.list_work(stints, layout.contents, tiling, continues)
    owner.nbytes += work.items.nbytes
    return _Work(Tables(items=None, **{name: owner.upload(table) for name, table in work.tables.items()}), work.items)
