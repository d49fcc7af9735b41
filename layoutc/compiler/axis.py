"""The queries or the keys of a pass, cut into tiles, with the summaries of them that atoms ask for."""

from __future__ import annotations

from functools import cached_property, lru_cache, partial

import numpy as np
from scipy import sparse

from layoutc.compiler.predicate import Chosen, Feature
from layoutc.compiler.summary import Summary, TileShapes
from layoutc.compiler.table import HOLE, TILE, full_word

# A summary takes 7 to 25 bytes for each tile, and up to 128 KiB besides.
_SUMMARISED_TILES = 1 << 25
_MOST_SUMMARIES = 1 << 11


def natural_order(length: int) -> np.ndarray:
    order = np.arange(-(-length // TILE) * TILE, dtype=np.int32)
    order[length:] = HOLE
    return order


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

    def __init__(self, order: np.ndarray | TileShapes, offset: int = 0) -> None:
        """Shapes carry their own offset."""
        self._shapes = order if isinstance(order, TileShapes) else TileShapes.of_order(order, offset)
        self.tiles = len(self._shapes.firsts)
        self.levels = self._shapes.levels
        self.token_words = self._shapes.token_words
        self.is_whole = self.token_words == full_word(TILE)
        remembered = lru_cache(min(_SUMMARISED_TILES // max(self.tiles, 1), _MOST_SUMMARIES))
        self._of_feature = remembered(self._shapes.summarise_feature)
        self._of_choice = remembered(partial(self._shapes.summarise_choice, self._of_feature))
        self._samples: dict[bytes, Axis] = {}
        self._blocks: dict[int, Blocks | None] = {}
        self._block_words: dict[tuple[int, int], sparse.csr_array] = {}

    @cached_property
    def order(self) -> np.ndarray:
        """Written out only on demand: the planner weighs many orders, and keeps few."""
        return self._shapes.order()

    @cached_property
    def positions(self) -> np.ndarray:
        """int32 [tiles, TILE]. A hole has its tile's first position."""
        return self._shapes.positions()

    @cached_property
    def is_token(self) -> np.ndarray:
        return np.asarray(self.order.reshape(-1, TILE) != HOLE)

    @cached_property
    def tokens(self) -> Summary:
        """Of which slots hold a token."""
        return self._shapes.summarise_tokens()

    @cached_property
    def has_compact_tiles(self) -> bool:
        """Whether each tile holds neighbouring positions, as in natural order."""
        return bool((np.abs(self._shapes.shapes) < TILE).all())

    def take(self, tiles: np.ndarray) -> Axis:
        if len(tiles) == self.tiles and (tiles == np.arange(self.tiles)).all():
            return self
        if tiles.tobytes() not in self._samples:
            self._samples[tiles.tobytes()] = Axis(self._shapes.order(tiles), self._shapes.offset)
        return self._samples[tiles.tobytes()]

    def summary(self, function: Feature | Chosen) -> Summary:
        return self._of_choice(function) if isinstance(function, Chosen) else self._of_feature(function)

    def blocks(self, block: int) -> Blocks | None:
        """None if some tile reaches into two blocks of positions."""
        if block not in self._blocks:
            summary = self.summary(Feature(block))
            lows, highs = summary.lows[0][: self.tiles], summary.highs[0][: self.tiles]
            self._blocks[block] = Blocks(lows * block, self.is_whole) if (lows == highs).all() else None
        return self._blocks[block]

    def block_words(self, block: int, blocks: int) -> sparse.csr_array:
        """uint64 [blocks, tiles]: the slots of each tile whose token lies in each block of positions."""
        if (block, blocks) not in self._block_words:
            tile, slot = np.nonzero(self.is_token)
            bits = np.uint64(1) << slot.astype(np.uint64)
            where = (self.positions[self.is_token] // block, tile)
            self._block_words[block, blocks] = sparse.csr_array((bits, where), shape=(blocks, self.tiles))
        return self._block_words[block, blocks]
