"""Copies kernels, and all that they use, out of their modules into the text of one."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

_KERNELS = "layoutc.kernels."


@dataclass
class _Module:
    """Its top-level names: those that it defines, those from other kernel modules, and the rest by their import."""

    lines: list[str]
    defined: dict[str, ast.stmt] = field(default_factory=dict)
    borrowed: dict[str, tuple[str, str]] = field(default_factory=dict)
    imported: dict[str, str] = field(default_factory=dict)


class Gatherer:
    """`definitions` is in an order that Python can run. A name that two modules define gets a prefix in the second."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def add(self, module_name: str, name: str) -> str:
        """Returns the name that the definition has in the gathered text."""
        module = _parse(module_name)
        if name in module.borrowed:
            return self.add(*module.borrowed[name])
        if name in module.imported:
            self.imports.add(module.imported[name])
        if name not in module.defined:
            return name
        if (module_name, name) not in self._names:
            prefix = f"{module_name.rpartition('.')[2]}_" if name in self._names.values() else ""
            self._names[module_name, name] = prefix + name.lstrip("_") if prefix else name
            self.definitions.append(self._copy(module_name, name))
        return self._names[module_name, name]

    def _copy(self, module_name: str, name: str) -> str:
        module, new_name = _parse(module_name), self._names[module_name, name]
        statement = module.defined[name]
        decorators = getattr(statement, "decorator_list", [])
        first = min(node.lineno for node in (statement, *decorators)) - 1
        comment = first
        while comment and module.lines[comment - 1].startswith("#"):
            comment -= 1
        lines = dict(enumerate(module.lines[comment : statement.end_lineno], comment))

        # A number is worth more to a reader than the launcher's code that works it out.
        value = getattr(getattr(sys.modules[module_name], name), "value", None)
        if isinstance(statement, ast.Assign) and type(value) is int:
            return "\n".join([*module.lines[comment:first], f"{new_name} = tl.constexpr({value})"])

        uses = [(use, self.add(module_name, use.id)) for use in _global_uses(statement)]
        for use, renamed in sorted(uses, key=lambda entry: -entry[0].col_offset):
            line = lines[use.lineno - 1].encode()
            lines[use.lineno - 1] = (line[: use.col_offset] + renamed.encode() + line[use.end_col_offset :]).decode()
        keyword = {ast.FunctionDef: "def ", ast.ClassDef: "class "}.get(type(statement), "")
        lines[statement.lineno - 1] = lines[statement.lineno - 1].replace(keyword + name, keyword + new_name, 1)
        return "\n".join(lines.values())


def _global_uses(statement: ast.stmt) -> Iterator[ast.Name]:
    nodes = list(ast.walk(statement))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return (node for node in names if node.id not in local)


@functools.cache
def _parse(module_name: str) -> _Module:
    source = inspect.getsource(sys.modules[module_name])
    module = _Module(source.splitlines())
    for statement in ast.parse(source).body:
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                module.defined[name] = statement
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                module.defined[name] = statement
            case ast.ImportFrom(module=str(origin), names=aliases) if origin.startswith(_KERNELS):
                module.borrowed |= {alias.asname or alias.name: (origin, alias.name) for alias in aliases}
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                start = f"from {statement.module} " if isinstance(statement, ast.ImportFrom) else ""
                for alias in aliases:
                    module.imported[alias.asname or alias.name] = f"{start}import {ast.unparse(alias)}"
    return module
