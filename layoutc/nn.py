"""Modules around `attention`. They hold a pattern and weights; layouts and kernels stay in the process's caches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from layoutc import limits
from layoutc.backends.availability import BACKEND_NAMES
from layoutc.language import unused
from layoutc.language.constructors import causal
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.layout.capacity import length_dependent_node
from layoutc.layout.layout import Layout
from layoutc.layout.request import checked_layer, not_a_pattern, whole_number
from layoutc.ops import checks
from layoutc.ops.attention import attention
from layoutc.ops.torch_masks import translate_masks

__all__ = ["MultiheadAttention", "SparseSelfAttention"]

_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def _checked_pattern(pattern: object) -> Pattern:
    if isinstance(pattern, Layout):
        raise TypeError("a module serves every length, so it takes a Pattern, not a Layout. Pass layout.pattern.")
    if not isinstance(pattern, Pattern):
        raise not_a_pattern(pattern, "a Pattern")
    return pattern


class _Attention(nn.Module):
    """The arguments of `attention` that belong to a model rather than to a batch."""

    _look_ahead: str | None = None  # Pickles of release 0.1.0 lack it.

    def __init__(
        self,
        pattern: Pattern,
        layer: int | None,
        scale: float | None,
        dropout: float,
        softcap: float | None,
        backend: str,
    ) -> None:
        super().__init__()
        checks.check_choice("backend", backend, BACKEND_NAMES)
        self._choose(pattern, layer)
        self.scale = checks.checked_scale(scale)
        self.dropout = checks.checked_dropout(dropout)
        self.softcap = checks.checked_softcap(softcap)
        self.backend = backend

    @property
    def pattern(self) -> Pattern:
        return self._pattern

    @pattern.setter
    def pattern(self, pattern: Pattern) -> None:
        self._choose(pattern, self._layer)

    @property
    def layer(self) -> int | None:
        return self._layer

    @layer.setter
    def layer(self, layer: int | None) -> None:
        self._choose(self._pattern, layer)

    def _choose(self, pattern: Pattern, layer: int | None) -> None:
        # Layers that attend alike then share their layouts, and their graph if they are compiled one by one.
        needed = checked_layer(_checked_pattern(pattern), layer)
        self._layer, self._layer_in_cycle = layer, None if needed is None else needed % pattern.layer_cycle
        # torch.compile cannot trace the making of a pattern, so the one for `is_causal` is made ahead.
        self._pattern, self._causal_pattern = pattern, pattern & causal()
        self._look_ahead = unused.look_ahead(pattern, needed)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, **options: Any) -> Tensor:
        if is_causal and self._look_ahead:
            unused.warn_of_look_ahead(self._pattern.digest, self._look_ahead, "the call has is_causal=True")
        return attention(
            q,
            k,
            v,
            self._causal_pattern if is_causal else self._pattern,
            layer=self._layer_in_cycle,
            scale=self.scale,
            dropout_p=self.dropout if self.training else 0.0,
            softcap=self.softcap,
            backend=self.backend,
            **options,
        )

    def extra_repr(self) -> str:
        defaults = {"layer": None, "scale": None, "dropout": 0.0, "softcap": None, "backend": "auto"}
        changed = [f"{name}={getattr(self, name)!r}" for name in defaults if getattr(self, name) != defaults[name]]
        return ", ".join([f"pattern={self.pattern!r}", *changed])


class SparseSelfAttention(_Attention):
    """`attention` under one pattern, with dropout in training only. It has no parameters and no buffers."""

    def __init__(
        self,
        pattern: Pattern,
        *,
        layer: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        softcap: float | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(pattern, layer, scale, dropout, softcap, backend)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        inputs: Mapping[str, Tensor] | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        starts: Tensor | None = None,
        q_offset: int | Tensor | None = None,
        page_table: Tensor | None = None,
        bias: Tensor | Sequence[Tensor] | None = None,
        alibi_slopes: Tensor | None = None,
        score_mod: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """All arguments are those of `layoutc.attention`: q, k and v are [batch, heads, tokens, dim]."""
        positions = {"cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen, "starts": starts, "q_offset": q_offset}
        masks = {"inputs": inputs, "key_padding_mask": key_padding_mask, "page_table": page_table}
        return self._attend(
            q, k, v, False, bias=bias, alibi_slopes=alibi_slopes, score_mod=score_mod, **masks, **positions
        )


class MultiheadAttention(_Attention):
    """`torch.nn.MultiheadAttention` under a pattern, with the same parameters, initial values and `state_dict`.

    `layer`, `scale`, `softcap` and `backend` are those of `layoutc.attention`, and the other arguments are torch's.
    """

    # Where this is true, TransformerEncoderLayer infers with a dense kernel of its own and never calls `forward`.
    # That path also needs `merge_masks`. Not inheriting it turns any other way in into an error.
    _qkv_same_embed_dim = False

    in_proj_weight: nn.Parameter | None
    in_proj_bias: nn.Parameter | None
    q_proj_weight: nn.Parameter
    k_proj_weight: nn.Parameter
    v_proj_weight: nn.Parameter

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        pattern: Pattern,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        layer: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(pattern, layer, scale, dropout, softcap, backend)
        for name, is_asked in (("add_bias_kv", add_bias_kv), ("add_zero_attn", add_zero_attn)):
            if is_asked:
                raise NotImplementedError(f"{name} adds a key that has no position in a pattern")
        self.embed_dim = embed_dim = whole_number(embed_dim, "embed_dim", 1)
        self.num_heads = whole_number(num_heads, "num_heads", 1)
        self.head_dim, remainder = divmod(embed_dim, self.num_heads)
        if remainder or self.head_dim > limits.MAX_HEAD_DIM:
            raise ValueError(
                f"embed_dim must be num_heads times a head size of 1 to {limits.MAX_HEAD_DIM}, "
                f"got embed_dim={embed_dim} and num_heads={num_heads}"
            )
        self.kdim = embed_dim if kdim is None else whole_number(kdim, "kdim", 1)
        self.vdim = embed_dim if vdim is None else whole_number(vdim, "vdim", 1)
        self.batch_first = batch_first
        unused.warn_of_unused_entries([pattern], "heads", self.num_heads, self._layer_in_cycle)

        dense = nn.MultiheadAttention(
            embed_dim, self.num_heads, bias=bias, kdim=self.kdim, vdim=self.vdim, device=device, dtype=dtype
        )
        self._adopt_parameters(dense)

    @classmethod
    def from_torch(
        cls, module: nn.MultiheadAttention, pattern: Pattern, *, layer: int | None = None, backend: str = "auto"
    ) -> Self:
        """A replacement for `module` that has its settings and its mode, and shares its parameters."""
        if type(module) is not nn.MultiheadAttention:
            raise TypeError(f"module must be a torch.nn.MultiheadAttention itself, got {type(module).__name__}")
        settings = ("embed_dim", "num_heads", "dropout", "add_zero_attn", "kdim", "vdim", "batch_first")
        sparse = cls(
            pattern=pattern,
            add_bias_kv=module.bias_k is not None,
            layer=layer,
            backend=backend,
            device="meta",
            **{name: getattr(module, name) for name in settings},
        )
        sparse._adopt_parameters(module)
        return sparse.train(module.training)

    def _adopt_parameters(self, dense: nn.MultiheadAttention) -> None:
        for name in (*_PROJECTIONS, "in_proj_bias"):
            self.register_parameter(name, getattr(dense, name))
        self.out_proj = dense.out_proj

    def reset_parameters(self) -> None:
        self.out_proj.reset_parameters()
        for name in _PROJECTIONS:
            if (weight := getattr(self, name)) is not None:
                nn.init.xavier_uniform_(weight)
        if self.in_proj_bias is not None:
            nn.init.zeros_(self.in_proj_bias)
            nn.init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        inputs: Mapping[str, Tensor] | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        starts: Tensor | None = None,
        q_offset: int | Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        score_mod: Callable[..., Tensor] | None = None,
    ) -> tuple[Tensor, None]:
        """Returns (output, None). The masks and `is_causal` each narrow the pattern, and never widen it.

        The positional arguments are torch's, and the others are those of `layoutc.attention`. So `inputs` begin with a
        batch axis, whatever `batch_first` is.
        """
        if need_weights or not average_attn_weights:
            name = "need_weights=True" if need_weights else "average_attn_weights=False"
            raise NotImplementedError(f"{name} asks for the queries x keys matrix of weights, which is never built")
        positions = {"cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen, "starts": starts, "q_offset": q_offset}
        if isinstance(query, Tensor) and query.is_nested and query is key is value:
            masks = {"key_padding_mask": key_padding_mask, "attn_mask": attn_mask, "inputs": inputs}
            for name, given in (positions | masks).items():
                if given is not None:
                    raise ValueError(f"a nested tensor sets its own lengths, so it cannot go with {name}")
            if score_mod is not None:
                raise NotImplementedError("score_mod reads the batch row, which a nested tensor's packing loses")
            return self._forward_nested(query, is_causal, alibi_slopes), None

        self._check_inputs(query, key, value)
        is_batched = query.ndim == 3
        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))
        padding, bias = translate_masks(key_padding_mask, attn_mask, q, k, is_batched)
        out = self._attend(
            q,
            k,
            v,
            is_causal,
            inputs=inputs,
            key_padding_mask=padding,
            bias=bias,
            alibi_slopes=alibi_slopes,
            score_mod=score_mod,
            **positions,
        )
        out = out.transpose(1, 2).flatten(2)
        return self.out_proj(out[0] if not is_batched else out if self.batch_first else out.transpose(0, 1)), None

    def _forward_nested(self, x: Tensor, is_causal: bool, alibi_slopes: Tensor | None) -> Tensor:
        """In inference, TransformerEncoder turns a padded batch into a nested tensor. Its rows are packed here."""
        if x.layout != torch.strided:
            raise TypeError("a jagged tensor is not taken: pass its values(), and its offsets() as cu_seqlens")
        if node := length_dependent_node(in_layer(self.pattern, self._layer_in_cycle)):
            raise ValueError(
                f"the pattern has {node}, which depends on the padded length that a nested tensor has lost. "
                "If a TransformerEncoder made that tensor, set its use_nested_tensor to False."
            )
        rows = x.unbind()
        lengths, packed = [len(row) for row in rows], torch.cat(rows)
        cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=x.device)
        options: dict[str, Any] = {"cu_seqlens": cu_seqlens, "max_seqlen": max(1, *lengths)}
        out, _ = self.forward(packed, packed, packed, is_causal=is_causal, alibi_slopes=alibi_slopes, **options)
        return torch.nested.as_nested_tensor(list(out.split(lengths)))

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            checks.check_operand(name, tensor)
        problem, batch_axis = None, 0 if self.batch_first else 1
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            batched = "[batch, tokens, features]" if self.batch_first else "[tokens, batch, features]"
            problem = f"query, key and value must all be {batched} or all be [tokens, features]"
        elif (query.shape[-1], key.shape[-1], value.shape[-1]) != (self.embed_dim, self.kdim, self.vdim):
            problem = f"query, key and value must have {self.embed_dim}, {self.kdim} and {self.vdim} features"
        elif key.shape[:-1] != value.shape[:-1]:
            problem = "key and value must have the same batch size and length"
        elif query.ndim == 3 and query.shape[batch_axis] != key.shape[batch_axis]:
            problem = f"query and key must have the same batch size, with batch_first={self.batch_first}"
        if problem is not None:
            raise ValueError(f"{problem}; got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}")

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        weights: Sequence[Tensor]
        if self.in_proj_weight is None:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif query is key and key is value:
            return linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, dim=-1)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [linear(*operands) for operands in zip((query, key, value), weights, biases, strict=True)]

    def _split_heads(self, x: Tensor) -> Tensor:
        """A view as [batch, heads, tokens, head_dim]."""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, {super().extra_repr()}, batch_first={self.batch_first}"
