"""How the producer and the consumers read a CTA's item. `schedule.hopper` documents the tables."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from layoutc.kernels.hopper.dialect import TILE
from layoutc.kernels.records import Tables
from layoutc.kernels.tiles import Span, Tokens, tokens_at, with_padded_keys
from layoutc.kernels.work import SPAN_FIELDS, start_of_order
from layoutc.schedule import hopper

HEADER_FIELDS = gl.constexpr(len(hopper.HEADER_FIELDS))
CONSUMER_FIELDS = gl.constexpr(len(hopper.CONSUMER_FIELDS))
WALK_FIELDS = gl.constexpr(len(hopper.WALK_FIELDS))
NO_ROW = gl.constexpr(hopper.NO_ROW)
SKIPPED = gl.constexpr(hopper.SKIPPED)
FULL = gl.constexpr(hopper.FULL)


class Work(NamedTuple):
    """A launch. Each item of each batch row has a ticket. `tickets_taken` counts all but each program's first."""

    tables: Tables
    tickets_taken: gl.tensor
    batches: gl.tensor
    items: gl.tensor
    walks: gl.tensor
    splits: gl.tensor
    heads: gl.tensor
    own_length: gl.tensor
    walk_length: gl.tensor
    order_batch_stride: gl.tensor


class Item(NamedTuple):
    record: gl.tensor
    batch: gl.tensor
    head: gl.tensor


class Share(NamedTuple):
    """A consumer's row of tiles. A `split` of a long row (0 or more) leaves its result in scratch memory."""

    row: gl.tensor
    split: gl.tensor


class Walk(NamedTuple):
    """One head that an item visits, and its range of steps."""

    head: gl.tensor
    order_start: gl.tensor
    nth_pass: gl.tensor
    begin: gl.tensor
    end: gl.tensor
    span: Span


@gluon.jit
def find_item(work: Work, ticket: gl.tensor, V: gl.constexpr, C: gl.constexpr) -> Item:
    index = ticket if V.has_sequences else ticket % work.items
    record = work.tables.items + index.to(gl.int64) * _fields_before(work.walks, V, C)
    return Item(record, ticket // work.items, gl.load(record))


@gluon.jit
def _fields_before(nth_walk: gl.tensor, V: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    return HEADER_FIELDS + C.consumers * CONSUMER_FIELDS + V.has_sequences * SPAN_FIELDS + nth_walk * WALK_FIELDS


@gluon.jit
def _span(item: Item, nth: gl.constexpr, length: gl.tensor, V: gl.constexpr, C: gl.constexpr) -> Span:
    at = item.record + HEADER_FIELDS + C.consumers * CONSUMER_FIELDS + 3 * nth
    return Span(gl.load(at), gl.load(at + 1), gl.load(at + 2)) if V.has_sequences else Span(0, 0, length)


@gluon.jit
def find_share(item: Item, consumer: gl.tensor) -> Share:
    at = item.record + HEADER_FIELDS + consumer * CONSUMER_FIELDS
    return Share(gl.load(at), gl.load(at + 1))


@gluon.jit
def find_walk(work: Work, item: Item, nth: gl.tensor, V: gl.constexpr, C: gl.constexpr) -> Walk:
    at = item.record + _fields_before(nth, V, C)
    order_start = start_of_order(gl.load(at + 1), item.batch, work.order_batch_stride, not V.owns_keys, V)
    span = _span(item, 1, work.walk_length, V, C)
    return Walk(gl.load(at), order_start, gl.load(at + 2), gl.load(at + 3), gl.load(at + 4), span)


@gluon.jit
def column_at(work: Work, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gl.load(work.tables.steps + step * (1 + C.consumers))


@gluon.jit
def mask_at(work: Work, step: gl.tensor, CONSUMER: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    return gl.load(work.tables.steps + step * (1 + C.consumers) + (1 + CONSUMER))


@gluon.jit
def takes_step(share: Share, mask: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """The steps are those of the longest sequence, where no consumer lacks its row."""
    return (mask != SKIPPED) & (share.row != NO_ROW) if V.has_sequences else mask != SKIPPED


@gluon.jit
def own_tokens(
    work: Work, item: Item, row: gl.tensor, LAYOUT: gl.constexpr, V: gl.constexpr, C: gl.constexpr
) -> Tokens:
    order_start = start_of_order(gl.load(item.record + 1), item.batch, work.order_batch_stride, V.owns_keys, V)
    span = _span(item, 0, work.own_length, V, C)
    span = Span(span.shift, span.begin, gl.where(row == NO_ROW, 0, span.end))
    return tokens_at(
        work.tables.own_orders, order_start, gl.maximum(row, 0) * TILE, gl.arange(0, TILE, LAYOUT), span, V
    )


@gluon.jit
def written_tokens(
    work: Work, item: Item, share: Share, LAYOUT: gl.constexpr, V: gl.constexpr, C: gl.constexpr
) -> Tokens:
    tokens = own_tokens(work, item, share.row, LAYOUT, V, C)
    return with_padded_keys(tokens, work.own_length) if V.has_padding and V.owns_keys else tokens


@gluon.jit
def walked_tokens(work: Work, walk: Walk, column: gl.tensor, LAYOUT: gl.constexpr, V: gl.constexpr) -> Tokens:
    return tokens_at(work.tables.walk_orders, walk.order_start, column * TILE, gl.arange(0, TILE, LAYOUT), walk.span, V)
