"""Binds a pattern without `layers` to lengths and a head, which leaves a predicate."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, replace

import numpy as np
from scipy import sparse

from layoutc import limits
from layoutc.compiler.expressions.lowering import Binding, lower_program
from layoutc.compiler.placing import Placement
from layoutc.compiler.predicate import (
    ALWAYS,
    NEVER,
    UNBOUNDED,
    Band,
    Chosen,
    Entries,
    Feature,
    Lookup,
    Predicate,
    Side,
    conjoin,
    disjoin,
    negate,
)
from layoutc.errors import SpecError
from layoutc.expression.operations import Undefined
from layoutc.language import nodes
from layoutc.language.draws import draw_keys
from layoutc.language.inputs import missing


@dataclass(frozen=True)
class Extent:
    """Queries at positions q_offset to q_offset + queries - 1, and keys from 0."""

    queries: int
    keys: int
    q_offset: int

    def query_blocks(self, block: int) -> range:
        return range(self.q_offset // block, (self.q_offset + self.queries - 1) // block + 1)

    def key_blocks(self, block: int) -> int:
        return -(-self.keys // block)


class Lowering:
    """Lowers patterns for one extent. `read_head` tells whether a result so far depended on the head."""

    def __init__(self, extent: Extent, heads: int, place: str = "") -> None:
        self.extent = extent
        self._place = place
        self.heads = heads
        self.read_head = False
        self._draws: dict[str, Entries] = {}
        self._programs: dict[tuple[str, Binding], Predicate] = {}
        self._inner: dict[Extent, Lowering] = {}

    def lower(self, node: nodes.Pattern, head: int, block: int = 1) -> Predicate:
        match node:
            case nodes.Full():
                return ALWAYS
            case nodes.Causal():
                return _distance(1 if node.tokens else block, 0, UNBOUNDED)
            case nodes.Window():
                reach = _distance(block, -node.after * node.dilation, node.before * node.dilation)
                return conjoin([reach, _same_residue(block, node.dilation)])
            case nodes.Chunks():
                return _distance(min(block * node.size, UNBOUNDED), 0, 0)
            case nodes.Stride():
                return _same_residue(block, node.every)
            case nodes.Selected():
                return disjoin(self._chosen(side, node.positions, head, block) for side in SIDES[node.axis])
            case nodes.Random():
                return self._random(node, head, block)
            case nodes.Neighborhood():
                return self._neighborhood(node, block)
            case nodes.Matrix():
                return self._matrix(node, head, block)
            case nodes.Where():
                return self._where(node, head, block)
            case nodes.Input():
                raise missing(node.name)
            case nodes.Not():
                return negate(self.lower(node.part, head, block))
            case nodes.Block():
                return self.lower(node.part, head, min(block * node.size, UNBOUNDED))
            case nodes.Within():
                return self._placed(node, head, block)
            case nodes.Heads():
                self.read_head |= len(set(node.parts)) > 1 or (block > 1 and len(node.parts) > 1)
                return self.lower(node.parts[head % len(node.parts)], head, block)
            case nodes.SetOperation():
                # Equal patterns share a cache entry, so the order they were written in must not reach the plan.
                parts = [self.lower(part, head, block) for part in sorted(node.parts, key=lambda part: part.digest)]
                return disjoin(parts) if isinstance(node, nodes.AnyOf) else conjoin(parts)
        raise TypeError(f"cannot compile a {type(node).__name__} node")

    def _chosen(self, side: Side, positions: nodes.Positions, head: int, block: int) -> Predicate:
        match positions:
            case nodes.First(count):
                return _within(side, Feature(block), 0, count)
            case nodes.Last(count):
                length = self.extent.key_blocks(block)
                return _within(side, Feature(block), max(length - count, 0), length)
            case nodes.At(listed):
                length = self.extent.key_blocks(block)
                end = length if side == "key" else self.extent.query_blocks(block).stop
                inside = [at for at in (at + length if at < 0 else at for at in listed) if 0 <= at < end]
                flags = np.zeros(max(inside, default=0) + 2, np.int32)
                flags[inside] = 1
                return Chosen(side, Feature(block, lookup=Lookup.of(flags)), 1, 1) if inside else NEVER
        self.read_head |= positions.shift_per_head % positions.every != 0
        if positions.width >= positions.every:
            return ALWAYS
        residue = Feature(block, min(positions.every, UNBOUNDED))
        begin = (positions.offset + positions.shift_per_head * head) % positions.every
        end = begin + positions.width
        if end <= positions.every:
            return _within(side, residue, begin, end)
        return negate(_within(side, residue, end - positions.every, begin))

    def _placed(self, node: nodes.Within, head: int, block: int) -> Predicate:
        length, (queries, keys, q_offset) = self.extent.key_blocks(block), astuple(self.extent)
        bounds = node.start, length if node.stop is None else node.stop
        start, stop = (max(bound + length, 0) if bound < 0 else bound for bound in bounds)
        begin, end = min(start * block, UNBOUNDED), min(max(stop, start) * block, UNBOUNDED)
        first_query, queries_end = max(q_offset, begin), min(q_offset + queries, end)
        has_pairs = first_query < queries_end and begin < keys
        # The part is lowered even without pairs, so that a grid or a matrix that does not fit always says so.
        extent = Extent(
            *((queries_end - first_query, end - begin, first_query - begin) if has_pairs else (1, end - begin, 0))
        )
        inner = self._inner.setdefault(extent, Lowering(extent, self.heads, " inside the bounds of its `within`"))
        predicate = inner.lower(node.part, head, block)
        self.read_head |= inner.read_head
        if not has_pairs:
            return NEVER
        placed = Placement(begin, end, q_offset + queries, keys)(predicate)
        covers_all = not begin and end >= max(keys, q_offset + queries)
        bounds_of_sides = [_within(side, Feature(block), start, stop) for side in SIDES["global"]]
        return placed if covers_all else conjoin([placed, *bounds_of_sides])

    def _random(self, node: nodes.Random, head: int, block: int) -> Predicate:
        self.read_head |= node.per_head
        keys = self.extent.key_blocks(block)
        stream = head if node.per_head else 0
        name = f"{node.digest} head {stream} block {block}"
        blocks = self.extent.query_blocks(block)
        draws = len(blocks) * min(node.per_row, keys) * (self.heads if node.per_head else 1)
        limits.check_table_bytes(draws * np.dtype(np.int64).itemsize, "the draws of a `random` node")

        def draw() -> sparse.csr_array:
            rows = np.arange(blocks.start, blocks.stop)
            candidates = np.minimum(rows + 1, keys) if node.among == "past" else np.full(len(rows), keys)
            drawn = draw_keys(node.seed, stream, rows, candidates, node.per_row)
            if drawn.shape[1] < keys:
                drawn.resize(len(rows), keys)
            return drawn

        return self._draws.setdefault(name, Entries(name, block, blocks.start, True, draw))

    def _neighborhood(self, node: nodes.Neighborhood, block: int) -> Predicate:
        cells = math.prod(node.grid)
        keys, queries_end = self.extent.key_blocks(block), self.extent.query_blocks(block).stop
        if cells != keys or queries_end > cells:
            found = f"there are {keys} for the keys" if cells != keys else f"the queries run to {queries_end}"
            raise nodes.misfit(node, f"{list(node.grid)} holds {cells} {_units(block)}, but {found}{self._place}")
        axes = []
        tiles = node.tile or (1,) * len(node.grid)
        for length, size, dilation, tile in zip(node.grid, node.size, node.dilation, tiles, strict=True):
            cells //= length
            axes.append(_grid_axis(block * cells, length, size, min(dilation, length), tile, node.edges == "shift"))
        return conjoin(axes)

    def _matrix(self, node: nodes.Matrix, head: int, block: int) -> Predicate:
        data = node.data
        if len(data.heads) not in (1, self.heads):
            raise nodes.misfit(node, f"it has {len(data.heads)} heads, but {self.heads} were asked for")
        self.read_head |= len(data.heads) > 1
        rows, columns = data.shape
        blocks, keys = self.extent.query_blocks(block), self.extent.key_blocks(block)
        rows_are_positions = rows == blocks.stop or blocks.stop < rows == columns
        rows_are_queries = rows == len(blocks) and self.extent.q_offset % block == 0
        if columns != keys or not (rows_are_positions or rows_are_queries):
            raise nodes.misfit(
                node, f"it is {rows} x {columns}, but the lengths need {blocks.stop} x {keys} {_units(block)}"
            )
        entries = data.heads[head % len(data.heads)]
        first_equal_head = next(index for index, other in enumerate(data.heads) if other is entries)
        name = f"{data.digest} head {first_equal_head}"
        return Entries(name, block, 0 if rows_are_positions else blocks.start, False, lambda: entries)

    def _where(self, node: nodes.Where, head: int, block: int) -> Predicate:
        if not self.extent.keys:
            return NEVER
        reads_head = node.data.reads("h")
        self.read_head |= reads_head
        binding = Binding(self.extent.query_blocks(block), self.extent.key_blocks(block), head * reads_head, block)

        def misfit(error: Undefined) -> SpecError:
            head_words = f" in head {head}" * reads_head
            return nodes.misfit(node, f"at {binding.keys} {_units(block)}{head_words}, {error}")

        if (key := (node.digest, binding)) not in self._programs:
            self._programs[key] = lower_program(node.data, binding, misfit)
        return self._programs[key]


SIDES: dict[str, tuple[Side, ...]] = {"columns": ("key",), "rows": ("query",), "global": ("query", "key")}


def _units(block: int) -> str:
    return "tokens" if block == 1 else f"blocks of {block} tokens"


def _distance(block: int, low: int, high: int) -> Band:
    return Band(Feature(block), Feature(block), max(low, -UNBOUNDED), min(high, UNBOUNDED))


def _same_residue(block: int, modulus: int) -> Predicate:
    residue = Feature(block, min(modulus, UNBOUNDED))
    return ALWAYS if modulus == 1 else Band(residue, residue, 0, 0)


def _within(side: Side, feature: Feature, begin: int, end: int) -> Predicate:
    end = min(end, UNBOUNDED)
    return Chosen(side, feature, begin, end - 1) if begin < end else NEVER


def _grid_axis(pitch: int, length: int, size: int, dilation: int, tile: int, shifts_at_edges: bool) -> Predicate:
    """One axis of a neighborhood. A dilated axis is `dilation` interleaved axes, one for each residue."""
    before, after, tiles = min(size // 2, length), min((size - 1) // 2, length), -(-length // tile)
    step, residue = np.divmod(np.arange(length) // min(tile, length), dilation)
    centre = step
    if shifts_at_edges:
        steps_in_class = (tiles - residue + dilation - 1) // dilation
        centre = np.minimum(np.maximum(step, before), np.maximum(steps_in_class - 1 - after, 0))

    coordinate = Feature(min(pitch, UNBOUNDED), length)
    tile_label = coordinate.written("@") + f" // {tile}" * (tile > 1)
    step_label = tile_label + f" // {dilation}" * (dilation > 1)

    def feature(values: np.ndarray, label: str) -> Feature:
        return replace(coordinate, lookup=Lookup.of(values), label=label)

    query = feature(centre, step_label if np.array_equal(centre, step) else f"centre({step_label})")
    own_class = feature(residue, f"{tile_label} % {dilation}")
    near = Band(query, feature(step, step_label), -after, before, int(step[-1]) + 1, min(tile, length))
    return near if dilation == 1 else conjoin([near, Band(own_class, own_class, 0, 0)])
