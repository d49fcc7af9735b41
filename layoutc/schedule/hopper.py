"""The work lists of the Hopper kernels.

An item is a CTA's, and each of its consumers owns a row of 64 x 64 tiles. Neighbouring rows mostly need the same walked
tiles, so the producer fetches each once. The *steps* are int32 [n, 1 + consumers]: a column, then each consumer's mask
there, which may be FULL or SKIPPED. A mask of -n, for n of 2 or more, makes the step a *run* of n tiles that are full
for every consumer. An item's record is HEADER_FIELDS, CONSUMER_FIELDS for each consumer, and WALK_FIELDS for each walk.

A long row that has no like neighbours is *dealt* out among the consumers, which each leave a split. A portable kernel
combines those.

Where dK/dV adds to dQ, nothing is dealt, split or a run. Each step then has a *place*: see `ordered_dq`.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from layoutc import limits
from layoutc.compiler.arrays import expand_ranges
from layoutc.compiler.table import TILE, TileTable
from layoutc.layout.contents import Contents
from layoutc.layout.passes import Pass
from layoutc.schedule import launches
from layoutc.schedule.fitting import Format, sort_steps
from layoutc.schedule.launches import Load, OwnedHead, Schedule, Tiling, WorkList
from layoutc.schedule.lookups import join_masks
from layoutc.schedule.ordered_dq import order_adds
from layoutc.schedule.portable import WHOLE, list_combines
from layoutc.schedule.settings import HopperSettings

HEADER_FIELDS = ("head", "order_start")
CONSUMER_FIELDS = ("row", "split")
WALK_FIELDS = ("head", "order_start", "nth_pass", "begin", "end")
NO_ROW = -1
SKIPPED, FULL = -1, 0

# The passes that a head walks.
_Kind = tuple[Pass, ...]
_BEGIN, _END = WALK_FIELDS.index("begin"), WALK_FIELDS.index("end")
# Fewer tiles than this for each consumer are not worth a launch that joins splits.
FEWEST_TILES_PER_SPLIT = 16
# A heavy item is split once it has more tiles than this share of what each CTA computes.
LARGEST_SHARE = 0.5
# It can only be brought forward within its batch row, and may outlast that by this share of the whole launch.
LARGEST_OVERHANG = 1 / 32
# For each consumer. A dealt row reads its whole head, so it must end while the L2 cache still holds that.
MOST_DEALT_TILES = 32
# An item starts while the others still have this many times its own duration to run.
_MARGIN = 1.5
# Splits and a sequence's bounds fall between steps, so a row of full tiles is cut into about so many runs.
RUNS_PER_ROW, SHORTEST_CUT = 16, 8
# Fewer take milliseconds to list one by one.
FEWEST_TILES_FOR_RUNS = 1 << 17
_TYPICAL_CONSUMERS = 3
_MOST_STEP_FIELDS = np.iinfo(np.int32).max


def tiles_per_row(part: Pass, transposed: bool) -> np.ndarray:
    table = part.tiles(TILE, TILE, transposed)
    return table.full_per_row() + table.partial_per_row()


def count_tiles(part: Pass, transposed: bool, is_fitted: bool) -> tuple[int, int]:
    """All of them, and about how many would not be in runs."""
    table, tiles = part.tiles(TILE, TILE, transposed), int(tiles_per_row(part, transposed).sum())
    if not _may_have_runs(part, transposed, is_fitted):
        return tiles, tiles
    rows = np.r_[np.arange(table.rows), np.full(-table.rows % _TYPICAL_CONSUMERS, NO_ROW)]
    _, begin, end, is_shared = _stretches(table, rows.reshape(-1, _TYPICAL_CONSUMERS))
    return tiles, tiles - int((end - begin - 1)[is_shared].sum())


def wants_runs(passes: list[Pass], settings: HopperSettings, transposed: bool, is_fitted: bool) -> bool:
    """They cost the kernels two registers, so only a long list that they halve has them."""
    if settings.always_has_runs or settings.adds_dq:
        return not settings.adds_dq
    if sum(int(tiles_per_row(part, transposed).sum()) for part in passes) < FEWEST_TILES_FOR_RUNS:
        return False
    tiles, listed = np.sum([count_tiles(part, transposed, is_fitted) for part in passes], 0)
    return bool(2 * listed <= tiles)


def _may_have_runs(part: Pass, transposed: bool, is_fitted: bool) -> bool:
    """Fitted steps are sorted by position, which keeps only the natural order's runs together."""
    return not is_fitted or (part.query_order if transposed else part.key_order) is None


