"""The running softmax of the forward and decoding kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.scores import Pairs, drop
from layoutc.kernels.tiles import Source, Tokens, load_walked_tile, matmul, narrow

MINUS_INFINITY = tl.constexpr(float("-inf"))
# The peak of a row that has met no allowed key. It is finite, so -inf scores minus it stay -inf and never give NaN.
NO_PEAK = tl.constexpr(-3.4e38)


class Softmax(NamedTuple):
    """With scores s in base-2 units: peak = max s, total = sum 2^(s - peak), weighted = sum 2^(s - peak) v."""

    weighted: tl.tensor
    peak: tl.tensor
    total: tl.tensor


@triton.jit
def begun(V: tl.constexpr) -> Softmax:
    weighted = tl.zeros([V.height, V.for_values.slice_dim], tl.float32)
    return Softmax(weighted, tl.full([V.height], NO_PEAK, tl.float32), tl.zeros([V.height], tl.float32))


@triton.jit
def resumed(out: tl.tensor, lse: tl.tensor) -> Softmax:
    """A finished result as a state that more keys can be added to."""
    return Softmax(out, tl.maximum(lse, NO_PEAK), tl.where(lse == MINUS_INFINITY, 0.0, 1.0))


@triton.jit
def absorb(
    state: Softmax,
    scores: tl.tensor,
    score_scale: tl.tensor,
    v: Source,
    keys: Tokens,
    first_dim: tl.tensor,
    scoring: tl.tuple,
    pairs: Pairs,
    V: tl.constexpr,
    ALL_REAL: tl.constexpr,
) -> Softmax:
    """Adds a tile of keys. `scores` come from `scores_of`, with -inf for the forbidden pairs."""
    late_scale = score_scale if V.scales_late else 1.0
    peak = tl.maximum(state.peak, tl.max(scores, 1) * late_scale)
    weights = tl.exp2(scores * late_scale - peak[:, None])
    decay = tl.exp2(state.peak - peak)
    total = state.total * decay + tl.sum(weights, 1)
    v_tile = load_walked_tile(v, keys, first_dim, V.for_values, ALL_REAL)
    kept = narrow(drop(weights, scoring, pairs, V), v_tile.dtype)
    return Softmax(matmul(kept, v_tile, state.weighted * decay[:, None], V), peak, total)


@triton.jit
def normaliser(state: Softmax) -> tuple[tl.tensor, tl.tensor]:
    """What to divide the weighted sum by, and lse."""
    is_empty = state.total == 0
    total = tl.where(is_empty, 1.0, state.total)
    return total, tl.where(is_empty, MINUS_INFINITY, state.peak + tl.log2(total))


@triton.jit
def finished(state: Softmax) -> tuple[tl.tensor, tl.tensor]:
    """The output and lse."""
    total, lse = normaliser(state)
    return state.weighted * (1.0 / total)[:, None], lse
