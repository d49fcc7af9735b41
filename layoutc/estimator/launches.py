"""What `backend="auto"` launches on an H100: each kernel's path, its tables, and the pieces of its long rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from layoutc.backends import crews, schedule, settings
from layoutc.backends.lookups import INLINE_RUNS
from layoutc.backends.schedule import HEAVY
from layoutc.backends.settings import CrewSettings, Kernel
from layoutc.compiler.table import TILE
from layoutc.estimator.census import Census, CountedPass
from layoutc.estimator.workload import Workload

# The passes that one head's programs walk, and how many heads walk those.
Launch = Counter[tuple[CountedPass, ...]]

_MULTIPROCESSORS = 132
_FLOAT32 = _INDEX = 4


def crew_for(kernel: Kernel, workload: Workload, census: Census) -> CrewSettings | None:
    """None where the call takes the portable kernel."""
    head_dim = workload.head_dim
    if (
        workload.itemsize == 2
        and settings.crew_takes_head(head_dim)
        and settings.crew_is_quicker(kernel, head_dim, has_padding=False)
        and max(workload.seq_len, workload.kv_len) > settings.LONGEST_UNSPECIALISED
        and census.distinct_tiles <= settings.MOST_LISTED_TILES
    ):
        return settings.recorded_crew(kernel, settings.crew_slice_dim(head_dim))
    return None


@dataclass(frozen=True)
class Launches:
    """One kernel's."""

    workload: Workload
    census: Census
    each: list[Launch]
    owns_keys: bool
    crew: CrewSettings | None

    @classmethod
    def of(cls, kernel: Kernel, workload: Workload, census: Census) -> Launches:
        each = _key_launches(census, workload) if kernel == "dkv" else _query_launches(census)
        return cls(workload, census, each, kernel == "dkv", crew_for(kernel, workload, census))

    @property
    def members(self) -> int:
        """How many rows an item owns."""
        return self.crew.members if self.crew else 1

    def item_bytes(self) -> float:
        header, walk = len(schedule.HEADER_FIELDS), schedule.WALK_FIELDS
        if self.crew:
            header, walk = len(crews.HEADER_FIELDS) + self.members * len(crews.MEMBER_FIELDS), len(crews.WALK_FIELDS)
        size = 0.0
        for launch in self.each:
            items = sum(heads * weights.sum() for _, weights, heads in self._rows(launch)) / self.members
            size += items * (header + max(map(len, launch)) * walk) * _INDEX
        return size

    def lookup_bytes(self) -> float:
        """The masks, and the lists of tiles and of tokens."""
        size, request = 0.0, self.census.request
        for launch in self.each:
            passes = {part for parts in launch for part in parts}
            if self.crew:
                entries = (1 + self.members) * sum(x.tiles.crew_steps(self.members, self.owns_keys) for x in passes)
            else:
                is_listed = any(part.tiles.most_runs_in_a_row > INLINE_RUNS for part in passes)
                entries = sum(part.work.partial_tiles + is_listed * part.tiles.count for part in passes)
            size += self.census.copies * (entries * _INDEX + sum(part.masks for part in passes) * TILE * TILE / 8)
            size += len({part.query_order for part in passes} - {None}) * request.seq_len * _INDEX
            size += len({part.key_order for part in passes} - {None}) * request.kv_len * _INDEX
        return size

    def piece_bytes(self) -> int:
        """The float32 results of the pieces that long rows are cut into, for one tensor."""
        head_dim = self.workload.head_dim
        slice_dim = settings.slice_dim_for(head_dim, self.workload.itemsize)
        width = settings.crew_slice_dim(head_dim) if self.crew else -(-head_dim // slice_dim) * slice_dim
        pieces = max(self._crew_pieces(x, self.crew) if self.crew else self._portable_pieces(x) for x in self.each)
        return int(self.workload.batch * pieces * TILE * width * _FLOAT32)

    def _rows(self, launch: Launch) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """For each kind of head: the tiles of its owned rows, how many rows each stands for, and how many heads."""
        for parts, heads in launch.items():
            first = parts[0].tiles
            if self.owns_keys:
                yield np.sum([part.tiles.per_column for part in parts], axis=0), np.ones(first.columns), heads
            else:
                yield first.per_row, first.row_weights, heads

    def _even_share(self, launch: Launch, programs_per_multiprocessor: int) -> float:
        """Of tiles, for each program. Batch sizes within a factor of two share their work lists."""
        tiles = sum(heads * lengths @ weights for lengths, weights, heads in self._rows(launch))
        return tiles * (1 << self.workload.batch.bit_length() - 1) / (_MULTIPROCESSORS * programs_per_multiprocessor)

    def _mean_row(self, launch: Launch) -> float:
        means = [np.average(lengths, weights=weights) for lengths, weights, _ in self._rows(launch)]
        return float(np.average(means, weights=list(launch.values())))

    def _portable_pieces(self, launch: Launch) -> float:
        share = int(self._even_share(launch, settings.PROGRAMS_PER_MULTIPROCESSOR))
        most, heavy = max(share, settings.FEWEST_KEYS_PER_PIECE // TILE), HEAVY * self._mean_row(launch)
        return sum(
            heads * float((np.ceil(lengths / most) * (lengths > max(most, heavy))) @ weights)
            for lengths, weights, heads in self._rows(launch)
        )

    def _crew_pieces(self, launch: Launch, crew: CrewSettings) -> float:
        """Long rows form crews of their own, and those left over are dealt out among a crew's members."""
        members, heavy = crew.members, HEAVY * self._mean_row(launch)
        fewest = crews.FEWEST_TILES_PER_PIECE * members
        most = max(int(self._even_share(launch, crew.programs) * settings.LARGEST_CREW_SHARE), fewest)
        pieces = 0.0
        for lengths, weights, heads in self._rows(launch):
            rows = lengths.repeat(np.diff(weights.cumsum().round(), prepend=0).astype(np.int64))
            is_long = rows > max(heavy, fewest)
            teamed, dealt = np.split(rows[is_long], [is_long.sum() // members * members])
            tiles = np.add.reduceat(np.r_[teamed, rows[~is_long], 0], np.arange(0, len(rows) - len(dealt), members))
            cuts = np.ceil(tiles[tiles > max(heavy * members, most)] / most).sum()
            cuts += np.ceil(dealt / min(most, settings.MOST_DEALT_TILES * members)).sum()
            pieces += heads * members * float(cuts)
        return pieces


def table_bytes(*kernels: Launches) -> float:
    """Forward and dQ share their lookups if their items own as many rows."""
    distinct = {(kernel.owns_keys, kernel.members): kernel for kernel in kernels}.values()
    return sum(kernel.item_bytes() for kernel in kernels) + sum(kernel.lookup_bytes() for kernel in distinct)


def _query_launches(census: Census) -> list[Launch]:
    """Forward and dQ: launch n runs pass n of every head that has one."""
    passes = max(map(len, census.plans))
    return [Counter((plan[nth],) for plan in census.plans if nth < len(plan)) for nth in range(passes)]


def _key_launches(census: Census, workload: Workload) -> list[Launch]:
    """dK/dV: a KV head takes one launch for each key order that its query heads use."""
    launches: dict[int, Launch] = defaultdict(Counter)
    group = workload.heads // workload.kv_heads
    for first in range(0, workload.heads, group):
        by_order: dict[Hashable, list[CountedPass]] = defaultdict(list)
        for plan in census.plans[first : first + group]:
            for part in plan:
                by_order[part.key_order].append(part)
        for nth, parts in enumerate(by_order.values()):
            launches[nth][tuple(parts)] += 1
    return list(launches.values())
