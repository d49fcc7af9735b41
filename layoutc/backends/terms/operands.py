"""The tensors that a call's terms read, each made once and through `make`, so that the call can be replayed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from layoutc import limits
from layoutc.backends.call import Call
from layoutc.backends.terms import orders
from layoutc.backends.terms.inputs import named_inputs
from layoutc.compiler.predicate import Atom, Band, Chosen, Side
from layoutc.compiler.terms import Picked, Read
from layoutc.language import nodes
from layoutc.schedule.routes import Route, Shape, Way, sorts

# Takes the node, `orders.aligned_blocks`, the block size and the heads. Gives lists: [batch, heads, blocks, k].
Draw = Callable[[nodes.Drawn, Tensor, int, int], Tensor]

_INDEX_BYTES = 4
_MOST_INDICES = (1 << 31) - 1


def check_indices_fit(count: int, what: str) -> None:
    limits.check_table_bytes(count * _INDEX_BYTES, what)
    if count > _MOST_INDICES:
        raise limits.TableLimitError(f"{what} would have {count:,} entries, which 32 bits cannot index")


class Operands:
    def __init__(self, call: Call, make: Callable[..., Tensor], draw: Draw) -> None:
        self.call, self._make, self._draw = call, make, draw
        self.inputs = named_inputs(call.given)
        self.shape = Shape(call.q.shape[1], call.k.shape[1], call.q.shape[2], call.k.shape[2])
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
        return (
            blocks + cu_seqlens.shape[-1] if cu_seqlens is not None and isinstance(atom.node, nodes.Drawn) else blocks
        )

    def base_slots(self, atom: Picked) -> int:
        """Those of the queries, before any sorting."""
        return self.blocks_of(atom) * atom.block if isinstance(atom.node, nodes.Drawn) else self.shape.queries

    def picked(self, atom: Picked) -> Tensor:
        """[batch, heads, rows, columns] of bytes if it is mapped, and otherwise its lists in order."""
        if isinstance(atom.node, nodes.InputMatrix):
            return self._once(atom, Tensor.view, lambda: (self.inputs[atom.node.name], torch.uint8))  # type: ignore[union-attr]

        def arguments() -> tuple[Tensor, int]:
            if isinstance(atom.node, nodes.Drawn):
                listed = self._draw(atom.node, self._aligned_blocks(atom), atom.block, self.heads_of(atom))
            else:
                listed = self.inputs[atom.node.name]
            if atom.is_mapped:
                limits.check_table_bytes(listed.shape[:3].numel() * self.blocks_of(atom), "the map of selected blocks")
            return listed, self.blocks_of(atom)

        return self._once(atom, orders.mapped if atom.is_mapped else orders.in_order, arguments)

    def order(self, route: Route, side: Side) -> Tensor | None:
        """None for the natural one."""
        driver, (first, count) = route.term.driver, self._tokens(side)
        if not isinstance(driver, Picked):
            if not sorts(driver, side):
                return None
            assert isinstance(driver, Band | Chosen)
            read = driver.key if isinstance(driver, Band) else driver.feature
            assert isinstance(read, Read)
            arguments = (self.inputs[read.input], read.divisor, first, count)
            return self._once((read, _identity(first), count), orders.by_value, lambda: arguments)
        base = None
        if isinstance(driver.node, nodes.Drawn):
            check_indices_fit(len(self.call.q) * self.base_slots(driver), "the order of the drawn blocks")
            key = ("aligned", driver.block, _identity(first), count)
            base = self._once(key, orders.aligned, lambda: (self._aligned_blocks(driver), driver.block, first, count))
        if side == "key" or route.way in (Way.TILES, Way.BY_QUERY):
            return base
        listed, count = self.picked(driver), self.base_slots(driver)
        check_indices_fit(2 * listed.shape[:2].numel() * count * listed.shape[3], "the queries of each selected block")
        sorting = (listed, self.blocks_of(driver), driver.block, count, base, route.way is Way.BY_RANK)
        return self._once((driver, route.way), orders.by_choice, lambda: sorting)

    def _tokens(self, side: Side) -> tuple[int | Tensor, int]:
        """The key that the side's first token stands beside, and how many it has."""
        return (self.call.q_offset, self.shape.queries) if side == "query" else (0, self.shape.keys)

    def _aligned_blocks(self, atom: Picked) -> Tensor:
        given = self.call.given
        arguments = (given.k, given.cu_seqlens, given.starts, atom.block, self.blocks_of(atom))
        return self._once(("blocks", atom.block), orders.aligned_blocks, lambda: arguments)


def _identity(first: int | Tensor) -> int | None:
    return None if isinstance(first, Tensor) else first
