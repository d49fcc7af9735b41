"""layoutc: a sparsity-pattern layout compiler and fused sparse attention for PyTorch."""

from layoutc.errors import SpecError
from layoutc.language.constructors import all_ as all
from layoutc.language.constructors import any_ as any
from layoutc.language.constructors import (
    block,
    causal,
    chunks,
    columns,
    full,
    global_,
    heads,
    layers,
    matrix,
    neighborhood,
    not_,
    random,
    rows,
    stride,
    window,
)
from layoutc.language.nodes import Pattern

__version__ = "0.1.0"
