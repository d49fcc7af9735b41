"""What comes before and after the Hopper kernel that adds dQ up in float32. A program takes a tile of queries."""

import triton
import triton.language as tl

from layoutc.kernels.backward_q import less_d_lse
from layoutc.kernels.online_softmax import MINUS_INFINITY
from layoutc.kernels.records import Strided
from layoutc.kernels.tiles import Head, Tokens, head_of, load_tile, store_tile

_SIZES = ("heads", "queries", "tiles")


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
    rows = tl.program_id(0).to(tl.int64) * V.height + tl.arange(0, V.height)
    addresses = totals + rows[:, None] * V.slice_dim + tl.arange(0, V.slice_dim)[None, :]
    store_tile(head, tokens, 0, tl.load(addresses, tl.load(counters + tl.program_id(0)) > 0, other=0.0) * scale, V)
