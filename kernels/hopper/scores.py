"""From a tile of products to its weights, as in `kernels.scores`: a generated function, bias, masks and dropout.

The producer stages the walked tokens' terms in their slot: the bias terms or the statistics, then the dropout words.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from layoutc.kernels.hopper.bias_matrix import load_matrix
from layoutc.kernels.hopper.dialect import ACROSS, DOWN, IN_EVERY_WARP, TILE, anew, sync_warpgroup
from layoutc.kernels.hopper.rings import Ring, Rings, vector_in
from layoutc.kernels.hopper.work import FULL, Item, Walk, Work, column_at, tile_at, walked_tokens
from layoutc.kernels.masks import where_bit_set
from layoutc.kernels.records import NO_MATRIX
from layoutc.kernels.score_operations import multiply_add
from layoutc.kernels.scores import BIAS, FIELDS_PER_BIAS, KEY_WORDS, LOG2_E, QUERY_WORDS, where_kept
from layoutc.kernels.terms import EVALUATED, FIRST_MASK, Q_OFFSET, header_of, write_bitmask
from layoutc.kernels.tiles import Tokens
from layoutc.schedule import settings

STATISTICS = gl.constexpr(settings.STATISTICS)


class Step(NamedTuple):
    """A walked tile that has arrived."""

    ring: Ring
    slot: gl.tensor
    walk: Walk
    number: gl.tensor
    mask: gl.tensor
    # The consumer's tile of a bias matrix, if the call has one.
    matrix: gl.shared_memory_descriptor


class OwnTerms(NamedTuple):
    """Columns for the owned tokens, or 0 where the call has none."""

    bias: gl.tensor
    words: gl.tensor
    # For a generated function. Where keys are owned, `walked_offset` makes positions of the queries.
    batch: gl.tensor
    head: gl.tensor
    positions: gl.tensor
    walked_offset: gl.tensor


@gluon.jit
def term_addresses(
    scoring: gl.tuple, AT: gl.constexpr, item: Item, walk: Walk, tokens: Tokens, V: gl.constexpr
) -> gl.tensor:
    """Of a term that varies along the queries or along the keys: the other stride is 0."""
    head = walk.head if V.owns_keys else item.head
    first = scoring[AT] + item.batch.to(gl.int64) * scoring[AT + 1] + head.to(gl.int64) * scoring[AT + 2]
    return first + tokens.index.to(gl.int64) * (scoring[AT + 3] + scoring[AT + 4])


@gluon.jit
def own_terms(scoring: gl.tuple, work: Work, item: Item, walk: Walk, tokens: Tokens, V: gl.constexpr) -> OwnTerms:
    bias, words = gl.zeros([TILE], gl.float32, DOWN), gl.zeros([TILE], gl.int32, DOWN)
    for nth in gl.static_range(V.bias_terms if V.owns_keys else 0):
        if nth != V.matrix_term:
            addresses = term_addresses(scoring, BIAS + FIELDS_PER_BIAS * nth, item, walk, tokens, V)
            bias += gl.load(addresses, tokens.is_real, other=0.0).to(gl.float32)
    if V.has_dropout:
        addresses = term_addresses(scoring, KEY_WORDS if V.owns_keys else QUERY_WORDS, item, walk, tokens, V)
        words = gl.load(addresses, tokens.is_real, other=0)
    q_offset = 0
    if V.has_score_function:
        q_offset += (
            gl.load(header_of(work.tables.features, walk.nth_pass) + Q_OFFSET) if V.is_term else scoring.q_offset
        )
    head, positions = walk.head if V.owns_keys else item.head, tokens.position + (0 if V.owns_keys else q_offset)
    return OwnTerms(bias[:, None], words[:, None], item.batch, head, positions[:, None], q_offset * V.owns_keys)


@gluon.jit
def positions_of(own: OwnTerms, work: Work, step: Step, V: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """As a generated function takes them. Whatever it does not use is not loaded."""
    walked = own.walked_offset
    if V.has_score_function:
        walked += walked_tokens(work, step.walk, tile_at(work, step.number, step.mask, C), ACROSS, V).position[None, :]
    return own.batch, own.head, walked if V.owns_keys else own.positions, own.positions if V.owns_keys else walked


@gluon.jit
def across(step: Step, NTH: gl.constexpr) -> gl.tensor:
    return vector_in(step.ring, step.slot, NTH).load(ACROSS)[None, :]


@gluon.jit
def _bias_of(own: OwnTerms, step: Step, V: gl.constexpr) -> gl.tensor:
    if not V.owns_keys:
        bias = load_matrix(step.matrix, V) if V.matrix_term == 0 else across(step, 0)
        for nth in gl.static_range(1, V.bias_terms):
            bias += load_matrix(step.matrix, V) if nth == V.matrix_term else across(step, nth)
    elif V.matrix_term == NO_MATRIX:
        bias = own.bias
    else:
        bias = load_matrix(step.matrix, V) if V.bias_terms == 1 else load_matrix(step.matrix, V) + own.bias
    return bias


@gluon.jit
def scores_of(
    products: gl.tensor,
    score_scale: gl.tensor,
    scoring: gl.tuple,
    own: OwnTerms,
    positions: gl.tuple,
    step: Step,
    V: gl.constexpr,
) -> gl.tensor:
    """In base-2 units, once multiplied by `score_scale` if `V.scales_late`."""
    scores = products
    if V.bias_terms > 0:
        bias = _bias_of(own, step, V)
    if V.has_score_function:
        scores = V.new_score(products, bias * LOG2_E if V.bias_terms > 0 else None, *positions, scoring, V)
    elif V.bias_terms > 0:
        scores = multiply_add(scores, score_scale, bias * LOG2_E)
    elif not V.scales_late:
        scores *= score_scale
    return scores


@gluon.jit
def step_at(
    rings: Rings,
    slot: gl.tensor,
    work: Work,
    walk: Walk,
    number: gl.tensor,
    mask: gl.tensor,
    own_row: gl.tensor,
    CONSUMER: gl.constexpr,
    V: gl.constexpr,
    C: gl.constexpr,
) -> Step:
    """Makes a term's bitmask if it has none yet: here, the products do not hold the registers that this takes."""
    if V.is_term:  # noqa: SIM102
        if mask == EVALUATED:
            # Its walks name their list in place of a pass.
            header = header_of(work.tables.features, anew(walk.nth_pass))
            tile, mask = (
                (anew(own_row), column_at(work, number, C)),
                gl.program_id(0) * C.consumers + CONSUMER + FIRST_MASK,
            )
            lanes = gl.arange(0, TILE, DOWN), gl.arange(0, 32, ACROSS)
            sync_warpgroup()
            write_bitmask(work.tables, header, mask, *tile, *lanes, V.allowed, V.owns_keys)
            sync_warpgroup()
    matrix = rings.matrices if V.matrix_term == NO_MATRIX else rings.matrices.index(slot * C.consumers + CONSUMER)
    return Step(rings.walked, slot, walk, number, mask, matrix)


