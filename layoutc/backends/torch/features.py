"""Evaluates a term's predicate in PyTorch, for one head of one batch row: first on whole tiles, then on their pairs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from layoutc.backends.bounds import read_bounds
from layoutc.backends.terms.operands import Operands
from layoutc.compiler.predicate import Atom, Band, Chosen, Entries, Feature, Side, Verdict, evaluate
from layoutc.compiler.table import TILE
from layoutc.layout.reads import Picked, Read, Source, source_of
from layoutc.schedule.routes import Route, slots_for

_MOST_TILES_AT_ONCE = 1 << 22


class Slots(NamedTuple):
    """[tiles, TILE]. An unreal slot has token 0."""

    tokens: Tensor
    is_real: Tensor


class _Tiles:
    """One side's slots and their features, each [tiles, TILE]."""

    def __init__(self, listed: TermList, side: Side, bounds: list[int]) -> None:
        operands, self._listed, self._side = listed.operands, listed, side
        count, device = operands.queries if side == "query" else operands.keys, operands.call.q.device
        order = operands.order(listed.route, side)
        parts = (
            torch.arange(slots_for(count), device=device)[None] if order is None else listed.own(order[:, :, :, 0], 1)
        )
        index, self._choices = parts[0].long().view(-1, TILE), parts[-1].view(-1, TILE)
        token = index + (listed.offset if side == "query" else 0)
        is_real = (index < count) & (token >= bounds[0])
        if side == "key" or operands.call.given.cu_seqlens is not None:
            is_real &= token < bounds[-1]
        if side == "key":
            is_real &= token < listed.keys_read
            if (padding := operands.call.given.key_padding_mask) is not None:
                is_real &= ~padding[listed.row, index.where(is_real, 0)]
        self.slots, self._token = Slots(index.where(is_real, 0), is_real), token.where(is_real, bounds[0])
        edges = torch.tensor([*bounds, bounds[-1]], device=device)
        self._nth = (torch.searchsorted(edges, self._token, right=True) - 1).clamp(0, max(len(bounds) - 2, 0))
        self._begin, self._end = edges[self._nth], edges[self._nth + 1]
        self._is_packed = operands.call.given.cu_seqlens is not None
        self._features: dict[Feature, Tensor] = {}

    def feature(self, feature: Feature) -> Tensor:
        if feature not in self._features:
            values = self._in_blocks(feature)
            if feature.modulus is not None:
                values = values % feature.modulus
            if feature.lookup is not None:
                lookup = torch.tensor(feature.lookup.values, device=values.device)
                values = lookup[values.clamp(0, len(lookup) - 1)]
            self._features[feature] = values.long()
        return self._features[feature]

    def _in_blocks(self, feature: Feature) -> Tensor:
        block, position = feature.divisor, self._token - self._begin
        match source_of(feature):
            case Source.POSITION:
                return position // block
            case Source.FROM_END:
                return -((self._begin - self._end) // block) - position // block
            case Source.SEQUENCE:
                return self._begin
            case Source.INDEX:
                return self.slots.tokens // block
            case Source.ALIGNED:
                return position // block + (self._begin // block + self._nth) * self._is_packed
            case Source.CHOICE:
                return self._choices
        assert isinstance(feature, Read)
        values = self._listed.operands.inputs[feature.input]
        values = self._listed.own(values if values.ndim == 3 else values[:, None])
        values = values[(self._token // block).clamp(max=len(values) - 1)].long()
        return values.where(values >= 0, -1 if self._side == "query" else -2)

    def extremes(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Of each tile's real slots."""
        is_real, limits = self.slots.is_real, torch.iinfo(values.dtype)
        return values.where(is_real, limits.max).amin(1), values.where(is_real, limits.min).amax(1)


class TermList:
    def __init__(self, operands: Operands, route: Route, row: int, head: int) -> None:
        call, self.operands, self.route, self.row, self.head = operands.call, operands, route, row, head
        assert call.terms is not None
        queries, keys = operands.queries, operands.keys
        self.offset, bounds = call.layout.q_offset, [0, keys]
        if call.sequences is not None:
            boundaries, starts, offsets = read_bounds(call.sequences, call.q, keys)
            self.offset = offsets[row]
            bounds = [starts[row], keys] if boundaries is None else boundaries[row]
        self.keys_read = self.offset + queries if call.terms.is_causal or call.given.has_row_offsets else keys
        self._predicate = (predicates := route.predicates())[head % len(predicates)]
        self._queries, self._keys = _Tiles(self, "query", bounds), _Tiles(self, "key", bounds)
        self._true = torch.ones((), dtype=torch.bool, device=call.q.device)
        rows = torch.arange(len(self._queries.slots.tokens), device=call.q.device)
        at_once = max(_MOST_TILES_AT_ONCE // len(self._keys.slots.tokens), 1)
        self._tiles = torch.cat([self._candidates(each) for each in rows.split(at_once)])

    def own(self, data: Tensor, axis: int = 0) -> Tensor:
        """This list's part of a tensor whose batch and heads are the axes from `axis` on."""
        batch, heads = data.shape[axis : axis + 2]
        return data.select(axis, self.row % batch).select(axis, self.head * heads // self.operands.shape.heads)

    def _candidates(self, rows: Tensor) -> Tensor:
        verdict = evaluate(self._predicate, functools.partial(self._judge, rows), Verdict(self._true, self._true))
        is_real = self._queries.slots.is_real[rows].any(1)[:, None] & self._keys.slots.is_real.any(1)
        row, column = (verdict.some & is_real).nonzero().T
        return torch.stack([rows[row], column], 1)

    def _judge(self, rows: Tensor, atom: Atom) -> Verdict:
        if isinstance(atom, Band):
            least, most = (each[rows, None] for each in self._queries.extremes(self._queries.feature(atom.query)))
            key_least, key_most = self._keys.extremes(self._keys.feature(atom.key))
            may = (most >= key_least + atom.low) & (least <= key_most + atom.high)
            return Verdict(may, (least >= key_most + atom.low) & (most <= key_least + atom.high))
        if isinstance(atom, Chosen):
            tiles = self._queries if atom.side == "query" else self._keys
            least, most = (each > 0 for each in tiles.extremes(self._chosen(atom).long()))
            return Verdict(most[rows, None], least[rows, None]) if atom.side == "query" else Verdict(most, least)
        if isinstance(atom, Picked) and atom == self.route.term.driver and atom.is_mapped:
            return Verdict(self._pooled(atom, rows), ~self._true)
        return Verdict(self._true, ~self._true)

    def _pooled(self, atom: Picked, rows: Tensor) -> Tensor:
        """The driver's blocks lie in the order of the slots."""
        marks, columns = self.own(self.operands.picked(atom)), torch.arange(len(self._keys.slots.tokens))

        def pool(values: Tensor, tiles: Tensor, block: int) -> Tensor:
            first, last = tiles.to(values.device) * TILE // block, ((tiles.to(values.device) + 1) * TILE - 1) // block
            blocks = [(first + nth).minimum(last) for nth in range(min(TILE // block + 2, TILE))]
            picked = (values[each.clamp(max=len(values) - 1)] for each in blocks)
            return functools.reduce(torch.maximum, picked)

        return pool(pool(marks, rows, atom.block).T.contiguous(), columns, atom.key_block).T > 0

    def _chosen(self, atom: Chosen) -> Tensor:
        values = (self._queries if atom.side == "query" else self._keys).feature(atom.feature)
        return (values >= atom.low) & (values <= atom.high)

    def tiles(self, at_once: int) -> Iterator[tuple[Slots, Slots, Tensor]]:
        """Batches of tiles: their queries, their keys and their allowed pairs."""
        for tiles in self._tiles.split(at_once) if len(self._tiles) else ():
            rows, columns = tiles.T
            queries, keys = (
                Slots(*(values[nth] for values in side.slots))
                for side, nth in ((self._queries, rows), (self._keys, columns))
            )
            allowed = evaluate(self._predicate, functools.partial(self._pairs, rows, columns), self._true)
            yield queries, keys, allowed & queries.is_real[:, :, None] & keys.is_real[:, None]

    def _pairs(self, rows: Tensor, columns: Tensor, atom: Atom) -> Tensor:
        if isinstance(atom, Chosen):
            return self._chosen(atom)[rows, :, None] if atom.side == "query" else self._chosen(atom)[columns, None]
        if isinstance(atom, Band):
            features: tuple[Feature, Feature] = atom.query, atom.key
        else:
            features = atom.features if isinstance(atom, Picked) else (Feature(atom.block), Feature(atom.block))
        down, across = self._queries.feature(features[0])[rows, :, None], self._keys.feature(features[1])[columns, None]
        if isinstance(atom, Band):
            return (down >= across + atom.low) & (down <= across + atom.high)
        if not isinstance(atom, Picked):
            return _in_matrix(atom, down - atom.first_row, across)
        data = self.own(self.operands.picked(atom))
        down = down.clamp(max=len(data) - 1)
        if atom.is_mapped:
            return data[down, across.clamp(max=data.shape[1] - 1)] > 0
        lists, wanted = data[down[..., 0]], across.expand(-1, TILE, -1).to(data.dtype).contiguous()
        return lists.gather(2, torch.searchsorted(lists, wanted).clamp_(max=lists.shape[2] - 1)) == wanted


def _in_matrix(atom: Entries, rows: Tensor, columns: Tensor) -> Tensor:
    width = atom.matrix.shape[1]
    codes, wanted = torch.as_tensor(atom.codes, device=rows.device), rows * width + columns
    return codes[torch.searchsorted(codes, wanted).clamp_(max=len(codes) - 1)] == wanted
