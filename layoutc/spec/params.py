"""A spec's parameters: `$name` in place of a value, and sums and differences such as `$stride - $summary`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from layoutc.spec import scalars
from layoutc.spec.syntax import CHARACTERS_PER_VALUE
from layoutc.spec.values import Value, normal_name, quote, suggest

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
REFERENCE = re.compile(rf"\s*\$({NAME})\s*")
_OPERAND = rf"\${NAME}|{scalars.WITH_UNIT}|[0-9]+"
_TERM = re.compile(rf"([-+]?)\s*({_OPERAND})")
SUM = re.compile(rf"[-+]?\s*({_OPERAND})(\s*[-+]\s*({_OPERAND}))*")
_LONGEST_SUM = 200


class Params:
    """`spend` is told how many values each reference stands for, and may refuse."""

    def __init__(
        self, declared: Value | None, overrides: Mapping[str, Value], spend: Callable[[int, Value], None]
    ) -> None:
        defaults = named_values(declared)
        for default in defaults.values():
            for entry in default.content if isinstance(default.content, list) else [default]:
                if isinstance(entry.content, str) and entry.content.lstrip("-+ ").startswith("$"):
                    raise entry.place.error("a default cannot refer to a parameter", "Write the sum where it is used.")
        for name, override in overrides.items():
            if name not in defaults:
                fix = suggest(name, defaults) if defaults else "The spec has no `params`."
                raise override.place.error(f"unknown parameter {quote(name)}", fix)
        self._values = {**defaults, **overrides}
        self._unread_overrides = dict(overrides)
        self._spend = spend

    def resolve(self, value: Value) -> Value:
        """`value` with its parameters filled in. A bare `$name` keeps the place where its value was given."""
        if isinstance(value.content, list):
            return Value([self._resolve_scalar(entry) for entry in value.content], value.place)
        return self._resolve_scalar(value)

    def resolve_path(self, value: Value) -> Value:
        """As `resolve`, but a $ within a longer name is only a character."""
        is_reference = isinstance(value.content, str) and REFERENCE.fullmatch(value.content)
        return self._resolve_scalar(value) if is_reference else value

    def resolve_within_text(self, value: Value) -> str:
        """With each parameter's whole number in brackets."""

        def number(reference: re.Match[str]) -> str:
            return f"({scalars.integer(self._lookup(reference[1], value))})"

        return re.sub(rf"\$({NAME})", number, scalars.text(value))

    def check_overrides_were_read(self) -> None:
        for name, override in self._unread_overrides.items():
            raise override.place.error(
                "the spec declares this parameter but never uses it, so setting it would change nothing",
                f"Write ${name} in its pattern.",
            )

    def _resolve_scalar(self, value: Value) -> Value:
        if not isinstance(value.content, str) or "$" not in value.content:
            return value
        if reference := REFERENCE.fullmatch(value.content):
            return self._lookup(reference[1], value)
        if len(value.content) > _LONGEST_SUM or not SUM.fullmatch(value.content.strip()):
            raise value.expected("$name, or a sum such as `$a - $b + 1`", "Only + and - are supported.")
        total = 0
        for sign, operand in _TERM.findall(value.content):
            term = self._lookup(operand[1:], value) if operand.startswith("$") else Value(operand, value.place)
            total += -scalars.integer(term) if sign == "-" else scalars.integer(term)
        return Value(str(total), value.place)

    def _lookup(self, name: str, reference: Value) -> Value:
        name = normal_name(name)
        if name not in self._values:
            fix = suggest(name, self._values) if self._values else "Declare it under `params`."
            raise reference.place.error(f"unknown parameter {quote(name)}", fix)
        value = self._values[name]
        if value.content is None:
            raise value.place.error("the parameter has no value", "Give it a default, or set it when loading the spec.")
        self._unread_overrides.pop(name, None)
        self._spend(_weight(value), reference)
        return value


def _weight(value: Value) -> int:
    if isinstance(value.content, list):
        return sum(map(_weight, value.content))
    return 1 + len(value.content or "") // CHARACTERS_PER_VALUE


def named_values(mapping: Value | None) -> dict[str, Value]:
    """The entries of a `params` or `with` mapping, each a scalar or a flat list."""
    if mapping is None or mapping.content is None:
        return {}
    if not isinstance(mapping.content, dict):
        raise mapping.expected("a mapping of parameter names to values", "Write it as {keys: 256}.")
    for name, value in mapping.content.items():
        if not re.fullmatch(NAME, name):
            raise value.place.error(
                f"{quote(name)} is not a parameter name",
                "Write `name: value`, with letters, digits and underscores in the name and no $.",
            )
        for entry in value.content if isinstance(value.content, list) else [value]:
            if isinstance(entry.content, list | dict):
                raise entry.expected("a number, a boolean, text or a list of numbers")
    return mapping.content
