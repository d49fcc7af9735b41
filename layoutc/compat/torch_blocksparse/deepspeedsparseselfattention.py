"""The forerunner of DeepSpeed's attention module, as torch_blocksparse shipped it."""

from __future__ import annotations

from torch import Tensor

from layoutc.compat import parts
from layoutc.compat.attention import SelfAttention
from layoutc.compat.layouts import BlockLayout, Ops
from layoutc.compat.torch_blocksparse import rule
from layoutc.compat.torch_blocksparse.matmul import MatMul

__all__ = ["DeepSpeedSparseSelfAttention", "SparsityConfig"]


class SparsityConfig:
    """Windows of `stride` tokens, each with a stripe of `vertsize` blocks at one of `numverts` places, by head."""

    def __init__(
        self,
        mode: str = "fixed",
        block: int = 16,
        stride: int = 64,
        attention: str = parts.UNIDIRECTIONAL,
        numverts: int = 1,
        vertsize: int = 1,
    ) -> None:
        if mode not in ("dense", "fixed"):
            raise NotImplementedError(f"mode must be 'dense' or 'fixed', got {mode!r}")
        parts.check_attention(attention)
        self.mode = mode
        self.block = block
        self.stride = stride
        self.attention = attention
        self.numverts = numverts
        self.vertsize = vertsize


class DeepSpeedSparseSelfAttention(SelfAttention):
    """Attention under the config's layout for the heads and length of each input. It has no state.

    Args:
        key_padding_mask_mode, attn_mask_mode: "add" adds the mask, and "mul" leaves out the pairs where it is 0.
        causal: also forbid every later token.
    """

    def __init__(
        self,
        sparsity_config: SparsityConfig | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "mul",
        *,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self._set_options(key_padding_mask_mode, attn_mask_mode, causal)
        self.sparsity_config = SparsityConfig() if sparsity_config is None else sparsity_config

    @staticmethod
    def _make_layout(
        num_heads: int, num_blocks: int, mode: str, block_stride: int, attention: str, numverts: int, vertsize: int
    ) -> Tensor:
        if vertsize == 0 or block_stride % vertsize != 0:
            raise ValueError(f"vertsize={vertsize} must divide the stride's {block_stride} blocks")
        rule.check_stripes_fit(block_stride, numverts, vertsize)
        parts.check_attention(attention)
        unidirectional = attention == parts.UNIDIRECTIONAL
        return rule.striped_layout(
            num_heads, num_blocks, mode, block_stride, unidirectional, numverts, vertsize, width=vertsize
        )

    def get_ops(self, H: int, L: int) -> Ops:
        """The staged ops for H heads and L tokens: sdd with `trans_b`, dsd and softmax."""
        return self._block_layout(H, L).ops(MatMul)

    def _block_layout(self, heads: int, length: int) -> BlockLayout:
        config = self.sparsity_config
        blocks = parts.count_blocks(length, config.block)
        settings = config.mode, config.stride // config.block, config.attention, config.numverts, config.vertsize
        return rule.cached_layout(config.block, self._make_layout, heads, blocks, *settings)

    def _is_unidirectional(self) -> bool:
        return self.sparsity_config.mode == "fixed" and self.sparsity_config.attention == parts.UNIDIRECTIONAL
