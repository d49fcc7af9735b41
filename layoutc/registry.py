"""Finds a live pattern or layout by its content digest, which is all that a custom op can be handed."""

from __future__ import annotations

import weakref
from dataclasses import dataclass


@dataclass(eq=False)
class Entry:
    """Shared by all equal values, so the digest resolves for as long as any of them lives."""

    value: object


_entries: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()


def register(digest: str, value: object) -> Entry:
    return _entries.setdefault(digest, Entry(value))


def lookup(digest: str) -> object:
    entry = _entries.get(digest)
    if entry is None:
        raise LookupError(f"no pattern or layout with digest {digest} is alive in this process")
    return entry.value
