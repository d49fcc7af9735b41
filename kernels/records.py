"""The records that the launcher hands to the kernels. `schedule/` documents the tables they point to."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


@functools.cache
def constants(record: Any, **values: object) -> Any:
    """A record of compile-time constants. Equal ones are the same object."""
    # The interpreter does not look into a constant for the fields of a record.
    bare = record if triton.knobs.runtime.interpret else ()
    return record(*(value if isinstance(value, bare) else tl.constexpr(value) for value in record(**values)))


class Strided(NamedTuple):
    """A [batch, heads, tokens, dim] tensor."""

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    token_stride: tl.tensor
    dim_stride: tl.tensor


def strided_of(tensor: Tensor) -> Strided:
    """An axis of one has an arbitrary stride, which must not make Triton compile another kernel."""
    (batch, heads, tokens, dim), (first, second, third, last) = tensor.shape, tensor.stride()
    fields = (
        tensor,
        first if batch > 1 else 0,
        second if heads > 1 else 0,
        third if tokens > 1 else 0,
        last if dim > 1 else 1,
    )
    return tuple.__new__(Strided, fields)  # A replay takes this at each call, and the constructor is slower.


class Tables(NamedTuple):
    """A program *owns* one tile of tokens and *walks* over tiles of the other side. A None order is the natural one."""

    items: tl.tensor = None
    full_columns: tl.tensor = None
    partial_columns: tl.tensor = None
    mask_ids: tl.tensor = None
    masks: tl.tensor = None
    own_orders: tl.tensor = None
    walk_orders: tl.tensor = None
    steps: tl.tensor = None
    places: tl.tensor = None
    # For sequences: [batch, keys], each key's index, or its complement if it is padded.
    padding: tl.tensor = None
    # For a term. `kernels.terms` documents it, and the fields that may follow.
    features: tl.tensor = None


class Bounds(NamedTuple):
    """The tensors of `Sequences`. Any may be None."""

    cu_seqlens: tl.tensor
    starts: tl.tensor
    q_offset: tl.tensor
    # In place of `q_offset`. A row's keys then end with its last query.
    row_offsets: tl.tensor = None


# The axes along which a term varies, as bits.
QUERY_AXIS = tl.constexpr(1)
KEY_AXIS = tl.constexpr(2)
# In place of the axes of a term's gradient: there is none, or each pair has an element to itself.
NO_GRADIENT = tl.constexpr(-1)
ONE_TO_ONE = tl.constexpr(7)
NO_MATRIX = tl.constexpr(-1)


class Variant(NamedTuple):
    """The compile-time constants of a launch, which remove whatever it does not need."""

    owns_keys: tl.constexpr
    height: tl.constexpr
    width: tl.constexpr
    head_dim: tl.constexpr
    # A tile holds `slice_dim` of the head size. A wider result is made by an item's `slices` programs.
    slice_dim: tl.constexpr
    slices: tl.constexpr
    # Every token's vector begins at a multiple of this many elements.
    alignment: tl.constexpr
    # How float32 tiles are multiplied: "tf32", "ieee", or "float64" on its tensor cores.
    precision: tl.constexpr
    # Key orders, or for sequences `Tables.padding`, are per batch row and hold the complement of a padded key's index.
    has_padding: tl.constexpr
    has_splits: tl.constexpr
    # The items were fitted on the device. Orders hold positions, and the statistics lie in the tokens' own order.
    has_sequences: tl.constexpr
    # A launch serves one region of each sequence, so even its keys may begin past position 0.
    has_regions: tl.constexpr
    # A positive scale, with nothing added, commutes with the maximum and then folds into the exponent's multiply-add.
    scales_late: tl.constexpr
    has_dropout: tl.constexpr
    bias_terms: tl.constexpr
    bias_axes: tl.constexpr
    bias_gradient_axes: tl.constexpr
    # The backward pass takes delta and a correction of the weights from a measuring sweep, and whether this is it.
    renormalises: tl.constexpr
    measures: tl.constexpr = False
    # See `kernels.paging`. It is 0 for keys that lie in order.
    page_size: tl.constexpr = 0
    # Which term of the bias has a value for each pair, for the Hopper kernels.
    matrix_term: tl.constexpr = NO_MATRIX.value
    # While decoding, a step's keys count up from a multiple of the width, so their few pages can be looked up together.
    keys_in_tiles: tl.constexpr = False
    skips_sole_keys: tl.constexpr = False
    # What `codegen.scores` makes of a soft cap, a `score_mod` and ALiBi. `new_score` adds the bias too.
    has_score_function: tl.constexpr = False
    learns_captured: tl.constexpr = False
    new_score: tl.constexpr = None
    score_gradient: tl.constexpr = None
    add_to_captured: tl.constexpr = None
    # The outputs hold the result of earlier launches, which this one extends.
    continues: tl.constexpr = False
    # The portable kernels' loops: whether full tiles have their own, and the pipeline depth of each.
    has_full: tl.constexpr = False
    full_stages: tl.constexpr = 0
    partial_stages: tl.constexpr = 0
    # Known only where it lets a bias be read in whole vectors.
    own_all_real: tl.constexpr = False
    # A term's lists have the form of fitted ones, and a generated function masks its tiles.
    is_term: tl.constexpr = False
    allowed: tl.constexpr = None
    # If not 0, the rows of a tile are so many heads of one query. It walks the blocks that are listed for it.
    bundle: tl.constexpr = 0
    bundles: tl.constexpr = 0
    bundles_per_list: tl.constexpr = 0
    bundles_per_kv_head: tl.constexpr = 0
    query_block: tl.constexpr = 0
    key_block: tl.constexpr = 0
    adds_to_keys: tl.constexpr = False
    # The same constants with the head size of v, the output and their gradients. These here are for q and k.
    for_values: tl.constexpr = None
    # A Hopper tile is a power of two wide. What q and k have beyond it is a second tile, their *rest*.
    has_rest: tl.constexpr = False
    for_rest: tl.constexpr = None
    first_dim: tl.constexpr = 0

    def __hash__(self) -> int:
        """Triton hashes this at every launch, and `constants` makes only one of each."""
        return id(self)


class Cta(NamedTuple):
    """The further constants of a Hopper launch, from `schedule.settings.HopperSettings`."""

    consumers: tl.constexpr
    own_slots: tl.constexpr
    walked_slots: tl.constexpr
    own_in_registers: tl.constexpr
    early_dv: tl.constexpr
    in_turn: tl.constexpr
    consumer_registers: tl.constexpr
    producer_registers: tl.constexpr
    # How many vectors come with each walked tile, and whether TMA fetches the tiles.
    vectors: tl.constexpr
    by_tma: tl.constexpr
    # Whether a step may be a run of full tiles.
    has_runs: tl.constexpr
    # Whether a step's two tiles take a slot each, and which of them then comes first and is released first.
    is_apart: tl.constexpr
    early_tile: tl.constexpr
    # dK/dV also makes dQ, in a warpgroup with so many registers. Its writers take some of the producer's warps.
    adds_dq: tl.constexpr
    dq_registers: tl.constexpr
    d_scores_slots: tl.constexpr
    producer_warps: tl.constexpr
