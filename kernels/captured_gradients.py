"""Adds a [queries, keys] tile's share to the gradient of a tensor that a score function reads.

Atomics are slow, above all on one address, so pairs that read the same element are summed first: a row, a column, or
for a function of the distance, a diagonal. A generated `PLACE` gives the addresses for positions.
"""

import triton
import triton.language as tl

from layoutc.kernels.scores import Pairs, Side, positions_of

_WARP = tl.constexpr(32)
_ROWS_PER_WARP = tl.constexpr(16)
_FAR = tl.constexpr((1 << 31) - 1)


@triton.jit
def add_gradient(
    PLACE: tl.constexpr,
    entry: tl.tensor,
    gradient: tl.tensor,
    counts: tl.tensor,
    products: tl.tensor,
    pairs: Pairs,
    scoring: tl.tuple,
    V: tl.constexpr,
    BY_DISTANCE: tl.constexpr,
    IN_ORDER: tl.constexpr,
) -> None:
    """Adds `entry` elements past the place. `IN_ORDER` says that both sides' tokens are consecutive."""
    gradient = tl.where(counts, gradient, 0.0)
    if not BY_DISTANCE or V.bundle:
        _add_by_pairs(PLACE, entry, gradient, products, pairs, scoring, V)
    elif IN_ORDER:
        query, key = tl.min(pairs.queries.position), tl.min(pairs.keys.position)
        _add_by_diagonals(PLACE, entry, gradient, query, key, 1, pairs, scoring, V)
    else:
        # Most orders leave a tile's tokens evenly spaced, as a stride's classes are.
        down, across = tl.arange(0, V.height)[:, None], tl.arange(0, V.width)[None, :]
        first, last = _extremes(pairs.queries, pairs.queries.position)
        top, bottom = _extremes(pairs.queries, down)
        spacing = tl.maximum(last - first, 0) // tl.maximum(bottom - top, 1)
        query, other_query = _extremes(pairs.queries, pairs.queries.position - down * spacing)
        key, other_key = _extremes(pairs.keys, pairs.keys.position - across * spacing)
        if (query == other_query) & (key == other_key):
            _add_by_diagonals(PLACE, entry, gradient, query, key, spacing, pairs, scoring, V)
        else:
            _add_by_pairs(PLACE, entry, gradient, products, pairs, scoring, V)


@triton.jit
def _extremes(side: Side, values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.min(tl.where(side.is_real, values, _FAR)), tl.max(tl.where(side.is_real, values, -_FAR))


@triton.jit
def _add_by_pairs(
    PLACE: tl.constexpr,
    entry: tl.tensor,
    gradient: tl.tensor,
    products: tl.tensor,
    pairs: Pairs,
    scoring: tl.tuple,
    V: tl.constexpr,
) -> None:
    addresses, exists = PLACE(products, *positions_of(pairs), scoring, V)
    addresses += tl.zeros([1, 1], tl.int64)
    if addresses.shape[1] == 1:
        gradient = tl.sum(gradient, 1, keep_dims=True)
    if addresses.shape[0] == 1:
        gradient = tl.sum(gradient, 0, keep_dims=True)
    tl.atomic_add(addresses + entry, gradient, (gradient != 0) & exists, sem="relaxed")


@triton.jit
def _add_by_diagonals(
    PLACE: tl.constexpr,
    entry: tl.tensor,
    gradient: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    spacing: tl.tensor,
    pairs: Pairs,
    scoring: tl.tuple,
    V: tl.constexpr,
) -> None:
    """`query` and `key` are the corner's. Turning each row of a block by its number puts its diagonals into columns.

    Each block is a warp's, with a column for each thread, so the sums need no other warp.
    """
    width: tl.constexpr = min(V.width, _WARP)
    down: tl.constexpr = V.height // _ROWS_PER_WARP
    across: tl.constexpr = V.width // width
    rows = gradient.reshape(down, _ROWS_PER_WARP, across, width).permute(1, 0, 2, 3).reshape(V.height * across, width)
    lanes = tl.arange(0, width)[None, :]
    columns = tl.arange(0, V.height * across)[:, None] // (down * across) + lanes
    turned = tl.gather(rows, columns % width, 1)
    block = tl.arange(0, down * across)[:, None]
    for is_below in tl.static_range(2):
        half = tl.where((columns >= width) if is_below else (columns < width), turned, 0.0)
        sums = tl.sum(half.reshape(_ROWS_PER_WARP, down * across, width), 0)
        keys = key + (lanes + (block % across - is_below) * width - block // across * _ROWS_PER_WARP) * spacing
        addresses, exists = PLACE(None, pairs.batch, pairs.head, query, keys, scoring, V)
        tl.atomic_add(addresses + entry, sums, (sums != 0) & exists, sem="relaxed")
