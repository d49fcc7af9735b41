"""torch_blocksparse's block-sparse product."""

from __future__ import annotations

import warnings

from torch import Tensor

from layoutc.compat.ops import BaseMatMul

__all__ = ["MatMul"]


class MatMul(BaseMatMul):
    """`lc.MatMul` for operands of 2 to 4 axes. The result has 4."""

    def _check_arguments(self, layout: Tensor, bench: bool) -> None:
        if bench:
            warnings.warn("bench=True times nothing: time_c, time_da and time_db stay None", stacklevel=3)
