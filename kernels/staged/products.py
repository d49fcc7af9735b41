"""Products with a block-sparse result or operand. `schedule.block_tiles` documents cells, bands and the tables.

A packed tensor is a `Strided` whose head axis counts slots, and whose last two axes lie within a block.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.records import Strided
from layoutc.kernels.tiles import matmul, narrow

_BAND_HEADER_FIELDS = tl.constexpr(3)


class TileTables(NamedTuple):
    bands: tl.tensor
    band_of: tl.tensor
    columns: tl.tensor
    slots: tl.tensor


class ProductVariant(NamedTuple):
    block: tl.constexpr
    cell: tl.constexpr
    height: tl.constexpr
    width: tl.constexpr
    # The dense operands' last axis is taken this much at a time.
    slice_dim: tl.constexpr
    is_one_slice: tl.constexpr
    precision: tl.constexpr
    total_dtype: tl.constexpr
    stages: tl.constexpr


@triton.jit
def addresses(tensor: Strided, batch: tl.tensor, head: tl.tensor, token: tl.tensor, dim: tl.tensor) -> tl.tensor:
    start = tensor.pointer + batch.to(tl.int64) * tensor.batch_stride + head.to(tl.int64) * tensor.head_stride
    return start + token.to(tl.int64) * tensor.token_stride + dim.to(tl.int64) * tensor.dim_stride


@triton.jit
def _per_token(entries: tl.tensor, SIZE: tl.constexpr, V: tl.constexpr, IN_LOOP: tl.constexpr) -> tl.tensor:
    """For SIZE tokens, the entry of each one's cell. A scalar if they are one cell.

    A pipelined loop does best with one vector load. Elsewhere that would pass through shared memory and its barriers.
    """
    cell = tl.arange(0, SIZE) // V.cell
    if IN_LOOP and V.cell < SIZE:
        values = tl.load(entries + cell)
    else:
        values = tl.load(entries)
        for nth in tl.static_range(1, SIZE // V.cell):
            values = tl.where(cell == nth, tl.load(entries + nth), values)
    return values


@triton.jit
def _tokens(cells: tl.tensor, SIZE: tl.constexpr, V: tl.constexpr, IN_LOOP: tl.constexpr = False) -> tl.tensor:
    """The SIZE tokens of the cells listed at `cells`."""
    return _per_token(cells, SIZE, V, IN_LOOP) * V.cell + tl.arange(0, SIZE) % V.cell


@triton.jit
def _in_block(tokens: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """tokens % block. Triton sees that a remainder has consecutive values only if it is of one unbroken range."""
    return (tl.arange(0, tokens.shape[0]) if V.cell == V.block else tokens) % V.block


@triton.jit
def _band_record(tables: TileTables, band: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tables.bands + band.to(tl.int64) * (_BAND_HEADER_FIELDS + V.height // V.cell)


@triton.jit
def _columns(tables: TileTables, tile: tl.tensor, V: tl.constexpr, IN_LOOP: tl.constexpr) -> tl.tensor:
    return _tokens(tables.columns + tl.cast(tile, tl.int64) * (V.width // V.cell), V.width, V, IN_LOOP)


@triton.jit
def _slots(tables: TileTables, tile: tl.tensor, V: tl.constexpr, IN_LOOP: tl.constexpr) -> tl.tensor:
    """The block that each element of a tile lies in, or -1. It broadcasts to [height, width]."""
    group: tl.constexpr = V.height // V.cell
    span: tl.constexpr = V.width // V.cell
    record = tables.slots + tl.cast(tile, tl.int64) * (group * span)
    if group * span == 1:
        slots = tl.load(record)
    elif group == 1:
        slots = _per_token(record, V.width, V, IN_LOOP)[None, :]
    else:
        # A lookup for each element would take more shared memory in the pipeline than the values do.
        column = tl.arange(0, V.width) // V.cell
        slots = tl.zeros([V.height, V.width], tl.int32)
        for nth in tl.static_range(span):
            of_column = _per_token(record + nth * group, V.height, V, IN_LOOP)
            slots = tl.where(column[None, :] == nth, of_column[:, None], slots)
    return slots


@triton.jit
def _load_dense(
    tensor: Strided,
    batch: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    dims: tl.tensor,
    dim_size: tl.tensor,
) -> tl.tensor:
    is_inside = (tokens < length)[:, None] & (dims < dim_size)[None, :]
    return tl.load(addresses(tensor, batch, head, tokens[:, None], dims[None, :]), is_inside, other=0.0)


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """An exact float32 product is one chain of roundings. A float64 total ends the chain with each tile."""
    if V.total_dtype == tl.float64:
        total += matmul(left, right, None, V).to(tl.float64)
    else:
        total = matmul(left, right, total, V)
    return total


@triton.jit(do_not_specialize=["tiles"])
def sampled_product(
    left: Strided,
    right: Strided,
    out: Strided,
    tables: TileTables,
    tiles: tl.tensor,
    heads_per_right: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    dim_size: tl.tensor,
    V: tl.constexpr,
) -> None:
    """The stored blocks of left @ right.T. A program makes one tile, so rows of any length balance."""
    batch, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    band = _band_record(tables, tl.load(tables.band_of + tile), V)
    head, rows = tl.load(band), _tokens(band + _BAND_HEADER_FIELDS, V.height, V)
    columns, slots = _columns(tables, tile, V, False), _slots(tables, tile, V, False)
    total = tl.zeros([V.height, V.width], V.total_dtype)
    for first_dim in tl.range(0, V.slice_dim if V.is_one_slice else dim_size, V.slice_dim, num_stages=V.stages):
        dims = first_dim + tl.arange(0, V.slice_dim)
        left_tile = _load_dense(left, batch, head, rows, row_count, dims, dim_size)
        right_tile = _load_dense(right, batch, head // heads_per_right, columns, column_count, dims, dim_size)
        total = _add_product(total, left_tile, right_tile.T, V)
    at = addresses(out, batch, slots, _in_block(rows, V)[:, None], _in_block(columns, V)[None, :])
    tl.store(at, narrow(total.to(tl.float32), out.pointer.dtype.element_ty), slots >= 0)


@triton.jit(do_not_specialize=["bands"])
def sparse_product(
    packed: Strided,
    dense: Strided,
    out: Strided,
    tables: TileTables,
    bands: tl.tensor,
    heads_per_dense: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    dim_size: tl.tensor,
    V: tl.constexpr,
) -> None:
    """packed @ dense. One program sums all of a band's tiles for a slice of the result, so nothing is atomic."""
    slices = 1 if V.is_one_slice else tl.cdiv(dim_size, V.slice_dim)
    program = tl.program_id(0) // slices
    dims = tl.program_id(0) % slices * V.slice_dim + tl.arange(0, V.slice_dim)
    batch, band = program // bands, _band_record(tables, program % bands, V)
    head, rows = tl.load(band), _tokens(band + _BAND_HEADER_FIELDS, V.height, V)
    total = tl.zeros([V.height, V.slice_dim], V.total_dtype)
    for tile in tl.range(tl.load(band + 1), tl.load(band + 2), num_stages=V.stages):
        columns, slots = _columns(tables, tile, V, True), _slots(tables, tile, V, True)
        at = addresses(packed, batch, slots, _in_block(rows, V)[:, None], _in_block(columns, V)[None, :])
        values = tl.load(at, (slots >= 0) & (columns < column_count)[None, :], other=0.0)
        dense_tile = _load_dense(dense, batch, head // heads_per_dense, columns, column_count, dims, dim_size)
        total = _add_product(total, values, dense_tile, V)
    is_inside = (rows < row_count)[:, None] & (dims < dim_size)[None, :]
    at = addresses(out, batch, head, rows[:, None], dims[None, :])
    tl.store(at, narrow(total.to(tl.float32), out.pointer.dtype.element_ty), is_inside)
