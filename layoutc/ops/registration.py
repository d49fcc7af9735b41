"""Defines the custom ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

_library = torch.library.Library("layoutc", "FRAGMENT")


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    gradients: Callable[..., Any],
    save: Callable[..., None] | None = None,
) -> Any:
    name = _library.define(schema)
    op = getattr(torch.ops.layoutc, name).default
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_autograd(op, gradients, setup_context=save, lib=_library)
    return op


def no_second_derivative(name: str) -> Callable[..., NoReturn]:
    """The `gradients` of a backward op."""

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(f"layoutc.{name} has no second derivative")

    return refuse
