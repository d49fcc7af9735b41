"""What an atom needs to know of one side: bounds on every span of tiles, and which spans look alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import xxhash

from layoutc.compiler.arrays import Labels, distinct_rows, pack_words
from layoutc.compiler.predicate import Chosen, Feature
from layoutc.compiler.table import HOLE, TILE, full_word

# A span at level n is FAN_OUT ** n tiles. Refining a span looks at its FAN_OUT children.
FAN_OUT = 8
_TILES_PER_BATCH = 1 << 11
# Up to this many tiles, evaluating them all is quicker than finding those that are alike.
_FEW_TILES = 1 << 8
_NONE_AND_ALL = np.array([[False], [True]]).repeat(TILE, axis=1)


class Summary:
    """One function of position over an axis. On tile t it is `shapes[shape_of[t]] + bases[t]`.

    `lows[n]` and `highs[n]` bound it on each span of level n. They are padded to whole sets of children.
    """

    def __init__(self, shapes: np.ndarray, shape_of: np.ndarray, bases: np.ndarray | None, levels: int) -> None:
        """Without `bases` the shapes are flags."""
        self._shapes, self._shape_of, self._bases = shapes, shape_of.astype(np.int32), bases
        if bases is None:
            words = pack_words(shapes)
            lows, highs = (words == full_word(TILE))[shape_of], (words != 0)[shape_of]
        else:
            starts = np.arange(0, shapes.size, TILE)
            lows, highs = (end.reduceat(shapes.ravel(), starts)[shape_of] + bases for end in (np.minimum, np.maximum))
        self.lows, self.highs = _pyramid(lows, np.minimum, levels), _pyramid(highs, np.maximum, levels)
        self._span_shapes: list[Labels] = []

    def values(self, tiles: np.ndarray) -> np.ndarray:
        shapes = self._shapes.take(self._shape_of[tiles], axis=0)
        return shapes if self._bases is None else shapes + self._bases[tiles, None]

    def looks(self, spans: np.ndarray, level: int = 0) -> Labels:
        """Spans with one label have equal values, once each one's lowest is taken off."""
        if not self._span_shapes:
            distinct, index = distinct_rows(self._shapes)
            self._span_shapes.append(Labels(index[self._shape_of], len(distinct)))
        while len(self._span_shapes) <= level:
            below = self._span_shapes[-1].values
            lows = self.lows[len(self._span_shapes) - 1].reshape(-1, FAN_OUT).astype(np.int64)
            children = (lows - lows[:, :1]) << 32
            children.ravel()[: len(below)] += below + 1
            distinct, index = distinct_rows(children)
            self._span_shapes.append(Labels(index, len(distinct)))
        return self._span_shapes[level][spans]


def _pyramid(spans: np.ndarray, extreme: np.ufunc, levels: int) -> list[np.ndarray]:
    pyramid: list[np.ndarray] = []
    for level in range(levels):
        if level:
            spans = extreme.reduce(pyramid[-1].reshape(-1, FAN_OUT).T.copy())
        lacking = -len(spans) % FAN_OUT
        pyramid.append(np.concatenate([spans, spans[-1:].repeat(lacking)]) if lacking else spans)
    return pyramid


