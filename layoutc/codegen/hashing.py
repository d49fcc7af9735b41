"""Makes a kernel's key in Triton's disk cache the same in every process, so that none compiles it again.

Before 3.9, a function's hash also lists the constants of those of its callees that had been hashed already, and sorts
namesakes by their modules' addresses. A callee's own hash covers its constants, so here it passes none of them on.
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
        callee = scope.get(node.id) if isinstance(node, ast.Name) else None
        if callee is not None and callee is not function and getattr(callee, "hash", "") is None:
            hash_callees_first(callee)
            callee.used_global_vals = {}
    hash(function)
