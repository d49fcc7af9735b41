"""Stands in for the attention and the block-sparse ops of `torch_blocksparse`. docs/migration.md has the details."""

from layoutc.compat.torch_blocksparse.attention import MultiheadAttention
from layoutc.compat.torch_blocksparse.deepspeedsparseselfattention import DeepSpeedSparseSelfAttention, SparsityConfig
from layoutc.compat.torch_blocksparse.matmul import MatMul
from layoutc.compat.torch_blocksparse.softmax import Softmax

__all__ = ["DeepSpeedSparseSelfAttention", "MatMul", "MultiheadAttention", "Softmax", "SparsityConfig"]
