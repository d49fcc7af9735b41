"""DeepSpeed's attention module, on the fused kernels."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from layoutc.compat import parts
from layoutc.compat.attention import SelfAttention
from layoutc.compat.deepspeed.broadcast import LayoutBroadcast
from layoutc.compat.deepspeed.matmul import MatMul
from layoutc.compat.deepspeed.sparsity_config import (
    FixedSparsityConfig,
    LocalSlidingWindowSparsityConfig,
    SparsityConfig,
)
from layoutc.compat.layouts import BlockLayout, LayoutWatch, Ops, check_layout

__all__ = ["SparseSelfAttention", "share_first_layout"]


class SparseSelfAttention(SelfAttention):
    """Attention under the top-left corner of the buffer `master_layout`, which the config makes once.

    Args:
        sparsity_config: by default `FixedSparsityConfig(num_heads=4)`.
        key_padding_mask_mode, attn_mask_mode: "add" adds the mask, and "mul" leaves out the pairs where it is 0.
        max_seq_length: the tokens that the buffer covers.
        mpu: a Megatron-style object. The layout is then broadcast within its `get_data_parallel_group()`.
        causal: also forbid every later token.
        sync_layout: the process group within which the first call broadcasts the layout, or False for no broadcast.
    """

    # A state_dict records this, which tells ours from DeepSpeed's.
    _version = 2
    master_layout: Tensor

    def __init__(
        self,
        sparsity_config: SparsityConfig | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "mul",
        max_seq_length: int = 2048,
        mpu: Any = None,
        *,
        causal: bool = False,
        sync_layout: bool | torch.distributed.ProcessGroup = True,
    ) -> None:
        super().__init__()
        self._set_options(key_padding_mask_mode, attn_mask_mode, causal)
        self.sparsity_config = FixedSparsityConfig(num_heads=4) if sparsity_config is None else sparsity_config
        self._broadcast = LayoutBroadcast(sync_layout, mpu)
        self._watch, self._override_watch = LayoutWatch(), LayoutWatch()
        self.register_buffer("master_layout", self._make_layout(max_seq_length))

    def __getattr__(self, name: str) -> Any:
        # Whoever fetches the buffer may write to it through `.data`, which leaves no other trace.
        if name == "master_layout":
            self._watch.doubt()
        return super().__getattr__(name)

    def get_layout(self, L: int) -> Tensor:
        """The layout for L tokens, int64 [heads, blocks, blocks] on the CPU. A subclass may override it."""
        return self._corner(L).blocks.long()

    def get_ops(self, H: int, L: int) -> Ops:
        """The staged ops for L tokens: sdd with `trans_b`, dsd and softmax. The layout decides the heads, not H."""
        return self._block_layout(H, L).ops(MatMul)

    def _make_layout(self, length: int) -> Tensor:
        make_layout = getattr(self.sparsity_config, "make_layout", None)
        if make_layout is None:
            raise TypeError(
                f"{type(self.sparsity_config).__name__} has no make_layout. "
                "Pass a subclass of SparsityConfig that has one, such as FixedSparsityConfig."
            )
        layout = torch.as_tensor(make_layout(length), device="cpu")
        check_layout(layout)
        # A subclass may return an expanded tensor, which nothing can be loaded into, or one that it hands out again.
        return layout.to(torch.int64, memory_format=torch.contiguous_format, copy=True)

    def _block_layout(self, heads: int, length: int) -> BlockLayout:
        if type(self).get_layout is SparseSelfAttention.get_layout:
            return self._corner(length)
        return self._override_watch.whole(self.get_layout(length), self.sparsity_config.block)

    def _corner(self, length: int) -> BlockLayout:
        block = self.sparsity_config.block
        count = parts.count_blocks(length, block)
        # Read past `__getattr__`, which would take this for an edit.
        buffer = self._buffers["master_layout"]
        assert buffer is not None
        if self._broadcast.run_once(buffer):
            self._watch.doubt()

        def cut(blocks: Tensor) -> Tensor:
            if blocks.ndim != 3:
                raise ValueError(f"master_layout must be [heads, rows, columns], got {list(blocks.shape)}")
            return blocks[:, :count, :count] if count <= min(blocks.shape[1:]) else self._extended(blocks, length)

        return self._watch.at(buffer, length, block, cut)

    def _extended(self, blocks: Tensor, length: int) -> Tensor:
        covered = min(blocks.shape[1:]) * self.sparsity_config.block
        raise ValueError(f"the input has {length} tokens, but master_layout covers max_seq_length={covered}")

    def _is_unidirectional(self) -> bool:
        if isinstance(self.sparsity_config, LocalSlidingWindowSparsityConfig):
            return self.sparsity_config.attention != parts.BIDIRECTIONAL
        return getattr(self.sparsity_config, "attention", None) == parts.UNIDIRECTIONAL

    def _is_random(self) -> bool:
        return getattr(self.sparsity_config, "num_random_blocks", 0) > 0

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        is_deepspeeds = f"{prefix}master_layout" in state_dict and metadata.get("version") != self._version
        if self._is_random() and prefix and is_deepspeeds:
            warnings.warn(
                "each layer will use the random layout that this checkpoint holds for it. DeepSpeed saved those but "
                "ran every layer on the first one's: if it trained this model, call share_first_layout(model).",
                stacklevel=1,
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def share_first_layout(model: nn.Module) -> None:
    """Copies the first sparse layer's `master_layout` into all the others, which is how DeepSpeed ran a model."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, SparseSelfAttention)}
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no SparseSelfAttention")
    forms = {name: (list(layer.master_layout.shape), layer.sparsity_config.block) for name, layer in layers.items()}
    first, *others = layers
    for name in others:
        if forms[name] != forms[first]:
            raise ValueError(
                f"the layouts' shapes and blocks differ: {forms[first]} in {first}, {forms[name]} in {name}"
            )
    for name in others:
        layers[name].master_layout.copy_(layers[first].master_layout)
