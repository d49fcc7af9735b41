"""`lc.MatMul` and `lc.Softmax` behind the interface that both libraries gave theirs."""

from __future__ import annotations

import torch
from torch import Tensor

from layoutc.compat import terms
from layoutc.ops import checks, staged


class _Op:
    def __init__(self, layout: Tensor, block: int, bench: bool) -> None:
        self.layout = layout
        self.block = block
        self.bench = bench
        self.spdims = torch.Size([1, *torch.as_tensor(layout).shape][-3:])


class BaseMatMul(_Op):
    def __init__(
        self, layout: Tensor, block: int, mode: str, trans_a: bool = False, trans_b: bool = False, bench: bool = False
    ) -> None:
        if mode not in ("sdd", "dsd", "dds"):
            raise NotImplementedError(f"mode must be 'sdd', 'dsd' or 'dds', got {mode!r}")
        self._check_arguments(layout, bench)
        self._product = staged.MatMul(layout, block, mode, bool(trans_a), bool(trans_b))
        super().__init__(layout, block, bench)
        self.mode, self.trans_a, self.trans_b = mode, trans_a, trans_b
        self.time_c = self.time_da = self.time_db = None

    def _check_arguments(self, layout: Tensor, bench: bool) -> None:
        """What one library checks and the other does not."""

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        checks.check_operand("a", a)
        checks.check_operand("b", b)
        if a.dtype != b.dtype and not terms.is_autocast(a):
            raise ValueError(f"a and b must have one dtype, got {a.dtype} and {b.dtype}")
        return self._product(_with_four_axes(a), _with_four_axes(b))


def _with_four_axes(operand: Tensor) -> Tensor:
    return operand[(None,) * (4 - operand.ndim)] if operand.ndim in (2, 3) else operand


class Softmax(_Op):
    """Softmax along the rows of a packed [batch, blocks, block, block] tensor, in place. An empty row gives zeros."""

    def __init__(self, layout: Tensor, block: int, bench: bool = False) -> None:
        self._softmax = staged.Softmax(layout, block)
        super().__init__(layout, block, bench)
        self.num_blocks = int(torch.as_tensor(layout).count_nonzero())

    def __call__(
        self,
        x: Tensor,
        scale: float = 1.0,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | str | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "add",
    ) -> Tensor:
        """Overwrites x with softmax(scale * x + rpe + masks), and returns it.

        The older `(x, scale, key_padding_mask, attn_mask, key_padding_mask_mode, attn_mask_mode)` works by position.
        """
        if isinstance(attn_mask, str):
            last_mode = attn_mask_mode if key_padding_mask_mode == "add" else key_padding_mask_mode
            return self(x, scale, None, rpe, key_padding_mask, attn_mask, last_mode)
        checks.check_operand("x", x)
        terms.check_dtypes(x, rpe=rpe, key_padding_mask=key_padding_mask, attn_mask=attn_mask)
        modes = (
            terms.known_mode("key_padding_mask_mode", key_padding_mask_mode),
            terms.known_mode("attn_mask_mode", attn_mask_mode),
        )
        return x.copy_(self._softmax(x, scale, rpe, key_padding_mask, attn_mask, *modes))
