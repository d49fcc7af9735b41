"""Launch settings for the staged kernels, by block size. Each launcher in `backends.staged` takes others on request."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ProductSettings:
    """A tile is `width` tokens wide. Its height is that of as many rows of blocks as suits the layout, of `groups`."""

    width: int = 64
    groups: tuple[int, ...] = (1, 2, 4)
    # The most of a dense operand's last axis that is taken at once.
    slice_dim: int = 64
    warps: int = 4
    # For tiles that are 16 tokens high.
    thin_warps: int = 1
    # In `sparse_product`, two of the stages go to looking the tiles up.
    stages: int = 3


@dataclass(frozen=True)
class SoftmaxSettings:
    """A program keeps at most `values` scores in registers, `values_per_thread` to a thread."""

    values: int = 4096
    values_per_thread: int = 32
    # What a block that does not fit there costs, beside one that does. A higher cost holds more of each row.
    reread_cost: float = 2.0


SAMPLED = {16: ProductSettings(), 32: ProductSettings(), 64: ProductSettings(), 128: ProductSettings()}
SPARSE = {
    16: ProductSettings(stages=5),
    32: ProductSettings(stages=5),
    64: ProductSettings(stages=5),
    128: ProductSettings(stages=5),
}
SOFTMAX = {16: SoftmaxSettings(), 32: SoftmaxSettings(), 64: SoftmaxSettings(), 128: SoftmaxSettings()}
# Small enough for every card's shared memory, and for a float64 total to fit the registers.
FLOAT32_PRODUCT = ProductSettings(width=32, slice_dim=32, stages=4)
