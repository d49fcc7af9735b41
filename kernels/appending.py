"""Writes a few new tokens into the slots of a `KVCache`, and counts them."""

import triton
import triton.language as tl

from layoutc.kernels.paging import slots_of
from layoutc.kernels.records import Strided
from layoutc.kernels.tiles import Tokens


@triton.jit
def _copy(new: Strided, pool: Strided, heads: tl.tensor, nth: tl.tensor, slots: Tokens, DIM: tl.constexpr) -> None:
    batch, dims = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    exists = slots.is_real[:, None] & (dims < DIM)
    source = new.pointer + batch * new.batch_stride + heads.to(tl.int64) * new.head_stride + nth * new.token_stride
    target = pool.pointer + batch * pool.batch_stride + slots.index.to(tl.int64) * pool.token_stride
    tl.store(target[:, None] + dims, tl.load(source[:, None] + dims.to(tl.int64) * new.dim_stride, exists), exists)


@triton.jit(do_not_specialize=["kv_heads", "tokens", "max_tokens"])
def append_to_slots(
    k: Strided,
    v: Strided,
    k_pool: Strided,
    v_pool: Strided,
    table: tl.tensor,
    slot_heads: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    kv_heads: tl.tensor,
    tokens: tl.tensor,
    max_tokens: tl.tensor,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes a batch row. `offsets` gets its count from before, which stays if the tokens do not fit."""
    count, start = tl.load(counts + tl.program_id(0)), tl.load(starts + tl.program_id(0))
    fits = count + tokens <= max_tokens
    for first in tl.range(0, kv_heads * tokens, ROWS):
        row = first + tl.arange(0, ROWS)
        heads, nth = tl.minimum(row // tokens, kv_heads - 1), row % tokens
        is_real = (row < kv_heads * tokens) & fits & (start >= 0) & (count + nth >= start)
        slots = slots_of(table, max_tokens, slot_heads, heads, Tokens(0, count + nth, is_real, count + nth - start))
        _copy(k, k_pool, heads, nth.to(tl.int64), Tokens(0, slots, is_real, slots), HEAD_DIM)
        _copy(v, v_pool, heads, nth.to(tl.int64), Tokens(0, slots, is_real, slots), VALUE_DIM)
    tl.debug_barrier()  # Every warp must have read the count.
    tl.store(offsets + tl.program_id(0), count)
    tl.store(counts + tl.program_id(0), count + tokens, fits)
