"""A launch's items for each size class, as `kernels.fitting` reads them, and bounds on what it makes of them."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from layoutc import limits
from layoutc.compiler.table import TILE
from layoutc.layout.regions import Region, Segment
from layoutc.schedule.fitting import FIRST_ROW, ORDER_START, Format, extents_of
from layoutc.schedule.launches import Tiling, WorkList
from layoutc.schedule.lookups import LOOP_FIELDS

_MOST_FIELDS = np.iinfo(np.int32).max - LOOP_FIELDS


class Directory(NamedTuple):
    """Of one template among several. The first six fields say where its arrays begin."""

    items: Any
    # For each owned row, and for each item's together.
    extents: Any
    hulls: Any
    # Class n has the items from entry n on.
    first_items: Any
    first_reaches: Any
    second_reaches: Any
    # The width of a tile if the runs are inline, and so in natural order. Otherwise 0, and each loop has reaches.
    inline_width: Any
    # So many find a step in the longest loop.
    halvings: Any
    owns_keys: Any
    rows: Any
    walks: Any
    walk_fields: Any
    loops: Any
    loop_fields: Any
    per_unit: Any
    # In 65,536ths.
    splits_per_unit: Any
    # The region of each sequence that the items serve.
    block: Any = 1
    queries_begin: Any = Segment().begin
    queries_end: Any = Segment().end
    keys_begin: Any = Segment().begin
    keys_end: Any = Segment().end


class Template:
    """For each class, its capacity, its items and how many splits they have."""

    def __init__(
        self,
        capacities: list[int],
        by_class: list[np.ndarray],
        splits: list[int],
        form: Format,
        work: WorkList,
        tiling: Tiling,
    ) -> None:
        items, counts = np.concatenate(by_class), list(map(len, by_class))
        rows = items[:, FIRST_ROW : form.header_fields : 2]
        extents = extents_of(work.tables["own_orders"], items[:, [ORDER_START]], rows, tiling.height)
        hulls, first_items = np.c_[extents[..., 0].min(1), extents[..., 1].max(1)], np.cumsum([0, *counts])
        reaches = (*(work.reaches if form.has_steps else ()), *np.empty((2, 0), np.int32))[:2]
        walks = form.count_walks(items.shape[1])

        def most_per_tile(values: list[int], unit: int) -> int:
            return max(-(-value * unit * TILE // size) for value, size in zip(values, capacities, strict=True))

        self.classes, self.most_in_a_class = len(capacities), max(counts)
        self.fitted_fields = form.fitted_fields(walks)
        self.arrays = (items, extents, hulls, first_items.astype(np.int32), *reaches)
        self.directory = Directory(
            **dict.fromkeys(Directory._fields[: len(self.arrays)], 0),
            inline_width=0 if work.reaches else tiling.width,
            halvings=form.longest_loop(items).bit_length(),
            owns_keys=tiling.transposed,
            rows=form.rows,
            walks=walks,
            walk_fields=form.walk_fields,
            loops=form.loops * form.has_steps,
            loop_fields=form.loop_fields,
            per_unit=most_per_tile(counts, 1),
            splits_per_unit=most_per_tile(splits, 1 << 16),
        )
        # A tile may hold nothing but holes.
        self._bounds = [np.sort(each[each[:, 1] >= 0], 0).T for each in np.split(hulls, first_items[1:-1])]
        self.most_in_a_row = functools.cache(functools.partial(_most_in_a_row, self._bounds))
        # A document has at most the items of the smallest class, and this many more for each token.
        self._per_document, self._per_token = counts[0], 0.0
        for (lows, _), capacity in zip(self._bounds[1:], capacities[1:], strict=True):
            rates = (np.arange(len(lows)) + 1 - counts[0]) / (np.maximum(lows, capacity // 2) + 1)
            self._per_token = max(self._per_token, float(rates.max(initial=0)))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.arrays, *self._bounds))

    def most_when_packed(self, tokens: int, documents: int) -> int:
        return math.ceil(self._per_token * tokens) + self._per_document * documents


def _most_in_a_row(bounds: list[np.ndarray], tokens: int) -> int:
    """For so many consecutive positions, wherever they lie. The best place ends on some item's lowest."""
    counts = (
        np.searchsorted(lows, lows, "right") - np.searchsorted(highs, lows - tokens, "right") for lows, highs in bounds
    )
    return max(int(count.max(initial=0)) for count in counts)


def join_templates(templates: list[Template], regions: list[Region | None]) -> tuple[np.ndarray, np.ndarray]:
    """Their arrays end to end, and their directories. Both are int32."""
    arrays = [array.ravel() for template in templates for array in template.arrays]
    if (size := sum(map(len, arrays))) >= _MOST_FIELDS:
        raise limits.TableLimitError(f"the kernels' templates would have {size:,} fields, which 32 bits cannot index")
    starts = np.cumsum([0, *map(len, arrays)])[:-1].reshape(len(templates), -1)
    directories = np.array([template.directory for template in templates], np.int32)
    directories[:, : starts.shape[1]] = starts
    for directory, region in zip(directories, regions, strict=True):
        if region is not None:
            directory[Directory._fields.index("block") :] = region.block, *region.queries, *region.keys
    # The kernel reads every loop as if it were the longest kind.
    return np.concatenate([*arrays, np.zeros(LOOP_FIELDS, np.int32)]), directories
