"""What to tell someone who passes something of FlexAttention's for a pattern."""

from __future__ import annotations

import inspect
import sys
from typing import Any

_MASK_MOD_ARGUMENTS = 4


def is_block_mask(value: Any) -> bool:
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    return flex is not None and isinstance(value, flex.BlockMask)


def advice_for_flex(value: Any) -> str | None:
    """None if it is neither a `BlockMask` nor a function of four arguments."""
    if is_block_mask(value):
        return "To convert a BlockMask, write lc.from_flex(mask)."
    if inspect.isfunction(value) and value.__code__.co_argcount == _MASK_MOD_ARGUMENTS:
        return "To convert a mask function, write lc.from_mask_mod(function)."
    return None
