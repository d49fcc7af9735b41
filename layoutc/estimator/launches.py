"""What `backend="auto"` launches on an H100: each kernel's family, its tables, and the splits of its long rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layoutc.compiler.table import TILE
from layoutc.estimator.census import Census, CountedPass
from layoutc.estimator.workload import Workload
from layoutc.schedule import hopper, policy, portable, settings
from layoutc.schedule.launches import Load, launches_of
from layoutc.schedule.lookups import INLINE_RUNS
from layoutc.schedule.settings import HopperSettings, Kernel, Settings

# The passes that one head's programs walk, and how many heads walk those.
Launch = Counter[tuple[CountedPass, ...]]

_MULTIPROCESSORS = 132
_FLOAT32 = _INDEX = 4
# Tiles are counted in this shape alone.
_COUNTED_SHAPE = Settings(TILE, TILE, warps=4, buffers=2)


def cta_for(kernel: Kernel, workload: Workload) -> HopperSettings | None:
    """None where the call takes the portable kernel."""
    if workload.kernels.family == "hopper" and policy.hopper_is_quicker(kernel, workload.head_dim):
        return settings.recorded_hopper_settings(kernel, settings.hopper_slice_dim(workload.head_dim))
    return None


@dataclass(frozen=True)
class Launches:
    """One kernel's."""

    workload: Workload
    census: Census
    each: list[Launch]
    owns_keys: bool
    cta: HopperSettings | None

    @classmethod
    def of(cls, kernel: Kernel, workload: Workload, census: Census) -> Launches:
        launches = launches_of(census.plans, workload.kernels.group, kernel == "dkv", lambda part: part.key_order)
        each = [Counter(owned.passes for owned in launch) for launch in launches]
        return cls(workload, census, each, kernel == "dkv", cta_for(kernel, workload))

    @property
    def consumers(self) -> int:
        """How many rows an item owns."""
        return self.cta.consumers if self.cta else 1

    def item_bytes(self) -> float:
        header, walk = len(portable.HEADER_FIELDS), portable.WALK_FIELDS
        if self.cta:
            header = len(hopper.HEADER_FIELDS) + self.consumers * len(hopper.CONSUMER_FIELDS)
            walk = len(hopper.WALK_FIELDS)
        size = 0.0
        for launch in self.each:
            items = sum(heads * weights.sum() for _, weights, heads in self._rows(launch)) / self.consumers
            size += items * (header + max(map(len, launch)) * walk) * _INDEX
        return size

    def lookup_bytes(self) -> float:
        """The masks, and the lists of tiles and of tokens."""
        size, request = 0.0, self.census.request
        for launch in self.each:
            passes = {part for parts in launch for part in parts}
            if self.cta:
                entries = (1 + self.consumers) * sum(x.tiles.cta_steps(self.consumers, self.owns_keys) for x in passes)
            else:
                is_listed = any(part.tiles.most_runs_in_a_row > INLINE_RUNS for part in passes)
                entries = sum(part.work.partial_tiles + is_listed * part.tiles.count for part in passes)
            size += self.census.copies * (entries * _INDEX + sum(part.masks for part in passes) * TILE * TILE / 8)
            size += len({part.query_order for part in passes} - {None}) * request.seq_len * _INDEX
            size += len({part.key_order for part in passes} - {None}) * request.kv_len * _INDEX
        return size

    def split_bytes(self) -> int:
        """The float32 results of the splits that long rows are cut into, for one tensor."""
        head_dim = self.workload.head_dim
        slice_dim = settings.slice_dim_for(head_dim, self.workload.itemsize)
        width = settings.hopper_slice_dim(head_dim) if self.cta else -(-head_dim // slice_dim) * slice_dim
        splits = max(map(self._count_splits, self.each))
        return int(self.workload.batch * splits * TILE * width * _FLOAT32)

    def _rows(self, launch: Launch) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """For each kind of head: the tiles of its owned rows, how many rows each stands for, and how many heads."""
        for parts, heads in launch.items():
            first = parts[0].tiles
            if self.owns_keys:
                yield np.sum([part.tiles.per_column for part in parts], axis=0), np.ones(first.columns), heads
            else:
                yield first.per_row, first.row_weights, heads

    def _count_splits(self, launch: Launch) -> int:
        heads = [
            (lengths.astype(np.int64).repeat(np.diff(weights.cumsum().round(), prepend=0).astype(np.int64)), count)
            for lengths, weights, count in self._rows(launch)
        ]
        load = Load.of(self.workload.batch, _MULTIPROCESSORS)
        return (
            hopper.count_splits(heads, self.cta, load)
            if self.cta
            else portable.count_splits(heads, _COUNTED_SHAPE, load)
        )


def table_bytes(*kernels: Launches) -> float:
    """Forward and dQ share their lookups if their items own as many rows."""
    distinct = {(kernel.owns_keys, kernel.consumers): kernel for kernel in kernels}.values()
    return sum(kernel.item_bytes() for kernel in kernels) + sum(kernel.lookup_bytes() for kernel in distinct)
