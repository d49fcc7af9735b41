"""Cuts the pairs that only a call's data decides into disjoint *terms*, each of which one atom *drives*.

The driver says how to order the tokens and which tiles can hold a pair. The rest of a term's predicate is evaluated on
the device, for whole tiles from the ranges of their features, and then for each pair of those that stay undecided.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from layoutc.compiler.axis import Axis
from layoutc.compiler.cost import Kernels
from layoutc.compiler.lower import Extent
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
    atoms,
    conjoin,
    disjoin,
    negate,
)
from layoutc.compiler.table import HOLE, TILE
from layoutc.language import nodes
from layoutc.language.inputs import Use, static_part, uses_in
from layoutc.layout.reads import LoweringWithInputs, Picked, Read, Source, source_of


class Term(NamedTuple):
    """The pairs of `driver` that each head's entry of `rests` allows. A single entry serves all heads.

    `orders` are the planner's, for the queries and for the keys: positions as [entries, slots], or None if natural.
    A driver's own order sorts these. In a term that `is_whole`, `rests` are all the pattern's pairs, and the driver
    only orders them.
    """

    driver: Atom | None
    rests: tuple[Predicate, ...]
    orders: tuple[Lookup | None, Lookup | None] = (None, None)
    is_whole: bool = False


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


def fits_one_term(pattern: nodes.Pattern, extent: Extent, heads: int, affords_all_tiles: bool) -> bool:
    """Whether one launch can take all its pairs, in the tiles that the static part's own plan would have.

    Each further launch reads and writes the results again, which for a few tiles in a row costs more than they do.
    """
    wholes, certain = _lowered(pattern, extent, heads)
    drivers = {atom for each in wholes for atom in _drivers(each)}
    if any(isinstance(driver, Picked) and driver.is_mapped for driver in drivers):
        has_one_order = len(drivers) == 1 and affords_all_tiles
    else:
        flags = {driver.feature if isinstance(driver, Chosen) else None for driver in drivers}
        has_one_order = len(flags) == 1 and None not in flags
    if not has_one_order or (len(drivers) == 1 and set(certain) == {NEVER}):
        return False
    if not all(_is_tight(atom) for each in wholes for atom in atoms(each)):
        return False
    planner = Planner(extent, Kernels(), [ALWAYS])
    plans = map(planner.plan, {*map(_from_the_start, certain), *map(_bound, wholes)} - {ALWAYS, NEVER})
    return all(plan[0].ordering == planner.natural and len(plan) == 1 for plan in plans if plan)


def _from_the_start(static: Predicate) -> Predicate:
    """Without the few positions that count from the end, which the planner cannot evaluate."""
    for atom in set(atoms(static)):
        if isinstance(atom, Chosen) and source_of(atom.feature) is Source.FROM_END:
            static = _given(static, atom, NEVER)
    return static


def _is_tight(atom: Atom) -> bool:
    """Whether the extremes of its features tell which tiles of neighbouring tokens it leaves empty."""
    if isinstance(atom, Band):
        features = atom.query, atom.key
        return all(not each.divisor % TILE or (each.modulus is None and each.lookup is None) for each in features)
    return isinstance(atom, Chosen) or (isinstance(atom, Picked) and atom.is_mapped)


def _lowered(pattern: nodes.Pattern, extent: Extent, heads: int) -> tuple[list[Predicate], list[Predicate]]:
    """The pattern and its static part, for each head or for all."""
    lowering = LoweringWithInputs(extent, heads)
    wholes = [lowering.lower(pattern, 0)]
    wholes += [lowering.lower(pattern, head) for head in range(1, heads if lowering.read_head else 1)]
    return wholes, [lowering.lower(static_part(pattern), head) for head in range(len(wholes))]


def terms_of(pattern: nodes.Pattern, extent: Extent, heads: int, is_packed: bool, as_one: bool = False) -> Terms:
    """All of the pattern's pairs but those of its `static_part`. If it `fits_one_term`, `as_one` takes those too."""
    wholes, certain = _lowered(pattern, extent, heads)
    sequence = Read(source=Source.SEQUENCE)
    shared = Band(sequence, sequence, 0, 0) if is_packed else ALWAYS
    drivers = list(dict.fromkeys(atom for each in wholes for atom in _drivers(each)))
    is_causal, uses = all(map(_is_causal, wholes)), uses_in(pattern)
    if as_one:
        rests = tuple(conjoin([each, shared]) for each in (wholes if len(set(wholes)) > 1 else wholes[:1]))
        return Terms(only := (Term(drivers[0], rests, is_whole=True),), only, is_causal, uses)
    planner = Planner(extent, Kernels(), [ALWAYS])

    def cut(owned: Side) -> tuple[Term, ...]:
        ranked = sorted(drivers, key=lambda driver: _rank(driver, owned))
        by_head = [_cut(whole, settled, ranked, shared) for whole, settled in zip(wholes, certain, strict=True)]
        return tuple(
            term
            for driver in (*ranked, None)
            for term in _in_passes(
                driver, [rests.get(driver, _Rest(NEVER, NEVER)) for rests in by_head], planner, extent
            )
        )

    return Terms(cut("query"), cut("key"), is_causal, uses)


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
