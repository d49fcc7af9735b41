"""A layout as the list of its non-empty blocks, which gives each slot of a packed tensor its meaning."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from layoutc import limits, registry
from layoutc.layout.block_masks import masks_of_blocks
from layoutc.layout.contents import checksum
from layoutc.layout.layout import Layout
from layoutc.layout.masks import pairs_per_block
from layoutc.layout.request import whole_number
from layoutc.lru import LruCache

T = TypeVar("T")
BLOCK_SIZES = (16, 32, 64, 128)
_MOST_DERIVED_VALUES = 64
# Larger blocks are faster, and are taken if they store at most this many times what the smallest would.
_MOST_GROWTH = 1.25


class Blocks:
    """The stored blocks of a [heads, queries, keys] matrix. The last row and column of blocks may overhang it.

    places    int32 [slots, 3]: head, row, column. Sorted.
    mask_ids  int32 [slots], into `masks`. None if every pair of every block counts.
    masks     bool [masks, size, size]: the pairs that count. None likewise.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        size: int,
        places: np.ndarray,
        mask_ids: np.ndarray | None = None,
        masks: np.ndarray | None = None,
    ) -> None:
        self.shape, self.size, self.places, self.mask_ids, self.masks = shape, size, places, mask_ids, masks
        self.slots = len(places)
        self.grid = (shape[0], -(-shape[1] // size), -(-shape[2] // size))
        named = {"places": places, "mask_ids": mask_ids, "masks": masks}
        self._arrays = {name: array for name, array in named.items() if array is not None}
        self.digest = checksum(f"blocks {shape} {size}", self._arrays)
        self._derived = LruCache(_MOST_DERIVED_VALUES)
        self._registry_entry = registry.register(self.digest, self)

    def __reduce__(self) -> tuple[type[Blocks], tuple[object, ...]]:
        return Blocks, (self.shape, self.size, self.places, self.mask_ids, self.masks)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values()) + self._derived.nbytes

    @cached_property
    def keys_seen(self) -> int:
        """No pair counts from this key on."""
        columns = self.places[:, 2]
        last, width = int(columns.max(initial=-1)), self.size
        if self.masks is not None and self.mask_ids is not None and self.slots:
            width = int(np.flatnonzero(self.masks[np.unique(self.mask_ids[columns == last])].any((0, 1)))[-1]) + 1
        return last * self.size + width

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        return self._derived.get(key, build)


def blocks_of(layout: Any, block: Any, token_exact: bool) -> Blocks:
    """`layout` is a Layout or a 0/1 array. With `token_exact`, a Layout's partial blocks come with their masks."""
    size = _checked_size(block)
    if isinstance(layout, Layout):
        return _kept_with(layout, layout.heads, size, token_exact)
    return _from_array(layout, size)


def attention_blocks(layout: Layout, heads: int, block: Any = None) -> Blocks:
    """Token-exact blocks for each of `heads`, which a one-head layout may serve. By default of the size that suits."""
    if block is not None:
        return _kept_with(layout, heads, _checked_size(block), True)

    def count(size: int) -> int:
        per_plan = [pairs_per_block(plan, layout.seq_len, layout.kv_len, size).nnz for plan in layout.contents.plans]
        return sum(per_plan[layout.contents.plan_index(head)] for head in range(layout.heads))

    return layout.derived(("attention blocks", heads), lambda: _from_layout(layout, heads, block_size_for(count), True))


def block_size_for(count_blocks: Callable[[int], float]) -> int:
    """The size that staged attention uses, given how many blocks of a size hold any allowed pair."""
    most_values = _MOST_GROWTH * count_blocks(16) * 16**2
    return next((size for size in (64, 32) if count_blocks(size) * size**2 <= most_values), 16)


def _checked_size(block: Any) -> int:
    size = whole_number(block, "block", 1)
    if size not in BLOCK_SIZES:
        raise ValueError(f"block must be one of {', '.join(map(str, BLOCK_SIZES))}, got {size}")
    return size


def _kept_with(layout: Layout, heads: int, size: int, token_exact: bool) -> Blocks:
    return layout.derived(("blocks", heads, size, token_exact), lambda: _from_layout(layout, heads, size, token_exact))


def _from_array(layout: Any, size: int) -> Blocks:
    array = np.asarray(layout)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"layout must be a Layout, as `compile` makes of a pattern, or a 0/1 array; got {type(layout).__name__}"
        )
    if array.ndim not in (2, 3) or array.size == 0:
        raise ValueError(f"layout must be a non-empty [heads, rows, columns] or [rows, columns], got {[*array.shape]}")
    array = array.reshape(-1, *array.shape[-2:])
    heads, rows, columns = array.shape
    limits.check_tokens(max(rows, columns) * size)
    entries = array[array != 0]
    if (entries != 1).any():
        raise ValueError(f"layout must hold only 0 and 1, got {entries[entries != 1][0]}")
    return Blocks((heads, rows * size, columns * size), size, np.argwhere(array).astype(np.int32, order="C"))


def _from_layout(layout: Layout, heads: int, size: int, token_exact: bool) -> Blocks:
    shape, plans = (heads, layout.seq_len, layout.kv_len), layout.contents.plans
    counts = [pairs_per_block(plan, *shape[1:], size).tocoo() for plan in plans]
    head_plans = [layout.contents.plan_index(head) for head in range(heads)]
    limits.check_table_bytes(16 * sum(counts[nth].nnz for nth in head_plans), "the list of blocks")
    places = np.concatenate(
        [np.c_[np.full(counts[nth].nnz, head), counts[nth].row, counts[nth].col] for head, nth in enumerate(head_plans)]
    ).astype(np.int32, order="C")
    if not token_exact or all((count.data == size * size).all() for count in counts):
        return Blocks(shape, size, places)
    mask_ids, masks = masks_of_blocks(plans, counts, *shape[1:], size)
    return Blocks(shape, size, places, np.concatenate([mask_ids[nth] for nth in head_plans]), masks)
