"""`Cache`: a transformers cache whose layers are `layoutc.KVCache`s.

transformers appends keys and attends in two calls, and a KVCache does both in one. So `update` only counts, and hands
the new keys back. The attention callback then gives them to the layer's KVCache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import CacheLayerMixin

from layoutc.generation.cache import KVCache
from layoutc.hf.indexers import has_indexer
from layoutc.hf.layers import TAG, Layer
from layoutc.hf.masks import MaskOutline, Reach
from layoutc.hf.passes import Rows
from layoutc.schedule.policy import MOST_DECODING_QUERIES

_LAYERS_OF_KEYS = ("full_attention", "sliding_attention", "chunked_attention")
_UNSEEN = (
    "layoutc.hf.Cache holds keys only for attention that goes through layoutc, and this model's did not. "
    "Keep the pattern applied, and call the model itself, not its parts' `forward`"
)


class _CacheLayer(CacheLayerMixin):
    """`updated` runs ahead of `store.tokens` between a layer's `update` and its attention."""

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self, layer: Layer, max_tokens: int) -> None:
        super().__init__()
        self.pattern, self.max_tokens = layer.pattern, max_tokens
        # The model's own window shows only in its first pass.
        self.reach = Reach(causal=True)
        self.store = KVCache(layer.within(self.reach), max_tokens)
        self.updated = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        raise NotImplementedError("layoutc.hf.Cache allocates its slots in the first forward pass")

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError(_UNSEEN)

    def get_seq_length(self) -> int:
        return self.updated or self.store.tokens

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.store.tokens + query_length, 0

    def get_max_length(self) -> int:
        return self.max_tokens


