"""The distinct masks among a pattern's heads and layers, each with its plan and its tables."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from layoutc.compiler import planner
from layoutc.compiler.cost import Kernels
from layoutc.compiler.predicate import Predicate
from layoutc.compiler.table import TILE, TileTable
from layoutc.inspection.input_words import describe_head
from layoutc.inspection.rows import Rows
from layoutc.inspection.words import describe_numbers, describe_predicate
from layoutc.language import nodes
from layoutc.layout.build import build_contents
from layoutc.layout.passes import Plan
from layoutc.layout.request import Request, checked_group

_LONGEST_PERIOD = 256


@dataclass(frozen=True)
class Variant:
    """One mask. `uses` lists the (layer, head) that have it, with None for whichever the pattern ignores."""

    request: Request
    predicate: Predicate
    uses: tuple[tuple[int | None, int | None], ...]
    # The request before its inputs were bound.
    written: Request

    def describe(self) -> str:
        if self.written.pattern.inputs:
            return describe_head(self.written, self.uses[0][1] or 0)
        return describe_predicate(self.predicate)

    @property
    def layers(self) -> list[int]:
        return sorted({layer for layer, _ in self.uses if layer is not None})

    @property
    def heads(self) -> list[int]:
        return sorted({head for _, head in self.uses if head is not None})

    def label(self) -> str:
        """Such as "layers 0-4, head 1". Empty if there is nothing to tell apart."""
        groups: dict[tuple[int | None, ...], list[int | None]] = {}
        for layer in dict.fromkeys(layer for layer, _ in self.uses):
            groups.setdefault(tuple(head for other, head in self.uses if other == layer), []).append(layer)
        return "; ".join(
            ", ".join(filter(None, (_listed("layer", layers), _listed("head", heads))))
            for heads, layers in groups.items()
        )

    def build(self) -> Built:
        """Compiles this mask alone, exactly as `compile` would among the others."""
        planned: list[planner.PlannedPass] = []

        def plan_only_this(shared: planner.Planner, predicate: Predicate) -> planner.Plan:
            if predicate != self.predicate:
                return ()
            planned.extend(shared.plan(predicate))
            return tuple(planned)

        passes = max(build_contents(self.request, plan_only_this).plans, key=len)
        return Built(self, tuple(planned), passes)


@dataclass(frozen=True)
class Built:
    """`planned` holds each pass's predicate, and `passes` its table."""

    variant: Variant
    planned: planner.Plan
    passes: Plan

    @property
    def is_reordered(self) -> bool:
        return any(part.is_gathered for part in self.passes)

    @property
    def pairs(self) -> int:
        return sum(count_pairs(part.table) for part in self.passes)

    @property
    def tiles(self) -> int:
        return sum(count_tiles(part.table) for part in self.passes)

    def keys_of(self, query: int) -> np.ndarray:
        """Ascending, for the query at this position."""
        request = self.variant.request
        rows = (Rows(part, request.seq_len, request.kv_len) for part in self.passes)
        return np.sort(np.concatenate([each.partners(np.array([query - request.q_offset])) for each in rows]))

    @property
    def density(self) -> float:
        return self.pairs / (self.variant.request.seq_len * self.variant.request.kv_len)


def count_pairs(table: TileTable) -> int:
    return int(table.pairs_per_row().sum())


def count_tiles(table: TileTable) -> int:
    return int(table.full_per_row().sum()) + len(table.partials)


def wasted_share(pairs: float, tiles: float) -> float:
    """The share of the pairs in visited tiles that is computed only to be masked."""
    return 1 - pairs / (tiles * TILE * TILE) if tiles else 0.0


def find_variants(
    pattern: nodes.Pattern,
    seq_len: int,
    heads: int,
    kv_len: int | None,
    layer: int | None,
    kv_heads: int | None = None,
    inputs: Mapping[str, np.ndarray] | None = None,
) -> list[Variant]:
    """Without a `layer`, a pattern with `layers` is taken through one whole cycle of them."""
    if layer is None and pattern.layer_cycle > _LONGEST_PERIOD:
        raise ValueError(f"the pattern's layers repeat only after more than {_LONGEST_PERIOD}, so choose one layer")
    found: dict[Predicate, Variant] = {}
    kernels = Kernels("portable", checked_group(heads, kv_heads))
    for nth in range(pattern.layer_cycle) if layer is None else [layer]:
        written = Request.checked(pattern, seq_len, heads, kv_len, None, nth, kernels)
        request = written.bound(inputs, kernels.group)
        predicates, depends_on_head = request.lower()
        for head, predicate in enumerate(predicates):
            variant = found.get(predicate, Variant(request, predicate, (), written))
            use = (request.layer, head if depends_on_head else None)
            found[predicate] = replace(variant, uses=(*variant.uses, use))
    return list(found.values())


def of_heads(variants: list[Variant], heads: Collection[int] | None) -> list[Variant]:
    """Those that any of `heads` has, or all of them."""
    if not heads:
        return variants
    if max(heads) >= variants[0].request.heads:
        raise ValueError(f"there is no head {max(heads)} among {variants[0].request.heads}: heads count from 0")
    return [variant for variant in variants if any(head is None or head in heads for _, head in variant.uses)]


def _listed(noun: str, numbers: Sequence[int | None]) -> str:
    known = [number for number in numbers if number is not None]
    return f"{noun}{'s' * (len(known) > 1)} {describe_numbers(known, most=4)}" if known else ""
