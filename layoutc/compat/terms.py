"""The rules for `rpe` and the masks that both libraries' softmax and modules share."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from layoutc.backends.dtypes import has_autocast
from layoutc.ops.checks import check_strided


def known_mode(name: str, mode: str) -> str:
    if mode in ("add", "mul"):
        return mode
    warnings.warn(f"{name}={mode!r} is neither 'add' nor 'mul', and acts as 'add'", stacklevel=3)
    return "add"


def is_autocast(tensor: Tensor) -> bool:
    return has_autocast(tensor.device.type) and torch.is_autocast_enabled(tensor.device.type)


def check_dtypes(scores: Tensor, **terms: Tensor | None) -> None:
    """Under autocast the caller does not choose the scores' dtype, so any floating-point term will do."""
    for name, term in terms.items():
        if term is None:
            continue
        check_strided(name, term)
        if term.dtype != scores.dtype and not (term.is_floating_point() and is_autocast(scores)):
            raise ValueError(f"{name} must be {scores.dtype}, as the scores are, got {term.dtype}")
