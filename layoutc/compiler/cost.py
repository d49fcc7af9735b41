"""Predicts what a pass costs on a GPU from the table of a few of its rows."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from layoutc.compiler.axis import Axis
from layoutc.compiler.predicate import Chosen, Entries, Predicate, atoms
from layoutc.compiler.table import TILE, TileTable, full_word
from layoutc.compiler.tiling import Tiler

T = TypeVar("T")
# Each launch rounds what it adds to. Past this many, the running result is kept in float32.
MOST_ROUNDINGS = 2


@dataclass(frozen=True)
class TileCounts:
    """What one head does in one pass. Counts are estimates."""

    rows: float
    full_tiles: float
    partial_tiles: float
    # Halves of partial tiles that hold a pair, when tiles are cut between their keys or between their queries.
    key_halves: float
    query_halves: float
    pairs: float
    # An upper bound: adjacent runs have not been merged.
    runs: float
    is_gathered: bool

    @classmethod
    def of_full_tiles(cls, table: TileTable) -> TileCounts:
        """Exact, for a table in natural order that has no partial tile."""
        per_row = table.full_per_row()
        tiles = int(per_row.sum())
        return cls(int(np.count_nonzero(per_row)), tiles, 0, 0, 0, tiles * TILE * TILE, len(table.runs), False)

    @property
    def tiles(self) -> float:
        return self.full_tiles + self.partial_tiles

    @property
    def useful_share(self) -> float:
        return self.pairs / max(self.tiles * TILE * TILE, 1)


# A head's passes, each with a token for its key order, which equal orders share.
HeadWork = Sequence[tuple[TileCounts, Hashable]]


@dataclass(frozen=True)
class CostModel:
    """A head's forward + backward time, in units of one full tile. `python -m benchmarks.calibrate` fits these."""

    row: float
    partial_tile: float
    # None for kernels that walk whole tiles alone.
    half_tile: float | None
    gather: float
    # What a row costs besides, in a plan with so many passes that its running results are kept in float32.
    wide_row: float
    # dK/dV's part in both costs of a row. It reads and writes four of the ten tensors that the rows do.
    key_share: float = 0.4
    # The launches of one more pass, shared among the 16 or so heads and batch rows of a small call; and dK/dV's alone.
    launch: float = 100.0
    key_launch: float = 33.0

    def __call__(self, work: TileCounts) -> float:
        return self.launch + work.rows * self.row + self.of_tiles(work)

    def of_tiles(self, work: TileCounts) -> float:
        """Of walking them whole, or in halves of which the empty ones are skipped."""
        steps = work.full_tiles + work.partial_tiles * self.partial_tile
        if self.half_tile is not None:
            # Forward and dQ walk along keys, and together take about as long as dK/dV, which walks along queries.
            by_keys, by_queries = (
                min(steps, (2 * work.full_tiles + halves * self.partial_tile) * self.half_tile)
                for halves in (work.key_halves, work.query_halves)
            )
            steps = (by_keys + by_queries) / 2
        return steps * (self.gather if work.is_gathered else 1)

    def of_plan(self, passes: Sequence[TileCounts]) -> float:
        """For a head with a KV head of its own."""
        wide_rows = sum(work.rows for work in passes) if len(passes) > MOST_ROUNDINGS else 0
        return sum(map(self, passes)) + wide_rows * self.wide_row

    def of_group(self, heads: Sequence[HeadWork]) -> float:
        """The mean over the query heads of one KV head."""
        if len(heads) == 1:
            return self.of_plan([work for work, _ in heads[0]])
        return sum(map(self.unshared, heads)) / len(heads) + self.shared(heads)

    def unshared(self, head: HeadWork) -> float:
        """What a head costs whichever others are in its group."""
        return self.of_group([head]) - self.shared([head])

    def shared(self, heads: Sequence[HeadWork]) -> float:
        """Each head's part in dK/dV's launches, one for each key order. Rows of queries stand in for those of keys."""
        rows: dict[Hashable, float] = {}
        for work, key_order in itertools.chain(*heads):
            rows[key_order] = max(rows.get(key_order, 0), work.rows)
        row = self.key_share * (self.row + self.wide_row * (len(rows) > MOST_ROUNDINGS))
        return len(rows) * self.key_launch + sum(rows.values()) * row / len(heads)


Family = Literal["portable", "hopper"]
MODELS: dict[Family, CostModel] = {
    "portable": CostModel(row=3.5, partial_tile=1.14, half_tile=0.55, gather=1.23, wide_row=4.3),
    "hopper": CostModel(
        row=4.9, partial_tile=1.17, half_tile=None, gather=1.2, wide_row=4.6, key_share=0.38, key_launch=450
    ),
}


