"""Derives the tables that kernels read from the stored one, so they all agree with it by construction."""

import itertools
from collections.abc import Iterator

import numpy as np

from layoutc.compiler.arrays import Labels, expand_ranges, stable_order
from layoutc.compiler.table import TILE, TileTable, assemble_strips, empty_and_full_masks, full_word, triples

# A strip of rows with this many runs, or partial tiles, stays in the processor's cache.
_ENTRIES_PER_STRIP = 1 << 15


def retile(table: TileTable, height: int, width: int) -> TileTable:
    """The same pairs in tiles of another shape. Sides are powers of two, and the width is at most the table's."""
    if height < table.height or width < table.width:
        table = _subdivide(table, min(height, table.height), width)
    while table.height < height:
        table = _merge_row_pairs(table)
    return table


def transpose(table: TileTable) -> TileTable:
    """Swaps the roles of queries and keys in a table of TILE x TILE tiles."""
    is_scattered = table.rows * table.columns <= min(_TILES_PAINTED_PER_RUN * len(table.runs), _MOST_TILES_PAINTED)
    column, row = (_changes_by_painting if is_scattered else _changes_by_sorting)(table)
    # Down a column, the changes begin a run and end it in turn.
    runs = triples(column[::2], row[::2], row[1::2])
    partials = table.partials.take(stable_order(table.partials[:, 1], table.columns), axis=0)
    partials[:, 0], partials[:, 1] = partials[:, 1], partials[:, 0].copy()
    return TileTable(TILE, TILE, table.columns, table.rows, runs, partials, _transpose_masks(table.masks))


def _changes_by_sorting(table: TileTable) -> tuple[np.ndarray, np.ndarray]:
    """The column and row of each tile that is full where the one above it is not, or the reverse. Sorted."""
    pitch, changes, above = table.columns + 1, [], np.empty(0, np.int64)
    for runs, _ in _strips(table):
        if len(runs):
            edges = _edges(runs, pitch)
            # The row below the strip is the next strip's, so what is carried down into it waits for that.
            below, carried = np.split(edges + pitch, [2 * np.searchsorted(runs[:, 0], runs[-1, 0])])
            changes.append(_differences(edges, above, below))
            above = carried
    changes.append(_differences(above))
    row, column = np.divmod(np.concatenate(changes), pitch)
    order = stable_order(column, table.columns)
    return column[order], row[order]


def _edges(runs: np.ndarray, pitch: int) -> np.ndarray:
    """Each run's begin and end, as places on one line through all the rows."""
    edges = np.empty(2 * len(runs), np.int64)
    row_starts = runs[:, 0] * np.int64(pitch)
    edges[::2], edges[1::2] = row_starts + runs[:, 1], row_starts + runs[:, 2]
    return edges


def _merged(edges: np.ndarray) -> np.ndarray:
    """They come as a few sorted sequences, which a stable sort merges in linear time."""
    edges.sort(kind="stable")
    return edges


def _differences(*edges: np.ndarray) -> np.ndarray:
    """The places that an odd number of runs cover: those between their merged edges, taken in pairs."""
    begins, ends = _merged(np.concatenate(edges)).reshape(-1, 2).T
    is_wide = begins < ends
    return expand_ranges(begins[is_wide], ends[is_wide])[1]


