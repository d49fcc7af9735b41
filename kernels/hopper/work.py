"""How the producer and the consumers read a CTA's item. `schedule.hopper` documents the tables."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from layoutc.kernels.hopper.dialect import TILE
from layoutc.kernels.records import Tables
from layoutc.kernels.tiles import Place, Span, Tokens, tokens_at, with_padded_keys
from layoutc.kernels.work import UNCUT_FIELDS, find_place, find_record, split_at
from layoutc.schedule import hopper

HEADER_FIELDS = gl.constexpr(len(hopper.HEADER_FIELDS))
CONSUMER_FIELDS = gl.constexpr(len(hopper.CONSUMER_FIELDS))
WALK_FIELDS = gl.constexpr(len(hopper.WALK_FIELDS))
NO_ROW = gl.constexpr(hopper.NO_ROW)
SKIPPED = gl.constexpr(hopper.SKIPPED)
FULL = gl.constexpr(hopper.FULL)


class Work(NamedTuple):
    """A launch. Each item of each batch row has a ticket. `tickets_taken` counts those that CTAs have drawn."""

    tables: Tables
    listed: gl.tensor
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
    """One head that an item visits, its range of steps, and those among them that no sequence's bound cuts."""

    head: gl.tensor
    nth_pass: gl.tensor
    begin: gl.tensor
    end: gl.tensor
    uncut_begin: gl.tensor
    uncut_end: gl.tensor
    place: Place


@gluon.jit
def find_list(
    tables: Tables, list_start: gl.tensor, tickets_taken: gl.tensor, items: gl.tensor, V: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A fitted list begins with its length and a counter for its first launch."""
    listed = tables.items
    if V.has_sequences:
        listed += list_start
        items = gl.load(listed)
        if tickets_taken is None:
            tickets_taken = listed + 1
    return listed, tickets_taken, items


@gluon.jit
def find_item(work: Work, ticket: gl.tensor, V: gl.constexpr, C: gl.constexpr) -> Item:
    fields = _fields_before(work.walks, V, C)
    record, batch = find_record(work.listed, ticket % work.items, ticket // work.items, fields, V)
    return Item(record, batch, gl.load(record))


@gluon.jit
def _fields_before(nth_walk: gl.tensor, V: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    return HEADER_FIELDS + C.consumers * CONSUMER_FIELDS + nth_walk * (WALK_FIELDS + V.has_sequences * UNCUT_FIELDS)


@gluon.jit
def find_share(item: Item, consumer: gl.tensor, V: gl.constexpr) -> Share:
    at = item.record + HEADER_FIELDS + consumer * CONSUMER_FIELDS
    return Share(gl.load(at), split_at(item.record, gl.load(at + 1), V))


@gluon.jit
def find_walk(work: Work, item: Item, nth: gl.tensor, V: gl.constexpr, C: gl.constexpr) -> Walk:
    at = item.record + _fields_before(nth, V, C)
    place = find_place(item.record, gl.load(at + 1), item.batch, work.order_batch_stride, work.walk_length, V, False)
    uncut = at + (WALK_FIELDS if V.has_sequences else 3)
    return Walk(
        gl.load(at), gl.load(at + 2), gl.load(at + 3), gl.load(at + 4), gl.load(uncut), gl.load(uncut + 1), place
    )


@gluon.jit
def column_at(work: Work, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gl.load(work.tables.steps + step * (1 + C.consumers))


@gluon.jit
def mask_at(work: Work, step: gl.tensor, consumer: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gl.load(work.tables.steps + step * (1 + C.consumers) + (1 + consumer))


@gluon.jit
def tile_at(work: Work, step: gl.tensor, mask: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The column that a walk has reached. Within a run, the mask counts the tiles that are left."""
    column = column_at(work, step, C)
    return column + gl.maximum(-mask_at(work, step, 0, C), 1) - gl.maximum(-mask, 1) if C.has_runs else column


@gluon.jit
def advance(
    work: Work, walk: Walk, step: gl.tensor, mask: gl.tensor, next_mask: gl.tensor, V: gl.constexpr, C: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The step and the mask of the next tile. A loop within the loop would take registers that head size 128 lacks."""
    if C.has_runs:
        stays = mask < SKIPPED
        if V.has_sequences:  # noqa: SIM102
            if stays & (step >= walk.uncut_end):
                stays = (tile_at(work, step, mask, C) + 1) * TILE < walk.place.span.end
        step, mask = gl.where(stays, step, step + 1), gl.where(stays, gl.where(mask == -2, FULL, mask + 1), next_mask)
    else:
        step, mask = step + 1, next_mask
    return step, mask


@gluon.jit
def takes_step(share: Share, mask: gl.tensor, V: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """A run is every consumer's. So are the steps of a whole capacity, in which no consumer lacks its row."""
    return (mask != SKIPPED) & (share.row != NO_ROW) if V.has_sequences or C.has_runs else mask != SKIPPED


@gluon.jit
def own_tokens(
    work: Work, item: Item, row: gl.tensor, LAYOUT: gl.constexpr, V: gl.constexpr, C: gl.constexpr
) -> Tokens:
    order_start = gl.load(item.record + 1)
    place = find_place(item.record, order_start, item.batch, work.order_batch_stride, work.own_length, V, True)
    span = Span(place.span.shift, place.span.begin, gl.where(row == NO_ROW, 0, place.span.end))
    place = Place(place.order_start, place.padding_start, span)
    return tokens_at(work.tables, place, gl.maximum(row, 0) * TILE, gl.arange(0, TILE, LAYOUT), V, True)


@gluon.jit
def written_tokens(
    work: Work, item: Item, share: Share, LAYOUT: gl.constexpr, V: gl.constexpr, C: gl.constexpr
) -> Tokens:
    tokens = own_tokens(work, item, share.row, LAYOUT, V, C)
    return with_padded_keys(tokens, work.own_length) if V.has_padding and V.owns_keys else tokens


@gluon.jit
def walked_tokens(work: Work, walk: Walk, column: gl.tensor, LAYOUT: gl.constexpr, V: gl.constexpr) -> Tokens:
    return tokens_at(work.tables, walk.place, column * TILE, gl.arange(0, TILE, LAYOUT), V, False)