def list_work(owned_heads: list[OwnedHead], contents: Contents, tiling: Tiling, continues: bool) -> WorkList:
    consumers, passes = tiling.rows_per_item, launches.distinct_passes(owned_heads)
    tables = {part: part.tiles(TILE, TILE, tiling.transposed) for part in passes}
    lengths = {part: tiles_per_row(part, tiling.transposed) for part in passes}
    has_runs = {
        part: tiling.inline_runs and _may_have_runs(part, tiling.transposed, tiling.is_fitted) for part in passes
    }
    counts = {
        part: count_tiles(part, tiling.transposed, False)[1] if has_runs[part] else lengths[part].sum()
        for part in passes
    }
    _check_size(int(sum(counts.values())), consumers)
    masks, first_masks = join_masks(list(tables.values()))
    (own_orders, own_starts), (walk_orders, walk_starts) = launches.join_both_orders(passes, contents, tiling)
    index_of = {part: index for index, part in enumerate(passes)}

    # Heads that walk the same passes share their CTAs and steps.
    kinds = {owned: owned.passes for owned in owned_heads}
    row_tiles = {kind: np.sum([lengths[part] for part in kind], 0) for kind in dict.fromkeys(kinds.values())}
    rows: dict[_Kind, np.ndarray] = {}
    for _, of_class in itertools.groupby(owned_heads, lambda owned: owned.size_class):
        its_kinds = [kinds[owned] for owned in of_class]
        mean = math.inf if tiling.adds_dq else float(np.mean([row_tiles[kind].mean() for kind in its_kinds]))
        rows |= {kind: _form_ctas(row_tiles[kind], consumers, mean, continues) for kind in dict.fromkeys(its_kinds)}
    steps, first_steps, listed = [], {}, 0
    for kind, part in dict.fromkeys((each, part) for each in rows for part in each):
        more, per_cta = _list_steps(tables[part], rows[kind], first_masks[index_of[part]], has_runs[part])
        if tiling.adds_dq:
            more = more[np.lexsort((more[:, 0], np.arange(len(per_cta)).repeat(per_cta)))]
        steps.append(more)
        first_steps[kind, part] = listed + np.r_[0, per_cta.cumsum()]
        listed += len(more)
    _check_size(listed, consumers)

    # The kernels read one step ahead.
    all_steps = np.concatenate([*steps, np.zeros((1, 1 + consumers), np.int32)])
    starting, places = {}, None
    if tiling.adds_dq:
        places = np.zeros(len(all_steps), np.int32)
        for kind in rows:
            starting[kind] = order_adds(all_steps[:, 0], [first_steps[kind, part] for part in set(kind)], places)

    fields = len(HEADER_FIELDS) + consumers * len(CONSUMER_FIELDS) + max(map(len, rows)) * len(WALK_FIELDS)
    all_items, all_tiles = [], []
    for owned, kind in kinds.items():
        items = np.zeros((len(rows[kind]), fields), np.int32)
        items[:, : len(HEADER_FIELDS)] = owned.head, own_starts[index_of[kind[0]]]
        _shares(items, consumers)[..., 0], _shares(items, consumers)[..., 1] = rows[kind], WHOLE
        for walk, (head, nth_pass, part) in zip(_walks(items, consumers).swapaxes(0, 1), owned.walked, strict=False):
            walk[:, :_BEGIN] = head, walk_starts[index_of[part]], nth_pass
            walk[:, _BEGIN], walk[:, _END] = first_steps[kind, part][:-1], first_steps[kind, part][1:]
        tiles = _tiles_of_ctas(rows[kind], row_tiles[kind])
        order = starting[kind] if tiling.adds_dq else launches.longest_first(tiles // consumers)
        all_items.append(items[order])
        all_tiles.append(tiles[order])
    items, reaches = np.concatenate(all_items), list[np.ndarray]()
    if tiling.is_fitted:
        first, last = all_steps[:, 0], all_steps[:, 0] + np.maximum(-all_steps[:, 1], 1) - 1
        order, *reaches = sort_steps(items, format_of(tiling), 0, first, walk_orders, TILE, last)
        all_steps = all_steps[order]
    named = {"masks": masks, "own_orders": own_orders, "walk_orders": walk_orders, "steps": all_steps, "places": places}
    size_classes = launches.size_classes_of(owned_heads, all_items)
    return WorkList(items, np.concatenate(all_tiles), size_classes, named, tuple(reaches))


def format_of(tiling: Tiling) -> Format:
    return Format(rows=tiling.rows_per_item, loops=1, loop_fields=len(WALK_FIELDS) - _BEGIN)


def _check_size(steps: int, consumers: int) -> None:
    limits.check_table_bytes(4 * steps * (1 + consumers), "the Hopper kernels' list of tiles")
    if steps * (1 + consumers) >= _MOST_STEP_FIELDS:
        raise ValueError(f"the Hopper kernels' list would have {steps:,} tiles, which 32-bit indices cannot reach")


def _form_ctas(tiles: np.ndarray, consumers: int, mean: float, continues: bool) -> np.ndarray:
    """[CTAs, consumers]: each consumer's row. The first launch must visit empty rows too, to write their zeros."""
    heavy = max(launches.HEAVY * mean, FEWEST_TILES_PER_SPLIT * consumers)
    long_rows = np.flatnonzero(tiles > heavy)
    teamed, dealt = np.split(long_rows, [len(long_rows) // consumers * consumers])
    others = np.flatnonzero((tiles <= heavy) & (tiles >= continues))
    idle = np.full(-len(others) % consumers, NO_ROW)
    return np.concatenate([teamed, dealt.repeat(consumers), others, idle]).reshape(-1, consumers)


def _tiles_of_ctas(rows: np.ndarray, row_tiles: np.ndarray) -> np.ndarray:
    tiles = np.where(rows == NO_ROW, 0, row_tiles[rows]).sum(1)
    return np.where(_is_dealt(rows), tiles // rows.shape[1], tiles)


def _is_dealt(rows: np.ndarray) -> np.ndarray:
    return rows[:, 0] == rows[:, 1]


def _seats(table: TileTable, rows: np.ndarray) -> np.ndarray:
    """Each row's place in `rows`, flattened."""
    seats = np.zeros(table.rows, np.int64)
    seats[rows[rows != NO_ROW]] = np.flatnonzero(rows != NO_ROW)
    return seats


def _stretches(table: TileTable, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The full runs, cut wherever another of their CTA's begins or ends: row, begin, end, and whether all share it."""
    cta, span = _seats(table, rows)[table.runs[:, 0]] // rows.shape[1], table.columns + 1
    edges, edge_of = np.unique((cta[:, None] * span + table.runs[:, 1:]).ravel(), return_inverse=True)
    run, edge = expand_ranges(edge_of[::2], edge_of[1::2])
    is_shared = np.bincount(edge)[edge] == (rows != NO_ROW).sum(1)[cta[run]]
    return table.runs[run, 0], edges[edge] % span, edges[edge + 1] % span, is_shared


def _full_steps(table: TileTable, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, first column and mask of each run, and of each full tile outside them."""
    row, begin, end, is_shared = _stretches(table, rows)
    longest = np.where(is_shared, max(table.columns // RUNS_PER_ROW, SHORTEST_CUT), 1)
    stretch, nth = expand_ranges(np.zeros_like(begin), -((begin - end) // longest))
    column = begin[stretch] + nth * longest[stretch]
    length = np.minimum(end[stretch] - column, longest[stretch])
    return row[stretch], column, np.where(length > 1, -length, FULL)


def _list_steps(table: TileTable, rows: np.ndarray, first_mask: int, has_runs: bool) -> tuple[np.ndarray, np.ndarray]:
    """The steps of one CTA after another, and how many each has."""
    ctas, consumers = rows.shape
    full_row, full_column, full_mask = _full_steps(table, rows) if has_runs else (*table.full_tiles(), FULL)
    row, column = np.r_[full_row, table.partials[:, 0]], np.r_[full_column, table.partials[:, 1]]
    mask = np.r_[np.broadcast_to(full_mask, len(full_row)), table.partials[:, 2] + first_mask]
    order = np.argsort(row * np.int64(table.columns) + column, kind="stable")
    row, column, mask = row[order], column[order], mask[order]
    lengths = np.bincount(row, minlength=table.rows)
    rank = np.arange(len(row)) - (lengths.cumsum() - lengths)[row]

    cta, consumer = np.divmod(_seats(table, rows)[row], consumers)
    consumer = np.where(_is_dealt(rows)[cta], rank % consumers, consumer)
    places, step = np.unique(cta * table.columns + column, return_inverse=True)
    steps = np.full((len(places), 1 + consumers), SKIPPED, np.int32)
    cta_of_step, steps[:, 0] = np.divmod(places, table.columns)
    steps[step, 1 + consumer] = mask
    # A consumer without a row must count a run's tiles too.
    steps[step[mask < SKIPPED], 1:] = mask[mask < SKIPPED, None]
    # By how far along its consumers' rows a step lies, so that those who share nothing take turns.
    progress = np.bincount(step, (rank + 0.5) / lengths[row]) / np.bincount(step)
    return steps[np.argsort(cta_of_step + progress, kind="stable")], np.bincount(cta_of_step, minlength=ctas)


def balance(work: WorkList, settings: HopperSettings, load: Load) -> Schedule:
    """Splits the longest of the heavy items. All stay beside their head's other items."""
    if settings.adds_dq:
        return Schedule(work.items, 0, np.empty((0, 0), np.int32), 0)
    consumers, tiles, programs = settings.consumers, work.tiles, load.multiprocessors * settings.programs
    is_dealt = _is_dealt(_shares(work.items, consumers)[..., 0])
    counts = _split_counts(tiles, is_dealt, np.ones_like(tiles), settings, load)
    source, nth = expand_ranges(np.zeros_like(counts), counts)
    items, count = work.items[source], counts[source]
    walks = _walks(items, consumers)
    walks[..., _BEGIN], walks[..., _END] = launches.equal_parts(
        walks[..., _BEGIN], walks[..., _END], nth[:, None], count[:, None]
    )
    combines, splits = _number_splits(items, consumers, (count > 1) | is_dealt[source])
    return Schedule(items[_in_time(tiles[source] // count, programs)], 0, combines, splits)


def count_splits(heads: list[tuple[np.ndarray, int]], settings: HopperSettings, load: Load) -> int:
    """What `balance` would make, given the tiles of the rows of each kind of head, and how many heads are of it."""
    mean = float(np.average([tiles.mean() for tiles, _ in heads], weights=[count for _, count in heads]))
    formed = [(_form_ctas(tiles, settings.consumers, mean, False), tiles, count) for tiles, count in heads]
    rows = np.concatenate([rows for rows, *_ in formed])
    tiles = np.concatenate([_tiles_of_ctas(rows, tiles) for rows, tiles, _ in formed])
    copies = np.concatenate([np.full(len(rows), count) for rows, _, count in formed])
    counts = _split_counts(tiles, _is_dealt(rows), copies, settings, load)
    return int((counts * ((counts > 1) | _is_dealt(rows)) * (rows != NO_ROW).sum(1)) @ copies)


def _split_counts(
    tiles: np.ndarray, is_dealt: np.ndarray, copies: np.ndarray, settings: HopperSettings, load: Load
) -> np.ndarray:
    longest = _longest_item(int(tiles @ copies), settings, load)
    most = np.where(is_dealt, min(longest, MOST_DEALT_TILES * settings.consumers), longest)
    return np.where(is_dealt | launches.is_heavy(tiles, copies), -(-tiles // most), 1)


def _longest_item(tiles: int, settings: HopperSettings, load: Load) -> int:
    of_one_row = tiles / (load.multiprocessors * settings.programs)
    rows = min(LARGEST_SHARE * load.batch, 1 + LARGEST_OVERHANG * load.batch)
    return max(int(of_one_row * rows), FEWEST_TILES_PER_SPLIT * settings.consumers)


def _in_time(tiles: np.ndarray, programs: int) -> np.ndarray:
    """Keeps the items' order, but brings forward those that would still be running after the rest have ended."""
    starts = tiles.cumsum() - tiles
    return np.argsort(np.minimum(starts, tiles.sum() - _MARGIN * programs * tiles), kind="stable")


def _number_splits(items: np.ndarray, consumers: int, is_cut: np.ndarray) -> tuple[np.ndarray, int]:
    """Gives each row's splits consecutive numbers. Returns the items that join them, and how many splits there are."""
    shares = _shares(items, consumers)
    item, consumer = np.nonzero(is_cut[:, None] & (shares[..., 0] != NO_ROW))
    owners = np.c_[items[item, : len(HEADER_FIELDS)], shares[item, consumer, 0]]
    rows, row_of, counts = np.unique(owners, axis=0, return_inverse=True, return_counts=True)
    order = np.argsort(row_of.ravel(), kind="stable")
    shares[item[order], consumer[order], 1] = np.arange(len(order))
    return list_combines(rows, counts), len(order)


def _shares(items: np.ndarray, consumers: int) -> np.ndarray:
    """A view of the records as [items, consumers, CONSUMER_FIELDS]."""
    fields = items[:, len(HEADER_FIELDS) : len(HEADER_FIELDS) + consumers * len(CONSUMER_FIELDS)]
    return fields.reshape(len(items), consumers, len(CONSUMER_FIELDS))


def _walks(items: np.ndarray, consumers: int) -> np.ndarray:
    """A view of the records as [items, walks, WALK_FIELDS]."""
    fields = items[:, len(HEADER_FIELDS) + consumers * len(CONSUMER_FIELDS) :]
    return fields.reshape(len(items), fields.shape[1] // len(WALK_FIELDS), len(WALK_FIELDS))