def _changes_by_painting(table: TileTable) -> tuple[np.ndarray, np.ndarray]:
    """The same without a sort, from a byte for every tile: each run flips its four corners."""
    pitch = (table.rows // 8 + 1) * 8
    row, begin, end = table.runs.T.astype(np.int64, order="C")
    places = np.concatenate([begin * pitch + row, end * pitch + row])
    corners = np.zeros((table.columns + 1) * pitch, bool)
    corners[places] = True
    corners[places + 1] ^= True
    words = corners.view(np.uint64).reshape(table.columns + 1, -1)
    np.bitwise_xor.accumulate(words, axis=0, out=words)
    changes = np.flatnonzero(corners)
    column = changes // pitch
    return column, changes - column * pitch


def _transpose_masks(masks: np.ndarray) -> np.ndarray:
    """Transposes 64 x 64 bit matrices by swapping their off-diagonal quarters, at every scale."""
    transposed = np.empty_like(masks)
    for start in range(0, len(masks), _MASKS_PER_BATCH):
        words = masks[start : start + _MASKS_PER_BATCH].T.copy()
        for span in (32, 16, 8, 4, 2, 1):
            low_halves = np.uint64(((1 << TILE) - 1) // ((1 << span) + 1))
            halves = words.reshape(TILE // (2 * span), 2, -1)
            swapped = ((halves[:, 0] >> np.uint64(span)) ^ halves[:, 1]) & low_halves
            halves[:, 0] ^= swapped << np.uint64(span)
            halves[:, 1] ^= swapped
        transposed[start : start + _MASKS_PER_BATCH] = words.T
    return transposed


_MASKS_PER_BATCH = 500
_TILES_PAINTED_PER_RUN = 128
_MOST_TILES_PAINTED = 1 << 24


def _strips(table: TileTable) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The runs and partial tiles of one stretch of rows after another. Each stretch begins on an even row."""
    lists = table.runs, table.partials
    if max(map(len, lists)) <= _ENTRIES_PER_STRIP:
        return iter([lists])
    rows = np.unique(np.concatenate([entries[_ENTRIES_PER_STRIP::_ENTRIES_PER_STRIP, 0] for entries in lists]) & ~1)
    runs, partials = (np.split(entries, entries[:, 0].searchsorted(rows)) for entries in lists)
    return zip(runs, partials, strict=True)


def _subdivide(table: TileTable, height: int, width: int) -> TileTable:
    down, across = table.height // height, table.width // width

    def cut(runs: np.ndarray, partials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tiles = np.empty((down, len(partials), across, 3), np.int32)
        for n, m in itertools.product(range(down), range(across)):
            for field, (scale, part) in enumerate([(down, n), (across, m), (down * across, n * across + m)]):
                tiles[n, :, m, field] = partials[:, field] * scale + part
        row, begin, end = runs.T
        runs = np.concatenate([triples(row * down + n, begin * across, end * across) for n in range(down)])
        return runs, tiles.reshape(-1, 3)

    shifts = np.arange(0, table.width, width, dtype=np.uint64)[:, None]
    masks = (table.masks.reshape(-1, down, 1, height) >> shifts) & full_word(width)
    grid = table.rows * down, table.columns * across
    return assemble_strips((height, width), grid, itertools.starmap(cut, _strips(table)), masks.reshape(-1, height))


def _merge_row_pairs(table: TileTable) -> TileTable:
    """A tile that is not full is a stack of two halves, each empty (0), full (1) or one of the old masks (from 2)."""
    palette = np.concatenate([empty_and_full_masks(table.height, table.width), table.masks])
    strips, stacks, held = [], [], 0
    for strip in _strips(table):
        runs, row, column, stack = _stacked(*strip, table.columns + 1, len(palette))
        examples, index = stack.numbered()
        strips.append((runs, triples(row, column, index + held)))
        stacks.append(stack.values[examples])
        held += len(examples)
    distinct, index = np.unique(np.concatenate(stacks), return_inverse=True)
    for _, tiles in strips:
        tiles[:, 2] = index[tiles[:, 2]]
    masks = palette[np.stack(np.divmod(distinct, len(palette)), axis=1)].reshape(-1, 2 * table.height)
    return assemble_strips((2 * table.height, table.width), (-(-table.rows // 2), table.columns), strips, masks)


def _stacked(
    runs: np.ndarray, partials: np.ndarray, pitch: int, halves: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Labels]:
    """The runs that are full in both rows of a pair; and the other tiles' rows, columns and stacks."""
    upper, lower = 1, 2
    # An edge's last two bits name the half that it turns on or off.
    row = runs[:, 0]
    edges = _edges(triples(row >> 1, runs[:, 1] * 4 + upper + (row & 1), runs[:, 2] * 4 + upper + (row & 1)), 4 * pitch)
    edges = _merged(edges)
    full_halves, edges = np.bitwise_xor.accumulate(edges[:-1].astype(np.uint8) & 3), edges >> 2
    full_halves *= edges[:-1] < edges[1:]
    both = np.flatnonzero(full_halves == upper + lower)
    pair = edges[both] // pitch
    runs = triples(pair, edges[both] - pair * pitch, edges[both + 1] - pair * pitch)

    one = np.flatnonzero((full_halves == upper) | (full_halves == lower))
    source, half_full_places = expand_ranges(edges[one], edges[one + 1])
    places = np.concatenate([half_full_places, (partials[:, 0] >> 1) * np.int64(pitch) + partials[:, 1]])
    is_upper = np.concatenate([(full_halves[one] == upper)[source], partials[:, 0] & 1 == 0])
    half = np.concatenate([np.ones(len(source), np.int64), partials[:, 2] + 2])
    order = np.argsort(places, kind="stable")
    places, sums = places[order], (half * (is_upper * (halves - 1) + 1))[order].cumsum()
    last = np.flatnonzero(np.diff(places, append=-1))
    pair = places[last] // pitch
    return runs, pair, places[last] - pair * pitch, Labels(np.diff(sums[last], prepend=0), halves * halves)
