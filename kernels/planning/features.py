"""Works out the features of every slot of a term's lists, and their extremes in each tile. See `kernels.terms`."""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.codegen.terms import Recipe
from layoutc.kernels import terms
from layoutc.kernels.bounds import start_and_offset
from layoutc.kernels.fitting import store_fields
from layoutc.kernels.records import Bounds
from layoutc.layout.reads import Source
from layoutc.schedule import routes

SLOTS_PER_PROGRAM = tl.constexpr(routes.SLOTS_AT_ONCE)
# An input's pointer, its strides of batch, heads and keys, and how many query heads read each of its heads.
FIELDS_PER_INPUT = tl.constexpr(5)
_RECIPE_FIELDS = tl.constexpr(len(Recipe._fields))
_FROM_END, _SEQUENCE, _INDEX, _ALIGNED, _CHOICE, _HIGH_ID = (
    tl.constexpr(int(Source[name])) for name in ("FROM_END", "SEQUENCE", "INDEX", "ALIGNED", "CHOICE", "HIGH_ID")
)
_LEAST, _MOST = tl.constexpr(-(1 << 31)), tl.constexpr((1 << 31) - 1)


class Order(NamedTuple):
    """See `backends.terms.orders`. All are None for the natural one."""

    pointer: tl.tensor = None
    choices_stride: tl.tensor = None
    batch_stride: tl.tensor = None
    head_stride: tl.tensor = None
    heads_each: tl.tensor = None


class Side(NamedTuple):
    """Of one list. Token n stands beside key n + `shift`."""

    header: tl.tensor
    slots: tl.tensor
    features: tl.tensor
    features_start: tl.tensor
    recipes: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    shift: tl.tensor


