"""What an attention module computes: the user's pattern, within what the model itself allows."""

from __future__ import annotations

from typing import Any

from layoutc.hf.masks import Reach
from layoutc.language import constructors, nodes
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.layout.capacity import length_dependent_node


class Layer:
    """The tag on a self-attention module."""

    def __init__(self, pattern: Pattern, index: int, backend: str, config: Any = None) -> None:
        self.pattern = in_layer(pattern, index)
        self.backend = backend
        self.length_dependent_node = length_dependent_node(self.pattern)
        self.is_relative = _is_relative(self.pattern)
        self.farthest = _farthest(self.pattern)
        self._patterns: dict[tuple[Any, ...], Pattern] = {}
        # torch.compile cannot trace the making of a pattern, so those that the model may ask for are made now.
        for reach in _likely_reaches(config):
            self.within(reach)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of release 0.1.0 lack `farthest`.
        vars(self).update(state, farthest=_farthest(state["pattern"]))

    def within(self, reach: Reach) -> Pattern:
        key = (reach.causal, reach.window, reach.chunk)
        if key not in self._patterns:
            limits = []
            if reach.window is not None:
                limits.append(constructors.window(before=reach.window, after=0 if reach.causal else reach.window))
            elif reach.causal:
                limits.append(constructors.causal())
            if reach.chunk is not None:
                limits.append(constructors.chunks(reach.chunk))
            parts = self.pattern.parts if isinstance(self.pattern, nodes.AllOf) else (self.pattern,)
            self._patterns[key] = constructors.all_(*dict.fromkeys((*parts, *limits)))
        return self._patterns[key]


def _likely_reaches(config: Any) -> list[Reach]:
    reaches = [Reach(True), Reach(False)]
    if isinstance(window := getattr(config, "sliding_window", None), int) and window > 0:
        reaches += [Reach(True, window=window - 1), Reach(False, window=window)]
    if isinstance(chunk := getattr(config, "attention_chunk_size", None), int) and chunk > 0:
        reaches.append(Reach(True, chunk=chunk))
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
