"""Loads, stores and products of tiles, shared by every kernel. Offsets are 64-bit before any stride multiplies them."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged

from layoutc.compiler.table import HOLE
from layoutc.kernels.records import Strided, Tables

# The interpreter multiplies bfloat16 as integers, truncates where a GPU rounds, and runs no PTX.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
HOLE_INDEX = tl.constexpr(HOLE)


class Span(NamedTuple):
    """A sequence's positions from `begin` to `end` are in the tensor, each at the index that is `shift` more."""

    shift: tl.tensor
    begin: tl.tensor
    end: tl.tensor


class Place(NamedTuple):
    """Where one side of an item has its order, its row of `Tables.padding`, and its sequence."""

    order_start: tl.tensor
    padding_start: tl.tensor
    span: Span


class Tokens(NamedTuple):
    """The tokens of a tile. `is_real` is false for holes, outside the sequence and for padded keys."""

    first_slot: tl.tensor
    index: tl.tensor
    is_real: tl.tensor
    position: tl.tensor


class Head(NamedTuple):
    """The [tokens, dim] matrix of one head."""

    pointer: tl.tensor
    token_stride: tl.tensor
    dim_stride: tl.tensor
    batch: tl.tensor
    head: tl.tensor


class PagedHead(NamedTuple):
    """The same, where every `V.page_size` tokens have a stride of their own."""

    pointer: tl.tensor
    token_stride: tl.tensor
    dim_stride: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    page_stride: tl.tensor


class Source(NamedTuple):
    """A head that is walked. With a descriptor, its tiles are consecutive tokens and TMA fetches them."""

    head: Head
    descriptor: tl.tensor_descriptor
    span: Span


_PAGED_FIELDS = tl.constexpr(len(PagedHead._fields))


@triton.jit
def head_of(tensor: Strided, batch: tl.tensor, head: tl.tensor, V: tl.constexpr) -> Head:
    offset = batch.to(tl.int64) * tensor.batch_stride + head.to(tl.int64) * tensor.head_stride
    if V.alignment > 1:
        offset = tl.multiple_of(offset, V.alignment)
    return Head(tensor.pointer + offset, tensor.token_stride, tensor.dim_stride, batch, head)


