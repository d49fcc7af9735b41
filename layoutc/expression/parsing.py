"""Reads the text of a `where`. Python parses it, and never runs it."""

from __future__ import annotations

import ast
import functools
import reprlib
import warnings

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.expression.program import Builder, Program
from layoutc.expression.ranges import check_ranges

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.USub: "neg",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.And: "and",
    ast.Or: "or",
    ast.Not: "not",
}
_NAMES = ("i", "j", "h", "n")
_GRAMMAR = "Use whole numbers, i, j, h, n, + - * // %, comparisons, and, or, not, abs, min, max and `x if c else y`."
_FIXES: dict[type[ast.AST], str] = {
    ast.BitAnd: "Write `and`.",
    ast.BitOr: "Write `or`.",
    ast.Invert: "Write `not`.",
    ast.Div: "Write // for division, which rounds down.",
}
_TOO_DEEP = f"it nests deeper than the limit of {limits.MAX_EXPRESSION_DEPTH} levels"


def check_length(text: str) -> None:
    if len(text) > limits.MAX_EXPRESSION_CHARACTERS:
        raise _error(f"it is longer than the limit of {limits.MAX_EXPRESSION_CHARACTERS:,} characters")


def parse(text: str) -> Program:
    check_length(text)
    if "#" in text:
        raise _error("an expression takes no comment", "Move it out of the text.")
    try:
        # A line may break anywhere, and Python's warnings are about code that would run.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(" ".join(text.split()), mode="eval")
    except (RecursionError, MemoryError):
        raise _error(_TOO_DEEP) from None
    except (SyntaxError, ValueError) as error:
        fix = "Only a spec has parameters." if "$" in text else _GRAMMAR
        raise _error(f"cannot read {reprlib.repr(text)}: {getattr(error, 'msg', error)}"[:300], fix) from None
    _check_depth(tree)
    builder = Builder()
    program = builder.finish(builder.truth(_read(tree.body, builder)))
    check_ranges(program)
    return program


def _check_depth(tree: ast.AST) -> None:
    level = [tree]
    for _ in range(limits.MAX_EXPRESSION_DEPTH + 3):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise _error(_TOO_DEEP)


def _read(node: ast.expr, builder: Builder) -> int:
    def read(part: ast.expr) -> int:
        return _read(part, builder)

    match node:
        case ast.Constant(int(value)) if not isinstance(value, bool):
            return _number(value, builder)
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))) if not isinstance(value, bool):
            return _number(-value, builder)
        case ast.Name(name) if name in _NAMES:
            return builder.add(name)
        case ast.Name(name):
            raise _error(f"unknown name {reprlib.repr(name)}", "Use i, j, h and n, or in a spec $name for a parameter.")
        case ast.UnaryOp(ast.UAdd(), operand):
            return read(operand)
        case ast.UnaryOp(ast.USub(), operand):
            return builder.add("neg", read(operand))
        case ast.UnaryOp(ast.Not(), operand):
            return builder.add("not", builder.truth(read(operand)))
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            return builder.add(OPERATORS[type(operator)], read(left), read(right))
        case ast.Compare(left, operators, others) if all(type(each) in OPERATORS for each in operators):
            sides = [read(each) for each in (left, *others)]
            tests = (builder.add(OPERATORS[type(each)], *sides[nth : nth + 2]) for nth, each in enumerate(operators))
            return functools.reduce(functools.partial(builder.add, "and"), tests)
        case ast.BoolOp(operator, values):
            return functools.reduce(functools.partial(_join, builder, OPERATORS[type(operator)]), map(read, values))
        case ast.IfExp(test, body, otherwise):
            return builder.add("if", builder.truth(read(test)), read(body), read(otherwise))
        case ast.Call(ast.Name("abs"), [operand], []):
            return builder.add("abs", read(operand))
        case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as operands, []):
            return functools.reduce(functools.partial(builder.add, name), map(read, operands))
    fix = _FIXES.get(type(getattr(node, "op", node)), _GRAMMAR)
    raise _error(f"an expression cannot hold {reprlib.repr(_shown(node))}", fix)


def _shown(node: ast.expr) -> str:
    try:
        return ast.unparse(node)
    except ValueError:  # Python refuses to print integers of thousands of digits.
        return type(node).__name__


def _number(value: int, builder: Builder) -> int:
    if value.bit_length() > 63:
        raise _error("a number does not fit in 64 bits")
    return builder.constant(value)


def _join(builder: Builder, operation: str, left: int, right: int) -> int:
    """Of numbers, `and` and `or` give one of their operands, as in Python."""
    if builder.is_truth(left) and builder.is_truth(right):
        return builder.add(operation, left, right)
    return builder.add("if", builder.truth(left), *((right, left) if operation == "and" else (left, right)))


def _error(problem: str, fix: str | None = None) -> SpecError:
    return SpecError(problem, field="where", fix=fix)
