"""DeepSpeed's block-sparse product."""

from __future__ import annotations

import torch
from torch import Tensor

from layoutc.compat.ops import BaseMatMul

__all__ = ["MatMul"]


class MatMul(BaseMatMul):
    """`lc.MatMul` for operands of 2 to 4 axes. The result loses the leading axes of size 1 that both of them lack."""

    def _check_arguments(self, layout: Tensor, bench: bool) -> None:
        if len(shape := torch.as_tensor(layout).shape) not in (2, 3):
            raise AssertionError(f"layout must be [heads, rows, columns] or [rows, columns], got {list(shape)}")

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        product = super().__call__(a, b)
        for _ in range(4 - max(a.ndim, b.ndim)):
            product = product.squeeze(0)
        return product
