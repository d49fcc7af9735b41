"""Whether anything besides plain autograd watches a call. If so it must go through the ops, and read no values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from layoutc.runtime.replay import PLAIN_TENSORS


def is_transformed() -> bool:
    """Under a function of `torch.func`, or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    return is_compiling() or is_in_torch_dispatch_mode() or is_transformed() or torch._C._is_tracing()


def is_observed(tensors: Sequence[Any]) -> bool:
    """Whether a tracer, a transform, a subclass or a lazy negation needs the op."""
    return is_traced() or any(_is_special(x) for x in tensors if x is not None)


def _is_special(x: Tensor) -> bool:
    """Only an ordinary tensor has storage: not a transform's wrapper that has outlived it, nor a batched gradient."""
    return type(x) not in PLAIN_TENSORS or x.is_meta or x.is_neg() or not torch._C._has_storage(x)
