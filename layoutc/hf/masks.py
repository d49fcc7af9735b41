"""The mask callback. It describes a model's mask by its structure, and builds nothing of size queries x keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from layoutc.hf.overlays import Overlays, split_overlays
from layoutc.hf.passes import Pass, Span

_OVERLAY = (
    "layoutc cannot serve a mask with an or_mask_function or and_mask_function of the model's own. "
    "It serves block_sequence_ids, such as Gemma 3's images, if the mask is made outside torch.compile: "
    "compile only the language model, or its layers"
)


class Reach(NamedTuple):
    """What the model itself lets a query see. `window` counts the keys on a side of the query, without its own."""

    causal: bool
    window: int | None = None
    chunk: int | None = None
    # Tokens of one block, such as an image, also see its later tokens, or all of them whatever the window.
    blocks: Literal["ahead", "whole"] | None = None
    # Global tokens are seen from outside the window too, or are the only queries.
    global_tokens: Literal["columns", "rows"] | None = None
    # A query sees only the keys that an indexer lists for it.
    is_indexed: bool = False


@dataclass(eq=False)
class MaskOutline:
    """Travels from the callback to the layers in place of a 4D mask.

    It is no tensor, so it cannot be taken for a caller's mask, and a model that computes with it fails at once.
    """

    shape: tuple[int, int, int, int]
    reach: Reach
    span: Span
    # With a padding mask: bool [batch, tokens], each row's first real token, and its real tokens before the queries.
    # The tokens include those that a sliding cache has dropped.
    padding: Tensor | None = None
    starts: Tensor | None = None
    cached: Tensor | None = None
    # With `reach.blocks` each token's block or -1, and with `reach.global_tokens` its flag: [batch, tokens].
    marks: Tensor | None = None
    # Holds what the first layer found, for a model that does not hand keywords down to its layers.
    forward: Pass | None = None

    ndim = 4

    def dim(self) -> int:
        return self.ndim

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"layoutc cannot serve a model that computes with its attention mask (it reads .{name})")

    def __getitem__(self, index: object) -> NoReturn:
        raise NotImplementedError("layoutc cannot serve a model that computes with its attention mask (it indexes it)")


def outline_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | MaskOutline | None,
    device: torch.device,
    **description: Any,
) -> MaskOutline | Tensor:
    if isinstance(attention_mask, MaskOutline):
        # For a static cache `generate` builds the mask, and the model then asks for it again.
        return attention_mask
    if description["config"].model_type == "longformer" and attention_mask is not None:
        # It reads only the first row of an additive mask, and its layers get that row.
        row = torch.zeros_like(attention_mask, dtype=description["dtype"])
        return row.masked_fill(~attention_mask, torch.finfo(row.dtype).min)[:, None, None]
    if isinstance(q_offset, Tensor):
        # The cache advances this tensor in place before the first layer attends.
        q_offset = q_offset.clone()
    base, overlays = split_overlays(mask_function)
    if base is causal_mask_function or base is bidirectional_mask_function:
        reach = Reach(causal=base is causal_mask_function)
    else:
        reach = _described_reach(description)
        if q_length > 1:
            _check_direction(base, reach, batch_size, torch.arange(q_length, device=device) + q_offset)
    reach = _overlaid(reach, overlays, q_length)
    marks = None if reach.blocks is None else overlays.block_ids
    span = Span(kv_length, q_offset, kv_offset)
    if q_length == 1 and attention_mask is not None and _hides_nothing(attention_mask, batch_size, span):
        attention_mask = None
    return outline_of(batch_size, q_length, reach, span, attention_mask, marks)


def _hides_nothing(attention_mask: Tensor, batch_size: int, span: Span) -> bool:
    """Asking spares a decoding step two dozen launches."""
    if not span.may_read(1, attention_mask.device):
        return False
    is_exact = attention_mask.shape == (batch_size, span.q_offset + 1) == (batch_size, span.kv_offset + span.keys)
    return is_exact and bool(attention_mask.all())


def outline_of(
    batch_size: int, q_length: int, reach: Reach, span: Span, attention_mask: Tensor | None, marks: Tensor | None = None
) -> MaskOutline:
    """`attention_mask` is bool, and True for real tokens."""
    shape, q_offset, tokens = (batch_size, 1, q_length, span.keys), span.q_offset, span.kv_offset + span.keys
    if attention_mask is None:
        return MaskOutline(shape, reach, span, marks=marks)

    needed = 0 if isinstance(q_offset, Tensor) or not (reach.causal or q_offset) else q_offset + q_length
    if attention_mask.ndim != 2 or attention_mask.shape[0] != batch_size or attention_mask.shape[1] < needed:
        raise ValueError(
            f"attention_mask must be [batch, tokens] = {[batch_size, needed or tokens]}, cached tokens included, "
            f"got {list(attention_mask.shape)}"
        )
    real = pad(attention_mask, (0, tokens - attention_mask.shape[1]))
    starts = (real.cumsum(1) == 0).sum(1)
    cached = (real & (torch.arange(tokens, device=real.device) < q_offset)).sum(1)
    return MaskOutline(shape, reach, span, ~real, starts, cached, marks)


def _overlaid(reach: Reach, overlays: Overlays, queries: int) -> Reach:
    if overlays.block_ids is None:
        return reach
    if not reach.causal or (overlays.window is not None and reach != Reach(causal=True)):
        raise NotImplementedError(_OVERLAY)
    if reach != Reach(causal=True):
        return Reach(True, reach.window, reach.chunk, blocks="whole")
    # No key lies ahead of a single query, so decoding keeps its kernels.
    window = None if overlays.window is None else overlays.window - 1
    return Reach(True, window, blocks="ahead" if queries > 1 else None)


def _described_reach(description: dict[str, Any]) -> Reach:
    """The mask function is an opaque closure, but the keywords beside it tell which of the builders made it."""
    if description.get("use_vmap"):
        raise NotImplementedError(_OVERLAY)
    causal = "allow_is_bidirectional_skip" not in description
    size, config = description.get("local_size"), description["config"]
    if size is None:
        return Reach(causal)
    if causal and size == getattr(config, "attention_chunk_size", None):
        if size == getattr(config, "sliding_window", None):
            raise NotImplementedError("layoutc cannot tell a sliding_window from an attention_chunk_size of one size")
        return Reach(causal, chunk=size)
    return Reach(causal, window=size - 1 if causal else size)


def _check_direction(mask_function: Callable[..., Tensor], reach: Reach, batch: int, queries: Tensor) -> None:
    """Evaluates the mask beside its diagonal, where an unknown overlay that sees ahead would show."""
    rows, head = torch.arange(batch, device=queries.device)[:, None], queries.new_zeros(())
    earlier, later = queries[None, :-1], queries[None, 1:]
    unexpected = mask_function(rows, head, earlier, later)
    if not reach.causal:
        unexpected = unexpected != mask_function(rows, head, later, earlier)
    torch._assert_async(~unexpected.any(), _OVERLAY)
