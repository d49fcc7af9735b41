"""Sorts the tokens of one side by an arrangement's keys. Keys that repeat are sorted for one period only."""

from __future__ import annotations

import numpy as np

from layoutc.compiler.arrays import Labels, expand_ranges, stable_order
from layoutc.compiler.axis import natural_order
from layoutc.compiler.ordering.orders import SortKey, joint_cycle
from layoutc.compiler.summary import TileShapes
from layoutc.compiler.table import HOLE, TILE

# Padding that lengthens an order by more than this cannot win back the empty work it adds.
_MOST_PADDED_GROWTH = 2
# Below these, sorting every token is as quick.
_FEWEST_PERIODS = 512
_FEWEST_TOKENS = 1 << 15


def sort_tokens(keys: tuple[SortKey, ...], padded: bool, length: int, offset: int) -> TileShapes:
    lead, period = joint_cycle(keys)
    if length >= max(_FEWEST_TOKENS, (lead + period) * _FEWEST_PERIODS):
        return _sort_one_period(*_groups(keys, lead + period, offset), lead, padded, length, offset)
    if not keys:
        return TileShapes.of_order(natural_order(length), offset)
    group, groups = _groups(keys, length, offset)
    sizes = np.bincount(group) if padded else np.array([length])
    sizes = sizes[sizes > 0]
    starts, tiles = _places(sizes, padded)
    order = np.full(tiles * TILE, HOLE, np.int32)
    has_gaps = starts[-1] + sizes[-1] > length
    order[expand_ranges(starts, starts + sizes)[1] if has_gaps else slice(length)] = stable_order(group, groups)
    return TileShapes.of_order(order, offset)


def _sort_one_period(group: np.ndarray, groups: int, lead: int, padded: bool, length: int, offset: int) -> TileShapes:
    """`group` covers `lead` tokens and one period. Each group lists its leading tokens, then the rest lap by lap."""
    period, members = len(group) - lead, stable_order(group, groups)
    first_member = np.flatnonzero(np.diff(group[members], prepend=-1))
    is_leading = members < lead
    leading, per_lap, sizes = (
        np.add.reduceat(count, first_member, dtype=np.int64)
        for count in (is_leading, ~is_leading, np.where(is_leading, 1, (length - 1 - members) // period + 1))
    )
    starts, tiles = _places(sizes, padded)

    def locate(slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each slot's token, which member that repeats, and for how many slots the laps go on."""
        home = starts.searchsorted(slots, "right") - 1
        nth = slots - starts[home]
        left, lead_of_group = sizes[home] - nth, leading[home]
        lap, in_lap = np.divmod(np.maximum(nth - lead_of_group, 0), np.maximum(per_lap, 1)[home])
        member = first_member[home] + np.minimum(nth, lead_of_group) + in_lap
        tokens = np.where(left > 0, members.take(member, mode="clip") + lap * period, HOLE)
        return tokens.astype(np.int32), member, left * (nth >= lead_of_group)

    # Tiles within the laps of one group are alike if they begin with the same member.
    tile = np.arange(tiles)
    firsts, member, slots_in_laps = locate(tile * TILE)
    kinds = Labels(np.where(slots_in_laps >= TILE, member, len(members) + tile), len(members) + tiles)
    examples, kind = kinds.numbered()
    return TileShapes(firsts, locate(examples[:, None] * TILE + np.arange(TILE))[0], kind, offset)


def _groups(keys: tuple[SortKey, ...], length: int, offset: int) -> tuple[np.ndarray, int]:
    """For the first `length` tokens, numbers that sort as their keys do; and a bound on those."""
    positions = np.arange(offset, offset + length, dtype=np.int32)
    group: np.ndarray = np.zeros(length, np.int32)
    groups = 1
    for key in keys:
        values = key(positions)
        count = int(values.max()) + 1
        if groups * count <= 4 * length:
            group, groups = group * np.int32(count) + values, groups * count
        else:
            distinct, group = np.unique(group * np.int64(count) + values, return_inverse=True)
            groups = len(distinct)
    return group, groups


def _places(sizes: np.ndarray, padded: bool) -> tuple[np.ndarray, int]:
    """The first slot of each group, and how many tiles they take."""
    tiles = -(-int(sizes.sum()) // TILE)
    if padded:
        starts = _padded_starts(sizes)
        padded_tiles = -(-int(starts[-1] + sizes[-1]) // TILE)
        if padded_tiles <= _MOST_PADDED_GROWTH * tiles:
            return starts, padded_tiles
    return sizes.cumsum() - sizes, tiles


def _padded_starts(sizes: np.ndarray) -> np.ndarray:
    groups_per_tile = TILE // sizes.max()
    if groups_per_tile > 1:
        tile, place = np.divmod(np.arange(len(sizes)), groups_per_tile)
        return tile * TILE + place * sizes.max()
    padded_sizes = -(-sizes // TILE) * TILE
    return padded_sizes.cumsum() - padded_sizes
