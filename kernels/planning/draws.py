"""Draws `random` for sequences whose lengths only the device may know. Each begins a new block.

A document that begins at token t, after n others, has the blocks from t // block + n on.
"""

import triton
import triton.language as tl

from layoutc.kernels.records import Bounds
from layoutc.kernels.tiles import HOLE_INDEX
from layoutc.language import draws
from layoutc.schedule import routes

_SLOTS_AT_ONCE = tl.constexpr(routes.SLOTS_AT_ONCE)
_SIZES = (
    "heads",
    "blocks",
    "block",
    "k",
    "seed_low",
    "seed_high",
    "cut_count",
    "cut_halvings",
    "keys",
    "slots",
    "first",
    "count",
)
_INCREMENT, _LAST_SHIFT = tl.constexpr(draws.INCREMENT), tl.constexpr(draws.LAST_SHIFT)
_FIRST_SHIFT, _FIRST_MULTIPLIER, _SECOND_SHIFT, _SECOND_MULTIPLIER = map(tl.constexpr, sum(draws.ROUNDS, ()))


@triton.jit
def _sequence_of(
    nth_block: tl.tensor,
    batch: tl.tensor,
    bounds: Bounds,
    cut_count: tl.tensor,
    cut_halvings: tl.tensor,
    block: tl.tensor,
    keys: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """int64: each block's number in its sequence, and that sequence's first key and length."""
    begin, number = tl.zeros(nth_block.shape, tl.int64), nth_block.to(tl.int64)
    if bounds.cu_seqlens is None:
        if bounds.starts is not None:
            begin += tl.load(bounds.starts + batch)
        end = keys
    else:
        cu_seqlens, nth = bounds.cu_seqlens + batch.to(tl.int64) * cut_count, tl.zeros_like(nth_block)
        for halving in tl.range(cut_halvings):
            further = nth + (1 << (cut_halvings - 1 - halving))
            first_block = tl.load(cu_seqlens + further, further < cut_count, other=0) // block + further
            nth = tl.where((further < cut_count) & (first_block <= number), further, nth)
        begin, end = begin + tl.load(cu_seqlens + nth), tl.load(cu_seqlens + tl.minimum(nth + 1, cut_count - 1))
        number -= begin // block + nth
    return number, begin, end - begin


@triton.jit(do_not_specialize=_SIZES)
def align_blocks(
    order: tl.tensor,
    bounds: Bounds,
    cut_count: tl.tensor,
    cut_halvings: tl.tensor,
    block: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
) -> None:
    """The order in which a block fills `block` slots, for `count` tokens from key `first` or `bounds.q_offset` on."""
    chunks = slots // _SLOTS_AT_ONCE
    batch, slot = tl.program_id(0) // chunks, tl.program_id(0) % chunks * _SLOTS_AT_ONCE + tl.arange(0, _SLOTS_AT_ONCE)
    number, begin, length = _sequence_of(slot // block, batch, bounds, cut_count, cut_halvings, block, keys)
    position = number * block + slot % block
    token = begin + position - (first if bounds.q_offset is None else tl.load(bounds.q_offset))
    is_real = (position < length) & (token >= 0) & (token < count)
    tl.store(order + batch * slots + slot, tl.where(is_real, token, HOLE_INDEX).to(tl.int32))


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


@triton.jit(do_not_specialize=_SIZES)
def draw_blocks(
    listed: tl.tensor,
    bounds: Bounds,
    cut_count: tl.tensor,
    cut_halvings: tl.tensor,
    keys: tl.tensor,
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
    number, _, length = _sequence_of(row, program // heads, bounds, cut_count, cut_halvings, block, keys)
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
