"""torch_blocksparse's `MultiheadAttention`, in both of its forms."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from layoutc.compat import parts
from layoutc.compat.attention import FusedAttention, check_self_attention
from layoutc.compat.layouts import BlockLayout, LayoutWatch, Ops, check_layout
from layoutc.compat.torch_blocksparse import rule
from layoutc.compat.torch_blocksparse.matmul import MatMul

__all__ = ["MultiheadAttention", "make_layout", "replace_mha"]

_TRANSFORMER_PARTS = (
    nn.Transformer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
)


def make_layout(
    num_heads: int, num_blocks: int, mode: str, block_stride: int, unidirectional: bool, numverts: int, vertsize: int
) -> Tensor:
    """The layout of a `SparsityInfo`, whose stripes are one block wide."""
    _warn_of_narrow_stripes(mode, vertsize)
    return rule.striped_layout(num_heads, num_blocks, mode, block_stride, unidirectional, numverts, vertsize, width=1)


def _warn_of_narrow_stripes(mode: str | None, vertsize: int) -> None:
    if mode == "fixed" and vertsize > 1:
        warnings.warn(
            f"vertsize={vertsize} only spaces the stripes: each is one block wide, as in torch_blocksparse since "
            "July 2020. For a model from before then, pass the layout itself.",
            stacklevel=3,
        )


class MultiheadAttention(FusedAttention, nn.MultiheadAttention):
    """torch's module under a block layout, with masks that follow `Softmax`'s modes instead of torch's conventions.

    After `embed_dim` and `num_heads` comes either `layout, block` or `sparsity`, a `SparsityInfo`. Both continue
    `dropout=0.0, bias=True, add_bias_kv=False, add_zero_attn=False, kdim=None, vdim=None,
    key_padding_mask_mode="add", attn_mask_mode="mul", *, causal=False`.
    """

    class SparsityInfo:
        """Windows of `stride` tokens, each with a stripe at one of `numverts` places, `vertsize` blocks apart."""

        def __init__(
            self,
            mode: str | None = None,
            block: int | None = None,
            stride: int = 128,
            unidirectional: bool | None = None,
            numverts: int = 1,
            vertsize: int = 1,
        ) -> None:
            _warn_of_narrow_stripes(mode, vertsize)
            self.mode = mode
            self.block = block
            self.stride = stride
            self.unidirectional = unidirectional
            self.numverts = numverts
            self.vertsize = vertsize

    _make_layout = staticmethod(make_layout)
    sparsity: Any

    def __init__(self, embed_dim: int, num_heads: int, *arguments: Any, **keywords: Any) -> None:
        takes_sparsity = hasattr(arguments[0], "numverts") if arguments else "sparsity" in keywords
        (self._init_with_sparsity if takes_sparsity else self._init_with_layout)(
            embed_dim, num_heads, *arguments, **keywords
        )

    def _init_with_sparsity(self, embed_dim: int, num_heads: int, sparsity: Any, *rest: Any, **keywords: Any) -> None:
        self._init_dense(embed_dim, num_heads, *rest, **keywords)
        self.sparsity = sparsity

    def _init_with_layout(
        self, embed_dim: int, num_heads: int, layout: Tensor, block: int, *rest: Any, **keywords: Any
    ) -> None:
        self._init_dense(embed_dim, num_heads, *rest, **keywords)
        self.layout, self.block = layout if isinstance(layout, Tensor) else torch.tensor(layout, device="cpu"), block
        check_layout(self.layout)
        self.sparsity = None
        self._watch = LayoutWatch()

    def _init_dense(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "mul",
        *,
        causal: bool = False,
    ) -> None:
        if dropout != 0:
            raise NotImplementedError(f"this module has no attention dropout, got dropout={dropout}")
        if add_bias_kv or add_zero_attn:
            raise NotImplementedError("add_bias_kv and add_zero_attn append a key that lies outside the layout")
        nn.MultiheadAttention.__init__(self, embed_dim, num_heads, bias=bias, kdim=kdim, vdim=vdim)
        self._set_options(key_padding_mask_mode, attn_mask_mode, causal)

    def get_ops(self, L: int) -> Ops:
        """The staged ops for L tokens: sdd with `trans_b`, dsd and softmax."""
        return self._block_layout(self.num_heads, L).ops(MatMul)

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        *,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        """Takes [tokens, batch, embed_dim] and returns the same, with None for the weights, which are never stored."""
        check_self_attention(query.shape == key.shape == value.shape, query, key, value)
        if self.in_proj_weight is None:
            raise NotImplementedError(f"kdim={self.kdim} and vdim={self.vdim} must be embed_dim={self.embed_dim}")
        if query.ndim != 3 or query.shape[2] != self.embed_dim:
            raise ValueError(f"query must be [tokens, batch, {self.embed_dim}], got {list(query.shape)}")
        length, batch, _ = query.shape
        for name, mask, rows in (("key_padding_mask", key_padding_mask, batch), ("attn_mask", attn_mask, length)):
            if mask is not None and mask.shape != (rows, length):
                raise AssertionError(f"{name} must be {[rows, length]}, got {list(mask.shape)}")

        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        q, k, v = (
            linear(x, weight, bias).unflatten(2, (self.num_heads, self.head_dim)).permute(1, 2, 0, 3)
            for x, weight, bias in zip((query, key, value), self.in_proj_weight.chunk(3), biases, strict=True)
        )
        out = self._attend(q, k, v, None, key_padding_mask, attn_mask, self.causal or is_causal)
        return self.out_proj(out.permute(2, 0, 1, 3).flatten(2)), None

    def _block_layout(self, heads: int, length: int) -> BlockLayout:
        if (info := self.sparsity) is None:
            return self._watch.whole(self.layout, self.block)
        parts.check_block(info.block)
        settings = info.mode, info.stride // info.block, bool(info.unidirectional), info.numverts, info.vertsize
        return rule.cached_layout(info.block, rule.striped_layout, heads, length // info.block, *settings, 1)

    def _is_unidirectional(self) -> bool:
        return self.sparsity is not None and self.sparsity.mode == "fixed" and bool(self.sparsity.unidirectional)


def replace_mha(model: nn.Module, info: MultiheadAttention.SparsityInfo) -> None:
    """Swaps every `nn.MultiheadAttention` in `model` for a sparse one with the same parameters, or else none.

    The new ones add `attn_mask`, and take a floating-point `key_padding_mask` in which 0 marks padding.
    """
    places = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name and isinstance(module, nn.MultiheadAttention)
    }
    sparse = {module: _sparse_twin(module, info) for module in places.values()}
    for name, module in places.items():
        model.set_submodule(name, sparse[module])
    for part in model.modules():
        if isinstance(part, _TRANSFORMER_PARTS):
            part.register_forward_pre_hook(_refuse_boolean_padding, with_kwargs=True)


def _sparse_twin(dense: nn.MultiheadAttention, info: MultiheadAttention.SparsityInfo) -> MultiheadAttention:
    if dense.batch_first:
        raise NotImplementedError("the sparse module takes [tokens, batch, embed_dim], but this one has batch_first")
    options = dense.dropout, dense.in_proj_bias is not None, dense.bias_k is not None, dense.add_zero_attn
    with torch.device("meta"):
        sparse = MultiheadAttention(
            dense.embed_dim, dense.num_heads, info, *options, dense.kdim, dense.vdim, "mul", "add"
        )
    for name, parameter in dense.named_parameters(recurse=False):
        setattr(sparse, name, parameter)
    sparse.out_proj = dense.out_proj
    return sparse.train(dense.training)


def _refuse_boolean_padding(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """torch's layers turn such a mask into 0 for real tokens, which mode "mul" would read as the padding."""
    by_position = dict(zip(inspect.signature(module.forward).parameters, arguments, strict=False))
    for name, mask in (by_position | keywords).items():
        if name.endswith("key_padding_mask") and isinstance(mask, Tensor) and mask.dtype == torch.bool:
            raise ValueError(f"{name} must be floating-point with 0 for padding, got torch.bool. Pass (~mask).float().")
