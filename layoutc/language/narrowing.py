"""Narrows a pattern to one layer, or to some heads. The result is made of ordinary nodes, and is stored like any."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from layoutc import limits
from layoutc.expression.program import Builder
from layoutc.language import fields, nodes
from layoutc.language.draws import seed_of_head
from layoutc.language.matrices import MatrixData
from layoutc.language.nodes import Pattern


def in_layer(pattern: Pattern, layer: int | None) -> Pattern:
    """Without `layers`, so that all the layers with one mask share its layouts. It lives as long as `pattern`."""
    if layer is None or not pattern.has_layers:
        return pattern
    known, layer = vars(pattern).setdefault("_by_layer", {}), layer % pattern.layer_cycle
    return known[layer] if layer in known else known.setdefault(layer, _without_layers(pattern, layer))


def _without_layers(node: Pattern, layer: int) -> Pattern:
    if not node.has_layers:
        return node
    if isinstance(node, nodes.Layers):
        return _without_layers(node.parts[layer % len(node.parts)], layer)
    return map_parts(node, lambda part: _without_layers(part, layer))


def narrow_heads(pattern: Pattern, start: int, stop: int) -> Pattern:
    """A pattern for `stop - start` heads, whose head h is head `start + h` of `pattern`."""
    start = fields.integer(start, "start", 0)
    stop = fields.integer(stop, "stop", start + 1, start + limits.MAX_PATTERN_NODES)
    return _narrow(fields.pattern(pattern, "narrow_heads"), range(start, stop))


def _narrow(node: Pattern, heads: range) -> Pattern:
    match node:
        case nodes.Selected(positions=nodes.Every() as every) if every.shift_per_head and heads.start:
            offset = (every.offset + every.shift_per_head * heads.start) % every.every
            return replace(node, positions=replace(every, offset=offset))
        case nodes.Random(per_head=True) if heads.start:
            return nodes.Heads(tuple(replace(node, seed=seed_of_head(node.seed, h), per_head=False) for h in heads))
        case nodes.Matrix(data) if len(data.heads) > 1 and heads != range(len(data.heads)):
            if heads.stop > len(data.heads):
                raise nodes.misfit(node, f"it has {len(data.heads)} heads, but stop is {heads.stop}")
            return nodes.Matrix(MatrixData.from_heads(data.heads[heads.start : heads.stop]), origin=node.origin)
        case nodes.Where(program) if program.reads("h") and heads.start:
            builder = Builder()
            head = builder.add("add", builder.add("h"), builder.constant(heads.start))
            return nodes.Where(builder.finish(builder.include(program, {"h": head})[-1]), origin=node.origin)
        case nodes.Heads(parts):
            return nodes.Heads(tuple(_narrow(parts[head % len(parts)], heads) for head in heads[: len(parts)]))
    return map_parts(node, lambda part: _narrow(part, heads))


def map_parts(node: Pattern, change: Callable[[Pattern], Pattern]) -> Pattern:
    if isinstance(node, nodes.Group):
        parts = tuple(map(change, node.parts))
        return node.join(parts) if isinstance(node, nodes.SetOperation) else replace(node, parts=parts)
    return replace(node, part=change(node.part)) if isinstance(node, nodes.Not | nodes.Block | nodes.Within) else node
