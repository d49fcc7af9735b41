"""Readies a layout for the Hopper kernels: lists each launch's crews, and keeps their tables on the device."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torch import Tensor

from layoutc.backends import crews, schedule
from layoutc.backends.call import Call, Scoring
from layoutc.backends.schedule import Stint, Tiling
from layoutc.backends.settings import LARGEST_CREW_SHARE, STATISTICS, CrewSettings, Kernel, crew_slice_dim
from layoutc.backends.stages import Stage
from layoutc.backends.tables import DeviceTables, tables_for
from layoutc.backends.target import Target
from layoutc.compiler.table import TILE
from layoutc.kernels.records import Tables
from layoutc.layout.layout import Layout


@dataclass(frozen=True)
class CrewStage(Stage):
    settings: CrewSettings
    steps: Tensor


@dataclass(frozen=True)
class _Work:
    """What a launch needs whatever the batch size."""

    listed: crews.CrewWork
    tables: Tables
    steps: Tensor


@dataclass(frozen=True)
class _Count:
    tiles: int
    nbytes: int = 0


def count_tiles(layout: Layout) -> int:
    """Of the layout's distinct passes."""
    parts = (part for plan in layout.contents.plans for part in plan)
    return layout.derived("tiles", lambda: _Count(sum(int(crews.tiles_per_row(x, False).sum()) for x in parts))).tiles


def count_vectors(kernel: Kernel, call: Call) -> int:
    """That come with each walked tile."""
    scoring = call.scoring or Scoring()
    return (STATISTICS if kernel == "dkv" else len(scoring.bias)) + (scoring.dropout is not None)


def crew_stages_for(kernel: Kernel, call: Call, target: Target) -> list[Stage]:
    """For `call.sequences`, the items are every crew of every head in order, for `fit_to_sequences` to choose from."""
    batch, heads, _, head_dim = call.q.shape
    for_sequences = call.sequences is not None
    has_padding = call.key_padding_mask is not None and not for_sequences
    tiling = Tiling(TILE, TILE, kernel == "dkv", has_padding, keeps_rows_in_order=for_sequences)
    slice_dim = crew_slice_dim(head_dim)
    settings = target.crew(kernel, slice_dim).fitted(kernel, slice_dim, count_vectors(kernel, call))
    shape = (heads, heads // call.k.shape[1])
    # Batch sizes within a factor of two share their work lists.
    request = (tiling, settings, 1 << batch.bit_length() - 1, target.multiprocessors, *shape)
    build = functools.partial(_build_stages, call.layout, *request)
    return tables_for(call.layout, ("crew stages", *request), call.q.device, build)


def _build_stages(
    layout: Layout,
    tiling: Tiling,
    settings: CrewSettings,
    batch: int,
    multiprocessors: int,
    heads: int,
    group: int,
    owner: DeviceTables,
) -> list[Stage]:
    launches = (schedule.key_launches if tiling.transposed else schedule.query_launches)(layout.contents, heads, group)
    stages: list[Stage] = []
    for nth, stints in enumerate(launches):
        build = functools.partial(_upload_work, layout, stints, tiling, settings.members, nth > 0)
        work = owner.shared(layout, ("crew work", nth, tiling, settings.members, heads, group), build)
        listed = work.listed
        if len(listed.items) == 0:
            continue
        if tiling.keeps_rows_in_order:
            balanced = schedule.Schedule(listed.items, heavy_items=0, merges=listed.items[:0], pieces=0)
        else:
            programs = multiprocessors * settings.programs
            most_tiles = int(listed.tiles.sum() * batch / programs * LARGEST_CREW_SHARE)
            fewest_tiles = crews.FEWEST_TILES_PER_PIECE * listed.members
            balanced = crews.balance(listed, max(most_tiles, fewest_tiles), programs)
        stages.append(
            CrewStage(
                settings=settings,
                tables=work.tables._replace(items=owner.upload(balanced.items)),
                steps=work.steps,
                continues=nth > 0,
                items=len(balanced.items),
                walks=max(len(stint.visits) for stint in stints),
                heavy_items=balanced.heavy_items,
                merges=owner.upload(balanced.merges) if balanced.pieces else None,
                pieces=balanced.pieces,
            )
        )
    return stages


def _upload_work(
    layout: Layout,
    stints: list[Stint],
    tiling: Tiling,
    members: int,
    continues: bool,
    owner: DeviceTables,
) -> _Work:
    listed = crews.list_work(stints, layout.contents, tiling, members, continues)
    unused = dict.fromkeys(Tables._fields)
    tables = Tables(**unused | {name: owner.upload(table) for name, table in listed.tables.items()})
    owner.nbytes += listed.items.nbytes + listed.steps.nbytes + owner.nbytes  # `listed` stays on the host.
    return _Work(listed, tables, owner.upload(listed.steps))
