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
    # A column's run begins where a tile is full and the one above it is not, and ends in the opposite case.
    pitch = np.int64(table.columns + 1)
    begins, ends = (table.runs[:, 0] * pitch + table.runs[:, edge] for edge in (1, 2))
    ones = np.ones(len(begins), np.int8)
    begins, ends, change = coverage(np.r_[begins, begins + pitch], np.r_[ends, ends + pitch], np.r_[ones, -ones])

    def by_column(selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row, column = np.divmod(expand_ranges(begins[selected], ends[selected])[1], pitch)
        order = stable_order(column, table.columns)
        return column[order], row[order]

    column, first_row = by_column(change > 0)
    _, end_row = by_column(change < 0)
    partials = table.partials[stable_order(table.partials[:, 1], table.columns)][:, [1, 0, 2]]
    runs = triples(column, first_row, end_row)
    return TileTable(TILE, TILE, table.columns, table.rows, runs, partials, _transpose_masks(table.masks))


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


def _subdivide(table: TileTable, height: int, width: int) -> TileTable:
    down, across = table.height // height, table.width // width
    runs = np.concatenate(
        [table.runs * np.array([down, across, across], np.int32) + np.array([n, 0, 0], np.int32) for n in range(down)]
    )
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
