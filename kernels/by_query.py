"""How a program finds its work when the rows of its tile are a *bundle* of heads of one query.

The launcher swaps the axes of heads and tokens in the owned tensors. So an item's `head` is its query, and its tokens
are the heads. The first set of lists in `Tables` holds the blocks of keys, in ascending order.
"""

import triton
import triton.language as tl

from layoutc.kernels.records import Tables
from layoutc.kernels.terms import BEGIN, END, FIRST_BLOCKS, KEYS, ORDER_START, QUERIES, SLOTS, header_of, row_of_blocks
from layoutc.kernels.tiles import Place, Span, Tokens, tokens_at

_K = tl.constexpr(FIRST_BLOCKS + 4)


@triton.jit
def list_of(batch: tl.tensor, bundle: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return batch * (V.bundles // V.bundles_per_list) + bundle // V.bundles_per_list


@triton.jit
def place_of(side: tl.tensor, padding_start: tl.tensor) -> Place:
    span = Span(0, tl.load(side + BEGIN), tl.load(side + END))
    return Place(tl.load(side + ORDER_START), padding_start, span)


@triton.jit
def find_query(tables: Tables, program: tl.tensor, items: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Its list's header, its batch row, the query and the heads. Neighbouring programs share their keys."""
    batch, slots = program // items, items // V.bundles
    bundle, slot = program % items // slots, program % slots
    header = header_of(tables.features, list_of(batch, bundle, V))
    query, lanes = tokens_at(tables, place_of(header + QUERIES, 0), slot, 0, V, True), tl.arange(0, V.height)
    heads = Tokens(slot, bundle * V.bundle + tl.minimum(lanes, V.bundle - 1), (lanes < V.bundle) & query.is_real, lanes)
    return header, batch, tl.where(query.is_real, query.index, 0), heads


@triton.jit
def count_listed_steps(tables: Tables, heads: Tokens, V: tl.constexpr) -> tl.tensor:
    """None for a slot without a query."""
    steps = tl.cdiv(tl.cast(tables[_K], tl.int64) * V.key_block, V.width).to(tl.int32)
    return steps * tl.max(heads.is_real.to(tl.int32))


@triton.jit
def listed_keys(
    tables: Tables, header: tl.tensor, query_slot: tl.tensor, place: Place, step: tl.tensor, V: tl.constexpr
) -> Tokens:
    """Their `first_slot` holds each one's own slot. A repeated block counts only where it first stands."""
    listed = row_of_blocks(tables, FIRST_BLOCKS, header, query_slot // V.query_block)
    first, lanes = tl.cast(step, tl.int64) * V.width, tl.arange(0, V.width)
    if V.key_block % V.width == 0:
        # The whole step lies in one block, which a single load names.
        entry, within = (first // V.key_block).to(tl.int32), (first % V.key_block).to(tl.int32) + lanes
    else:
        entry, within = ((first + lanes) // V.key_block).to(tl.int32), ((first + lanes) % V.key_block).to(tl.int32)
    exists = entry < tables[_K]
    block = tl.load(listed + entry, exists, other=-1)
    slot = block * V.key_block + within
    is_new = block > tl.load(listed + entry - 1, exists & (entry > 0), other=-1)
    is_new &= slot < tl.load(header + KEYS + SLOTS)
    slot = tl.where(is_new, slot, 0)
    keys = tokens_at(tables, place, 0, slot, V, False)
    return Tokens(slot, keys.index, keys.is_real & is_new, keys.position)
