"""From a tile of products to its weights and back: a generated function, bias and dropout. Unused ones compile away."""

import functools
from collections import namedtuple
from typing import Any, NamedTuple

import triton
import triton.language as tl

from layoutc.kernels.records import KEY_AXIS, NO_GRADIENT, ONE_TO_ONE, QUERY_AXIS, Strided
from layoutc.kernels.score_operations import multiply_add
from layoutc.kernels.terms import Q_OFFSET, header_of
from layoutc.kernels.tiles import INTERPRETED, Tokens, load_across, narrow
from layoutc.kernels.work import Row

# What the other keys then add to dS is less than the rounding of delta.
_SOLE_WEIGHT = tl.constexpr(1 - 2**-14)
LOG2_E = tl.constexpr(1.4426950408889634)

# A call's `scoring` is one flat record, since Triton 3.6 loses the constants of nested ones. After its numbers come the
# fields of a Strided for each term, with queries in the place of tokens and keys in that of dims. Whatever the call
# does not use is None. Last come the `operands` of the generated functions.
_NUMBERS = ("q_offset", "drop_threshold", "keep_scale")
_TERMS = ("query_words", "key_words")


@functools.cache
def scoring_type(bias_terms: int, operands: tuple[str, ...] = ()) -> Any:
    terms = [*_TERMS, *(f"{kind}_{nth}" for nth in range(bias_terms) for kind in ("bias", "bias_gradient"))]
    fields = (f"{term}_{field}" for term in terms for field in Strided._fields)
    return namedtuple("Scoring", [*_NUMBERS, *fields, *operands])


def _start_of(term: str) -> tl.constexpr:
    return tl.constexpr(scoring_type(1)._fields.index(f"{term}_pointer"))


QUERY_WORDS = _start_of("query_words")
KEY_WORDS = _start_of("key_words")
BIAS = _start_of("bias_0")
BIAS_GRADIENT = _start_of("bias_gradient_0")
FIELDS_PER_BIAS = tl.constexpr(2 * len(Strided._fields))


class Side(NamedTuple):
    """The queries or the keys of a tile, as a column or a row."""

    index: tl.tensor
    is_real: tl.tensor
    position: tl.tensor


class Pairs(NamedTuple):
    """Whose each element of a tile is. Every field broadcasts to the tile."""

    batch: tl.tensor
    head: tl.tensor
    queries: Side
    keys: Side


@triton.jit
def side_of(tokens: Tokens, offset: tl.tensor, NEW_AXIS: tl.constexpr, ALL_REAL: tl.constexpr) -> Side:
    # A mask that is known to be true lets loads be whole vectors.
    is_real = tl.full(tokens.index.shape, True, tl.int1) if ALL_REAL else tokens.is_real
    position = tokens.position + offset
    return Side(tokens.index.expand_dims(NEW_AXIS), is_real.expand_dims(NEW_AXIS), position.expand_dims(NEW_AXIS))


@triton.jit
def pairs_of(row: Row, walked: Tokens, V: tl.constexpr, ALL_REAL: tl.constexpr) -> Pairs:
    # A term counts along the call's own axes, and its header has an offset that only the device may know.
    q_offset = tl.load(header_of(row.tables.features, row.walk.nth_pass) + Q_OFFSET) if V.is_term else row.q_offset
    own = side_of(row.item.tokens, 0 if V.owns_keys else q_offset, 1, V.own_all_real)
    other = side_of(walked, q_offset if V.owns_keys else 0, 0, ALL_REAL)
    if V.bundle:
        query = tl.zeros([V.height, 1], tl.int32) + row.item.head
        pairs = Pairs(row.item.batch, own.index, Side(query, own.is_real, query + q_offset), other)
    elif V.owns_keys:
        pairs = Pairs(row.item.batch, row.walk.head, other, own)
    else:
        pairs = Pairs(row.item.batch, row.item.head, own, other)
    return pairs


@triton.jit
def positions_of(pairs: Pairs) -> tl.tuple:
    """As a generated function takes them."""
    return pairs.batch, pairs.head, pairs.queries.position, pairs.keys.position


