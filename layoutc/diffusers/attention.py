"""A pattern in the place of SDPA's mask, which turns that call into one of `layoutc.attention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from layoutc.language.nodes import Pattern
from layoutc.ops.attention import attention


class PatternMask:
    """torch hands a call to any argument that has `__torch_function__`, so nothing needs patching.

    A TorchFunctionMode would do in eager code, but torch.compile cannot enter one inside a checkpoint.
    """

    ndim = 4

    def __init__(self, pattern: Pattern, backend: str, shape: tuple[int, ...], own: Tensor | None) -> None:
        """`shape` is [batch, heads, tokens, tokens], and `own` is the mask that the model passed."""
        self.pattern, self.backend, self.shape = pattern, backend, shape
        self.padding = None if own is None else _key_padding(own, shape[0], shape[3])
        self.uses = 0

    def view(self, *_shape: int) -> PatternMask:
        """CogVideoX asks for the four axes that this already has."""
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tensor:
        if func is not scaled_dot_product_attention:
            raise NotImplementedError(f"layoutc cannot serve a processor that passes its mask to {func.__name__}")
        return _attend(*args, **(kwargs or {}))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: PatternMask,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """SDPA's signature. `attention` groups heads without being told."""
    if is_causal:
        raise NotImplementedError("layoutc cannot serve a processor that passes is_causal")
    if query.shape[1] != attn_mask.shape[1]:
        raise NotImplementedError(
            f"layoutc cannot serve tensor parallelism: attention got {query.shape[1]} of {attn_mask.shape[1]} heads"
        )
    attn_mask.uses += 1
    options: dict[str, Any] = {"key_padding_mask": attn_mask.padding, "backend": attn_mask.backend}
    return attention(query, key, value, attn_mask.pattern, scale=scale, dropout_p=dropout_p, **options)


def _key_padding(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Only its shape and dtype can show that a mask is padding: to read it would wait for the GPU."""
    is_one_row = mask.ndim == 2 or (mask.ndim == 4 and mask.shape[1] == mask.shape[2] == 1)
    if mask.dtype != torch.bool or not is_one_row or mask.shape[0] not in (1, batch) or mask.shape[-1] != keys:
        raise ValueError(
            f"attention_mask must be key padding: torch.bool [{batch}, {keys}] or [{batch}, 1, 1, {keys}], True for "
            f"real tokens. Got {mask.dtype} {list(mask.shape)}. Put any other mask in the pattern."
        )
    return ~mask.flatten(1).expand(batch, keys)
