"""DeepSpeed's block-sparse softmax."""

from layoutc.compat.ops import Softmax

__all__ = ["Softmax"]
