"""What `backend="auto"` launches on an H100: each kernel's family, its tables, and the splits of its long rows."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from layoutc.compiler.table import TILE
from layoutc.estimator.census import Census, CountedPass
from layoutc.estimator.workload import Workload
from layoutc.schedule import fitting, hopper, policy, portable, settings
from layoutc.schedule.launches import Load, launches_of
from layoutc.schedule.lookups import INLINE_RUNS
from layoutc.schedule.settings import HopperSettings, Kernel, Settings

# The passes that one head's programs walk, and how many heads walk those.
Heads = Counter[tuple[CountedPass, ...]]
# By size class. A call that is not fitted has only its own census.
Launch = dict[Census, Heads]

_MULTIPROCESSORS = 132
_FLOAT32 = _INDEX = 4
# Tiles are counted in this shape alone.
_COUNTED_SHAPE = Settings(TILE, TILE, warps=4, buffers=2)


def runs_on_hopper(workload: Workload, census: Census) -> bool:
    listed = (census.classes or [census])[-1]
    return workload.kernels.family == "hopper" and policy.can_list_for_hopper(listed.tiles_outside_runs)


def adds_dq(workload: Workload, census: Census) -> bool:
    """Whether dK/dV's kernel makes dQ too."""
    if census.classes or not runs_on_hopper(workload, census) or not policy.may_add_up_dq(workload.dims):
        return False
    cta = settings.recorded_hopper_settings("dqkv", settings.hopper_width(*workload.dims))
    return census.suits_adding_dq(workload.kernels.group, cta, Load.of(workload.batch, _MULTIPROCESSORS))


def cta_for(kernel: Kernel, workload: Workload, census: Census) -> HopperSettings | None:
    """None where the call takes the portable kernel."""
    if kernel == "dkv" and adds_dq(workload, census):
        return settings.recorded_hopper_settings("dqkv", settings.hopper_width(*workload.dims))
    if runs_on_hopper(workload, census) and policy.hopper_is_quicker(kernel, max(workload.dims)):
        return settings.recorded_hopper_settings(kernel, settings.hopper_width(*workload.dims))
    return None


