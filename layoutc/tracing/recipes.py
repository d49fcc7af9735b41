"""How a vector was computed, so that indexing it can index its operands instead: `x.exp()[h]` is `x[h].exp()`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")
_COPIES = ("_to_copy", "alias", "clone", "detach")


class Recipe:
    """An elementwise operation, or one that adds and drops axes of size 1."""

    def __init__(self, operation: Any, args: Any, kwargs: dict[str, Any], shape: Sequence[int]) -> None:
        self.operation, self.args, self.kwargs, self.shape = operation, args, kwargs, tuple(shape)
        self.is_reshape = operation.overloadpacket.__name__ in _RESHAPES
        self._versions = _versions_of(args)

    @classmethod
    def of(cls, operation: Any, args: Any, kwargs: dict[str, Any]) -> Recipe | None:
        name, shapes = operation.overloadpacket.__name__, [each.shape for each in args if isinstance(each, Tensor)]
        if name in _RESHAPES and operation._overloadname != "dtype":
            shape = operation(hollow(shapes[0]), *args[1:]).shape
            is_same = [size for size in shape if size != 1] == [size for size in shapes[0] if size != 1]
            return cls(operation, args, kwargs, shape) if is_same else None
        is_elementwise = name in _COPIES or (torch.Tag.pointwise in operation.tags and not operation._schema.is_mutable)
        if not (is_elementwise and any(shapes) and len(operation._schema.returns) == 1):
            return None
        return cls(operation, args, kwargs, torch.broadcast_tensors(*map(hollow, shapes))[0].shape)

    @property
    def is_stale(self) -> bool:
        return _versions_of(self.args) != self._versions

    def at(self, entries: list[Any], take: Callable[[Tensor, list[Any]], Tensor]) -> Tensor:
        """The result's elements. There is an entry for each of its axes, and any number of None."""
        if self.is_reshape:
            return take(self.args[0], _index_of(self.args[0], [size != 1 for size in self.shape], entries))

        def narrowed(operand: Any) -> Any:
            if not isinstance(operand, Tensor) or not operand.ndim:
                return operand
            sizes = [1] * (len(self.shape) - operand.ndim) + list(operand.shape)
            return take(operand, _index_of(operand, [size != 1 for size in sizes], entries))

        return self.operation(*map(narrowed, self.args), **self.kwargs)


def hollow(shape: Sequence[int]) -> Tensor:
    """It takes no memory, whatever its shape."""
    return torch.empty((), device="cpu").expand(shape)


def _versions_of(args: Any) -> list[int]:
    return [each._version for each in args if isinstance(each, Tensor) and not each.is_inference()]


def _index_of(operand: Tensor, is_own: list[bool], entries: list[Any]) -> list[Any]:
    """`is_own` marks the result's axes that are the operand's. Its others have size 1."""
    flags, sizes, index = iter(is_own), list(operand.shape), list[Any]()
    for entry in entries:
        if entry is not None and next(flags):
            while sizes.pop(0) == 1:
                index.append(0)
            index.append(entry)
        elif entry is None or isinstance(entry, slice):
            index.append(None)
    return index + [0] * len(sizes)


def has_own_derivative(tensor: Tensor) -> bool:
    """Whether it comes from an `autograd.Function`, which indexing its operand would bypass."""
    node: Any = tensor.grad_fn
    while node is not None and not isinstance(node, BackwardCFunction):
        node = node.next_functions[0][0] if node.next_functions else None
    return node is not None
