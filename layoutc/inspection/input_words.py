"""A mask's predicate with its inputs by name, where the compiler has their contents."""

from __future__ import annotations

from typing import NoReturn

from layoutc.compiler.lower import Lowering
from layoutc.compiler.predicate import Predicate, conjoin, disjoin
from layoutc.inspection.words import Phrase, describe_predicate
from layoutc.language import nodes
from layoutc.language.inputs import Use
from layoutc.language.narrowing import in_layer
from layoutc.layout.request import Request


def describe_head(request: Request, head: int) -> str:
    """An input is written without its batch and heads axes."""
    lowering = _NamingLowering(request.extent, request.heads)
    return describe_predicate(lowering.lower(in_layer(request.pattern, request.layer), head))


class _NamingLowering(Lowering):
    def lower(self, node: nodes.Pattern, head: int, block: int = 1) -> Predicate:
        if not isinstance(node, nodes.Input):
            return super().lower(node, head, block)
        use, name, offset = Use(node, block), node.name, self.extent.q_offset
        i, j = _divided("i", use.key_block), _divided("j", use.key_block)
        row = _divided(f"(i - {offset})" if offset else "i", use.query_block)
        match node:
            case nodes.Flags(axis=axis):
                sides = {"rows": [i], "columns": [j], "global": [i, j]}[axis]
                return disjoin(_phrase(f"{name}[{side}]") for side in sides)
            case nodes.Groups():
                return conjoin([_phrase(f"{name}[{i}] == {name}[{j}]"), _phrase(f"{name}[{j}] >= 0")])
            case nodes.Selection():
                return _phrase(f"{j} in {name}[{row}]")
        return _phrase(f"{name}[{row}, {j}]")


def _divided(position: str, block: int) -> str:
    return position if block == 1 else f"{position} // {block}"


def _phrase(words: str) -> Phrase:
    def no_entries() -> NoReturn:
        raise AssertionError("a phrase is only described")

    return Phrase(words, 1, 0, False, no_entries)
