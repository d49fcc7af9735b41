"""Cuts the pairs that only a call's data decides into disjoint *terms*, each of which one atom *drives*.

The driver says how to order the tokens and which tiles can hold a pair. The rest of a term's predicate is evaluated on
the device, for whole tiles from the ranges of their features, and then for each pair of those that stay undecided.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import numpy as np

from layoutc.compiler.axis import Axis
from layoutc.compiler.cost import Kernels
from layoutc.compiler.lower import SIDES, Extent, Lowering
from layoutc.compiler.planner import Planner
from layoutc.compiler.predicate import (
    ALWAYS,
    NEVER,
    And,
    Atom,
    Band,
    Chosen,
    Entries,
    Feature,
    Lookup,
    Not,
    Or,
    Predicate,
    Side,
    conjoin,
    disjoin,
    negate,
)
from layoutc.compiler.table import HOLE, TILE
from layoutc.language import nodes
from layoutc.language.inputs import Use, static_part, uses_in
from layoutc.layout.capacity import capacity_for

# From this size on each side, a map of all blocks takes less room than the tensors, and a tile is mostly useful.
_SMALLEST_MAPPED_BLOCK = 16
# A slot's token, its block and a few features.
_BYTES_PER_CHOICE = 24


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


@dataclass(frozen=True)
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


class Term(NamedTuple):
    """The pairs of `driver` that each head's entry of `rests` allows. A single entry serves all heads.

    `orders` are the planner's, for the queries and for the keys: positions as [entries, slots], or None if natural.
    A driver's own order sorts these.
    """

    driver: Atom | None
    rests: tuple[Predicate, ...]
    orders: tuple[Lookup | None, Lookup | None] = (None, None)


class _Rest(NamedTuple):
    """Of one head. `bound` is static, and holds wherever `predicate` does."""

    predicate: Predicate
    bound: Predicate


class Terms(NamedTuple):
    """The same pairs twice: for launches that own queries, and for those that own keys."""

    by_queries: tuple[Term, ...]
    by_keys: tuple[Term, ...]
    is_causal: bool
    uses: tuple[Use, ...]


class _Lowering(Lowering):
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

    def _chosen(self, side: Side, positions: nodes.First | nodes.At | nodes.Every, head: int, block: int) -> Predicate:
        if not isinstance(positions, nodes.At):
            return super()._chosen(side, positions, head, block)
        from_start = super()._chosen(side, nodes.At(tuple(at for at in positions.at if at >= 0)), head, block)
        if not (from_end := [-at for at in positions.at if -self.extent.key_blocks(block) <= at < 0]):
            return from_start
        flags = np.zeros(max(from_end) + 2, np.int32)
        flags[from_end] = 1
        return disjoin([from_start, Chosen(side, Read(block, None, Lookup.of(flags), Source.FROM_END), 1, 1)])


def _no_matrix() -> NoReturn:
    raise AssertionError("only the device has these entries")


def source_of(feature: Feature) -> Source:
    return feature.source if isinstance(feature, Read) else Source.POSITION


def bytes_of_draws(node: nodes.Pattern, tokens: int, block: int = 1) -> int:
    """About how large the device's tables are for one head."""
    if isinstance(node, nodes.Drawn):
        is_mapped = block >= _SMALLEST_MAPPED_BLOCK
        return (tokens // min(block, TILE)) ** 2 if is_mapped else tokens * node.random.per_row * _BYTES_PER_CHOICE
    block *= node.size if isinstance(node, nodes.Block) else 1
    return sum(bytes_of_draws(part, tokens, block) for part in node._children())


def terms_of(pattern: nodes.Pattern, extent: Extent, heads: int, is_packed: bool) -> Terms:
    """All of the pattern's pairs but those of its `static_part`."""
    lowering, static = _Lowering(extent, heads), static_part(pattern)
    wholes = [lowering.lower(pattern, 0)]
    wholes += [lowering.lower(pattern, head) for head in range(1, heads if lowering.read_head else 1)]
    certain = [lowering.lower(static, head) for head in range(len(wholes))]
    sequence = Read(source=Source.SEQUENCE)
    shared = Band(sequence, sequence, 0, 0) if is_packed else ALWAYS

    planner = Planner(extent, Kernels(), [ALWAYS])

    def cut(owned: Side) -> tuple[Term, ...]:
        drivers = dict.fromkeys(atom for each in wholes for atom in _drivers(each))
        ranked = sorted(drivers, key=lambda driver: _rank(driver, owned))
        by_head = [_cut(whole, settled, ranked, shared) for whole, settled in zip(wholes, certain, strict=True)]
        return tuple(
            term
            for driver in (*ranked, None)
            for term in _in_passes(
                driver, [rests.get(driver, _Rest(NEVER, NEVER)) for rests in by_head], planner, extent
            )
        )

    return Terms(cut("query"), cut("key"), all(map(_is_causal, wholes)), uses_in(pattern))


def _in_passes(driver: Atom | None, rests: list[_Rest], planner: Planner, extent: Extent) -> Iterator[Term]:
    """A term for each pass of its static bound's plan. The blocks that a call picks lie in the natural order."""
    rests = rests if len(set(rests)) > 1 else rests[:1]
    plans = [
        () if isinstance(driver, Picked) or bound in (ALWAYS, NEVER) else planner.plan(bound) for _, bound in rests
    ]
    for nth in range(max(1, *map(len, plans))):
        shares, orderings = [], []
        for rest, plan in zip(rests, plans, strict=True):
            share = plan[nth].predicate if nth < len(plan) > 1 else NEVER if nth else ALWAYS
            shares.append(conjoin([rest.predicate, share]))
            orderings.append(plan[nth].ordering if nth < len(plan) else planner.natural)
        if set(shares) != {NEVER}:
            queries = _stacked([each.queries for each in orderings], planner.natural.queries, extent.q_offset)
            keys = _stacked([each.keys for each in orderings], planner.natural.keys, 0)
            yield Term(driver, tuple(shares), (queries, keys))


def _stacked(axes: list[Axis], natural: Axis, offset: int) -> Lookup | None:
    if all(axis is natural for axis in axes):
        return None
    orders = np.full((len(axes), max(len(axis.order) for axis in axes)), HOLE)
    for row, axis in zip(orders, axes, strict=True):
        row[: len(axis.order)] = np.minimum(axis.order + offset, HOLE)
    return Lookup.of(orders)


def _bound(predicate: Predicate) -> Predicate:
    """Without what the planner cannot evaluate, or a tile's features could not tell."""
    if isinstance(predicate, And | Or):
        parts = [_bound(part) for part in predicate.parts]
        return conjoin(parts) if isinstance(predicate, And) else disjoin(parts)
    atom = predicate.atom if isinstance(predicate, Not) else predicate
    is_kept = not isinstance(atom, Entries) and not isinstance(
        atom.key if isinstance(atom, Band) else atom.feature, Read
    )
    return predicate if is_kept else ALWAYS


def _drivers(predicate: Predicate) -> list[Atom]:
    """The atoms that read the call's data, where they allow pairs rather than forbid them."""
    match predicate:
        case And(parts) | Or(parts):
            return [atom for part in parts for atom in _drivers(part)]
        case Picked() | Chosen(feature=Read(source=Source.FLAG)) | Band(query=Read(source=Source.ID)):
            return [predicate]
    return []


def _rank(driver: Atom, owned: Side) -> int:
    """The likely sparsest first. Flagged owned tokens are finished early, which spares them a rounding."""
    if isinstance(driver, Picked):
        return isinstance(driver.node, nodes.InputMatrix)
    return 2 + (driver.side != owned) if isinstance(driver, Chosen) else 4


def _cut(whole: Predicate, certain: Predicate, drivers: list[Atom], shared: Predicate) -> dict[Atom | None, _Rest]:
    rests, exclusions = dict[Atom | None, _Rest](), [shared, negate(certain)]
    for driver in (*drivers, None):
        if driver is not None and driver not in _drivers(whole):
            continue
        rest = whole if driver is None else _given(whole, driver, ALWAYS)
        if _unordered(rest) != _unordered(certain):
            rests[driver] = _Rest(conjoin([rest, *exclusions]), _bound(rest))
        if driver is not None:
            whole = _given(whole, driver, NEVER)
            exclusions.append(Not(driver))
    return rests


def _given(predicate: Predicate, atom: Atom, value: Predicate) -> Predicate:
    if isinstance(predicate, And | Or):
        parts = [_given(part, atom, value) for part in predicate.parts]
        return conjoin(parts) if isinstance(predicate, And) else disjoin(parts)
    return value if predicate == atom else negate(value) if predicate == Not(atom) else predicate


def _unordered(predicate: Predicate) -> object:
    if isinstance(predicate, And | Or):
        return type(predicate), frozenset(map(_unordered, predicate.parts))
    return predicate


def _is_causal(predicate: Predicate) -> bool:
    if isinstance(predicate, And | Or):
        return (any if isinstance(predicate, And) else all)(map(_is_causal, predicate.parts))
    return isinstance(predicate, Band) and predicate.query == predicate.key == Feature() and predicate.low >= 0


def by_choice(driver: Picked) -> Band:
    """What stands for a listed driver where each slot of the queries is there for one of its query's blocks."""
    return Band(replace(driver.features[0], source=Source.CHOICE), driver.features[1], 0, 0)