class Kernels(NamedTuple):
    """What will run a layout: a family of kernels, with `group` query heads to each KV head."""

    family: Family = "portable"
    group: int = 1

    @property
    def model(self) -> CostModel:
        return MODELS[self.family]

    def groups(self, heads: Sequence[T]) -> list[tuple[T, ...]]:
        """Something of each query head, by KV head."""
        return [tuple(heads[first : first + self.group]) for first in range(0, len(heads), self.group)]


def estimate_work(predicate: Predicate, queries: Axis, keys: Axis, is_gathered: bool) -> TileCounts:
    """Bounds every tile of some rows, and works out the masks of some of the tiles that this leaves undecided."""
    sampled_rows, weights = _sample_rows(predicate, queries, keys)
    tiler = Tiler(predicate, queries.take(sampled_rows), keys)
    runs, row, column = map(np.concatenate, zip(*tiler.refine(), strict=True))
    full_tiles = (runs[:, 2] - runs[:, 1]) @ weights[runs[:, 0]]
    undecided = np.bincount(row, minlength=len(weights))
    has_tiles = np.bincount(runs[:, 0], minlength=len(weights)) + undecided > 0

    tile_weights = weights.repeat(undecided)
    if len(row) > _MOST_SAMPLED_MASKS:
        share = tile_weights.sum() / _MOST_SAMPLED_MASKS
        picks = np.bincount(np.searchsorted(tile_weights.cumsum(), spread(_MOST_SAMPLED_MASKS) * share))
        picked = np.flatnonzero(picks)
        row, column, tile_weights = row[picked], column[picked], picks[picked] * share
    masks = tiler.exact_masks(row, column)
    pairs = np.bitwise_count(masks).sum(1)
    is_full = pairs == TILE * TILE
    partial_weights = tile_weights * ((pairs > 0) & ~is_full)
    columns, left = np.bitwise_or.reduce(masks, axis=1), full_word(TILE // 2)
    return TileCounts(
        rows=has_tiles @ weights,
        full_tiles=full_tiles + is_full @ tile_weights,
        partial_tiles=partial_weights.sum(),
        key_halves=(columns & left != 0) @ partial_weights + (columns & ~left != 0) @ partial_weights,
        query_halves=masks.reshape(len(masks), 2, TILE // 2).any(2).sum(1) @ partial_weights,
        pairs=full_tiles * TILE * TILE + pairs @ tile_weights,
        runs=weights[runs[:, 0]].sum(),
        is_gathered=is_gathered,
    )


def spread(count: int) -> np.ndarray:
    """One point in each of `count` unit intervals, placed irregularly, so as not to keep step with a pattern."""
    intervals = np.arange(count)
    return intervals + (0.5 + intervals * _GOLDEN_RATIO) % 1


_MOST_SAMPLED_MASKS = 96
_MOST_SAMPLED_ROWS = 24
_FEWEST_SAMPLED_ROWS = 3
_SAMPLED_TILES = 1 << 17
_MOST_KIND_CODES = 1 << 58
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def _sample_rows(predicate: Predicate, queries: Axis, keys: Axis) -> tuple[np.ndarray, np.ndarray]:
    """Some query tiles, and how many each stands for. Unlike kinds of row are sampled apart: a few may be global."""
    wanted = int(np.clip(_SAMPLED_TILES // keys.tiles, _FEWEST_SAMPLED_ROWS, _MOST_SAMPLED_ROWS))
    if queries.tiles <= 2 * wanted:
        return np.arange(queries.tiles), np.ones(queries.tiles)
    kind = np.zeros(queries.tiles, np.int64)
    for atom in dict.fromkeys(atoms(predicate)):
        if isinstance(atom, Chosen) and atom.side == "query":
            trait = queries.summary(atom).highs[0][: queries.tiles]
        elif isinstance(atom, Entries) and atom.shows_structure:
            entries = np.diff(atom.matrix.indptr)[queries.positions // atom.block - atom.first_row].max(1)
            trait = np.log2(entries + 1).astype(np.int64) // 2
        else:
            continue
        kind = kind * 16 + trait
        if kind.max() >= _MOST_KIND_CODES:
            kind = np.unique(kind, return_inverse=True)[1]
    if kind.any():
        kind = np.unique(kind, return_inverse=True)[1]
    rows, weights = [], []
    for members in np.split(np.argsort(kind, kind="stable"), np.bincount(kind).cumsum()[:-1]):
        count = -(-wanted * len(members) // queries.tiles)
        rows.append(members[(spread(count) * len(members) / count).astype(np.int64)])
        weights.append(np.full(count, len(members) / count))
    return np.concatenate(rows), np.concatenate(weights)
