"""What an operation that has no step of its own is made of."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey

# Torch takes these for primitives. Near 0 they lose relative precision here, which a score does not need.
_OWN: dict[str, Callable[..., Any]] = {
    "log1p": lambda x: torch.log(1 + x),
    "expm1": lambda x: torch.exp(x) - 1,
    "erfc": lambda x: 1 - torch.erf(x),
    "rsqrt": lambda x: 1 / torch.sqrt(x),
    "tan": lambda x: torch.sin(x) / torch.cos(x),
    "sinh": lambda x: (torch.exp(x) - torch.exp(-x)) / 2,
    "cosh": lambda x: (torch.exp(x) + torch.exp(-x)) / 2,
    "dot": lambda x, y: (x * y).sum(),
}


def definition_of(operation: Any) -> Callable[..., Any] | None:
    if operation.namespace == "aten":
        if torch.Tag.nondeterministic_seeded in operation.tags:
            return None
        if own := _OWN.get(operation.overloadpacket.__name__.removesuffix("_")):
            return own
        from torch._decomp import decomposition_table  # It is slow to import.

        if operation in decomposition_table:
            return decomposition_table[operation]
    keys = [DispatchKey.CompositeImplicitAutograd]
    if operation.namespace != "aten":
        keys.append(DispatchKey.CompositeExplicitAutograd)
    return next(
        (functools.partial(operation._op_dk, key) for key in keys if operation.has_kernel_for_dispatch_key(key)), None
    )
