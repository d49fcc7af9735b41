"""Makes a kernel's key in Triton's disk cache the same in every process.

Before 3.9, a function's hash depends on whether those that it calls had been hashed already. A program that began with
another kind of call would then compile everything again.
"""

from __future__ import annotations

import ast
from typing import Any


def hash_callees_first(function: Any) -> None:
    """Does nothing for what is no jitted function, or is hashed."""
    if getattr(function, "hash", "") is not None:
        return
    scope = function.fn.__globals__
    for node in ast.walk(function.parse()):
        if isinstance(node, ast.Name) and scope.get(node.id) is not function:
            hash_callees_first(scope.get(node.id))
    hash(function)
