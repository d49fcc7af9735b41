"""Kernels on the blocks that a call picks: what they leave of each tile, random draws, and indices out of range."""

import triton
import triton.language as tl

from layoutc.kernels.records import Strided
from layoutc.kernels.terms import ALL, NONE, SOME
from layoutc.kernels.tiles import Tokens, head_of, store_tile
from layoutc.kernels.work import head_index
from layoutc.language import draws

QUERIES_PER_PROGRAM = tl.constexpr(64)
_INDICES_AT_ONCE = tl.constexpr(16)
_INCREMENT, _LAST_SHIFT = tl.constexpr(draws.INCREMENT), tl.constexpr(draws.LAST_SHIFT)
_FIRST_SHIFT, _FIRST_MULTIPLIER, _SECOND_SHIFT, _SECOND_MULTIPLIER = map(tl.constexpr, sum(draws.ROUNDS, ()))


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


@triton.jit
def _mix(state: tl.tensor) -> tl.tensor:
    state += tl.full([], _INCREMENT, tl.uint64)
    state = (state ^ (state >> _FIRST_SHIFT)) * tl.full([], _FIRST_MULTIPLIER, tl.uint64)
    state = (state ^ (state >> _SECOND_SHIFT)) * tl.full([], _SECOND_MULTIPLIER, tl.uint64)
    return state ^ (state >> _LAST_SHIFT)


@triton.jit
def _append(listed: tl.tensor, count: tl.tensor, value: tl.tensor, is_added: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    is_next = is_added[:, None] & (tl.arange(0, listed.shape[1])[None, :] == count[:, None])
    return tl.where(is_next, value[:, None], listed), count + is_added.to(tl.int32)


@triton.jit
def _lacks(listed: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.max((listed == value[:, None]).to(tl.int32), 1) == 0


@triton.jit(do_not_specialize=["batches", "heads", "blocks", "block", "k", "seed_low", "seed_high"])
def draw_blocks(
    listed: tl.tensor,
    aligned_blocks: tl.tensor,
    batches: tl.tensor,
    heads: tl.tensor,
    blocks: tl.tensor,
    block: tl.tensor,
    k: tl.tensor,
    seed_low: tl.tensor,
    seed_high: tl.tensor,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The draws of `language.draws`, into [batch, heads, blocks, k]. The seed comes as two signed halves."""
    chunks = tl.cdiv(blocks, ROWS)
    program, row = tl.program_id(0) // chunks, tl.program_id(0) % chunks * ROWS + tl.arange(0, ROWS)
    at = aligned_blocks + (program // heads).to(tl.int64) * blocks + row
    number = tl.load(at, row < blocks, other=0)
    length = tl.load(at + 2 * batches.to(tl.int64) * blocks, row < blocks, other=0)
    candidates = tl.cdiv(tl.minimum(tl.maximum(length, 1), blocks.to(tl.int64) * block), block).to(tl.int32)
    wanted = tl.minimum(candidates, k)
    is_inverted = 2 * wanted > candidates
    needed = tl.where(is_inverted, candidates - wanted, wanted)
    seed = (seed_high.to(tl.uint32).to(tl.uint64) << 32) | seed_low.to(tl.uint32).to(tl.uint64)
    stream = _mix(
        _mix(_mix(tl.zeros([ROWS], tl.uint64) + seed) ^ (program % heads).to(tl.uint64)) ^ number.to(tl.uint64)
    )

    drawn, count, turn = tl.full([ROWS, LANES], -1, tl.int32), tl.zeros([ROWS], tl.int32), tl.full([], 0, tl.int32)
    while tl.max(needed - count) > 0:
        value = (_mix(stream ^ turn.to(tl.uint64)) % candidates.to(tl.uint64)).to(tl.int32)
        drawn, count = _append(drawn, count, value, (count < needed) & _lacks(drawn, value))
        turn += 1
    others, count = tl.full([ROWS, LANES], -1, tl.int32), tl.zeros([ROWS], tl.int32)
    for candidate in tl.range(tl.max(tl.where(is_inverted, candidates, 0))):
        value = tl.zeros([ROWS], tl.int32) + candidate
        others, count = _append(others, count, value, (value < candidates) & _lacks(drawn, value))
    drawn, lanes = tl.where(is_inverted[:, None], others, drawn), tl.arange(0, LANES)[None, :]
    drawn = tl.where(drawn < 0, -1, drawn + (row - number).to(tl.int32)[:, None])
    tl.store(
        listed + (program.to(tl.int64) * blocks + row[:, None]) * k + lanes,
        drawn,
        (row[:, None] < blocks) & (lanes < k),
    )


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
