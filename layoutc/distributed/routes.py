"""Moves rows of [batch, heads, tokens, dim] tensors between ranks in one all-to-all, and their gradients back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from layoutc.backends.dtypes import accumulator_dtype
from layoutc.ops.registration import refuse_tangents
from layoutc.runtime.tables import DeviceTables


@dataclass(frozen=True)
class Rows:
    """Distinct pairs of head and token, head by head. `tensor[:, heads, tokens]` is [batch, *shape, dim]."""

    heads: slice | Tensor
    tokens: slice | Tensor
    shape: tuple[int, ...]

    @classmethod
    def box(cls, heads: range, tokens: range) -> Rows:
        return cls(slice(heads.start, heads.stop), slice(tokens.start, tokens.stop), (len(heads), len(tokens)))

    @classmethod
    def listed(cls, codes: np.ndarray, length: int, owner: DeviceTables) -> Rows:
        """From ascending codes head * length + token. A box, such as a window's halo, is moved without indices."""
        if not len(codes):
            return cls.box(range(0), range(0))
        heads, tokens = np.divmod(codes, length)
        spans = range(heads[0], heads[-1] + 1), range(tokens.min(), tokens.max() + 1)
        if len(spans[0]) * len(spans[1]) == len(codes):
            return cls.box(*spans)
        return cls(owner.upload(heads), owner.upload(tokens), (len(codes),))

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class End:
    """One end of a route: a tensor's heads and tokens, and its rows for each rank. With `repeats`, those overlap."""

    heads: int
    tokens: int
    rows: tuple[Rows, ...]
    repeats: bool = False


@dataclass(frozen=True)
class Route:
    """`source.rows[r]` go to rank r, and what comes from rank r lands in `target.rows[r]`. Other rows are zeros."""

    source: End
    target: End
    # Of the rows that are listed.
    tables: DeviceTables | None = None

    def reversed(self) -> Route:
        return Route(self.target, self.source, self.tables)

    @property
    def nbytes(self) -> int:
        return 0 if self.tables is None else self.tables.nbytes


def exchange(tensors: Sequence[Tensor], routes: Sequence[Route], group: dist.ProcessGroup) -> tuple[Tensor, ...]:
    """The tensors share their batch size, head size, dtype and device."""
    return _Exchange.apply(routes, group, *tensors)


class _Exchange(torch.autograd.Function):
    """One node for all the tensors, so that no rank can order their backward collectives in its own way."""

    @staticmethod
    def forward(ctx: Any, routes: Sequence[Route], group: dist.ProcessGroup, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.routes, ctx.group = routes, group
        # A checkpoint reruns the forward pass when a saved tensor is first read, and up to the last that is saved.
        # With this one, all ranks rerun the same collectives at the same point, even a rank that computes nothing.
        ctx.save_for_backward(tensors[0].new_empty(0))
        return _move(tensors, routes, group)

    jvp = staticmethod(refuse_tangents)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        wanted = [nth for nth, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted]
        moved = _move([gradients[nth] for nth in wanted], [ctx.routes[nth].reversed() for nth in wanted], ctx.group)
        return None, None, *map(dict(zip(wanted, moved, strict=True)).get, range(len(gradients)))


def _move(tensors: Sequence[Tensor], routes: Sequence[Route], group: dist.ProcessGroup) -> tuple[Tensor, ...]:
    rank = group.rank()
    for route in routes:
        if route.tables is not None:
            route.tables.mark_used()
    outgoing = _Buffer(tensors, [route.source for route in routes], rank)
    incoming = _Buffer(tensors, [route.target for route in routes], rank)
    for peer, nth in outgoing.pieces:
        rows = routes[nth].source.rows[peer]
        outgoing.pieces[peer, nth].copy_(tensors[nth][:, rows.heads, rows.tokens])
    dist.all_to_all_single(incoming.flat, outgoing.flat, incoming.sizes, outgoing.sizes, group=group)
    del outgoing

    def arrivals(nth: int) -> Iterator[tuple[Rows, Tensor]]:
        kept = routes[nth].source.rows[rank]
        for peer, rows in enumerate(routes[nth].target.rows):
            if rows.count:
                piece = tensors[nth][:, kept.heads, kept.tokens] if peer == rank else incoming.pieces[peer, nth]
                yield rows, piece.reshape(len(tensors[nth]), *rows.shape, tensors[nth].shape[3])

    return tuple(_land(tensors[nth], route.target, arrivals(nth)) for nth, route in enumerate(routes))


class _Buffer:
    """Rank by rank, the rows of each tensor. A rank's own rows stay out of it."""

    def __init__(self, tensors: Sequence[Tensor], ends: Sequence[End], rank: int) -> None:
        self.sizes = [0] * len(ends[0].rows)
        shapes = {}
        for peer in range(len(self.sizes)):
            for nth, end in enumerate(ends):
                if peer != rank and end.rows[peer].count:
                    shapes[peer, nth] = len(tensors[nth]), *end.rows[peer].shape, tensors[nth].shape[3]
                    self.sizes[peer] += math.prod(shapes[peer, nth])
        self.flat = tensors[0].new_empty(sum(self.sizes))
        pieces = self.flat.split([math.prod(shape) for shape in shapes.values()])
        self.pieces = {place: piece.view(shapes[place]) for place, piece in zip(shapes, pieces, strict=True)}


def _land(like: Tensor, end: End, arrivals: Iterator[tuple[Rows, Tensor]]) -> Tensor:
    """Rows that come from several ranks are added in the ranks' order, so every run gives the same bits."""
    shape = len(like), end.heads, end.tokens, like.shape[3]
    landed = like.new_zeros(shape, dtype=accumulator_dtype(like) if end.repeats else like.dtype)
    for rows, piece in arrivals:
        if end.repeats:
            landed[:, rows.heads, rows.tokens] += piece
        else:
            landed[:, rows.heads, rows.tokens] = piece
    return landed.to(like.dtype)