@dataclass(frozen=True)
class Launches:
    """One kernel's. If they are fitted, the device keeps templates of their items, and lists each call's from those."""

    workload: Workload
    each: list[Launch]
    kernel: Kernel
    is_fitted: bool
    cta: HopperSettings | None

    @property
    def owns_keys(self) -> bool:
        return self.kernel == "dkv"

    @classmethod
    def of(cls, kernel: Kernel, workload: Workload, census: Census) -> Launches:
        classes, group, owns_keys = census.classes or [census], workload.kernels.group, kernel == "dkv"
        by_class = [launches_of(each.plans, group, owns_keys, lambda part: part.key_order) for each in classes]
        launches = [
            {each: Counter(head.passes for head in heads) for each, heads in zip(classes, nth, strict=True) if heads}
            for nth in itertools.zip_longest(*by_class)
        ]
        return cls(workload, launches, kernel, bool(census.classes), cta_for(kernel, workload, census))

    @property
    def consumers(self) -> int:
        """How many rows an item owns."""
        return self.cta.consumers if self.cta else 1

    def item_bytes(self) -> float:
        size = 0.0
        for launch in self.each:
            items = sum(map(self._count_items, launch.values()))
            size += items * self._fields(launch)
            if self.is_fitted:
                # A template also has the extents of an item's rows and of them all, and the reach of each listed step.
                size += 2 * (items * (self.consumers + 1) + self._steps(launch))
        return size * _INDEX

    def lookup_bytes(self) -> float:
        """The masks, and the lists of tiles and of tokens."""
        size = 0.0
        for launch in self.each:
            passes = _passes(launch)
            mask_ids = 0 if self.cta else sum(each.copies * part.work.partial_tiles for part, each in passes.items())
            step_fields = 1 + self.consumers + self.cta.adds_dq if self.cta else 1
            size += (self._steps(launch) * step_fields + mask_ids) * _INDEX
            size += sum(each.copies * part.masks for part, each in passes.items()) * TILE * TILE / 8
            query_orders = {part.query_order: each.request.seq_len for part, each in passes.items()}
            key_orders = {part.key_order: each.request.kv_len for part, each in passes.items()}
            for orders in (query_orders, key_orders):
                size += sum(tokens for order, tokens in orders.items() if order is not None) * _INDEX
        return size

    def split_bytes(self) -> int:
        """The float32 results of the splits that long rows are cut into."""
        slicing = settings.slicing_for(self.kernel, *self.workload.dims, self.workload.itemsize)
        if self.cta:
            slicing = settings.hopper_slicing(settings.hopper_width(*self.workload.dims))
        of_keys, of_values, slices = slicing
        width = slices * {"forward": of_values, "dq": of_keys, "dkv": of_keys + of_values}[self.kernel]
        splits = max(map(self._room_for_splits, self.each))
        return int(self.workload.batch * splits * TILE * width * _FLOAT32)

    def list_sizes(self) -> Iterator[float]:
        """The fields of each list that a fitted call makes for itself."""
        for launch in self.each if self.is_fitted else ():
            walks = max(len(parts) for heads in launch.values() for parts in heads)
            fields = len(fitting.SEQUENCE_FIELDS) + self._fields(launch) + walks * len(fitting.UNCUT_FIELDS)
            yield self._room_for_items(launch) * fields
            if self._room_for_splits(launch):
                yield 0  # The list that combines them is short, but takes as much room.

    def _fields(self, launch: Launch) -> int:
        header, walk = len(portable.HEADER_FIELDS), portable.WALK_FIELDS
        if self.cta:
            header = len(hopper.HEADER_FIELDS) + self.consumers * len(hopper.CONSUMER_FIELDS)
            walk = len(hopper.WALK_FIELDS)
        return header + walk * max(len(parts) for heads in launch.values() for parts in heads)

    def _steps(self, launch: Launch) -> float:
        """Those that are listed one by one."""
        passes = _passes(launch)
        # Fitted steps are sorted by position, which leaves an order no runs.
        is_sorted = {
            part: self.is_fitted and (part.query_order if self.owns_keys else part.key_order) is not None
            for part in passes
        }
        tiles = sum(each.copies * part.tiles.count for part, each in passes.items())
        if not self.cta:
            return tiles * any(is_sorted[part] or part.tiles.most_runs_in_a_row > INLINE_RUNS for part in passes)
        steps = in_runs = runs = 0.0
        for part, each in passes.items():
            steps += each.copies * part.tiles.cta_steps(self.consumers, self.owns_keys)
            if tiles >= hopper.FEWEST_TILES_FOR_RUNS and not (is_sorted[part] or self.cta.adds_dq):
                longest = max(part.tiles.columns // hopper.RUNS_PER_ROW, hopper.SHORTEST_CUT)
                shared, pieces = part.tiles.cta_runs(self.consumers, longest)
                in_runs, runs = in_runs + each.copies * shared, runs + each.copies * pieces
        return steps - in_runs + runs if 2 * in_runs * self.consumers >= tiles else steps

    def _rows(self, heads: Heads) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """For each kind of head: the tiles of its owned rows, how many rows each stands for, and how many heads."""
        for parts, count in heads.items():
            first = parts[0].tiles
            if self.owns_keys:
                yield np.sum([part.tiles.per_column for part in parts], axis=0), np.ones(first.columns), count
            else:
                yield first.per_row, first.row_weights, count

    def _count_items(self, heads: Heads) -> float:
        return sum(count * np.ceil(weights.sum() / self.consumers) for _, weights, count in self._rows(heads))

    def _room_for_items(self, launch: Launch) -> float:
        (longest, heads), documents = [*launch.items()][-1], self.workload.documents
        tokens = fitting.rounded_up(self.workload.kv_len if self.owns_keys else self.workload.seq_len)
        items = self._count_items(heads) * tokens / longest.request.kv_len
        if documents is None:
            return items
        # In an order, a document that fills half of its class may touch every tile.
        is_ordered = any((part.key_order if self.owns_keys else part.query_order) for part in _passes(launch))
        return items * (1 + is_ordered) + heads.total() * fitting.rounded_up(len(documents) + 1)

    def _room_for_splits(self, launch: Launch) -> float:
        splits = {each.request.kv_len: self._count_splits(heads) for each, heads in launch.items()}
        if (documents := self.workload.documents) is None:
            return max(splits.values())
        # The host knows no lengths, so every document is given room as if it were of the class that needs most.
        units = fitting.rounded_up(self.workload.kv_len) // fitting.UNIT + fitting.rounded_up(len(documents) + 1)
        return units * max(count * TILE / capacity for capacity, count in splits.items())

    def _count_splits(self, heads: Heads) -> int:
        rows = [
            (lengths.astype(np.int64).repeat(np.diff(weights.cumsum().round(), prepend=0).astype(np.int64)), count)
            for lengths, weights, count in self._rows(heads)
        ]
        load = Load.of(1 if self.is_fitted else self.workload.batch, _MULTIPROCESSORS)
        return (
            hopper.count_splits(rows, self.cta, load) if self.cta else portable.count_splits(rows, _COUNTED_SHAPE, load)
        )


def table_bytes(*kernels: Launches) -> float:
    """Forward and dQ share their lookups if their items own as many rows."""
    distinct = {(kernel.owns_keys, kernel.consumers): kernel for kernel in kernels}.values()
    return sum(kernel.item_bytes() for kernel in kernels) + sum(kernel.lookup_bytes() for kernel in distinct)


def list_bytes(*kernels: Launches) -> float:
    """For the kernels of one direction. Every list has the room of the longest."""
    sizes = [size for kernel in kernels for size in kernel.list_sizes()]
    return len(sizes) * max(sizes, default=0) * _INDEX


def _passes(launch: Launch) -> dict[CountedPass, Census]:
    return {part: census for census, heads in launch.items() for parts in heads for part in parts}
