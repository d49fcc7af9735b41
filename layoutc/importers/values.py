"""Reads a config's values as the types that its settings need."""

from __future__ import annotations

from collections.abc import Collection

from layoutc import limits
from layoutc.spec import scalars
from layoutc.spec.values import Value, quote, suggest


def entries_of(section: Value | None) -> dict[str, Value]:
    if section is None:
        return {}
    if not isinstance(section.content, dict):
        raise section.expected("a mapping")
    return section.content


def whole_number(value: Value, least: int) -> int:
    number = scalars.integer(value)
    if not least <= number <= limits.MAX_TOKENS:
        raise value.expected(f"a whole number from {least:,} to {limits.MAX_TOKENS:,}")
    return number


def list_of(value: Value, what: str) -> list[Value]:
    if not isinstance(value.content, list):
        raise value.expected(what)
    if not value.content:
        raise value.place.error(f"expected {what}, got an empty list")
    return value.content


def choice(value: Value, known: Collection[str], what: str) -> str:
    if (word := scalars.word(value)) not in known:
        raise value.place.error(f"there is no pattern for the {what} {quote(word)}", suggest(word, known))
    return word
