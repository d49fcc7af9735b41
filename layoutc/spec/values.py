"""The values of a spec, each with the place where it was written."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from layoutc import limits
from layoutc.errors import SpecError

# A level of a pattern takes a mapping and a list; the top of the spec and a leaf's options take a few more.
MAX_NESTING = 2 * limits.MAX_PATTERN_DEPTH + 4
TOO_DEEP = f"the spec nests deeper than the limit of {limits.MAX_PATTERN_DEPTH} levels"


@dataclass(slots=True)
class Place:
    file: str | None
    line: int | None = None
    parent: Place | None = None
    step: str | int | None = None

    def child(self, step: str | int, line: int | None = None) -> Place:
        return Place(self.file, line, self, step)

    def field(self) -> str:
        """The way here from the top of the spec, as in pattern.any[0].window."""
        if self.parent is None or self.step is None:
            return ""
        if isinstance(self.step, int):
            return f"{self.parent.field()}[{self.step}]"
        name = self.step if self.step.isidentifier() and len(self.step) <= _LONGEST_QUOTE else quote(self.step)
        return f"{self.parent.field()}.{name}".removeprefix(".")

    def error(self, problem: str, fix: str | None = None) -> SpecError:
        return SpecError(problem, field=self.field() or None, fix=fix, file=self.file, line=self.line)


@dataclass(slots=True)
class Value:
    """Scalars stay text until a field asks for a type, so YAML's own guesses (010, 1:30, no) never apply."""

    content: str | list[Value] | dict[str, Value] | None
    place: Place

    def expected(self, what: str, fix: str | None = None) -> SpecError:
        if isinstance(self.content, str):
            found = quote(self.content)
        else:
            found = "nothing" if self.content is None else "a list" if isinstance(self.content, list) else "a mapping"
        return self.place.error(f"expected {what}, got {found}", fix)


_LONGEST_QUOTE = 60


def quote(text: str) -> str:
    """Text from a spec as a message may show it: short, and with no control characters."""
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def normal_name(text: str) -> str:
    return text.strip().lower()


def suggest(name: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name[:_LONGEST_QUOTE], known, n=1)
    if nearest:
        return f"Did you mean `{nearest[0]}`?"
    return f"Known here: {', '.join(list(known)[:30])}." if known else "Remove it: none is taken here."


def add_entry(entries: dict[str, Value], name: str, value: Value) -> None:
    if name in entries:
        line = entries[name].place.line
        raise value.place.error(
            f"duplicate key {quote(name)}" + (f", first given on line {line}" if line else ""),
            "Keep one of them. To combine two nodes, list them under `any` or `all`.",
        )
    entries[name] = value


@contextmanager
def located(place: Place, fields: Mapping[str, Value] | None = None) -> Iterator[None]:
    """Gives a constructor's error the place of the field that it names, or else `place`."""
    try:
        yield
    except SpecError as error:
        if fields and error.field and error.field in fields:
            place = fields[error.field].place
        raise place.error(error.problem, error.fix) from None


def from_python(source: Any, place: Place, depth: int = 0) -> Value:
    """The value that `source` would have if it were written in a file."""
    if depth > MAX_NESTING:
        raise Place(place.file).error(TOO_DEEP)
    source = source.tolist() if hasattr(source, "tolist") else source
    if isinstance(source, Mapping):
        entries: dict[str, Value] = {}
        for key, entry in source.items():
            if not isinstance(key, str):
                raise place.error(f"expected names as keys, got {type(key).__name__}")
            add_entry(entries, normal_name(key), from_python(entry, place.child(key), depth + 1))
        return Value(entries, place)
    if isinstance(source, list | tuple | range):
        return Value([from_python(entry, place.child(n), depth + 1) for n, entry in enumerate(source)], place)
    if isinstance(source, Integral) and int(source).bit_length() > 256:
        raise place.error("the number is too large")
    if isinstance(source, os.PathLike):
        return Value(os.fsdecode(source), place)
    if isinstance(source, str | Real):
        return Value(str(source), place)
    if source is None:
        return Value(None, place)
    raise place.error(f"expected a number, a boolean, text or a list, got {type(source).__name__}")
