"""The queries or the keys of a pass, cut into tiles, with the summaries of them that atoms ask for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from layoutc.compiler.arrays import distinct_rows, pack_words
from layoutc.compiler.table import HOLE, TILE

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


class Axis:
    """`order` gives each slot's token, or HOLE. Its length is a multiple of TILE, and no tile begins with a hole."""

    def __init__(self, order: np.ndarray, offset: int = 0) -> None:
        self.order = order
        self.offset = offset
        tokens = order.reshape(-1, TILE)
        self.tiles = len(tokens)
        self.is_token = tokens != HOLE
        self.token_words = pack_words(self.is_token)
        # A hole stands in for a token of its own tile, so that it widens no bound.
        self.positions = np.where(self.is_token, tokens, tokens[:, :1]) + np.int32(offset)
        self.levels = 1
        while FAN_OUT**self.levels < self.tiles:
            self.levels += 1
        self._samples: dict[bytes, Axis] = {}
        self._summaries: dict[object, Summary] = {}
        self._block_words: dict[tuple[int, int], sparse.csr_array] = {}

    def take(self, tiles: np.ndarray) -> Axis:
        if tiles.tobytes() not in self._samples:
            self._samples[tiles.tobytes()] = Axis(self.order.reshape(-1, TILE)[tiles].ravel(), self.offset)
        return self._samples[tiles.tobytes()]

    def summary(self, function: Callable[[np.ndarray], np.ndarray]) -> Summary:
        if function not in self._summaries:
            if len(self._summaries) * self.positions.nbytes > _SUMMARY_BYTES:
                self._summaries.clear()
            values = function(self.positions)
            self._summaries[function] = Summary(
                values, self._pyramid(values, np.minimum), self._pyramid(values, np.maximum)
            )
        return self._summaries[function]

    def _pyramid(self, values: np.ndarray, extreme: np.ufunc) -> list[np.ndarray]:
        levels = []
        for _ in range(self.levels):
            spans = extreme.reduceat(values.ravel(), np.arange(0, values.size, values.shape[1]))
            levels.append(np.concatenate([spans, spans[-1:].repeat(-len(spans) % FAN_OUT)]))
            values = levels[-1].reshape(-1, FAN_OUT)
        return levels

    def block_words(self, block: int, blocks: int) -> sparse.csr_array:
        """uint64 [blocks, tiles]: the slots of each tile whose token lies in each block of positions."""
        if (block, blocks) not in self._block_words:
            tile, slot = np.nonzero(self.is_token)
            bits = np.uint64(1) << slot.astype(np.uint64)
            where = (self.positions[self.is_token] // block, tile)
            self._block_words[block, blocks] = sparse.csr_array((bits, where), shape=(blocks, self.tiles))
        return self._block_words[block, blocks]


_SUMMARY_BYTES = 256 << 20
