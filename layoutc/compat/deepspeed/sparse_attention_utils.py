"""DeepSpeed's helpers for making a pretrained BERT or RoBERTa sparse."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from layoutc.compat.deepspeed.bert_sparse_self_attention import BertSparseSelfAttention
from layoutc.compat.deepspeed.sparsity_config import SparsityConfig

__all__ = ["SparseAttentionUtils"]

Layers = TypeVar("Layers", bound=Iterable[Any])
# RoBERTa's positions start at 2.
_RESERVED_POSITIONS = {"bert": 0, "roberta": 2}


class SparseAttentionUtils:
    """Static methods only. A model is one with a `bert` or a `roberta` attribute."""

    @staticmethod
    def extend_position_embedding(model: Any, max_position: int) -> Any:
        """Repeats the position table until it has `max_position` positions."""
        backbone, reserved = _backbone(model)
        embeddings = backbone.embeddings
        table = embeddings.position_embeddings
        old = table.weight.detach()
        positions = len(old) - reserved
        if max_position <= positions:
            raise AssertionError(f"max_position={max_position} must be more than the model's {positions} positions")
        repeated = old[reserved:].repeat(math.ceil(max_position / positions), 1)[:max_position]
        table.weight.data, table.weight.grad = torch.cat([old[:reserved], repeated]), None
        table.num_embeddings = model.config.max_position_embeddings = rows = max_position + reserved
        # transformers slices its default ids from these two buffers.
        if isinstance(ids := getattr(embeddings, "position_ids", None), Tensor):
            embeddings.position_ids = torch.arange(rows).to(ids).expand(*ids.shape[:-1], rows).clone()
        if isinstance(ids := getattr(embeddings, "token_type_ids", None), Tensor):
            embeddings.token_type_ids = ids.new_zeros(*ids.shape[:-1], rows)
        print(f"The position embeddings now cover {max_position} tokens")
        return model

    @staticmethod
    def update_tokenizer_model_max_length(tokenizer: Any, max_position: int) -> Any:
        tokenizer.model_max_length = tokenizer.init_kwargs["model_max_length"] = max_position
        print(f"The tokenizer's model_max_length is now {max_position}")
        return tokenizer

    @staticmethod
    def replace_model_self_attention_with_sparse_self_attention(
        model: Any, max_position: int, sparsity_config: SparsityConfig | None = None
    ) -> Any:
        """Makes every encoder layer sparse, and records `max_position` in the model's config."""
        backbone, reserved = _backbone(model)
        SparseAttentionUtils.replace_self_attention_layer_with_sparse_self_attention_layer(
            model.config, backbone.encoder.layer, sparsity_config
        )
        model.config.max_position_embeddings = max_position + reserved
        return model

    @staticmethod
    def replace_self_attention_layer_with_sparse_self_attention_layer(
        config: Any, layers: Layers, sparsity_config: SparsityConfig | None = None
    ) -> Layers:
        """Each `layer.attention.self` becomes a `BertSparseSelfAttention` with the old one's projections."""
        for layer in layers:
            dense = layer.attention.self
            is_from_transformers = isinstance(dense, _TransformersSelfAttention) or any(
                kind.__module__.startswith("transformers.") for kind in type(dense).__mro__
            )
            if is_from_transformers and getattr(config, "is_decoder", False):
                raise NotImplementedError("only an encoder's layers can be replaced, but config.is_decoder is set")
            sparse = (_TransformersSelfAttention if is_from_transformers else BertSparseSelfAttention)(
                config, sparsity_config
            )
            sparse.query, sparse.key, sparse.value = dense.query, dense.key, dense.value
            sparse.sparse_self_attention.to(dense.query.weight.device)
            layer.attention.self = sparse.train(dense.query.training)
        return layers

    @staticmethod
    def pad_to_block_size(
        block_size: int,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        pad_token_id: int,
        model_embeddings: Callable[[Tensor], Tensor],
    ) -> tuple[int, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        """Pads on the right, and returns the number of tokens added, then the five inputs. None stays None.

        The mask is padded with 0. So pad it while 1 still marks a real token, before it is made additive.
        """
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None:
            raise ValueError("give input_ids or inputs_embeds")
        pad_len = -tokens.shape[1] % block_size

        def padded(tensor: Tensor | None, value: int) -> Tensor | None:
            return tensor if tensor is None or pad_len == 0 else pad(tensor, (0, pad_len), value=value)

        if inputs_embeds is not None and pad_len:
            pad_ids = inputs_embeds.new_full((len(inputs_embeds), pad_len), pad_token_id, dtype=torch.long)
            inputs_embeds = torch.cat([inputs_embeds, model_embeddings(pad_ids)], dim=1)
        return (
            pad_len,
            padded(input_ids, pad_token_id),
            padded(attention_mask, 0),
            padded(token_type_ids, 0),
            padded(position_ids, pad_token_id),
            inputs_embeds,
        )

    @staticmethod
    def unpad_sequence_output(pad_len: int, sequence_output: Tensor) -> Tensor:
        return sequence_output[:, :-pad_len] if pad_len > 0 else sequence_output


def _backbone(model: Any) -> tuple[Any, int]:
    for name, reserved in _RESERVED_POSITIONS.items():
        if hasattr(model, name):
            return getattr(model, name), reserved
    raise ValueError(f"the model must have a `bert` or a `roberta` attribute, and {type(model).__name__} has neither")


class _TransformersSelfAttention(BertSparseSelfAttention):
    """A transformers layer passes more arguments and other masks than DeepSpeed's BERT, and wants a pair back."""

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **others: Any
    ) -> tuple[Tensor, None]:
        for name in ("head_mask", "encoder_hidden_states", "past_key_values", "cu_seq_lens_q"):
            if others.get(name) is not None:
                raise NotImplementedError(f"a sparse BERT layer takes no {name}")
        if attention_mask is None:
            return self._attend(hidden_states), None
        if not isinstance(attention_mask, Tensor):
            raise TypeError(
                f"the mask must be a tensor, got {type(attention_mask).__name__}. "
                'Load the model with attn_implementation="sdpa" or "eager".'
            )
        # Padding comes repeated for every query. Waiting to find that out spares each layer batch x tokens^2 values.
        if attention_mask.ndim == 4 and not attention_mask.requires_grad:
            first_row = attention_mask[:, :, :1]
            if torch.equal(attention_mask, first_row.expand_as(attention_mask)):
                attention_mask = first_row
        # Only the eager implementation's mask is additive. In the others, non-zero marks what may be seen.
        if attention_mask.ndim == 2 or not attention_mask.is_floating_point():
            hidden = attention_mask == 0
            attention_mask = hidden_states.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
        bias = attention_mask[:, None, None] if attention_mask.ndim == 2 else attention_mask
        return self._attend(hidden_states, rpe=bias), None
