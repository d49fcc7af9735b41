"""What comes before and after the Hopper kernel that adds dQ up in float32. A program takes a tile of queries.

The totals are [batch * heads * tiles, slice_dim / TILE] squares of TILE x TILE, each in the order of `by_register`.
"""

import triton
import triton.language as tl

from layoutc.compiler import table
from layoutc.kernels.backward_q import less_d_lse
from layoutc.kernels.online_softmax import MINUS_INFINITY
from layoutc.kernels.records import Strided
from layoutc.kernels.tiles import Head, Tokens, head_of, load_tile, store_tile

_SIZES = ("heads", "queries", "tiles")
_TILE = tl.constexpr(table.TILE)


@triton.jit
def by_register(square: tl.tensor) -> tl.tensor:
    """Of a product's result. Threads then store four registers each, side by side, and no two meet in a bank."""
    # Warp, half of its rows and row; group of columns, thread of the row and column.
    return square.reshape([4, 2, 8, 8, 4, 2]).permute((3, 0, 2, 4, 1, 5)).reshape([_TILE, _TILE])


@triton.jit
def _side_by_side(stored: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """[TILE, slice_dim], from the squares of one tile."""
    squares = stored.reshape([V.slice_dim // _TILE, 8, 4, 8, 4, 2, 2])
    return squares.permute((2, 5, 3, 0, 1, 4, 6)).reshape([_TILE, V.slice_dim])


@triton.jit
def _tile_of(
    tensor: Strided, heads: tl.tensor, queries: tl.tensor, tiles: tl.tensor, V: tl.constexpr
) -> tuple[Head, Tokens]:
    row, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * V.height
    index = first + tl.arange(0, V.height)
    return head_of(tensor, row // heads, row % heads, V), Tokens(first, index, index < queries, index)


@triton.jit(do_not_specialize=_SIZES)
def begin_dq_totals(
    out: Strided,
    d_out: Strided,
    lse: tl.tensor,
    d_lse: tl.tensor,
    statistics: tl.tensor,
    counters: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    tiles: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Leaves the statistics as `kernels.backward_q` would, and clears the tile's counter."""
    out_head, tokens = _tile_of(out, heads, queries, tiles, V)
    d_out_tile = load_tile(head_of(d_out, out_head.batch, out_head.head, V), tokens, 0, V.for_values)
    delta = tl.sum(load_tile(out_head, tokens, 0, V.for_values).to(tl.float32) * d_out_tile.to(tl.float32), 1)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    own_lse = tl.load(lse + row * queries + tokens.index, tokens.is_real, other=MINUS_INFINITY)
    slots = statistics + 2 * row * tiles * V.height + tokens.index
    tl.store(slots, tl.where(own_lse == MINUS_INFINITY, -MINUS_INFINITY, own_lse))
    tl.store(slots + tiles * V.height, less_d_lse(delta, d_lse, row * queries + tokens.index, tokens.is_real))
    tl.store(counters + tl.program_id(0), 0)


@triton.jit(do_not_specialize=_SIZES)
def finish_dq_totals(
    dq: Strided,
    totals: tl.tensor,
    counters: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> None:
    """A tile that has had no result holds whatever was in its memory."""
    head, tokens = _tile_of(dq, heads, queries, tiles, V)
    addresses = totals + tl.program_id(0).to(tl.int64) * (_TILE * V.slice_dim) + tl.arange(0, _TILE * V.slice_dim)
    stored = tl.load(addresses, tl.load(counters + tl.program_id(0)) > 0, other=0.0)
    store_tile(head, tokens, 0, _side_by_side(stored * scale, V), V)
