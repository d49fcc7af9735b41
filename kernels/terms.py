"""What the generated predicates of terms read: a list's header, its tokens' features, and the call's blocks.

`Tables.features` begins with a header for each list of tiles. Each side of a list has its features, [feature, slot],
and then their *extremes* in each tile, [1 + feature, least or most, tile]. The first say whether the slots are real.
"""

import functools
from collections import namedtuple
from typing import Any

import triton
import triton.language as tl

from layoutc.compiler import table
from layoutc.kernels.records import Tables

Q_OFFSET = tl.constexpr(0)
VARIANT = tl.constexpr(1)
BATCH = tl.constexpr(2)
HEAD = tl.constexpr(3)
# Where each side's part of a header begins, and its fields.
QUERIES = tl.constexpr(4)
KEYS = tl.constexpr(12)
BEGIN = tl.constexpr(0)
END = tl.constexpr(1)
ORDER_START = tl.constexpr(2)
FEATURES_START = tl.constexpr(3)
EXTREMES_START = tl.constexpr(4)
SLOTS = tl.constexpr(5)
# What the launch that owns this side has used of its room.
STEPS_TAKEN = tl.constexpr(6)
MASKS_TAKEN = tl.constexpr(7)
HEADER_FIELDS = tl.constexpr(32)
SMALLEST_TILE = tl.constexpr(16)
# What is known of a tile's pairs. The first two are what a map holds for its blocks.
NONE, ALL, SOME = map(tl.constexpr, range(3))
# In a Hopper step, a partial tile for whose bitmask there was no room. Its consumer makes it, in a place of its own.
EVALUATED = tl.constexpr(1)
# Those places come first among the bitmasks.
FIRST_MASK = tl.constexpr(2)
_TILE = tl.constexpr(table.TILE)

# Each map or set of lists adds these to `Tables`. For lists, `column_stride` is their length.
_BLOCK_FIELDS = ("pointer", "batch_stride", "head_stride", "row_stride", "column_stride", "heads_each", "halvings")
FIRST_BLOCKS = tl.constexpr(len(Tables._fields))
FIELDS_PER_BLOCKS = tl.constexpr(len(_BLOCK_FIELDS))


@functools.cache
def tables_type(blocks: int) -> Any:
    """Flat, since Triton 3.6 loses the constants of nested records."""
    added = (f"blocks_{nth}_{field}" for nth in range(blocks) for field in _BLOCK_FIELDS)
    return namedtuple("Tables", [*Tables._fields, *added])


@triton.jit
def header_of(features: tl.tensor, nth_list: tl.tensor) -> tl.tensor:
    return features + nth_list * HEADER_FIELDS


@triton.jit
def side_of(header: tl.tensor, OF_KEYS: tl.constexpr) -> tl.tensor:
    return header + (KEYS if OF_KEYS else QUERIES)


@triton.jit
def write_bitmask(
    tables: Tables,
    header: tl.tensor,
    nth_mask: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    ALLOWED: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
) -> None:
    """Of a tile. `down` counts its owned slots, and `across` a word's bits. In Gluon they bring their layouts."""
    own, walked = (row * _TILE + down)[:, None], side_of(header, not OWNS_KEYS)
    for half in range(2):
        slots = column * _TILE + 32 * half + across[None, :]
        is_allowed = ALLOWED(tables, header, slots, own) if OWNS_KEYS else ALLOWED(tables, header, own, slots)
        if tables.walk_orders is not None:
            slots = tl.load(tables.walk_orders + tl.load(walked + ORDER_START) + slots)
        is_allowed &= (slots >= tl.load(walked + BEGIN)) & (slots < tl.load(walked + END))
        words = tl.sum(is_allowed.to(tl.int32) << across[None, :], 1)
        tl.store(tables.masks + (2 * nth_mask.to(tl.int64) + half) * _TILE + down, words)


@triton.jit
def feature_at(features: tl.tensor, side: tl.tensor, NTH: tl.constexpr, slots: tl.tensor) -> tl.tensor:
    first = tl.load(side + FEATURES_START) + NTH * tl.load(side + SLOTS)
    return tl.load(features + tl.multiple_of(first, 16) + slots)


@triton.jit
def extremes_at(features: tl.tensor, side: tl.tensor, NTH: tl.constexpr, tiles: tl.tensor) -> tl.tuple:
    stride = tl.load(side + SLOTS) // SMALLEST_TILE
    least = features + (tl.load(side + EXTREMES_START) + 2 * NTH * stride) + tiles
    return tl.load(least), tl.load(least + stride)


@triton.jit
def row_of_blocks(tables: Tables, AT: tl.constexpr, header: tl.tensor, row: tl.tensor) -> tl.tensor:
    batch, head = tl.load(header + BATCH).to(tl.int64), (tl.load(header + HEAD) // tables[AT + 5]).to(tl.int64)
    return tables[AT] + (batch * tables[AT + 1] + head * tables[AT + 2]) + row.to(tl.int64) * tables[AT + 3]


@triton.jit
def is_marked(tables: Tables, AT: tl.constexpr, header: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(row_of_blocks(tables, AT, header, row) + column.to(tl.int64) * tables[AT + 4]) != 0


@triton.jit
def is_listed(tables: Tables, AT: tl.constexpr, header: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return _holds(row_of_blocks(tables, AT, header, row), row * 0 + tables[AT + 4], column, tables[AT + 6])


@triton.jit
def is_entry(tables: Tables, AT: tl.constexpr, begin: tl.tensor, end: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Of a static matrix, whose row lies from `begin` to `end`."""
    return _holds(tables[AT] + begin, end - begin, column, tables[AT + 6])


@triton.jit
def _holds(entries: tl.tensor, count: tl.tensor, wanted: tl.tensor, halvings: tl.tensor) -> tl.tensor:
    """A binary search for each pair. `count` is below 2 ** `halvings`."""
    at_most = count * 0 + wanted * 0
    for nth in range(halvings):
        further = at_most + (1 << (halvings - 1 - nth))
        is_inside = further <= count
        at_most = tl.where(is_inside & (tl.load(entries + further - 1, is_inside, other=0) <= wanted), further, at_most)
    return (at_most > 0) & (tl.load(entries + at_most - 1, at_most > 0, other=0) == wanted)
