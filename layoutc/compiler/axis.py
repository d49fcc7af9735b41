"""The queries or the keys of a pass, cut into tiles, with the summaries of them that atoms ask for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from layoutc.compiler.arrays import distinct_rows, pack_words
from layoutc.compiler.table import HOLE, TILE, full_word
from layoutc.lru import LruCache

# A span at level n is FAN_OUT ** n tiles. Refining a span looks at its FAN_OUT children.
FAN_OUT = 8


def natural_order(length: int) -> np.ndarray:
    order = np.arange(-(-length // TILE) * TILE, dtype=np.int32)
    order[length:] = HOLE
    return order


@dataclass
class Summary:
    """One function of position over an axis. `lows[n]` and `highs[n]` bound it on each span of level n."""

    values: np.ndarray
    lows: list[np.ndarray]
    highs: list[np.ndarray]

    @cached_property
    def shapes(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct tiles of values once each tile's minimum is taken off, and which one each tile is."""
        return distinct_rows(self.values - self.lows[0][: len(self.values), None])


class Blocks:
    """An axis as stretches of tiles that lie in the same block, and either all have holes or all have none."""

    def __init__(self, first_positions: np.ndarray, is_whole: np.ndarray) -> None:
        begins = np.ones(len(is_whole), bool)
        begins[1:] = (first_positions[1:] != first_positions[:-1]) | (is_whole[1:] != is_whole[:-1])
        self.of_tile = begins.cumsum() - 1
        self.edges = np.append(np.flatnonzero(begins), len(begins))
        self.positions, self.is_whole = first_positions[begins], is_whole[begins]


class Axis:
    """`order` gives each slot's token, or HOLE. Its length is a multiple of TILE, and no tile begins with a hole."""

    def __init__(self, order: np.ndarray, offset: int = 0) -> None:
        self.order = order
        self.offset = offset
        tokens = order.reshape(-1, TILE)
        self.tiles = len(tokens)
        self.is_token = tokens != HOLE
        self.token_words = pack_words(self.is_token)
        self.is_whole = self.token_words == full_word(TILE)
        # A hole stands in for a token of its own tile, so that it widens no bound.
        self.positions = np.where(self.is_token, tokens, tokens[:, :1]) + np.int32(offset)
        self.levels = 1
        while FAN_OUT**self.levels < self.tiles:
            self.levels += 1
        self._samples: dict[bytes, Axis] = {}
        self._summaries = LruCache(_SUMMARY_BYTES // max(self.positions.nbytes, 1) + 1)
        self._blocks: dict[int, Blocks | None] = {}
        self._block_words: dict[tuple[int, int], sparse.csr_array] = {}

    @cached_property
    def has_compact_tiles(self) -> bool:
        """Whether each tile holds neighbouring positions, as in natural order."""
        return bool((np.abs(self.positions - self.positions[:, :1]) < TILE).all())

    def take(self, tiles: np.ndarray) -> Axis:
        if tiles.tobytes() not in self._samples:
            self._samples[tiles.tobytes()] = Axis(self.order.reshape(-1, TILE)[tiles].ravel(), self.offset)
        return self._samples[tiles.tobytes()]

    def summary(self, function: Callable[[np.ndarray], np.ndarray]) -> Summary:
        def build() -> Summary:
            values = function(self.positions)
            return Summary(values, self._pyramid(values, np.minimum), self._pyramid(values, np.maximum))

        return self._summaries.get(function, build)

    def _pyramid(self, values: np.ndarray, extreme: np.ufunc) -> list[np.ndarray]:
        levels = []
        for level in range(self.levels):
            if level == 0 and values.dtype == bool:
                spans = pack_words(values) != 0 if extreme is np.maximum else pack_words(values) == full_word(TILE)
            else:
                spans = extreme.reduceat(values.ravel(), np.arange(0, values.size, values.shape[1]))
            levels.append(np.concatenate([spans, spans[-1:].repeat(-len(spans) % FAN_OUT)]))
            values = levels[-1].reshape(-1, FAN_OUT)
        return levels

    def blocks(self, block: int) -> Blocks | None:
        """None if some tile reaches into two blocks of positions."""
        if block not in self._blocks:
            blocks = self.positions // block
            is_aligned = (blocks == blocks[:, :1]).all()
            self._blocks[block] = Blocks(blocks[:, 0] * block, self.is_whole) if is_aligned else None
        return self._blocks[block]

    def block_words(self, block: int, blocks: int) -> sparse.csr_array:
        """uint64 [blocks, tiles]: the slots of each tile whose token lies in each block of positions."""
        if (block, blocks) not in self._block_words:
            tile, slot = np.nonzero(self.is_token)
            bits = np.uint64(1) << slot.astype(np.uint64)
            where = (self.positions[self.is_token] // block, tile)
            self._block_words[block, blocks] = sparse.csr_array((bits, where), shape=(blocks, self.tiles))
        return self._block_words[block, blocks]


_SUMMARY_BYTES = 256 << 20
