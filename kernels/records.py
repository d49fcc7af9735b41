"""The records that the launcher hands to the kernels. `backends.schedule` documents the tables they point to."""

from typing import NamedTuple

import triton.language as tl


class Strided(NamedTuple):
    """A [batch, heads, tokens, dim] tensor."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    token_stride: tl.tensor
    dim_stride: tl.tensor


class Tables(NamedTuple):
    """A program *owns* one tile of tokens and *walks* over tiles of the other side. A None order is the natural one."""

    items: tl.tensor
    full_columns: tl.tensor
    partial_columns: tl.tensor
    mask_ids: tl.tensor
    masks: tl.tensor
    own_orders: tl.tensor
    walk_orders: tl.tensor


class Variant(NamedTuple):
    """The compile-time constants of a launch, which remove whatever it does not need."""

    owns_keys: tl.constexpr
    height: tl.constexpr
    width: tl.constexpr
    head_dim: tl.constexpr
    # The head size is covered by `slices` slices of `slice_dim`. There is more than one only if one would not fit.
    slice_dim: tl.constexpr
    slices: tl.constexpr
    # Every token's vector begins at a multiple of this many elements.
    alignment: tl.constexpr
    # How float32 tiles are multiplied: "tf32", "ieee", or "float64" on its tensor cores.
    precision: tl.constexpr
    has_full: tl.constexpr
    full_stages: tl.constexpr
    partial_stages: tl.constexpr
    # Key orders are per batch row, and hold the complement of each padded key's index.
    has_padding: tl.constexpr
    has_pieces: tl.constexpr
    # The outputs hold the result of earlier launches, which this one extends.
    continues: tl.constexpr
    scale_is_positive: tl.constexpr
    # The backward pass takes delta and a correction of the weights from a measuring sweep, and whether this is it.
    renormalises: tl.constexpr
    measures: tl.constexpr
