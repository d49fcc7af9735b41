"""Parses YAML into values. It works on parser events, so nothing is constructed and no alias is ever copied."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.spec.values import MAX_NESTING, TOO_DEEP, Place, Value, add_entry, normal_name, quote

# Expansion may yield as many values as the largest spec has bytes, which is ample for the limit on nodes.
MAX_VALUES = limits.MAX_SPEC_BYTES
CHARACTERS_PER_VALUE = 64
TOO_MANY = (
    "with its aliases, parameters and `use` expanded, the spec passes the limit of "
    f"{limits.MAX_PATTERN_NODES:,} nodes or {MAX_VALUES:,} values"
)

_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq"))}
_UNPRINTABLE = re.compile("[^\t\n\x20-\x7e\x85\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_SPACE_FIX = "Replace the no-break space with a plain one."
_SYNTAX_FIXES = (
    (re.compile("\xa0"), _SPACE_FIX),
    (re.compile(r"^\s*```"), "Remove the Markdown fence."),
    (re.compile(r"(^|\s)(//|/\*)"), "Comments start with #."),
    (re.compile(r"\\u[dD][89a-fA-F]"), "Write the character itself, in place of its surrogate escapes."),
    # Last, because JSON may be indented with tabs.
    (re.compile(r"^ *\t"), "Indent with spaces: YAML does not allow tabs."),
)


@dataclass(frozen=True)
class Document:
    root: Value
    value_count: int


def parse(text: str, file: str) -> Document:
    if unprintable := _UNPRINTABLE.search(text):
        raise Place(file, text.count("\n", 0, unprintable.start()) + 1).error(
            f"holds the control character {unprintable[0]!r}", "A spec is a YAML or JSON text file."
        )
    try:
        return _Composer(yaml.parse(text, _LOADER), file).only_document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None
    except UnicodeDecodeError:
        raise SpecError("a tag holds % escapes that are not UTF-8", fix="Remove the tag.", file=file) from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> SpecError:
    lines = text.rstrip("\n").split("\n")
    marks = [min(mark.line + 1, len(lines)) for mark in (error.problem_mark, error.context_mark) if mark]
    # The parser may look ahead as far as its own limit before it yields the event that passes ours.
    if "nesting depth" in str(error.problem):
        return Place(file, marks[0]).error(TOO_DEEP)
    # A parser often trips on the line after the cause, and a first line of plain text swallows those that follow.
    suspects = [*marks, *(line - 1 for line in marks if line > 1), 1]
    context = f" {error.context} that starts on line {marks[-1]}" if error.context and len(set(marks)) > 1 else ""
    fix = next(
        (fix for cause, fix in _SYNTAX_FIXES for line in suspects if cause.search(lines[line - 1])),
        "Check the indentation, brackets, commas and quotes up to this line.",
    )
    return Place(file, marks[0] if marks else None).error(f"not valid YAML or JSON: {error.problem}{context}", fix)


class _Composer:
    def __init__(self, events: Iterator[Any], file: str) -> None:
        self._events = events
        self._file = file
        self._value_count = 0
        # An anchor is None while its own value is being read.
        self._anchors: dict[str, Document | None] = {}

    def only_document(self) -> Document:
        root = None
        for event in self._events:
            if not isinstance(event, yaml.DocumentStartEvent):
                continue
            first = next(self._events)
            value = self._value(first, Place(self._file, _line(first)), 0)
            if value.content is None:
                continue
            if root is not None:
                raise Place(self._file, _line(event)).error(
                    "a second YAML document starts here", "Keep one spec in a file, and join files with `use`."
                )
            root = value
        if root is None:
            raise Place(self._file, 1).error("the spec is empty", "The shortest one is `pattern: causal`.")
        return Document(root, self._value_count)

    def _value(self, event: Any, place: Place, depth: int) -> Value:
        if depth > MAX_NESTING:
            raise Place(self._file, place.line).error(TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), place)
        if event.tag not in _PLAIN_TAGS:
            raise place.error(f"the tag {quote(event.tag)} has no meaning in a spec", "Remove it.")
        if event.anchor:
            self._anchors[event.anchor] = None
        count_before = self._value_count
        self._value_count += 1
        if isinstance(event, yaml.ScalarEvent):
            value = Value(None if not event.style and event.value in _NULLS else event.value, place)
            self._value_count += len(event.value) // CHARACTERS_PER_VALUE
        elif isinstance(event, yaml.SequenceStartEvent):
            value = Value(self._list(place, depth), place)
        else:
            value = Value(self._mapping(place, depth), place)
        if event.anchor:
            self._anchors[event.anchor] = Document(value, self._value_count - count_before)
        return value

    def _alias(self, name: str, place: Place) -> Value:
        if name not in self._anchors:
            raise place.error(f"the alias {quote(name)} has no anchor", "Define the anchor with & before its alias.")
        target = self._anchors[name]
        if target is None:
            raise place.error(f"the alias {quote(name)} refers to a value that contains it", "Remove the alias.")
        self._value_count += target.value_count
        if self._value_count > MAX_VALUES:
            raise place.error(TOO_MANY)
        return Value(target.root.content, place)

    def _list(self, place: Place, depth: int) -> list[Value]:
        entries: list[Value] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            entries.append(self._value(event, place.child(len(entries), _line(event)), depth + 1))
        return entries

    def _mapping(self, place: Place, depth: int) -> dict[str, Value]:
        entries: dict[str, Value] = {}
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise Place(self._file, _line(key), place.parent, place.step).error(
                    "a key must be a plain name", "Check for doubled braces; a parameter is written $name."
                )
            key_place = place.child(key.value, _line(key))
            if not key.style and key.value[:1].isspace():
                raise key_place.error("this key looks indented further than YAML reads it", _SPACE_FIX)
            value = self._value(next(self._events), key_place, depth + 1)
            add_entry(entries, normal_name(key.value), value)
        return _merged(entries)


def _merged(entries: dict[str, Value]) -> dict[str, Value]:
    """Applies YAML's merge key: a mapping's own keys win, then those of the earlier source."""
    if (merge := entries.pop("<<", None)) is not None:
        for source in merge.content if isinstance(merge.content, list) else [merge]:
            if not isinstance(source.content, dict):
                raise source.expected("a mapping to merge")
            for name, value in source.content.items():
                entries.setdefault(name, value)
    return entries


def _line(event: Any) -> int:
    return event.start_mark.line + 1
