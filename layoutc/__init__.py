"""layoutc: a sparsity-pattern layout compiler and fused sparse attention for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING

from layoutc.errors import SparseMemoryWarning, SparseSpeedWarning, SpecError
from layoutc.estimator.estimate import estimate
from layoutc.language.constructors import all_ as all
from layoutc.language.constructors import any_ as any
from layoutc.language.constructors import (
    block,
    causal,
    chunks,
    columns,
    full,
    global_,
    groups,
    heads,
    layers,
    matrix,
    neighborhood,
    not_,
    random,
    rows,
    selected,
    stride,
    where,
    window,
    within,
)
from layoutc.language.narrowing import narrow_heads
from layoutc.language.nodes import Pattern
from layoutc.layout.build import compile
from layoutc.layout.layout import Layout
from layoutc.spec import dumps, load, loads, save, use

if TYPE_CHECKING:
    from layoutc import distributed, nn
    from layoutc.generation.cache import KVCache
    from layoutc.ops.attention import attention
    from layoutc.ops.staged import MatMul, Softmax
    from layoutc.ops.staged_weights import attention_weights
    from layoutc.tracing.flex import from_flex, from_mask_mod

__version__ = "0.1.0"

__all__ = [
    "KVCache",
    "Layout",
    "MatMul",
    "Pattern",
    "Softmax",
    "SparseMemoryWarning",
    "SparseSpeedWarning",
    "SpecError",
    "all",
    "any",
    "attention",
    "attention_weights",
    "block",
    "causal",
    "chunks",
    "columns",
    "compile",
    "distributed",
    "dumps",
    "estimate",
    "from_flex",
    "from_mask_mod",
    "full",
    "global_",
    "groups",
    "heads",
    "layers",
    "load",
    "loads",
    "matrix",
    "narrow_heads",
    "neighborhood",
    "nn",
    "not_",
    "random",
    "rows",
    "save",
    "selected",
    "stride",
    "use",
    "where",
    "window",
    "within",
]


def __getattr__(name: str) -> object:
    # Patterns and layouts need no torch, which takes seconds to import.
    if name == "attention":
        from layoutc.ops.attention import attention

        globals()[name] = attention
        return attention
    if name == "attention_weights":
        from layoutc.ops.staged_weights import attention_weights

        globals()[name] = attention_weights
        return attention_weights
    if name in ("MatMul", "Softmax"):
        from layoutc.ops import staged

        globals()[name] = getattr(staged, name)
        return globals()[name]
    if name == "KVCache":
        return import_module("layoutc.generation.cache").KVCache
    if name in ("from_flex", "from_mask_mod"):
        return getattr(import_module("layoutc.tracing.flex"), name)
    if name in ("diffusers", "distributed", "hf", "nn"):
        return import_module(f"layoutc.{name}")
    raise AttributeError(f"module 'layoutc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
