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


class Bounds(NamedTuple):
    """The tensors of `backends.call.Sequences`. Any may be None."""

    cu_seqlens: tl.tensor
    starts: tl.tensor
    q_offset: tl.tensor


# `backends.call.Scoring` comes as one flat tuple, since Triton 3.6 loses the constants of nested ones. It holds three
# numbers, then the five fields of a Strided for each term, with queries in the place of tokens and keys in that of
# dims. Whatever the call does not use is None.
BEFORE_CAP, THRESHOLD, KEEP_SCALE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
SLOPES, QUERY_WORDS, KEY_WORDS = tl.constexpr(3), tl.constexpr(8), tl.constexpr(13)
# Each term of the bias is followed by its gradient.
BIAS, BIAS_GRADIENT, FIELDS_PER_BIAS = tl.constexpr(18), tl.constexpr(23), tl.constexpr(10)

# The axes along which a term varies, as bits.
QUERY_AXIS = tl.constexpr(1)
KEY_AXIS = tl.constexpr(2)
# In place of the axes of a term's gradient: there is none, or each pair has an element to itself.
NO_GRADIENT = tl.constexpr(-1)
ONE_TO_ONE = tl.constexpr(7)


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
    # Items hold the bounds of their sequence, and the tiles that those bounds cut.
    has_sequences: tl.constexpr
    # A positive scale, with nothing added, commutes with the maximum and then folds into the exponent's multiply-add.
    scales_late: tl.constexpr
    has_softcap: tl.constexpr
    has_alibi: tl.constexpr
    has_dropout: tl.constexpr
    bias_terms: tl.constexpr
    bias_axes: tl.constexpr
    bias_gradient_axes: tl.constexpr
    # Known only where it lets a bias be read in whole vectors.
    own_all_real: tl.constexpr
    # The backward pass takes delta and a correction of the weights from a measuring sweep, and whether this is it.
    renormalises: tl.constexpr
    measures: tl.constexpr

    def __hash__(self) -> int:
        """Triton hashes this at every launch, and `backends.variants` makes only one of each."""
        return id(self)


class Crew(NamedTuple):
    """The further constants of a Hopper launch, from `backends.settings.CrewSettings`."""

    members: tl.constexpr
    own_slots: tl.constexpr
    walked_slots: tl.constexpr
    own_in_registers: tl.constexpr
    early_dv: tl.constexpr
    member_registers: tl.constexpr
    loader_registers: tl.constexpr
    # How many vectors come with each walked tile, and whether the copy engine fetches the tiles.
    vectors: tl.constexpr
    by_engine: tl.constexpr
