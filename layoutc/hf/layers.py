"""What an attention module computes: the user's pattern, within what the model itself allows."""

from __future__ import annotations

from typing import Any

from layoutc.backends.prepare import obstacle_to_sequences
from layoutc.hf.indexers import INDEXED
from layoutc.hf.masks import Reach
from layoutc.language import constructors, nodes
from layoutc.language.drawing import drawn_on_device
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.layout.capacity import length_dependent_node
from layoutc.layout.regions import tail_of

# The attribute of an attention module that holds its Layer, or None for cross-attention.
TAG = "_layoutc_layer"
# The inputs through which a model's own mask reaches `layoutc.attention`.
MARKS, INDICES = "marks", "indices"


class Layer:
    """The tag on a self-attention module."""

    def __init__(self, pattern: Pattern, index: int, backend: str, config: Any = None) -> None:
        self.pattern = in_layer(pattern, index)
        self.backend = backend
        self._study_pattern()
        self._patterns: dict[tuple[Any, ...], Pattern] = {}
        # torch.compile cannot trace the making of a pattern, so those that the model may ask for are made now.
        for reach in _likely_reaches(config):
            self.within(reach)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of earlier releases know less of the pattern, and have shorter keys.
        vars(self).update(state, _patterns={tuple(Reach(*key)): made for key, made in state["_patterns"].items()})
        self._study_pattern()

    def _study_pattern(self) -> None:
        self.length_dependent_node = length_dependent_node(self.pattern)
        self.obstacle_to_sequences = obstacle_to_sequences(drawn_on_device(self.pattern))
        # With `starts`, a negative `at` needs a last query that sees itself, and "staged" takes none at all.
        is_staged = self.backend == "staged" and self.length_dependent_node is not None
        self.may_refuse_starts = is_staged or tail_of(self.pattern) is not None
        self.is_relative = _is_relative(self.pattern)
        self.farthest = _farthest(self.pattern)

    def within(self, reach: Reach) -> Pattern:
        key = tuple(reach)
        if key not in self._patterns:
            parts = self.pattern.parts if isinstance(self.pattern, nodes.AllOf) else (self.pattern,)
            self._patterns[key] = constructors.all_(*dict.fromkeys((*parts, *_limits(reach))))
        return self._patterns[key]


def _limits(reach: Reach) -> list[Pattern]:
    """The model's own mask is their intersection."""
    limits = []
    if reach.window is not None:
        limits.append(constructors.window(before=reach.window, after=0 if reach.causal else reach.window))
    elif reach.causal:
        limits.append(constructors.causal())
    if reach.chunk is not None:
        limits.append(constructors.chunks(reach.chunk))
    if reach.is_indexed:
        limits.append(constructors.selected(input=INDICES, queries=1, keys=1))
    if reach.blocks is not None:
        blocks = constructors.groups(input=MARKS)
        return [constructors.all_(*limits) | (blocks - constructors.causal() if reach.blocks == "ahead" else blocks)]
    if reach.global_tokens == "columns":
        return [constructors.all_(*limits) | constructors.columns(input=MARKS)]
    return [constructors.rows(input=MARKS)] if reach.global_tokens == "rows" else limits


def _likely_reaches(config: Any) -> list[Reach]:
    reaches = [Reach(True), Reach(False), Reach(True, blocks="ahead"), INDEXED]
    if isinstance(window := getattr(config, "sliding_window", None), int) and window > 0:
        reaches += [Reach(True, window - 1), Reach(False, window)]
        reaches += [Reach(True, window - 1, blocks="ahead"), Reach(True, window - 1, blocks="whole")]
    if isinstance(chunk := getattr(config, "attention_chunk_size", None), int) and chunk > 0:
        reaches.append(Reach(True, chunk=chunk))
    if isinstance(widths := getattr(config, "attention_window", None), list):
        for width in set(widths):
            reaches += [Reach(False, width // 2), Reach(False, width // 2, global_tokens="columns")]
        reaches.append(Reach(False, global_tokens="rows"))
    return reaches


def _farthest(node: Pattern, block: int = 1) -> int | None:
    """A bound on how far before its query a key can lie, wherever the sequence starts. None if none is evident."""
    match node:
        case nodes.Window():
            return (node.before * node.dilation + 1) * block - 1
        case nodes.Chunks():
            return node.size * block - 1
        case nodes.Block():
            return _farthest(node.part, block * node.size)
        case nodes.Group():
            bounds = [bound for part in node.parts if (bound := _farthest(part, block)) is not None]
            if isinstance(node, nodes.AllOf):
                return min(bounds, default=None)
            return max(bounds) if len(bounds) == len(node.parts) else None
    return None


def _is_relative(node: Pattern) -> bool:
    """Whether only the distance from query to key matters, and not where the sequence starts."""
    match node:
        case nodes.Not():
            return _is_relative(node.part)
        case nodes.Group():
            return all(map(_is_relative, node.parts))
    return isinstance(node, nodes.Full | nodes.Causal | nodes.Window | nodes.Stride)