@triton.jit
def _addresses(scoring: tl.tuple, AT: tl.constexpr, pairs: Pairs, AXES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """No larger than the term's own axes make them, with the mask of those that exist."""
    term = Strided(scoring[AT], scoring[AT + 1], scoring[AT + 2], scoring[AT + 3], scoring[AT + 4])
    addresses = term.pointer + pairs.batch.to(tl.int64) * term.batch_stride + pairs.head.to(tl.int64) * term.head_stride
    exists = tl.full([1, 1], True, tl.int1)
    addresses += tl.zeros([1, 1], tl.int64)
    if QUERY_AXIS & AXES:
        addresses = addresses + pairs.queries.index.to(tl.int64) * term.token_stride
        exists = exists & pairs.queries.is_real
    if KEY_AXIS & AXES:
        addresses = addresses + pairs.keys.index.to(tl.int64) * term.dim_stride
        exists = exists & pairs.keys.is_real
    return addresses, exists


@triton.jit
def _read(scoring: tl.tuple, AT: tl.constexpr, pairs: Pairs, AXES: tl.constexpr) -> tl.tensor:
    addresses, exists = _addresses(scoring, AT, pairs, AXES)
    if addresses.shape[0] == 1 and addresses.shape[1] > 1:
        values = load_across(addresses, exists)[None, :]
    else:
        values = tl.load(addresses, exists, other=0.0)
    return values


@triton.jit
def scores_of(
    products: tl.tensor, score_scale: tl.tensor, scoring: tl.tuple, pairs: Pairs, V: tl.constexpr
) -> tl.tensor:
    """In base-2 units, once multiplied by `score_scale` if `V.scales_late`."""
    scores = products
    if V.bias_terms > 0:
        bias = _read(scoring, BIAS, pairs, V.bias_axes[0]).to(tl.float32)
        for nth in tl.static_range(1, V.bias_terms):
            bias = bias + _read(scoring, BIAS + FIELDS_PER_BIAS * nth, pairs, V.bias_axes[nth]).to(tl.float32)
    if V.has_score_function:
        scores = V.new_score(products, bias * LOG2_E if V.bias_terms > 0 else None, *positions_of(pairs), scoring, V)
    elif V.bias_terms > 0:
        scores = multiply_add(scores, tl.full([1, 1], score_scale, tl.float32), bias * LOG2_E)
    elif not V.scales_late:
        scores *= score_scale
    return scores


@triton.jit
def weights_of(
    products: tl.tensor, score_scale: tl.tensor, lse: tl.tensor, scoring: tl.tuple, pairs: Pairs, V: tl.constexpr
) -> tl.tensor:
    scores = scores_of(products, score_scale, scoring, pairs, V)
    return tl.exp2((scores * score_scale if V.scales_late else scores) - lse)


@triton.jit
def product_gradient(
    d_scores: tl.tensor, products: tl.tensor, scoring: tl.tuple, pairs: Pairs, V: tl.constexpr
) -> tl.tensor:
    """Of the scaled products."""
    if V.has_score_function:
        d_scores = V.score_gradient(products, d_scores, *positions_of(pairs), scoring, V)
    return d_scores


@triton.jit
def drop(tile: tl.tensor, scoring: tl.tuple, pairs: Pairs, V: tl.constexpr) -> tl.tensor:
    """Zeros the dropped pairs. `kept_share` makes up for them, best once the tile has been summed."""
    if V.has_dropout:
        words = _read(scoring, QUERY_WORDS, pairs, QUERY_AXIS) * _read(scoring, KEY_WORDS, pairs, KEY_AXIS)
        tile = where_kept(words, tile, scoring)
    return tile


@triton.jit
def where_kept(words: tl.tensor, tile: tl.tensor, scoring: tl.tuple) -> tl.tensor:
    if INTERPRETED:
        tile = tl.where(words > scoring.drop_threshold, tile, 0.0)
    else:
        # Given `tl.where`, LLVM selects after narrowing, and spends more on unpacking than on the dropout.
        select: tl.constexpr = "{ .reg .pred p; setp.gt.s32 p, $1, $2; selp.f32 $0, $3, 0f00000000, p; }"
        operands = [words, tl.cast(scoring.drop_threshold, tl.int32), tile]
        tile = tl.inline_asm_elementwise(select, "=f,r,r,f", operands, tl.float32, is_pure=True, pack=1)
    return tile


@triton.jit
def kept_share(tile: tl.tensor, scoring: tl.tuple, V: tl.constexpr) -> tl.tensor:
    return tile * scoring.keep_scale if V.has_dropout else tile


@triton.jit
def undropped_gradient(d_weights: tl.tensor, scoring: tl.tuple, pairs: Pairs, V: tl.constexpr) -> tl.tensor:
    return kept_share(drop(d_weights, scoring, pairs, V), scoring, V)


@triton.jit
def but_for_sole_keys(weights: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The weights as a factor of dS, which is 0 for a key that has all of its row's weight.

    Its two terms cancel where the output is that key's value. Under dropout the output is a rounded multiple of it.
    """
    if V.skips_sole_keys:
        weights = tl.where(weights > _SOLE_WEIGHT, 0.0, weights)
    return weights


@triton.jit
def add_bias_gradients(
    d_scores: tl.tensor, writes: tl.tensor, scoring: tl.tuple, pairs: Pairs, V: tl.constexpr
) -> None:
    """For a [queries, keys] tile."""
    for nth in tl.static_range(V.bias_terms):
        if V.bias_gradient_axes[nth] != NO_GRADIENT:
            _add_gradient(
                scoring, BIAS_GRADIENT + FIELDS_PER_BIAS * nth, d_scores, writes, pairs, V.bias_gradient_axes[nth]
            )


@triton.jit
def _add_gradient(
    scoring: tl.tuple, AT: tl.constexpr, d_scores: tl.tensor, writes: tl.tensor, pairs: Pairs, AXES: tl.constexpr
) -> None:
    addresses, exists = _addresses(scoring, AT, pairs, AXES)
    if not QUERY_AXIS & AXES:
        d_scores = tl.sum(d_scores, 0, keep_dims=True)
    if not KEY_AXIS & AXES:
        d_scores = tl.sum(d_scores, 1, keep_dims=True)
    if AXES == ONE_TO_ONE:
        # A pair that this pass forbids may be another pass's, whose result a zero must not replace.
        tl.store(addresses, narrow(d_scores, scoring[AT].dtype.element_ty), exists & writes & (d_scores != 0))
    else:
        tl.atomic_add(addresses, d_scores, exists & writes, sem="relaxed")