class TileShapes:
    """An order as each tile's first position and its *shape*: its tokens, less the first. A regular order has few.

    Summaries evaluate one tile of each kind, so they cost a few steps for each tile, not for each token.
    """

    def __init__(self, first_tokens: np.ndarray, examples: np.ndarray, example_of: np.ndarray, offset: int) -> None:
        """Tile t has the shape of the tokens `examples[example_of[t]]`."""
        self.offset = offset
        self.firsts = first_tokens + np.int32(offset)
        self.levels = 1
        while FAN_OUT**self.levels < len(first_tokens):
            self.levels += 1
        shapes = np.where(examples == HOLE, examples, examples - examples[:, :1])
        self._has_few_tiles = len(first_tokens) <= _FEW_TILES
        if self._has_few_tiles:
            shapes, self._shape_of = shapes.take(example_of, axis=0), np.arange(len(example_of))
        else:
            shapes, shape_of = distinct_rows(shapes)
            self._shape_of = shape_of[example_of]
        self._is_token = shapes != HOLE
        # A hole stands in for a token of its own tile, so that it widens no bound.
        self.shapes = shapes * self._is_token
        self.token_words = pack_words(self._is_token)[self._shape_of]

    @classmethod
    def of_order(cls, order: np.ndarray, offset: int) -> TileShapes:
        tokens = order.reshape(-1, TILE)
        if len(tokens) <= _FEW_TILES:
            return cls(tokens[:, 0], tokens, np.arange(len(tokens)), offset)
        # Most tiles are like the one before, which is far quicker to see than to hash them.
        is_new = np.ones(len(tokens), bool)
        for start in range(1, len(tokens), _TILES_PER_BATCH):
            batch = tokens[start - 1 : start + _TILES_PER_BATCH]
            steps = batch - batch[:, :1]
            is_new[start : start + _TILES_PER_BATCH] = pack_words(steps[1:] != steps[:-1]) != 0
        return cls(tokens[:, 0], tokens[is_new], is_new.cumsum() - 1, offset)

    def digest(self) -> tuple[int, ...]:
        """Equal for equal orders, however they were made."""
        return self.offset, *(
            xxhash.xxh3_128_intdigest(part.data) for part in (self.firsts, self._shape_of, self.shapes)
        )

    def order(self, tiles: np.ndarray | slice = slice(None)) -> np.ndarray:
        order = self.positions(tiles)
        order -= self.offset
        ragged = np.flatnonzero(self.token_words[tiles] != full_word(TILE))
        order[ragged] = np.where(self._is_token[self._shape_of[tiles][ragged]], order[ragged], HOLE)
        return order.ravel()

    def positions(self, tiles: np.ndarray | slice = slice(None)) -> np.ndarray:
        positions = self.shapes.take(self._shape_of[tiles], axis=0)
        positions += self.firsts[tiles, None]
        return np.asarray(positions)

    def summarise_tokens(self) -> Summary:
        return Summary(self._is_token, self._shape_of, None, self.levels)

    def summarise_feature(self, feature: Feature) -> Summary:
        if self._has_few_tiles:
            values = feature(self.positions())
            return Summary(values - values[:, :1], self._shape_of, values[:, 0].copy(), self.levels)
        # Tiles of one shape that begin equally far into a period have the same values, but for a constant.
        period = feature.period or (feature.divisor if feature.lookup is None else HOLE)
        phases = Labels(self.firsts - self.firsts // period * period, period)
        examples, kind = (Labels(self._shape_of, len(self.shapes)) * phases).numbered()
        values = feature(self.positions(examples))
        shapes, shape_of = distinct_rows(values - values[:, :1])
        return Summary(shapes, shape_of[kind], feature(self.firsts), self.levels)

    def summarise_choice(self, summary_of: Callable[[Feature], Summary], chosen: Chosen) -> Summary:
        if self._has_few_tiles:
            return Summary(chosen(self.positions()), self._shape_of, None, self.levels)
        # Only the tiles whose values reach over an end of the range need a closer look.
        feature = summary_of(chosen.feature)
        lows, highs = feature.lows[0][: len(self.firsts)], feature.highs[0][: len(self.firsts)]
        is_inside = (lows >= chosen.low) & (highs <= chosen.high)
        cut = np.flatnonzero((highs >= chosen.low) & (lows <= chosen.high) & ~is_inside)
        examples, kind = (feature.looks(cut) * Labels(lows[cut], int(lows.max()) + 1)).numbered()
        shape_of = is_inside.astype(np.int64)
        shape_of[cut] = kind + len(_NONE_AND_ALL)
        shapes = np.concatenate([_NONE_AND_ALL, chosen(self.positions(cut[examples]))])
        return Summary(shapes, shape_of, None, self.levels)
