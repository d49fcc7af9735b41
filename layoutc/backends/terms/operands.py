"""The tensors that a call's terms read, each made once and through `make`, so that the call can be replayed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from layoutc import limits
from layoutc.backends.call import Call
from layoutc.backends.terms import orders
from layoutc.backends.terms.inputs import named_inputs
from layoutc.compiler.predicate import Atom, Band, Chosen, Lookup, Side
from layoutc.language import nodes
from layoutc.layout.reads import Picked, Read
from layoutc.runtime.tables import tables_for
from layoutc.schedule.fitting import rounded_up
from layoutc.schedule.routes import Route, Shape, Way, sorts

_INDEX_BYTES = 4
_MOST_INDICES = (1 << 31) - 1


def check_indices_fit(count: int, what: str) -> None:
    limits.check_table_bytes(count * _INDEX_BYTES, what)
    if count > _MOST_INDICES:
        raise limits.TableLimitError(f"{what} would have {count:,} entries, which 32 bits cannot index")


class Draws(Protocol):
    """Of `random` among all keys, in so many `blocks`. Each sequence begins a new one."""

    def lists(self, node: nodes.Drawn, block: int, blocks: int, heads: int, k: int) -> Tensor:
        """[batch, heads, blocks, k]."""

    def order(self, block: int, blocks: int, first: int | Tensor, count: int) -> Tensor:
        """In which each block fills `block` slots, for `count` tokens from key `first` on."""


class Operands:
    """`shape` is rounded up, and alone sizes the tables. So calls of nearby lengths share a recording."""

    def __init__(
        self,
        call: Call,
        draws: Draws,
        make: Callable[..., Tensor] = operator.call,
        derive: Callable[..., Any] = operator.call,
    ) -> None:
        self.call, self._make, self._draws = call, make, draws
        self.inputs = named_inputs(call.given)
        self.shape = Shape(call.q.shape[1], call.k.shape[1], rounded_up(call.q.shape[2]), rounded_up(call.k.shape[2]))
        self.queries, self.keys = derive(Tensor.size, call.q, 2), derive(Tensor.size, call.k, 2)
        is_fixed = call.sequences is None or isinstance(call.q_offset, Tensor)
        self.q_offset = call.q_offset if is_fixed else derive(getattr, call.sequences, "q_offset")
        self._made: dict[Hashable, Tensor] = {}

    def _once(self, key: Hashable, function: Callable[..., Tensor], arguments: Callable[[], tuple[Any, ...]]) -> Tensor:
        if key not in self._made:
            self._made[key] = self._make(function, *arguments())
        return self._made[key]

    def heads_of(self, atom: Atom) -> int:
        if isinstance(atom, Picked):
            if isinstance(atom.node, nodes.Drawn):
                return self.shape.heads if atom.node.random.per_head else 1
            return self.inputs[atom.node.name].shape[1]
        if isinstance(atom, Band) and isinstance(atom.query, Read) and atom.query.input:
            return 1 if (ids := self.inputs[atom.query.input]).ndim == 2 else ids.shape[1]
        return 1

    def k_of(self, atom: Picked) -> int:
        """The length of each list."""
        if isinstance(atom.node, nodes.Drawn):
            return min(atom.node.random.per_row, -(-self.shape.keys // atom.key_block))
        return max(self.inputs[atom.node.name].shape[3], 1)

    def blocks_of(self, atom: Picked) -> int:
        cu_seqlens, blocks = self.call.given.cu_seqlens, -(-self.shape.keys // atom.key_block)
        is_aligned = isinstance(atom.node, nodes.Drawn)
        return blocks + rounded_up(cu_seqlens.shape[-1]) if cu_seqlens is not None and is_aligned else blocks

    def base_slots(self, atom: Picked) -> int:
        """Those of the queries, before any sorting."""
        return self.blocks_of(atom) * atom.block if isinstance(atom.node, nodes.Drawn) else self.shape.queries

    def picked(self, atom: Picked) -> Tensor:
        """[batch, heads, rows, columns] of bytes if it is mapped, and otherwise its lists in order."""
        if isinstance(atom.node, nodes.InputMatrix):
            return self._once(atom, Tensor.view, lambda: (self.inputs[atom.node.name], torch.uint8))  # type: ignore[union-attr]

        def arguments() -> tuple[Tensor, int, int]:
            rows = -(-self.base_slots(atom) // atom.block)
            if isinstance(atom.node, nodes.Drawn):
                listed = self._draws.lists(
                    atom.node, atom.block, self.blocks_of(atom), self.heads_of(atom), self.k_of(atom)
                )
            else:
                listed = self.inputs[atom.node.name]
            if atom.is_mapped:
                size = listed.shape[:2].numel() * rows * self.blocks_of(atom)
                limits.check_table_bytes(size, "the map of selected blocks")
            return listed, rows, self.blocks_of(atom)

        return self._once(atom, orders.mapped if atom.is_mapped else orders.in_order, arguments)

    def order(self, route: Route, side: Side) -> Tensor | None:
        """None for the natural one."""
        driver, (first, count, room) = route.term.driver, self._tokens(side)
        if not isinstance(driver, Picked):
            planned = route.term.orders[side == "key"]
            positions = None if planned is None else self._uploaded(planned)
            if not sorts(route.term, side):
                key: Hashable = (planned, _identity(first), count)
                return None if planned is None else self._once(key, orders.planned, lambda: (positions, first, count))
            assert isinstance(driver, Band | Chosen)
            read = driver.key if isinstance(driver, Band) else driver.feature
            assert isinstance(read, Read)
            arguments = (self.inputs[read.input], read.divisor, positions, first, count, room)
            return self._once((read, planned, _identity(first), count), orders.by_value, lambda: arguments)
        base, given = None, self.call.given
        # Any other call that draws has one whole sequence, whose blocks already lie on the tiles.
        if isinstance(driver.node, nodes.Drawn) and (given.cu_seqlens is not None or given.starts is not None):
            check_indices_fit(len(self.call.q) * self.base_slots(driver), "the order of the drawn blocks")
            key = ("aligned", driver.block, _identity(first), count)
            if key not in self._made:
                self._made[key] = self._draws.order(driver.block, self.blocks_of(driver), first, count)
            base = self._made[key]
        if side == "key" or route.way in (Way.TILES, Way.BY_QUERY):
            return base
        listed, count = self.picked(driver), self.base_slots(driver)
        check_indices_fit(2 * listed.shape[:2].numel() * count * listed.shape[3], "the queries of each selected block")
        sorting = (listed, self.blocks_of(driver), driver.block, count, base, route.way is Way.BY_RANK)
        return self._once((driver, route.way), orders.by_choice, lambda: sorting)

    def _uploaded(self, planned: Lookup) -> Tensor:
        call = self.call
        return tables_for(
            call.layout, (planned, planned.values.shape), call.q.device, lambda owner: owner.upload(planned.values)
        )

    def _tokens(self, side: Side) -> tuple[int | Tensor, int, int]:
        """The key that the side's first token stands beside, how many it has, and how many there is room for."""
        return (self.q_offset, self.queries, self.shape.queries) if side == "query" else (0, self.keys, self.shape.keys)


def _identity(first: int | Tensor) -> int | None:
    return None if isinstance(first, Tensor) else first
