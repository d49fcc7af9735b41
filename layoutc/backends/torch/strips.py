"""Regroups a layout's tables for the `torch` backend, into batches of equal shape that suit batched matmuls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from layoutc import limits
from layoutc.compiler.arrays import expand_ranges, unpack_words
from layoutc.compiler.table import HOLE, TILE
from layoutc.layout.passes import Pass, slots
from layoutc.runtime.tables import DeviceTables

# Longer rows are cut into several strips, which bounds the scores held at once.
_MOST_TILES_PER_STRIP = 32
_UNMASKED = -1


@dataclass(frozen=True)
class Strips:
    """Different rows of tiles, each with the same number of key tiles, and with its masked ones in the same places.

    rows [n]; columns [n, tiles]; mask_ids [n, masked tiles], or [1, masked tiles] if all rows have the same.
    `masked` gives the masked tiles' places as runs. If `band_start` is set, tile c of row n is column
    band_start + n + c, so the keys are a sliding view and need no gathering.
    `continues` marks rows that an earlier strip began, and `is_whole` those that have no other strip in any pass.
    """

    rows: Tensor
    columns: Tensor
    mask_ids: Tensor
    masked: tuple[range, ...]
    band_start: int | None
    continues: bool
    is_whole: bool

    def split(self, most_rows: int) -> Iterator[Strips]:
        for first in range(0, len(self.rows), most_rows):
            part = slice(first, first + most_rows)
            yield replace(
                self,
                rows=self.rows[part],
                columns=self.columns[part],
                mask_ids=self.mask_ids if len(self.mask_ids) == 1 else self.mask_ids[part],
                band_start=None if self.band_start is None else self.band_start + first,
            )


@dataclass(frozen=True)
class TokenOrder:
    """`tokens` [slots] names each slot's token, and `slots` [tokens] is its inverse. Both are None in natural order."""

    length: int
    slot_count: int
    tokens: Tensor | None
    slots: Tensor | None

    def arrange(self, values: Tensor, tile: int, hole_value: float = 0) -> Tensor:
        """[n, tokens, ...] to [n, tiles, tile, ...]."""
        spare = self.slot_count - self.length if self.tokens is None else 1
        if spare:
            values = torch.cat([values, values.new_full((len(values), spare, *values.shape[2:]), hole_value)], dim=1)
        if self.tokens is not None:
            values = values.index_select(1, self.tokens)
        return values.unflatten(1, (-1, tile))

    def restore(self, tiles: Tensor) -> Tensor:
        values = tiles.flatten(1, 2)
        return values[:, : self.length] if self.slots is None else values.index_select(1, self.slots)


@dataclass(frozen=True)
class StripPass:
    height: int
    queries: TokenOrder
    keys: TokenOrder
    strips: list[Strips]
    mask_bytes: Tensor
    ceilings_of_byte: Tensor

    def ceilings(self, mask_ids: Tensor) -> Tensor:
        """[n, height, masked tiles * TILE]: inf where these masks allow a pair, and -inf where they do not."""
        octets = self.mask_bytes.index_select(0, mask_ids.flatten()).unflatten(0, mask_ids.shape).transpose(1, 2)
        return self.ceilings_of_byte.index_select(0, octets.flatten().int()).view(len(mask_ids), self.height, -1)


def build_strips(plan: tuple[Pass, ...], queries: int, keys: int, owner: DeviceTables) -> list[StripPass]:
    upload = owner.upload

    def token_order(order: np.ndarray | None, length: int) -> TokenOrder:
        if order is None:
            return TokenOrder(length, len(slots(None, length)), None, None)
        tokens = np.where(order == HOLE, length, order).astype(np.int64)
        return TokenOrder(length, len(order), upload(tokens), upload(np.argsort(tokens, kind="stable")[:length]))

    def build_pass(part: Pass) -> StripPass:
        # With few queries, as in decoding, tiles of the usual height would be mostly padding.
        height = min(1 << (queries - 1).bit_length(), TILE)
        table = part.tiles(height, TILE)
        full, partial = table.full_per_row(), table.partial_per_row()
        limits.check_table_bytes(8 * (full.sum() + 2 * partial.sum()), "the torch backend's tables")
        full_rows, full_columns = table.full_tiles()
        by_row = np.argsort(np.r_[full_rows, table.partials[:, 0]], kind="stable")
        columns = np.r_[full_columns, table.partials[:, 1]][by_row]
        mask_ids = np.r_[np.full_like(full_columns, _UNMASKED), table.partials[:, 2]][by_row]

        counts = full + partial
        row, nth = expand_ranges(np.zeros_like(counts), -(-counts // _MOST_TILES_PER_STRIP))
        begin = nth * _MOST_TILES_PER_STRIP
        end = np.minimum(begin + _MOST_TILES_PER_STRIP, counts[row])
        is_whole = (end - begin == counts[row]) & (len(plan) == 1)
        traits = np.c_[nth, is_whole, end - begin, end - full[row].clip(begin, end)]
        shapes, shape_of = np.unique(traits, axis=0, return_inverse=True)
        members = np.split(np.argsort(shape_of.ravel(), kind="stable"), np.bincount(shape_of.ravel()).cumsum()[:-1])
        first_entry = (counts.cumsum() - counts)[row] + begin
        strips = []
        for (strip_index, whole, tiles, _), member in zip(shapes, members, strict=False):
            entries = first_entry[member, None] + np.arange(tiles)
            tables = row[member], columns[entries], mask_ids[entries]
            strips.append(_strips(*tables, bool(strip_index), bool(whole), upload))
        return StripPass(
            height,
            token_order(part.query_order, queries),
            token_order(part.key_order, keys),
            strips,
            upload(table.masks.view(np.uint8).reshape(len(table.masks), height, 8)),
            upload(np.where(unpack_words(np.arange(256), 8), np.inf, -np.inf).astype(np.float32)),
        )

    return [build_pass(part) for part in plan]


def _strips(
    rows: np.ndarray,
    columns: np.ndarray,
    mask_ids: np.ndarray,
    continues: bool,
    is_whole: bool,
    upload: Callable[[np.ndarray], Tensor],
) -> Strips:
    """Each row comes with its full tiles first. A band is put back in the order of its keys."""
    ascending = np.argsort(columns, axis=1)
    band = columns.min() + np.arange(len(rows))[:, None] + np.arange(columns.shape[1])
    is_band = (ascending == ascending[0]).all() and (columns[:, ascending[0]] == band).all()
    if is_band:
        columns, mask_ids = band, mask_ids[:, ascending[0]]
    is_masked = mask_ids[0] != _UNMASKED
    edges = np.flatnonzero(np.diff(is_masked, prepend=False, append=False)).tolist()
    mask_ids = mask_ids[:1, is_masked] if (mask_ids == mask_ids[0]).all() else mask_ids[:, is_masked]
    masked = tuple(map(range, edges[::2], edges[1::2]))
    band_start = int(band[0, 0]) if is_band else None
    return Strips(upload(rows), upload(columns), upload(mask_ids), masked, band_start, continues, is_whole)
