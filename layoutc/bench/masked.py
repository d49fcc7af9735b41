"""The two peers that take a pattern as a tokens x tokens mask: attention written out by hand, and SDPA."""

from __future__ import annotations

import torch
from torch import Tensor

from layoutc.bench import masks, memory
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Inputs
from layoutc.text import readable_bytes

# The weights, their gradient, the scores' gradient, and its masked copy.
_SCORE_MATRICES_AT_ONCE = 4


def naive(inputs: Inputs, allowed: masks.MaskMod, mask_heads: int) -> Contender:
    batch, heads, _, head_dim = inputs.q.shape
    _require_room(inputs.q, mask_heads + _SCORE_MATRICES_AT_ONCE * batch * heads * inputs.q.element_size())
    blocked = masks.token_mask(allowed, inputs.q.shape[2], inputs.q.device, mask_heads).logical_not_()
    is_empty = blocked.all(-1, keepdim=True)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q * head_dim**-0.5 @ k.mT).masked_fill_(blocked, torch.finfo(q.dtype).min)
        return (scores.softmax(-1) @ v).masked_fill(is_empty, 0)

    return Contender(attend, inputs, mask_bytes=blocked.nbytes)


def sdpa(inputs: Inputs, allowed: masks.MaskMod, mask_heads: int) -> Contender:
    # SDPA makes an additive copy of the mask.
    _require_room(inputs.q, mask_heads * (2 + inputs.q.element_size()))
    mask = masks.token_mask(allowed, inputs.q.shape[2], inputs.q.device, mask_heads)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    return Contender(attend, inputs, mask_bytes=mask.nbytes)


def _require_room(q: Tensor, bytes_per_pair: int) -> None:
    """A GPU refuses what does not fit. The host grants it, and then swaps or kills a process."""
    needed, free = bytes_per_pair * q.shape[2] ** 2, memory.free_host_bytes()
    if q.is_cpu and needed > free:
        raise MemoryError(f"it needs about {readable_bytes(needed)}, and {readable_bytes(free)} is free")
