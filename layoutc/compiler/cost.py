"""Predicts what a pass costs on a GPU from the table of a few of its rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from layoutc.compiler.axis import Axis
from layoutc.compiler.predicate import Chosen, Entries, Predicate, atoms
from layoutc.compiler.table import TILE, TileTable, full_word
from layoutc.compiler.tiling import build_table


@dataclass(frozen=True)
class Work:
    """What one head does in one pass. Counts are estimates."""

    rows: float
    full_tiles: float
    partial_tiles: float
    # Halves of partial tiles that hold a pair, when tiles are cut between their keys or between their queries.
    key_halves: float
    query_halves: float
    pairs: float
    table_bytes: float
    is_gathered: bool

    @property
    def useful_share(self) -> float:
        return self.pairs / max((self.full_tiles + self.partial_tiles) * TILE * TILE, 1)


@dataclass(frozen=True)
class CostModel:
    """Forward + backward time, in units of one full tile. `python -m benchmarks.calibrate` fits the figures."""

    row: float = 3.5
    partial_tile: float = 1.15
    half_tile: float = 0.62
    gather: float = 1.05
    # The launches of one more pass, shared among the 16 or so heads and batch rows of a small call.
    launch: float = 100.0

    def tile_steps(self, full: float, partial: float, halves: float) -> tuple[float, float]:
        """The cost of walking these tiles whole, and in halves of which the empty ones are skipped."""
        return full + partial * self.partial_tile, (2 * full + halves * self.partial_tile) * self.half_tile

    def __call__(self, work: Work) -> float:
        # Forward and dQ walk along keys, and together take about as long as dK/dV, which walks along queries.
        walks = [
            min(self.tile_steps(work.full_tiles, work.partial_tiles, halves))
            for halves in (work.key_halves, work.query_halves)
        ]
        return self.launch + work.rows * self.row + sum(walks) / 2 * (self.gather if work.is_gathered else 1)


def estimate_work(predicate: Predicate, queries: Axis, keys: Axis, is_gathered: bool) -> Work:
    rows, weights = _sample_rows(predicate, queries, keys)
    table = build_table(predicate, queries.take(rows), keys)
    full, partial = table.full_per_row(), table.partial_per_row()
    partial_weights = weights[table.partials[:, 0]]
    key_halves, query_halves = (halves[table.partials[:, 2]] @ partial_weights for halves in occupied_halves(table))
    # Masks that hardly repeat within the sample will not repeat outside it.
    masks = partial @ weights if len(table.masks) > 0.95 * len(table.partials) > 1000 else len(table.masks)
    listed = weights[table.runs[:, 0]].sum() + partial @ weights
    return Work(
        rows=(full + partial > 0) @ weights,
        full_tiles=full @ weights,
        partial_tiles=partial @ weights,
        key_halves=key_halves,
        query_halves=query_halves,
        pairs=table.pairs_per_row() @ weights,
        table_bytes=listed * 3 * table.runs.itemsize + masks * TILE * table.masks.itemsize,
        is_gathered=is_gathered,
    )


def occupied_halves(table: TileTable) -> tuple[np.ndarray, np.ndarray]:
    """For each mask, how many of its left and right halves hold a pair, and how many of its upper and lower ones."""
    columns = np.bitwise_or.reduce(table.masks, axis=1)
    left = full_word(table.width // 2)
    across = (columns & left != 0).astype(np.int64) + (columns & ~left != 0)
    return across, table.masks.reshape(len(table.masks), 2, table.height // 2).any(2).sum(1)


_MOST_SAMPLED_ROWS = 24
_FEWEST_SAMPLED_ROWS = 3
_SAMPLED_TILES = 1 << 17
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
        elif isinstance(atom, Entries) and not atom.is_random:
            entries = np.diff(atom.matrix.indptr)[queries.positions // atom.block - atom.first_row].max(1)
            trait = np.log2(entries + 1).astype(np.int64) // 2
        else:
            continue
        kind = np.unique(kind * 16 + trait, return_inverse=True)[1]
    rows, weights = [], []
    for members in np.split(np.argsort(kind, kind="stable"), np.bincount(kind).cumsum()[:-1]):
        count = -(-wanted * len(members) // queries.tiles)
        # One row from each equal share, at an irregular place in it, so that no period of the pattern is met in step.
        shares = np.arange(count)
        rows.append(members[((shares + (0.5 + shares * _GOLDEN_RATIO) % 1) * len(members) / count).astype(np.int64)])
        weights.append(np.full(count, len(members) / count))
    return np.concatenate(rows), np.concatenate(weights)
