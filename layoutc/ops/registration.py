"""Defines the custom ops, each with its rules for autograd, `torch.func` and fake tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from layoutc.ops.batching import in_one_batch
from layoutc.ops.tracing import is_transformed

_library = torch.library.Library("layoutc", "FRAGMENT")


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    gradients: Callable[..., Any],
    save: Callable[..., None] | None = None,
    tags: Sequence[torch.Tag] = (),
) -> Any:
    """Tensors come one by one, not in lists, and lead with the batch axis. So do the results, which may be a list."""
    name = _library.define(schema, tags=tuple(tags))
    op = getattr(torch.ops.layoutc, name).default
    _library.impl(name, _hidden_from_dynamo(run), "CompositeExplicitAutograd")
    _library.impl(name, _hidden_from_dynamo(_autograd_kernel(op, gradients, save)), "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, functools.partial(in_one_batch, op), lib=_library)
    return op


def no_second_derivative(name: str) -> Callable[..., NoReturn]:
    """The `gradients` of a backward op."""

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(f"layoutc.{name} has no second derivative")

    return refuse


def refuse_tangents(ctx: Any, *tangents: Any) -> NoReturn:
    raise NotImplementedError(
        "layoutc has no forward-mode derivative. Use backward, or torch.func's grad, vjp or jacrev"
    )


def _hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, Dynamo would trace an op's own code, the planner's NumPy included. It is slow to import."""
    hidden = functools.cache(lambda: torch.compiler.disable(function))
    return lambda *arguments: (hidden() if "torch._dynamo" in sys.modules else function)(*arguments)


def _autograd_kernel(op: Any, gradients: Callable[..., Any], save: Callable[..., None] | None) -> Callable[..., Any]:
    """In place of `torch.library.register_autograd`, which fails under `torch.func.grad` and drops tangents silently.

    Like the kernel of a built-in op, it differentiates at one level of the transforms, and passes the call down.
    """

    def below_autograd(keys: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, (keys, has_grad, has_tangents) = arguments
        # A function's forward pass switches both modes off, but the levels below need them as the caller had them.
        with torch.set_grad_enabled(has_grad), _set_fwd_grad_enabled(has_tangents):
            output = below_autograd(keys, *inputs)
        if save is not None:
            save(ctx, tuple(inputs), output)
        return tuple(output) if isinstance(output, list) else output

    methods = {"forward": forward, "backward": lambda *given: (*gradients(*given), None), "jvp": refuse_tangents}
    members = {name: staticmethod(method) for name, method in methods.items()}
    function: Any = type(f"layoutc_{op._opname}", (torch.autograd.function._SingleLevelFunction,), members)

    def kernel(keys: Any, *arguments: Any) -> Any:
        has_grad = torch.is_grad_enabled()
        if not (is_transformed() or (has_grad and torch._C._any_requires_grad(*arguments))):
            return below_autograd(keys, *arguments)
        with enable_single_level_autograd_function():
            return function.apply(*arguments, (keys, has_grad, torch._C._is_fwd_grad_enabled()))

    return kernel
