"""Warns, once in a process, of the parts of a pattern that can have no effect where it is used."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Literal

from layoutc.errors import warn_at_caller
from layoutc.language import nodes
from layoutc.language.nodes import Pattern

_Axis = Literal["heads", "layers"]

_warned: set[Hashable] = set()


def warn_of_unused_heads(pattern: Pattern, heads: int, layer: int | None) -> None:
    """For a layout. One head is what `compile` assumes, so it says nothing of the model."""
    if heads > 1:
        warn_of_unused_entries([pattern], "heads", heads, layer)


def warn_of_unused_entries(patterns: Sequence[Pattern], axis: _Axis, count: int, layer: int | None = None) -> None:
    """Of a list that is longer than `count`, unless its surplus only repeats entries that are used."""
    found = [surplus for pattern in patterns for surplus in _long_lists(pattern, axis, count, range(count), layer)]
    if found:
        (first, entry), noun = found[0], axis if count > 1 else axis.removesuffix("s")
        # Each layer may have a list of its own, and one list may be part of several patterns.
        subjects = (*patterns, *(node for node, _ in found))
        _warn_once(
            {(axis, count, subject.digest) for subject in subjects},
            f"a `{axis}` list has {len(first.parts)} entries for {count} {noun}, so entry {entry} (counting from 0) "
            f"has no effect. Give it at most {count}.",
        )


def _long_lists(
    node: Pattern, axis: _Axis, count: int, reached: Sequence[int], layer: int | None
) -> Iterator[tuple[nodes.Group, int]]:
    """Each with its first lost entry. `reached` holds the heads or layers that follow `node`."""
    if not isinstance(node, nodes.Heads if axis == "heads" else nodes.Layers):
        for part in _parts(node, layer):
            yield from _long_lists(part, axis, count, reached, layer)
        return
    followers: dict[Pattern, list[int]] = {}
    for index in reached:
        followers.setdefault(node.parts[index % len(node.parts)], []).append(index)
    if lost := [entry for entry in range(count, len(node.parts)) if node.parts[entry] not in followers]:
        yield node, lost[0]
    for part, indices in followers.items():
        yield from _long_lists(part, axis, count, indices, layer)


def look_ahead(node: Pattern, layer: int | None) -> str | None:
    """The name of a part that is written to see later keys. A pattern that merely omits `causal` has none."""
    parts = _parts(node, layer)
    match node:
        case nodes.Window() if node.after:
            return "a `window` with `after`"
        case nodes.Neighborhood() if node.tile or max(node.size) > 2:
            return "a `neighborhood`"
        case nodes.Selected("rows" | "global" as axis, nodes.First(first)) if first:
            return f"`{axis}` with `first`"
        case nodes.Selected("columns" | "global" as axis, nodes.Last(last)) if last:
            return f"`{axis}` with `last`"
        case nodes.Flags(axis="rows" | "global" as axis):
            return f"`{axis}` with `input`"
        case nodes.Not():
            return "the complement of `causal`" if isinstance(node.part, nodes.Causal) else None
        case nodes.AllOf() if _is_causal(node, layer):
            return None
        case nodes.AnyOf() if any(isinstance(part, nodes.Causal) for part in parts) and not _is_causal(node, layer):
            return "what it adds to `causal`"
    return next(filter(None, (look_ahead(part, layer) for part in parts)), None)


def _is_causal(node: Pattern, layer: int | None, in_block: bool = False) -> bool:
    """Whether it evidently allows no later key. Within a block, a query sees the rest of its own."""
    match node:
        case nodes.Causal():
            return node.tokens or not in_block
        case nodes.Window():
            return not (node.after or in_block)
        case nodes.Random():
            return node.among == "past" and not in_block
        case nodes.Selected("columns", nodes.First(first)):
            return first <= (0 if in_block else 1)
        case nodes.Block():
            return _is_causal(node.part, layer, in_block=True)
        case nodes.Within():
            return _is_causal(node.part, layer, in_block)
        case nodes.Group():
            of_parts = (_is_causal(part, layer, in_block) for part in _parts(node, layer))
            return any(of_parts) if isinstance(node, nodes.AllOf) else all(of_parts)
    return False


def warn_of_look_ahead(digest: str, part: str, cause: str) -> None:
    """`part` is what `look_ahead` found in the pattern with this digest."""
    _warn_once(
        {digest},
        f"the pattern looks ahead with {part}, but {cause}, so no query sees a later key. "
        "If that is meant, write `pattern & lc.causal()`.",
    )


# torch.compile then calls it while tracing. This is torch.compiler.assume_constant_result, without importing Dynamo.
vars(warn_of_look_ahead)["_dynamo_marked_constant"] = True


def _parts(node: Pattern, layer: int | None) -> tuple[Pattern, ...]:
    if isinstance(node, nodes.Layers) and layer is not None:
        return (node.parts[layer % len(node.parts)],)
    return node._children()


def _warn_once(subjects: set[Hashable], message: str) -> None:
    is_new = _warned.isdisjoint(subjects)
    _warned.update(subjects)
    if is_new:
        warn_at_caller(UserWarning(f"layoutc: {message}"))