class Cache(transformers.Cache):
    """A cache for `generate`, in which each KV head keeps only the keys that its pattern will look at again.

    Args:
        model: a decoder that has a pattern from `apply`.
        max_tokens: the most tokens of a row: its padding, its prompt and what is generated.
    """

    layers: list[_CacheLayer]

    def __init__(self, model: nn.Module, max_tokens: int) -> None:
        super().__init__(layers=[_CacheLayer(layer, max_tokens) for layer in decoder_layers(model, "layoutc.hf.Cache")])
        # Each row's first real token, as the layers know it.
        self._starts: list[int] = []
        # The layers that the current pass has yet to reach, and the one between its `update` and its attention.
        self._awaited: set[int] = set()
        self._open: _CacheLayer | None = None
        self._padding: dict[str, Tensor] | None = None

    def __repr__(self) -> str:
        return f"layoutc.hf.Cache({self.get_seq_length()} of {self.get_max_length()} tokens, {self.nbytes} bytes)"

    @property
    def nbytes(self) -> int:
        """Of all layers' keys and values. It is 0 before the first forward pass."""
        return sum(layer.store.nbytes for layer in self.layers)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        if self._open is not None or layer_idx not in self._awaited:
            raise RuntimeError(_UNSEEN)
        layer = self._open = self.layers[layer_idx]
        layer.updated = layer.store.tokens + key_states.shape[-2]
        return key_states, value_states

    def reset(self) -> None:
        self._close()
        self._starts = []
        for layer in self.layers:
            layer.store.reset()

    def crop(self, tokens_to_remove: int) -> None:
        """Takes back `-tokens_to_remove` tokens. It raises if a key that would then be needed is gone."""
        if (change := int(tokens_to_remove)) > 0:
            raise ValueError(f"crop takes the number of tokens to remove as a negative number, got {change}")
        if change == 0:
            return
        self._require_whole()
        if (tokens := self.get_seq_length() + change) < 0:
            raise ValueError(f"the cache holds {tokens - change} tokens, so it cannot take back {-change}")
        if tokens == 0:
            self.reset()
        for index, layer in enumerate(self.layers):
            if not layer.store._can_crop(tokens):
                raise ValueError(
                    f"layoutc.hf.Cache cannot take back {-change} tokens: layer {index} has dropped a key that would "
                    f"be needed. {MOST_DECODING_QUERIES} always work, so let assisted generation draft at most so many "
                    "(num_assistant_tokens, prompt_lookup_num_tokens)."
                )
        for layer in self.layers:
            layer.store.crop(tokens)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._require_whole()
        # One wait for the device, where each layer's check of the rows would make its own.
        rows = torch.as_tensor(beam_idx).cpu()
        for layer in self.layers:
            layer.store.reorder(rows)
        self._starts = [self._starts[row] for row in rows.tolist()] if self._starts else []

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._starts:
            self.reorder_cache(torch.arange(len(self._starts))[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._starts:
            self.reorder_cache(torch.arange(len(self._starts)).repeat_interleave(repeats))

    def _require_whole(self) -> None:
        self._close()
        if len(counts := {layer.store.tokens for layer in self.layers}) > 1:
            raise RuntimeError(
                f"a forward pass failed half way, so the cache's layers hold {min(counts)} to {max(counts)} "
                "tokens. Call its reset(), or make a new one."
            )

    def _close(self) -> None:
        self._awaited = set()
        if self._open is not None:
            self._open.updated, self._open = 0, None

    def _begin(self, modules: Iterable[nn.Module]) -> None:
        """Before a stack's first layer."""
        self._require_whole()
        patterns = [getattr(getattr(module, TAG), "pattern", None) for module in modules]
        if patterns != [layer.pattern for layer in self.layers]:
            raise ValueError(
                "this layoutc.hf.Cache was made for another pattern or model. Make a new one after `apply`."
            )
        self._awaited, self._padding = set(range(len(self.layers))), None

    def _attention(
        self, module: nn.Module, layer: Layer, reach: Reach, mask: MaskOutline, rows: Rows, device: torch.device
    ) -> tuple[Callable[..., Any], dict[str, Tensor]]:
        """The `attend` of this module's KVCache, and the options that tell it of padding."""
        index = module.layer_idx
        assert isinstance(index, int)
        own = self.layers[index]
        if index not in self._awaited:
            raise NotImplementedError(f"layoutc.hf.Cache cannot serve {type(module).__name__}, which attends twice")
        self._awaited.remove(index)
        own.updated, self._open = 0, None
        if rows.cu_seqlens is not None:
            raise NotImplementedError("layoutc.hf.Cache cannot serve packed documents. Pad on the left.")
        if reach != own.reach:
            refuse_reach(reach, "layoutc.hf.Cache")
            if own.store.tokens:
                raise NotImplementedError(f"layoutc.hf.Cache cannot serve layer {index}, whose own mask has changed")
            own.reach, own.store = reach, KVCache(layer.within(reach), own.max_tokens)
        if self._padding is None:
            self._padding = self._padding_options(mask, rows, own.store.tokens, device)
        return own.store.attend, {name: each.to(device) for name, each in self._padding.items()}

    def _padding_options(self, mask: MaskOutline, rows: Rows, cached: int, device: torch.device) -> dict[str, Tensor]:
        """Each costs every layer some operations, so a step of left-padded rows gets neither."""
        options, starts = {}, [0] * rows.batch
        if rows.is_padded:
            assert mask.padding is not None and mask.starts is not None
            *starts, hidden = torch.cat([mask.starts, mask.padding.sum()[None]]).tolist()
            if hidden > sum(starts):
                options["key_padding_mask"] = mask.padding
        if cached and len(starts) != len(self._starts):
            raise ValueError(f"the cache holds a batch of {len(self._starts)}, but this pass has {len(starts)} rows")
        if cached and any(min(a, cached) != min(b, cached) for a, b in zip(starts, self._starts, strict=True)):
            raise ValueError(
                f"attention_mask must begin as it did for the tokens in the cache: its rows began at {self._starts}, "
                f"and now at {starts}"
            )
        # A row's start is settled once the cache holds its first real token.
        if max(starts + self._starts) >= max(cached, 1):
            options["starts"] = torch.tensor(starts, device=device)
        self._starts = starts
        return options


def refuse_reach(reach: Reach, user: str) -> None:
    if not reach.causal:
        raise NotImplementedError(f"{user} cannot serve attention that is not causal")
    if reach != Reach(True, reach.window, reach.chunk):
        raise NotImplementedError(
            f"{user} cannot serve a mask that comes from the data, such as blocks of image tokens"
        )


def decoder_layers(model: nn.Module, user: str) -> list[Layer]:
    """The tags of a model whose whole state is one KVCache a layer."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a transformers model, got {type(model).__name__}")
    name = type(model).__name__
    modules = [module for module in model.modules() if hasattr(module, TAG)]
    if not modules:
        raise ValueError(f"no pattern is applied to this {name}: call layoutc.hf.apply first")
    models = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
    if any(each.config.is_encoder_decoder for each in models) or any(getattr(each, TAG) is None for each in modules):
        raise NotImplementedError(f"{user} cannot serve {name}: it is an encoder-decoder, or has cross-attention")
    if any(map(has_indexer, modules)):
        raise NotImplementedError(f"{user} cannot serve {name}: its indexer may pick any earlier key")
    kinds = {kind for each in models for kind in getattr(each.config, "layer_types", None) or ()}
    others = sorted(kinds.difference(_LAYERS_OF_KEYS))
    if others or any(getattr(each, "_is_stateful", False) for each in models):
        named = f" ({', '.join(others)})" if others else ""
        raise NotImplementedError(f"{user} cannot serve {name}: it has recurrent or other layers with a state{named}")
    if not all(getattr(module, "is_causal", True) for module in modules):
        raise NotImplementedError(f"{user} cannot serve {name}: its attention is not causal")
    if [getattr(module, "layer_idx", None) for module in modules] != list(range(len(modules))):
        raise NotImplementedError(f"{user} cannot serve {name}: it has not one attention module for each `layer_idx`")
    return [getattr(module, TAG) for module in modules]
