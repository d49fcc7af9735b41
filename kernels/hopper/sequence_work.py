"""Makes a call's CTAs from the bounds of its sequences, as `kernels.sequence_work` makes the portable items."""

import triton
import triton.language as tl

from layoutc.compiler import table
from layoutc.kernels.records import Bounds, Tables
from layoutc.kernels.sequence_work import SIZES, place_slots, write_fields
from layoutc.kernels.work import SPAN_FIELDS
from layoutc.schedule import hopper

_TILE = tl.constexpr(table.TILE)
_HEADER_FIELDS = tl.constexpr(len(hopper.HEADER_FIELDS))
_CONSUMER_FIELDS = tl.constexpr(len(hopper.CONSUMER_FIELDS))
_WALK_FIELDS = tl.constexpr(len(hopper.WALK_FIELDS))
_NO_ROW = tl.constexpr(hopper.NO_ROW)


@triton.jit
def _first_step_from(
    steps: tl.tensor, low: tl.tensor, high: tl.tensor, column: tl.tensor, halvings: tl.tensor, CONSUMERS: tl.constexpr
) -> tl.tensor:
    """A walk's columns ascend."""
    for _ in tl.range(halvings):
        middle = low + (high - low) // 2
        is_before = (low < high) & (tl.load(steps + middle * (1 + CONSUMERS)) < column)
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return low


@triton.jit(do_not_specialize=SIZES)
def list_sequence_ctas(
    items: tl.tensor,
    tables: Tables,
    bounds: Bounds,
    keys_seen: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    walks: tl.tensor,
    cut_count: tl.tensor,
    longest: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_offset: tl.tensor,
    halvings: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Fills `items` [batch, heads, slots] from `tables.items` [heads, rows]. A row here is a whole CTA's."""
    consumers: tl.constexpr = L.height // _TILE
    first_fields: tl.constexpr = _HEADER_FIELDS + consumers * _CONSUMER_FIELDS
    slot = place_slots(bounds, keys_seen, heads, rows, slots, cut_count, longest, queries, keys, q_offset, halvings, L)
    own, walked = slot.own, slot.walked
    source = tables.items + slot.source * (first_fields + walks * _WALK_FIELDS)
    record = items + slot.index * (first_fields + SPAN_FIELDS + walks * _WALK_FIELDS)

    write_fields(record, (tl.load(source), 0), slot.exists)
    for consumer in tl.static_range(consumers):
        row = slot.row * consumers + consumer
        has_tokens = tl.maximum(row * _TILE, own.begin) < tl.minimum(row * _TILE + _TILE, own.end)
        share = record + _HEADER_FIELDS + consumer * _CONSUMER_FIELDS
        write_fields(share, (tl.where(has_tokens, row, _NO_ROW), slot.split), slot.exists)
    spans = (own.shift, own.begin, own.end, walked.shift, walked.begin, walked.end)
    write_fields(record + first_fields, spans, slot.exists)
    for nth in tl.range(walks):
        walk = source + first_fields + nth * _WALK_FIELDS
        low, high = tl.load(walk + 3), tl.load(walk + 4)
        begin = _first_step_from(tables.steps, low, high, walked.begin // _TILE, halvings, consumers)
        end = _first_step_from(tables.steps, low, high, tl.cdiv(walked.end, _TILE), halvings, consumers)
        fields = (tl.load(walk), tl.load(walk + 1), tl.load(walk + 2), begin, end)
        write_fields(record + first_fields + SPAN_FIELDS + nth * _WALK_FIELDS, fields, slot.exists)
