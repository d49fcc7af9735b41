"""Finds a live pattern or layout by its content digest, which is all that a custom op can be handed."""

from __future__ import annotations

import threading
import weakref

# Equal values by id. Each of them holds the entry and none is held by it, so all are freed as soon as they are dropped.
Entry = weakref.WeakValueDictionary[int, object]

_entries: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def register(digest: str, value: object) -> Entry:
    """The value must keep the result: its digest then resolves for as long as it, or any equal value, lives.

    Among equal values, a lookup finds the last to be registered. They may differ in the file that they came from.
    """
    with _lock:
        if (entry := _entries.get(digest)) is None:
            entry = _entries[digest] = Entry()
        entry.pop(id(value), None)
        entry[id(value)] = value
    return entry


def lookup(digest: str) -> object:
    with _lock:
        entry = _entries.get(digest)
        for reference in () if entry is None else reversed(entry.valuerefs()):
            if (value := reference()) is not None:
                return value
    raise LookupError(
        f"layoutc has no live pattern or layout with digest {digest}. Keep it for as long as a traced graph."
    )