@gluon.jit
def mask_tile(
    tile: gl.tensor, blocked_value: gl.constexpr, work: Work, step: Step, V: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """Replaces the forbidden pairs. The branches also keep ptxas from delaying `tile` until after the next wait."""
    if step.mask > FULL if C.has_runs else step.mask != FULL:
        words = work.tables.masks + step.mask.to(gl.int64) * (2 * TILE) + gl.arange(0, TILE, DOWN)
        columns = gl.arange(0, TILE, ACROSS)[None, :]
        word = gl.where(columns < 32, gl.load(words)[:, None], gl.load(words + TILE)[:, None])
        tile = where_bit_set(word, columns, tile, blocked_value)
    # A layout's tables know nothing of a call's bounds, and no table knows its padding.
    if (V.has_sequences and not V.is_term) or (V.has_padding and not V.owns_keys):
        if V.has_padding and not V.owns_keys:
            walked = walked_tokens(work, step.walk, tile_at(work, step.number, step.mask, C), IN_EVERY_WARP, V)
            is_cut = gl.min(walked.is_real.to(gl.int32), 0) == 0
        else:
            is_cut = step.number >= step.walk.uncut_end
            if V.owns_keys or V.has_regions:
                is_cut |= step.number < step.walk.uncut_begin
        if is_cut:
            is_real = walked_tokens(work, step.walk, tile_at(work, step.number, step.mask, C), ACROSS, V).is_real
            tile = gl.where(is_real[None, :], tile, blocked_value)
    return tile


@gluon.jit
def weights_of(scores: gl.tensor, score_scale: gl.tensor, lse: gl.tensor, V: gl.constexpr) -> gl.tensor:
    return gl.exp2((scores * score_scale if V.scales_late else scores) - lse)


@gluon.jit
def drop(tile: gl.tensor, scoring: gl.tuple, own: OwnTerms, step: Step, V: gl.constexpr) -> gl.tensor:
    if V.has_dropout:
        walked_words = across(step, STATISTICS if V.owns_keys else V.bias_terms).to(gl.int32, bitcast=True)
        tile = where_kept(own.words * walked_words, tile, scoring)
    return tile
