"""Writes a program in Python's notation: for people, and where it can for a spec."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.expression.parsing import OPERATORS, parse
from layoutc.expression.program import Program, Step

_MORE_OPERATORS = {ast.Div: "div", ast.Pow: "pow", ast.BitAnd: "bitand", ast.BitOr: "bitor", ast.BitXor: "bitxor"}
_SHIFTS = {ast.LShift: "lshift", ast.RShift: "rshift"}
_SYNTAX: dict[str, Any] = {
    name: kind() for each in (OPERATORS, _MORE_OPERATORS, _SHIFTS) for kind, name in each.items()
}
LOOSER_THAN_PRODUCTS = {"if", *_SYNTAX} - {"mul", "floordiv", "mod", "div", "pow"}


class _Written(NamedTuple):
    """A step that is used twice is written twice, so the size is known before any text is made."""

    tree: Any
    size: int
    depth: int


def written_steps(program: Program, most_parts: int, names: dict[str, str] | None = None) -> list[str | None]:
    """None for those of more parts. `names` renames variables."""
    return [_text(each, most_parts) for each in _trees(program, names or {})]


def text_of(program: Program) -> str | None:
    """What `parse` reads as this very program, if anything."""
    if program.tables or (text := _text(_trees(program, {})[-1], limits.MAX_EXPRESSION_CHARACTERS)) is None:
        return None
    try:
        return text if parse(text).digest == program.digest else None
    except SpecError:
        return None


def _text(written: _Written, most_parts: int) -> str | None:
    return (
        ast.unparse(written.tree)
        if written.size <= most_parts and written.depth <= limits.MAX_EXPRESSION_DEPTH
        else None
    )


def _trees(program: Program, names: dict[str, str]) -> list[_Written]:
    written: list[_Written] = []
    for step in program.steps:
        parts = [written[each] for each in step.operands]
        trees, depths = [part.tree for part in parts], [part.depth for part in parts]
        if step.operation in ("and", "or") and program.steps[step.operands[0]].operation == step.operation:
            trees[:1], depths[0] = trees[0].values, depths[0] - 1
        size = min(1 + sum(part.size for part in parts), 1 + limits.MAX_EXPRESSION_CHARACTERS)
        written.append(_Written(_tree(step, trees, names), size, 1 + max(depths, default=0)))
    return written


def _tree(step: Step, parts: list[Any], names: dict[str, str]) -> ast.expr:
    match _SYNTAX.get(step.operation):
        case ast.boolop() as operator:
            return ast.BoolOp(operator, parts)
        case ast.cmpop() as operator:
            return ast.Compare(parts[0], [operator], parts[1:])
        case ast.unaryop() as operator:
            return ast.UnaryOp(operator, parts[0])
        case ast.operator() as operator:
            return ast.BinOp(parts[0], operator, parts[1])
    if step.operation == "const":
        return ast.Constant(step.value)
    if step.operation == "if":
        return ast.IfExp(*parts)
    if step.operation == "table":
        return ast.Subscript(ast.Name(f"tensor{step.value}"), ast.Tuple(parts) if len(parts) > 1 else parts[0])
    name = ast.Name(names.get(step.operation, step.operation))
    return ast.Call(name, parts, []) if parts else name
