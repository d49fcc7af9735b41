"""The custom ops behind `attention(..., backend="staged")`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layoutc.backends.call import Arguments
from layoutc.backends.dtypes import empty_lse, empty_out
from layoutc.backends.staged import attention as staged
from layoutc.ops.attention_ops import define_attention, operands_of


def staged_attention(given: Arguments) -> tuple[Tensor, Tensor]:
    """The output and the natural-log normaliser. `given.backend` is that of the three stages."""
    return _OPS[given.q_offset_tensor is not None].forward(*operands_of(given))[:2]


def _fake(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The number of blocks depends on the heads and lengths, so a trace holds for one value of each."""
    if given.q_offset_tensor is None:
        q, k = (x.new_empty(x.shape[0], *map(int, x.shape[1:3]), 1) for x in (given.q, given.k))
        layer, q_offset = (None if x is None else int(x) for x in (given.layer, given.q_offset))
        blocks = staged.blocks_for(given._replace(q=q, k=k, layer=layer, q_offset=q_offset))
        values: Any = 0 if blocks is None else blocks.slots * blocks.size**2
    else:
        values = torch.library.get_ctx().new_dynamic_size()
    return empty_out(given.q, given.v), empty_lse(given.q), given.q.new_empty(given.q.shape[0], values)


_OPS = define_attention("staged_attention", staged.forward, _fake, staged.backward, ("out", "lse", "kept"))
