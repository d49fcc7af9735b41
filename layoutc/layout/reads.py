"""The atoms that read a call's data, and the lowering of a pattern that has them."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from layoutc.compiler.lower import SIDES, Lowering
from layoutc.compiler.predicate import (
    UNBOUNDED,
    Band,
    Chosen,
    Entries,
    Feature,
    Lookup,
    Predicate,
    Side,
    disjoin,
)
from layoutc.compiler.table import TILE
from layoutc.language import nodes
from layoutc.language.inputs import Use
from layoutc.layout.capacity import capacity_for

# From this size on each side, a map of all blocks takes less room than the tensors, and a tile is mostly useful.
_SMALLEST_MAPPED_BLOCK = 16
# A slot's token, its block and a few features.
_BYTES_PER_CHOICE = 24
_BYTES_PER_TILE = 8


class Source(enum.IntEnum):
    """What a feature is made from, in blocks of its divisor."""

    POSITION = 0
    # The last block of a sequence is 1.
    FROM_END = 1
    # Where the token's sequence begins.
    SEQUENCE = 2
    # Along the call's own axis.
    INDEX = 3
    # Counted through all of a row's sequences, each of which begins a new block.
    ALIGNED = 4
    # The block of keys that a query was put in this slot for.
    CHOICE = 5
    FLAG = 6
    # Equal on both sides only if it is not negative. Kernels compare its two halves.
    ID = 7
    HIGH_ID = 8


@dataclass(frozen=True, kw_only=True)
class Read(Feature):
    source: Source = Source.POSITION
    input: str = ""


@dataclass(frozen=True, kw_only=True)
class Picked(Entries):
    """The blocks that a call's `matrix` marks, that its `selected` lists, or that the device draws."""

    node: nodes.InputMatrix | nodes.Selection | nodes.Drawn
    key_block: int

    @property
    def is_mapped(self) -> bool:
        """Whether it is looked up in a map of all blocks, rather than searched for in a row's list."""
        return isinstance(self.node, nodes.InputMatrix) or min(self.block, self.key_block) >= _SMALLEST_MAPPED_BLOCK

    @property
    def features(self) -> tuple[Read, Read]:
        """A query's row, and a key's column."""
        source = Source.ALIGNED if isinstance(self.node, nodes.Drawn) else Source.INDEX
        return Read(self.block, source=source), Read(self.key_block, source=source)


class LoweringWithInputs(Lowering):
    def lower(self, node: nodes.Pattern, head: int, block: int = 1) -> Predicate:
        match node:
            case nodes.Flags():
                flag = Read(block, source=Source.FLAG, input=node.name)
                return disjoin(Chosen(side, flag, 1, 1) for side in SIDES[node.axis])
            case nodes.Groups():
                ids = Read(block, source=Source.ID, input=node.name)
                return Band(ids, ids, 0, 0)
            case nodes.InputMatrix() | nodes.Selection():
                use, queries, keys = Use(node, block), self.extent.queries, self.extent.keys
                down, across = min(use.query_block, capacity_for(queries)), min(use.key_block, capacity_for(keys))
                return Picked("", down, 0, False, _no_matrix, node=node, key_block=across)
            case nodes.Drawn():
                block = min(block, self.extent.keys)
                return Picked("", block, 0, True, _no_matrix, node=node, key_block=block)
        return super().lower(node, head, block)

    def _chosen(self, side: Side, positions: nodes.Positions, head: int, block: int) -> Predicate:
        if isinstance(positions, nodes.Last) and positions.last:
            return Chosen(side, Read(block, source=Source.FROM_END), 1, min(positions.last, UNBOUNDED))
        if not isinstance(positions, nodes.At):
            return super()._chosen(side, positions, head, block)
        from_start = super()._chosen(side, nodes.At(tuple(at for at in positions.at if at >= 0)), head, block)
        if not (from_end := [-at for at in positions.at if -self.extent.key_blocks(block) <= at < 0]):
            return from_start
        flags = np.zeros(max(from_end) + 2, np.int32)
        flags[from_end] = 1
        return disjoin([from_start, Chosen(side, Read(block, None, Lookup.of(flags), source=Source.FROM_END), 1, 1)])


def _no_matrix() -> NoReturn:
    raise AssertionError("only the device has these entries")


def source_of(feature: Feature) -> Source:
    return feature.source if isinstance(feature, Read) else Source.POSITION


def bytes_of_all_tiles(tokens: int, block: int = TILE) -> int:
    """About how large one head's tables are if any tile may be listed, from a map of such blocks."""
    return (tokens // TILE) ** 2 * _BYTES_PER_TILE + (tokens // min(block, TILE)) ** 2


def bytes_of_draws(node: nodes.Pattern, tokens: int, block: int = 1) -> int:
    """About how large the device's tables are for one head."""
    if isinstance(node, nodes.Drawn):
        is_mapped = block >= _SMALLEST_MAPPED_BLOCK
        return bytes_of_all_tiles(tokens, block) if is_mapped else tokens * node.random.per_row * _BYTES_PER_CHOICE
    block *= node.size if isinstance(node, nodes.Block) else 1
    return sum(bytes_of_draws(part, tokens, block) for part in node._children())
