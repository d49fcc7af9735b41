"""Where a band looks alike, and its masks."""

from __future__ import annotations

import numpy as np

from layoutc.compiler.arrays import Labels, pack_words, stable_order
from layoutc.compiler.axis import Axis
from layoutc.compiler.predicate import Band, Feature

# Ranking the distances between two shapes costs about as much as this many masks.
_MASKS_PER_RANKING = 16
_FEWEST_GAPS_RANKED = 128


def band_looks(band: Band, queries: Axis, keys: Axis, row: np.ndarray, span: np.ndarray, level: int) -> Labels:
    """A band looks the same wherever its two shapes lie equally far apart."""
    # Equal residues are a matter of the distance too, so they repeat along the diagonal whatever the modulus.
    modulus = band.key.modulus if band.is_congruence else None
    features = (Feature(band.key.divisor),) * 2 if modulus else (band.query, band.key)
    query, key = queries.summary(features[0]), keys.summary(features[1])
    shapes = query.looks(row) * key.looks(span, level)
    gap = query.lows[0][row] - key.lows[level][span]
    if modulus:
        return shapes * Labels(gap - gap // modulus * modulus, modulus)
    if level == 0 and len(gap) > _FEWEST_GAPS_RANKED and np.ptp(gap) > _FEWEST_GAPS_RANKED:
        # Between shapes with wide steps, a gap can grow a long way before any pair enters the band or leaves it.
        # So it is replaced by a count of the pairs that the band's two ends have passed.
        for tiles in _large_groups(shapes):
            one, other = query.values(row[tiles[:1]]), key.values(span[tiles[:1]])
            distances = np.sort((one - one.min()).T - (other - other.min()), axis=None)
            gaps = gap[tiles]
            gap[tiles] = distances.searchsorted(band.low - gaps) + distances.searchsorted(band.high - gaps, "right")
    gap -= gap.min()
    return shapes * Labels(gap, int(gap.max()) + 1)


def _large_groups(labels: Labels) -> list[np.ndarray]:
    _, group = labels.numbered()
    sizes = np.bincount(group)
    order = stable_order(group, len(sizes))
    large = sizes >= _MASKS_PER_RANKING
    return [order[end - size : end] for end, size in zip(sizes.cumsum()[large], sizes[large], strict=True)]


def band_words(band: Band, queries: Axis, keys: Axis, row: np.ndarray, column: np.ndarray) -> np.ndarray:
    """uint64 [tiles, TILE]. One mask is worked out for each look."""
    examples, look = band_looks(band, queries, keys, row, column, 0).numbered()
    query = queries.summary(band.query).values(row[examples])[:, :, None] - band.low
    key = keys.summary(band.key).values(column[examples])[:, None, :]
    # Read as unsigned, a difference below the band is far above it.
    allowed = query == key if band.low == band.high else (query - key).view(np.uint32) <= band.high - band.low
    return np.asarray(pack_words(allowed)[look])
