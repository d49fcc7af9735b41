"""A thread-safe memo that forgets what was used least recently."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class LruCache:
    """Values may grow while they are held, so `most_bytes` is held to their `nbytes` anew whenever one is added."""

    def __init__(self, most_entries: int, most_bytes: int | None = None) -> None:
        self._most_entries = most_entries
        self._most_bytes = most_bytes
        self._values: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._values)

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(getattr(value, "nbytes", 0) for value in self._values.values())

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        built = build()
        with self._lock:
            value = self._values.setdefault(key, built)
            if len(self._values) > self._most_entries:
                self._values.popitem(last=False)
            if self._most_bytes is not None:
                size = sum(held.nbytes for held in self._values.values())
                # The newest value stays even if it alone is over the bound: it is about to be used again.
                while len(self._values) > 1 and size > self._most_bytes:
                    size -= self._values.popitem(last=False)[1].nbytes
        return value

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
