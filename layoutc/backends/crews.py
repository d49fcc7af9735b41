"""Turns a layout into the work lists of the Hopper kernels. NumPy only.

A *crew* is a program with a few *members*, each of which owns a row of 64 x 64 tiles. Neighbouring rows mostly need the
same walked tiles, so a crew fetches each once. Its *steps* are int32 [n, 1 + members]: a column, then each member's
mask there, which may be FULL or SKIPPED. An item's record is HEADER_FIELDS, MEMBER_FIELDS for each member, and
WALK_FIELDS for each walk. For sequences, a kernel makes each call's items from these, with `schedule.SPAN_FIELDS`
before the walks.

A long row that has no like neighbours is dealt out among the members. They leave pieces, as `schedule` describes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from layoutc import limits
from layoutc.backends import schedule
from layoutc.backends.lookups import join_masks
from layoutc.backends.schedule import HEAVY, WHOLE, Schedule, Stint, Tiling
from layoutc.backends.settings import MOST_DEALT_TILES
from layoutc.compiler.arrays import expand_ranges
from layoutc.compiler.table import TILE, TileTable
from layoutc.layout.contents import Contents
from layoutc.layout.passes import Pass

HEADER_FIELDS = ("head", "order_start")
MEMBER_FIELDS = ("row", "piece")
WALK_FIELDS = ("head", "order_start", "nth_pass", "begin", "end")
NO_ROW = -1
SKIPPED, FULL = -1, 0

_BEGIN, _END = WALK_FIELDS.index("begin"), WALK_FIELDS.index("end")
# Fewer tiles than this for each member are not worth a launch that joins pieces.
FEWEST_TILES_PER_PIECE = 16
# An item starts while the others still have this many times its own duration to run.
_MARGIN = 1.5
_MOST_STEP_FIELDS = np.iinfo(np.int32).max


@dataclass(frozen=True)
class CrewWork:
    """The items of a launch head by head, how many tiles each computes, and the tables by name."""

    members: int
    items: np.ndarray
    tiles: np.ndarray
    steps: np.ndarray
    tables: dict[str, np.ndarray | None]


def tiles_per_row(part: Pass, transposed: bool) -> np.ndarray:
    table = part.tiles(TILE, TILE, transposed)
    return table.full_per_row() + table.partial_per_row()


def list_work(stints: list[Stint], contents: Contents, tiling: Tiling, members: int, continues: bool) -> CrewWork:
    passes = schedule.distinct_passes(stints)
    tables = {part: part.tiles(TILE, TILE, tiling.transposed) for part in passes}
    lengths = {part: tiles_per_row(part, tiling.transposed) for part in passes}
    _check_size(sum(int(length.sum()) for length in lengths.values()), members)
    masks, first_masks = join_masks(list(tables.values()))
    (own_orders, own_starts), (walk_orders, walk_starts) = schedule.join_both_orders(passes, contents, tiling)
    index_of = {part: index for index, part in enumerate(passes)}

    # Heads that walk the same passes share their crews and steps.
    kinds = {stint: tuple(visit.part for visit in stint.visits) for stint in stints}
    row_tiles = {kind: np.sum([lengths[part] for part in kind], 0) for kind in dict.fromkeys(kinds.values())}
    mean = np.mean([row_tiles[kind].mean() for kind in kinds.values()])
    heavy = np.inf if tiling.keeps_rows_in_order else max(HEAVY * mean, FEWEST_TILES_PER_PIECE * members)
    rows = {kind: _form_crews(tiles, members, heavy, continues) for kind, tiles in row_tiles.items()}
    steps, first_steps, listed = [], {}, 0
    for kind, part in dict.fromkeys((each, part) for each in rows for part in each):
        more, counts = _list_steps(tables[part], rows[kind], first_masks[index_of[part]], tiling.keeps_rows_in_order)
        steps.append(more)
        first_steps[kind, part] = listed + np.r_[0, counts.cumsum()]
        listed += len(more)
    _check_size(listed, members)

    fields = len(HEADER_FIELDS) + members * len(MEMBER_FIELDS) + max(map(len, rows)) * len(WALK_FIELDS)
    all_items, all_tiles = [], []
    for stint, kind in kinds.items():
        items = np.zeros((len(rows[kind]), fields), np.int32)
        items[:, : len(HEADER_FIELDS)] = stint.head, own_starts[index_of[kind[0]]]
        _shares(items, members)[..., 0], _shares(items, members)[..., 1] = rows[kind], WHOLE
        for walk, (head, nth_pass, part) in zip(_walks(items, members).swapaxes(0, 1), stint.visits, strict=False):
            walk[:, :_BEGIN] = head, walk_starts[index_of[part]], nth_pass
            walk[:, _BEGIN], walk[:, _END] = first_steps[kind, part][:-1], first_steps[kind, part][1:]
        tiles = np.where(rows[kind] == NO_ROW, 0, row_tiles[kind][rows[kind]]).sum(1)
        tiles = np.where(_is_dealt(rows[kind]), tiles // members, tiles)
        order = np.arange(len(items)) if tiling.keeps_rows_in_order else schedule.longest_first(tiles // members)
        all_items.append(items[order])
        all_tiles.append(tiles[order])
    # The kernels read one step ahead.
    steps.append(np.zeros((1, 1 + members), np.int32))
    named = {"masks": masks, "own_orders": own_orders, "walk_orders": walk_orders}
    return CrewWork(members, np.concatenate(all_items), np.concatenate(all_tiles), np.concatenate(steps), named)


def _check_size(steps: int, members: int) -> None:
    limits.check_table_bytes(4 * steps * (1 + members), "the Hopper kernels' list of tiles")
    if steps * (1 + members) >= _MOST_STEP_FIELDS:
        raise ValueError(f"the Hopper kernels' list would have {steps:,} tiles, which 32-bit indices cannot reach")


def _form_crews(tiles: np.ndarray, members: int, heavy: float, continues: bool) -> np.ndarray:
    """[crews, members]: each member's row. The first launch must visit empty rows too, to write their zeros."""
    long_rows = np.flatnonzero(tiles > heavy)
    teamed, dealt = np.split(long_rows, [len(long_rows) // members * members])
    others = np.flatnonzero((tiles <= heavy) & (tiles >= continues))
    idle = np.full(-len(others) % members, NO_ROW)
    return np.concatenate([teamed, dealt.repeat(members), others, idle]).reshape(-1, members)


def _is_dealt(rows: np.ndarray) -> np.ndarray:
    return rows[:, 0] == rows[:, 1]


def _list_steps(table: TileTable, rows: np.ndarray, first_mask: int, ascending: bool) -> tuple[np.ndarray, np.ndarray]:
    """The steps of one crew after another, and how many each has."""
    crews, members = rows.shape
    full_row, full_column = table.full_tiles()
    row, column = np.r_[full_row, table.partials[:, 0]], np.r_[full_column, table.partials[:, 1]]
    mask = np.r_[np.full(len(full_row), FULL), table.partials[:, 2] + first_mask]
    order = np.argsort(row * np.int64(table.columns) + column, kind="stable")
    row, column, mask = row[order], column[order], mask[order]
    lengths = np.bincount(row, minlength=table.rows)
    rank = np.arange(len(row)) - (lengths.cumsum() - lengths)[row]

    seat_of_row = np.zeros(table.rows, np.int64)
    seat_of_row[rows[rows != NO_ROW]] = np.flatnonzero(rows != NO_ROW)
    crew, member = np.divmod(seat_of_row[row], members)
    member = np.where(_is_dealt(rows)[crew], rank % members, member)
    places, step = np.unique(crew * table.columns + column, return_inverse=True)
    steps = np.full((len(places), 1 + members), SKIPPED, np.int32)
    crew_of_step, steps[:, 0] = np.divmod(places, table.columns)
    steps[step, 1 + member] = mask
    if not ascending:
        # By how far along its members' rows a step lies, so that those who share nothing take turns.
        progress = np.bincount(step, (rank + 0.5) / lengths[row]) / np.bincount(step)
        steps = steps[np.argsort(crew_of_step + progress, kind="stable")]
    return steps, np.bincount(crew_of_step, minlength=crews)


def balance(work: CrewWork, most_tiles: int, programs: int) -> Schedule:
    """Cuts the heavy items with more than `most_tiles` tiles into pieces. All stay beside their head's other items."""
    members, tiles = work.members, work.tiles
    is_dealt = _is_dealt(_shares(work.items, members)[..., 0])
    most = np.where(is_dealt, min(most_tiles, MOST_DEALT_TILES * members), most_tiles)
    counts = np.where(is_dealt | (tiles * len(tiles) > HEAVY * tiles.sum()), -(-tiles // most), 1)
    source, nth = expand_ranges(np.zeros_like(counts), counts)
    items, count = work.items[source], counts[source]
    walks = _walks(items, members)
    walks[..., _BEGIN], walks[..., _END] = schedule.equal_parts(
        walks[..., _BEGIN], walks[..., _END], nth[:, None], count[:, None]
    )
    merges, pieces = _number_pieces(items, members, (count > 1) | is_dealt[source])
    return Schedule(items[_in_time(tiles[source] // count, programs)], 0, merges, pieces)


def _in_time(tiles: np.ndarray, programs: int) -> np.ndarray:
    """Keeps the items' order, but brings forward those that would still be running after the rest have ended."""
    starts = tiles.cumsum() - tiles
    return np.argsort(np.minimum(starts, tiles.sum() - _MARGIN * programs * tiles), kind="stable")


def _number_pieces(items: np.ndarray, members: int, is_cut: np.ndarray) -> tuple[np.ndarray, int]:
    """Gives each row's pieces consecutive numbers. Returns the items that join them, and how many pieces there are."""
    shares = _shares(items, members)
    item, member = np.nonzero(is_cut[:, None] & (shares[..., 0] != NO_ROW))
    owners = np.c_[items[item, : len(HEADER_FIELDS)], shares[item, member, 0]]
    rows, row_of, counts = np.unique(owners, axis=0, return_inverse=True, return_counts=True)
    order = np.argsort(row_of.ravel(), kind="stable")
    shares[item[order], member[order], 1] = np.arange(len(order))
    return schedule.list_merges(rows, counts), len(order)


def _shares(items: np.ndarray, members: int) -> np.ndarray:
    """A view of the records as [items, members, MEMBER_FIELDS]."""
    fields = items[:, len(HEADER_FIELDS) : len(HEADER_FIELDS) + members * len(MEMBER_FIELDS)]
    return fields.reshape(len(items), members, len(MEMBER_FIELDS))


def _walks(items: np.ndarray, members: int) -> np.ndarray:
    """A view of the records as [items, walks, WALK_FIELDS]."""
    fields = items[:, len(HEADER_FIELDS) + members * len(MEMBER_FIELDS) :]
    return fields.reshape(len(items), fields.shape[1] // len(WALK_FIELDS), len(WALK_FIELDS))
