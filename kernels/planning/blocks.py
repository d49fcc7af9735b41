"""Kernels on the blocks that a call picks: what they leave of each tile, and indices out of range."""

import triton
import triton.language as tl

from layoutc.kernels.records import Strided
from layoutc.kernels.terms import ALL, NONE, SOME
from layoutc.kernels.tiles import Tokens, head_of, store_tile
from layoutc.kernels.work import head_index

QUERIES_PER_PROGRAM = tl.constexpr(64)
_INDICES_AT_ONCE = tl.constexpr(16)


@triton.jit
def _blocks_in(
    tiles: tl.tensor, lanes: tl.tensor, block: tl.tensor, blocks: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Lanes past a tile's last block repeat it."""
    return tl.minimum(tl.minimum(tiles * TILE // block + lanes, (tiles * TILE + TILE - 1) // block), blocks - 1)


@triton.jit(do_not_specialize=["heads", "rows", "columns", "query_tiles", "key_tiles", "query_stride", "key_stride"])
def pool_blocks(
    marks: Strided,
    pooled: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    query_tiles: tl.tensor,
    key_tiles: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """A program takes `TILES` of a row. Each touches at most `DOWN` x `ACROSS` blocks of `marks`."""
    chunks = tl.cdiv(key_tiles, TILES)
    program, key_tile = tl.program_id(0) // chunks, tl.program_id(0) % chunks * TILES + tl.arange(0, TILES)
    nth_map, query_tile = (program // query_tiles).to(tl.int64), program % query_tiles
    row = _blocks_in(query_tile, tl.arange(0, DOWN), QUERY_BLOCK, rows, QUERY_TILE)
    first = marks.pointer + nth_map // heads * marks.batch_stride + nth_map % heads * marks.head_stride
    first += row.to(tl.int64)[:, None, None] * marks.token_stride
    if KEY_BLOCK * ACROSS == KEY_TILE:
        # These are plainly consecutive, and so load as vectors.
        column = (key_tile[:, None] * ACROSS + tl.arange(0, ACROSS)[None, :])[None]
    else:
        column = _blocks_in(key_tile[:, None], tl.arange(0, ACROSS)[None, :], KEY_BLOCK, columns, KEY_TILE)[None]
    is_marked = (tl.load(first + column.to(tl.int64) * marks.dim_stride, column < columns, other=0) != 0).to(tl.int32)
    marked = tl.sum(tl.sum(is_marked, 2), 0)
    state = tl.where(marked == 0, NONE, tl.where(marked == DOWN * ACROSS, ALL, SOME))
    at = nth_map * query_tiles * key_tiles + query_tile.to(tl.int64) * query_stride + key_tile.to(tl.int64) * key_stride
    tl.store(pooled + at, state.to(tl.uint8), key_tile < key_tiles)


@triton.jit(do_not_specialize=["heads", "lists", "all_lists", "queries", "keys", "block", "key_block", "k"])
def spoil_bad_rows(
    listed: Strided,
    out: Strided,
    lse: tl.tensor,
    heads: tl.tensor,
    lists: tl.tensor,
    all_lists: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    block: tl.tensor,
    key_block: tl.tensor,
    k: tl.tensor,
    V: tl.constexpr,
) -> None:
    """A kernel cannot raise. So a query that lists what is no block gets NaN."""
    chunks, blocks = tl.num_programs(0) // all_lists, tl.cdiv(keys, key_block)
    program, first = tl.program_id(0) // chunks, tl.program_id(0) % chunks * QUERIES_PER_PROGRAM
    batch, nth_list, query = program // lists, program % lists, first + tl.arange(0, QUERIES_PER_PROGRAM)
    rows = listed.pointer + batch.to(tl.int64) * listed.batch_stride + nth_list.to(tl.int64) * listed.head_stride
    rows += (query // block).to(tl.int64)[:, None] * listed.token_stride
    faults = tl.zeros([QUERIES_PER_PROGRAM, _INDICES_AT_ONCE], tl.int32)
    for first_entry in tl.range(0, k, _INDICES_AT_ONCE):
        entry = first_entry + tl.arange(0, _INDICES_AT_ONCE)[None, :]
        index = tl.load(
            rows + entry.to(tl.int64) * listed.dim_stride, (query < queries)[:, None] & (entry < k), other=-1
        )
        faults |= ((index < -1) | (index >= blocks)).to(tl.int32)
    is_bad = tl.max(faults, 1) > 0
    for nth in tl.range(tl.max(faults) * (heads // lists)):
        head = nth_list * (heads // lists) + nth
        tile = tl.full([QUERIES_PER_PROGRAM, V.slice_dim], float("nan"), tl.float32)
        store_tile(head_of(out, batch, head, V), Tokens(first, query, is_bad, query), 0, tile, V)
        tl.store(lse + head_index(batch, head, heads) * queries + query, float("nan"), is_bad)