class Row(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    start: tl.tensor
    keys: tl.tensor
    cut_count: tl.tensor
    cut_halvings: tl.tensor


class Places(NamedTuple):
    """Each slot's token, the key beside it, and its sequence: its number, its first key and its length."""

    index: tl.tensor
    key: tl.tensor
    nth: tl.tensor
    begin: tl.tensor
    length: tl.tensor
    choice: tl.tensor


@triton.jit
def _sequences_of(key: tl.tensor, row: Row, bounds: Bounds) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    nth = tl.zeros_like(key)
    if bounds.cu_seqlens is None:
        begin, end = nth + row.start, nth + row.keys
    else:
        cu_seqlens = bounds.cu_seqlens + row.batch.to(tl.int64) * row.cut_count
        for halving in tl.range(row.cut_halvings):
            further = nth + (1 << (row.cut_halvings - 1 - halving))
            is_inside = further < row.cut_count
            nth = tl.where(is_inside & (tl.load(cu_seqlens + further, is_inside, other=0) <= key), further, nth)
        begin = tl.load(cu_seqlens + nth).to(tl.int32)
        end = tl.load(cu_seqlens + tl.minimum(nth + 1, row.cut_count - 1)).to(tl.int32)
    return nth, begin, end - begin


@triton.jit
def _read_input(
    inputs: tl.tuple,
    AT: tl.constexpr,
    row: Row,
    block: tl.tensor,
    is_real: tl.tensor,
    source: tl.tensor,
    NO_ID: tl.constexpr,
) -> tl.tensor:
    first = row.batch.to(tl.int64) * inputs[AT + 1] + (row.head // inputs[AT + 4]).to(tl.int64) * inputs[AT + 2]
    value = tl.load(inputs[AT] + first + block.to(tl.int64) * inputs[AT + 3], is_real, other=0).to(tl.int64)
    return tl.where(value < 0, NO_ID, tl.where(source == _HIGH_ID, value >> 32, value)).to(tl.int32)


@triton.jit
def _feature(
    recipe: Recipe,
    places: Places,
    is_real: tl.tensor,
    row: Row,
    bounds: Bounds,
    inputs: tl.tuple,
    constants: tl.tensor,
    NO_ID: tl.constexpr,
) -> tl.tensor:
    source, block = recipe.source, recipe.divisor
    position = (places.key - places.begin) // block
    value = tl.where(source == _FROM_END, tl.cdiv(places.length, block) - position, position)
    value = tl.where(source == _SEQUENCE, places.begin, value)
    value = tl.where(source == _INDEX, places.index // block, value)
    value = tl.where(source == _CHOICE, places.choice, value)
    if bounds.cu_seqlens is not None:
        value = tl.where(source == _ALIGNED, places.begin // block + places.nth + position, value)
    if inputs is not None:
        for nth in tl.static_range(len(inputs) // FIELDS_PER_INPUT):
            if recipe.input == nth:
                value = _read_input(inputs, nth * FIELDS_PER_INPUT, row, places.key // block, is_real, source, NO_ID)
    if recipe.modulus > 0:
        value %= recipe.modulus
    if recipe.lookup_length > 0:
        value = tl.load(constants + recipe.lookup_start + tl.maximum(tl.minimum(value, recipe.lookup_length - 1), 0))
    value = tl.where(recipe.is_test != 0, ((value >= recipe.low) & (value <= recipe.high)).to(tl.int32), value)
    # The attention kernels look up blocks by the features of unreal slots too.
    return tl.where(is_real, value, 0)


@triton.jit
def _store_extremes(at: tl.tensor, stride: tl.tensor, least: tl.tensor, most: tl.tensor, TILE: tl.constexpr) -> None:
    tl.store(at, tl.min(least.reshape(SLOTS_PER_PROGRAM // TILE, TILE), 1))
    tl.store(at + stride, tl.max(most.reshape(SLOTS_PER_PROGRAM // TILE, TILE), 1))


@triton.jit
def _describe(
    features: tl.tensor,
    side: Side,
    nth_chunk: tl.tensor,
    order: Order,
    rank: tl.tensor,
    row: Row,
    bounds: Bounds,
    inputs: tl.tuple,
    constants: tl.tensor,
    TILE: tl.constexpr,
    NO_ID: tl.constexpr,
) -> None:
    slot = nth_chunk * SLOTS_PER_PROGRAM + tl.arange(0, SLOTS_PER_PROGRAM)
    index, choice, order_start = slot, slot, 0
    if order.pointer is not None:
        order_start = row.batch * order.batch_stride + row.head // order.heads_each * order.head_stride
        order_start += rank * side.slots
        index = tl.load(order.pointer + order_start + slot)
        choice = tl.load(order.pointer + order.choices_stride + order_start + slot)
    extremes_start = side.features_start + side.features * side.slots
    fields = (side.begin, side.end, order_start, side.features_start, extremes_start, side.slots, 0, 0)
    store_fields(side.header, fields, nth_chunk == 0)

    is_real = (index >= side.begin) & (index < side.end)
    key = tl.where(is_real, index + side.shift, 0)
    nth_sequence, begin, length = _sequences_of(key, row, bounds)
    places = Places(index, key, nth_sequence, begin, length, choice)
    tiles: tl.constexpr = SLOTS_PER_PROGRAM // TILE
    extremes, stride = (
        features + extremes_start + nth_chunk * tiles + tl.arange(0, tiles),
        side.slots // terms.SMALLEST_TILE,
    )
    _store_extremes(extremes, stride, is_real.to(tl.int32), is_real.to(tl.int32), TILE)
    for nth_feature in tl.range(side.features):
        at = side.recipes + nth_feature * _RECIPE_FIELDS
        recipe = Recipe(*[tl.load(at + field) for field in (0, 1, 2, 3, 4, 5, 6, 7, 8)])
        value = _feature(recipe, places, is_real, row, bounds, inputs, constants, NO_ID)
        tl.store(features + side.features_start + nth_feature * side.slots + slot, value)
        least, most = tl.where(is_real, value, _MOST), tl.where(is_real, value, _LEAST)
        _store_extremes(extremes + 2 * (1 + nth_feature) * stride, stride, least, most, TILE)


@triton.jit(
    do_not_specialize=[
        *("first_by_head", "first_recipe", "lists", "head_step", "first_head", "rank", "first_room", "list_room"),
        *("query_room", "query_slots", "key_slots", "query_features", "key_features", "cut_count", "cut_halvings"),
        *("queries", "keys", "q_offset", "is_causal"),
    ]
)
def describe_slots(
    features: tl.tensor,
    constants: tl.tensor,
    inputs: tl.tuple,
    query_order: Order,
    key_order: Order,
    bounds: Bounds,
    ends: tl.tensor,
    first_by_head: tl.tensor,
    first_recipe: tl.tensor,
    lists: tl.tensor,
    head_step: tl.tensor,
    first_head: tl.tensor,
    rank: tl.tensor,
    first_room: tl.tensor,
    list_room: tl.tensor,
    query_room: tl.tensor,
    query_slots: tl.tensor,
    key_slots: tl.tensor,
    query_features: tl.tensor,
    key_features: tl.tensor,
    cut_count: tl.tensor,
    cut_halvings: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
    is_causal: tl.tensor,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """`ends` is what `clear_slack` found, or None where the call has no bounds."""
    query_chunks, chunks = query_slots // SLOTS_PER_PROGRAM, (query_slots + key_slots) // SLOTS_PER_PROGRAM
    nth_list, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    batch, head = nth_list // lists, first_head + nth_list % lists * head_step
    start, queries_end, keys_end = batch * 0, queries, keys
    if ends is not None:
        start, q_offset, _ = start_and_offset(bounds, batch, q_offset, queries, keys)
        end = tl.load(ends + batch)
        if bounds.cu_seqlens is not None:
            queries_end, keys_end = end, end
        queries_end, keys_end = tl.where(end < 0, 0, queries_end), tl.where(end < 0, 0, keys_end)
    keys_end = tl.where(is_causal != 0, tl.minimum(keys_end, q_offset + queries), keys_end)

    header, by_head = terms.header_of(features, nth_list), constants + first_by_head + 2 * head
    store_fields(header, (q_offset, tl.load(by_head), batch, head), chunk == 0)
    row, room = Row(batch, head, start, keys, cut_count, cut_halvings), first_room + nth_list * list_room
    recipes = constants + first_recipe + tl.load(by_head + 1) * _RECIPE_FIELDS
    if chunk < query_chunks:
        begin = tl.maximum(start - q_offset, 0)
        own = Side(header + terms.QUERIES, query_slots, query_features, room, recipes, begin, queries_end, q_offset)
        _describe(features, own, chunk, query_order, rank, row, bounds, inputs, constants, QUERY_TILE, -1)
    else:
        recipes += query_features * _RECIPE_FIELDS
        seen = Side(header + terms.KEYS, key_slots, key_features, room + query_room, recipes, start, keys_end, 0)
        _describe(features, seen, chunk - query_chunks, key_order, 0, row, bounds, inputs, constants, KEY_TILE, -2)
