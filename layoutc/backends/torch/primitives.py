"""Runs the steps of a score function on tensors that broadcast against each other."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from layoutc.expression.primitives import Primitive, Primitives

_SAME = ("add", "sub", "mul", "div", "neg", "abs", "pow", "lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "sqrt")
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in (*_SAME, "exp", "exp2", "log", "log2", "sin", "cos", "tanh", "erf")},
    **{name: getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
    **{f"bit{name}": getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "lshift": torch.bitwise_left_shift,
    "rshift": torch.bitwise_right_shift,
    "quotient": torch.floor_divide,
    "min": torch.minimum,
    "max": torch.maximum,
    "if": torch.where,
    "fma": lambda left, right, added: torch.addcmul(added, left, right),
}


class Evaluation:
    """Works each step out once, and keeps it only until the last of `results` that needs it has been taken."""

    def __init__(self, steps: Primitives, results: Sequence[int], tensors: Sequence[Tensor], like: Tensor) -> None:
        self._steps, self._tensors, self._device, self._real = steps, tensors, like.device, like.dtype
        self._uses = Counter([*results, *(each for nth in steps.needed_for(*results) for each in steps[nth].operands)])
        self._values: dict[int, Tensor] = {}
        self._known: set[int] = set()
        self.variables: dict[str, Tensor] = {}

    def take(self, result: int) -> Tensor:
        """It must not be changed."""
        for nth in self._steps.needed_for(result):
            if nth not in self._known:
                step = self._steps[nth]
                self._values[nth] = self._run(step, [self._use(each) for each in step.operands])
                self._known.add(nth)
        return self._use(result)

    def protect(self, name: str) -> None:
        """Before a variable's tensor is overwritten."""
        variable = self.variables.pop(name)
        for nth, step in enumerate(self._steps):
            if step.operation == name and self._uses[nth]:
                self._values[nth] = variable.clone()
                self._known.add(nth)

    def _use(self, nth: int) -> Tensor:
        self._uses[nth] -= 1
        return self._values[nth] if self._uses[nth] else self._values.pop(nth)

    def _run(self, step: Primitive, operands: list[Tensor]) -> Tensor:
        dtype = self._real if step.kind == "real" else getattr(torch, step.kind)
        if step.operation in self.variables:
            return self.variables[step.operation].to(dtype)
        if step.operation in ("const", "literal"):
            value = step.value or 0
            is_too_large = dtype.is_floating_point and abs(value) > torch.finfo(dtype).max
            return torch.full((), value * math.inf if is_too_large else value, dtype=dtype, device=self._device)
        if step.operation == "read":
            tensor = self._tensors[int(step.value or 0)]
            indices, exists = locate(tensor, operands)
            return tensor[indices].to(dtype).where(exists, 0)
        return operands[0].to(dtype) if step.operation == "cast" else _FUNCTIONS[step.operation](*operands)


def locate(tensor: Tensor, indices: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], Tensor]:
    """Indices that lie within the tensor, and where the given ones did too."""
    # Indexing would read an index of no axes on the host.
    given = [torch.atleast_1d(index) for index in indices]
    clamped = tuple(index.clamp(-size, size - 1) for index, size in zip(given, tensor.shape, strict=True))
    everywhere = tensor.new_ones((), dtype=torch.bool)
    return clamped, functools.reduce(torch.logical_and, map(torch.eq, given, clamped), everywhere)
