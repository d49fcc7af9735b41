"""Derives the tables that kernels read from the stored one, so they all agree with it by construction."""

import numpy as np

from layoutc.compiler.arrays import coverage, expand_ranges, stable_order
from layoutc.compiler.table import TILE, TileTable, assemble, empty_and_full_masks, full_word, triples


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
    partials = table.partials[stable_order(table.partials[:, 1], table.columns)][:, [1, 0, 2]]
    return TileTable(TILE, TILE, table.columns, table.rows, runs, partials, _transpose_masks(table.masks))


def _changes_by_sorting(table: TileTable) -> tuple[np.ndarray, np.ndarray]:
    """The column and row of each tile that is full where the one above it is not, or the reverse. Sorted."""
    pitch = np.int64(table.columns + 1)
    edges = (table.runs[:, :1] * pitch + table.runs[:, 1:]).ravel()
    # Two rows differ between their merged edges, taken in pairs.
    edges = np.sort(np.concatenate([edges, edges + pitch]), kind="stable")
    row, column = np.divmod(expand_ranges(edges[::2], edges[1::2])[1], pitch)
    order = stable_order(column, table.columns)
    return column[order], row[order]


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


def _subdivide(table: TileTable, height: int, width: int) -> TileTable:
    down, across = table.height // height, table.width // width
    row, begin, end = table.runs.T
    runs = np.concatenate([triples(row * down + n, begin * across, end * across) for n in range(down)])
    corners = np.array([[n // across, n % across, n] for n in range(down * across)], np.int32)
    tiles = (table.partials[:, None] * np.array([down, across, down * across], np.int32) + corners).reshape(-1, 3)
    shifts = np.arange(0, table.width, width, dtype=np.uint64)[:, None]
    masks = (table.masks.reshape(-1, down, 1, height) >> shifts) & full_word(width)
    return assemble(
        (height, width), (table.rows * down, table.columns * across), runs, tiles, masks.reshape(-1, height)
    )


def _merge_row_pairs(table: TileTable) -> TileTable:
    upper, lower = 1, 2
    pitch = np.int64(table.columns + 1)
    pair, is_lower = np.divmod(table.runs[:, 0], 2)
    begins, ends, full_halves = coverage(
        pair * pitch + table.runs[:, 1], pair * pitch + table.runs[:, 2], np.where(is_lower, lower, upper)
    )
    both = full_halves == upper + lower
    runs = triples(begins[both] // pitch, begins[both] % pitch, ends[both] % pitch)

    # Every other tile is two halves, each empty (0), full (1) or one of the old masks (from 2).
    one = (full_halves == upper) | (full_halves == lower)
    source, half_full_place = expand_ranges(begins[one], ends[one])
    pair, is_lower = np.divmod(table.partials[:, 0], 2)
    places, tile_of = np.unique(np.r_[half_full_place, pair * pitch + table.partials[:, 1]], return_inverse=True)
    halves = np.zeros((len(places), 2), np.int64)
    halves[tile_of, np.r_[full_halves[one][source] == lower, is_lower]] = np.r_[
        np.ones(len(source), np.int64), table.partials[:, 2] + 2
    ]
    palette = np.concatenate([empty_and_full_masks(table.height, table.width), table.masks])
    stacks, mask_of = np.unique(halves[:, 0] * len(palette) + halves[:, 1], return_inverse=True)
    masks = np.concatenate([palette[stacks // len(palette)], palette[stacks % len(palette)]], axis=1)
    tiles = triples(places // pitch, places % pitch, mask_of)
    return assemble((2 * table.height, table.width), (-(-table.rows // 2), table.columns), runs, tiles, masks)
