"""Makes a kernel's key in Triton's disk cache the same in every process, so that none compiles it again.

Before 3.9, a function's hash also lists the constants of those of its callees that had been hashed already, and sorts
namesakes by their modules' addresses. A callee's own hash covers its constants, so here it passes none of them on.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType
from typing import Any


def hash_callees_first(function: Any) -> None:
    """Does nothing for what is no jitted function, or is hashed."""
    if getattr(function, "hash", "") is not None:
        return
    for callee in map(function.fn.__globals__.get, _names_in(function.fn.__code__)):
        if callee is not function and getattr(callee, "hash", "") is None:
            hash_callees_first(callee)
            callee.used_global_vals = {}
    hash(function)


def _names_in(code: CodeType) -> Iterator[str]:
    """Before Python 3.12, a comprehension has code of its own."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
