"""Stands in for `deepspeed.ops.sparse_attention`. docs/migration.md has the details."""

import importlib
from typing import TYPE_CHECKING

from layoutc.compat.deepspeed.config import DeepSpeedConfig
from layoutc.compat.deepspeed.sparsity_config import (
    BigBirdSparsityConfig,
    BSLongformerSparsityConfig,
    DenseSparsityConfig,
    FixedSparsityConfig,
    LocalSlidingWindowSparsityConfig,
    SparsityConfig,
    VariableSparsityConfig,
)

if TYPE_CHECKING:
    from layoutc.compat.deepspeed.bert_sparse_self_attention import BertSparseSelfAttention
    from layoutc.compat.deepspeed.matmul import MatMul
    from layoutc.compat.deepspeed.softmax import Softmax
    from layoutc.compat.deepspeed.sparse_attention_utils import SparseAttentionUtils
    from layoutc.compat.deepspeed.sparse_self_attention import SparseSelfAttention, share_first_layout

__all__ = [
    "BSLongformerSparsityConfig",
    "BertSparseSelfAttention",
    "BigBirdSparsityConfig",
    "DeepSpeedConfig",
    "DenseSparsityConfig",
    "FixedSparsityConfig",
    "LocalSlidingWindowSparsityConfig",
    "MatMul",
    "Softmax",
    "SparseAttentionUtils",
    "SparseSelfAttention",
    "SparsityConfig",
    "VariableSparsityConfig",
    "share_first_layout",
]

# These need torch, which `layoutc import` reads the config classes without.
_SUBMODULES = {
    "BertSparseSelfAttention": "bert_sparse_self_attention",
    "MatMul": "matmul",
    "Softmax": "softmax",
    "SparseAttentionUtils": "sparse_attention_utils",
    "SparseSelfAttention": "sparse_self_attention",
    "share_first_layout": "sparse_self_attention",
}


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return getattr(importlib.import_module(f"{__name__}.{_SUBMODULES[name]}"), name)
    if name in _SUBMODULES.values():
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