@triton.jit
def load_across(addresses: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Loads [1, width] addresses as a vector that will lie across a tile of products.

    Triton would have each thread gather all sixteen of its own columns. A load with an element for every thread is
    instead shared out and staged in shared memory, so this one repeats itself, then drops the copies.
    """
    width: tl.constexpr = addresses.shape[1]
    values = tl.load(addresses.broadcast_to(128 // width, width), exists, other=0.0).T
    for _ in tl.static_range(3):
        if values.shape[1] > 1:
            values = tl.split(values.reshape(width, values.shape[1] // 2, 2))[0]
    return values.reshape(width)


@triton.jit
def tokens_at(
    tables: Tables, place: Place, first_slot: tl.tensor, lanes: tl.tensor, V: tl.constexpr, OWN: tl.constexpr
) -> Tokens:
    """`lanes` count from 0 across the tile. In Gluon they bring their layout."""
    position, span = first_slot + lanes, place.span
    if OWN and tables.own_orders is not None:
        position = tl.load(tables.own_orders + place.order_start + position)
    elif not OWN and tables.walk_orders is not None:
        position = tl.load(tables.walk_orders + place.order_start + position)
    index, is_real = position, is_within(position, span, V)
    if V.has_sequences:
        first_slot, index = first_slot + span.shift, position + span.shift
        if V.has_padding and V.owns_keys == OWN:
            index = tl.load(tables.padding + place.padding_start + index, is_real, other=HOLE_INDEX)
            is_real &= index >= 0
    return Tokens(first_slot, index, is_real, position)


@triton.jit
def is_within(position: tl.tensor, span: Span, V: tl.constexpr) -> tl.tensor:
    """Compared unsigned, what lies before the span is out of range too, as is a padded key's negative index."""
    if V.has_sequences:
        position, length = position - span.begin, tl.maximum(span.end - span.begin, 0)
    else:
        length = span.end
    return position.to(tl.uint32) < length.to(tl.uint32)


@triton.jit
def with_padded_keys(keys: Tokens, length: tl.tensor) -> Tokens:
    """Counts them as real, since their gradients are written too."""
    index = tl.where(keys.index < 0, ~keys.index, keys.index)
    return Tokens(keys.first_slot, index, index < length, keys.position)


@triton.jit
def token_offsets(head: tl.tuple, index: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """In a `Head` or a `PagedHead`."""
    # Triton hands over a stride of 1 as a constant, which the sum makes a tensor again.
    stride = tl.cast(0, tl.int32) + head.token_stride
    if stride.dtype == tl.int32:
        # Widening both factors as unsigned makes their product one instruction, where signed ones take four.
        stride = stride.to(tl.uint32)
    if len(head) == _PAGED_FIELDS:
        page, within = index.to(tl.uint32) // V.page_size, index.to(tl.uint32) % V.page_size
        offsets = page.to(tl.int64) * head.page_stride + within.to(tl.int64) * stride.to(tl.int64)
    else:
        offsets = index.to(tl.uint32).to(tl.int64) * stride.to(tl.int64)
    return tl.multiple_of(offsets, V.alignment) if V.alignment > 1 else offsets


@triton.jit
def _addresses(head: Head, tokens: Tokens, first_dim: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    dims = first_dim + tl.arange(0, V.slice_dim)
    rows = token_offsets(head, tokens.index, V)
    return (head.pointer + dims.to(tl.int64) * head.dim_stride)[None, :] + rows[:, None], (dims < V.head_dim)[None, :]


@triton.jit
def load_tile(
    head: Head, tokens: Tokens, first_dim: tl.tensor, V: tl.constexpr, ALL_REAL: tl.constexpr = False
) -> tl.tensor:
    """[tokens, slice_dim], with zeros for unreal tokens and past the head size."""
    addresses, is_dim = _addresses(head, tokens, first_dim, V)
    if V.head_dim % V.slice_dim != 0 or V.slice_dim * V.slices > V.head_dim:
        tile = tl.load(addresses, tokens.is_real[:, None] & is_dim, other=0.0)
    elif ALL_REAL:
        tile = tl.load(addresses)
    else:
        tile = tl.load(addresses, tokens.is_real[:, None], other=0.0)
    return tile


@triton.jit
def load_walked_tile(
    source: Source, tokens: Tokens, first_dim: tl.tensor, V: tl.constexpr, ALL_REAL: tl.constexpr
) -> tl.tensor:
    if source.descriptor is None:
        tile = load_tile(source.head, tokens, first_dim, V, ALL_REAL)
    elif len(source.descriptor.block_shape) > 4:
        # A ragged descriptor stops at the end of a sequence. What follows may be slack, and hold NaN.
        corner = [source.head.head, tokens.first_slot, first_dim]
        tile = load_ragged(source.descriptor, 0, source.span.shift + source.span.end, corner, 1)
        tile = tile.reshape(V.width, V.slice_dim)
    else:
        corner = [source.head.batch, source.head.head, tokens.first_slot, first_dim]
        tile = source.descriptor.load(corner).reshape(V.width, V.slice_dim)
    return tile


@triton.jit
def store_tile(head: Head, tokens: Tokens, first_dim: tl.tensor, tile: tl.tensor, V: tl.constexpr) -> None:
    addresses, is_dim = _addresses(head, tokens, first_dim, V)
    tl.store(addresses, narrow(tile, head.pointer.dtype.element_ty), tokens.is_real[:, None] & is_dim)


@triton.jit
def add_tile(head: Head, tokens: Tokens, first_dim: tl.tensor, tile: tl.tensor, V: tl.constexpr) -> None:
    addresses, is_dim = _addresses(head, tokens, first_dim, V)
    tl.atomic_add(addresses, tile, tokens.is_real[:, None] & is_dim, sem="relaxed")


@triton.jit
def narrow(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to `dtype`, rounded to nearest."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = tile.to(tl.uint32, bitcast=True)
        tile = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return tile.to(dtype)


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor, total: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """left @ right + total in float32. `total` may be None."""
    if V.precision == "float64":
        product = tl.dot(left.to(tl.float64), right.to(tl.float64)).to(tl.float32)
        if total is not None:
            product += total
    elif V.precision == "ieee" and total is not None:
        # One chain of roundings through all the tiles of a long row would lose more than dense attention does.
        # Triton would fold a plain sum back into the product.
        product = tl.fma(tl.dot(left, right, input_precision="ieee"), 1.0, total)
    elif INTERPRETED:
        product = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision=V.precision)
    else:
        product = tl.dot(left, right, total, input_precision=V.precision)
    return product


@triton.jit
def pair_products(
    own_tile: tl.tensor,
    own_head: Head,
    own: Tokens,
    walked_tile: tl.tensor,
    walked_head: Head,
    walked: Tokens,
    V: tl.constexpr,
) -> tl.tensor:
    """[own, walked]: the dot product of every pair of tokens over the whole head size.

    The tiles at hand serve when one slice is all of it. Otherwise every slice is fetched in turn.
    """
    if V.slices == 1 and V.head_dim <= V.slice_dim:
        products = matmul(own_tile, walked_tile.T, None, V)
    else:
        products = tl.zeros([V.height, V.width], tl.float32)
        for nth in tl.range((V.head_dim - 1) // V.slice_dim + 1, num_stages=1):
            own_slice = load_tile(own_head, own, nth * V.slice_dim, V)
            products = matmul(own_slice, load_tile(walked_head, walked, nth * V.slice_dim, V).T, products, V)
    return products
