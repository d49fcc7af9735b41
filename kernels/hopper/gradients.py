"""What the Hopper backward kernels share: gradients through dropout and a generated function, and writing a result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from layoutc.kernels.hopper.dialect import DOWN
from layoutc.kernels.hopper.scores import OwnTerms, Step, drop
from layoutc.kernels.hopper.tiles import beside_sums, load_sums, scratch_rows, store_split, store_sums
from layoutc.kernels.hopper.work import Item, Share, Work, own_tokens, written_tokens
from layoutc.kernels.records import Strided
from layoutc.kernels.scores import kept_share
from layoutc.kernels.tiles import head_of


@gluon.jit
def undropped_gradient(
    d_weights: gl.tensor, scoring: gl.tuple, terms: OwnTerms, step: Step, V: gl.constexpr
) -> gl.tensor:
    return kept_share(drop(d_weights, scoring, terms, step, V), scoring, V)


@gluon.jit
def times_derivative(
    weights: gl.tensor, products: gl.tensor, positions: gl.tuple, scoring: gl.tuple, V: gl.constexpr
) -> gl.tensor:
    """The weights are a factor of the scores' gradient. Taking the derivative into them frees the products early."""
    if V.has_score_function:
        weights = V.score_gradient(products, weights, *positions, scoring, V)
    return weights


@gluon.jit
def finish_gradient(
    gradient: Strided,
    scratch: gl.tensor,
    sums: gl.tensor,
    spent: gl.shared_memory_descriptor,
    work: Work,
    item: Item,
    share: Share,
    V: gl.constexpr,
    C: gl.constexpr,
) -> None:
    if V.has_splits and share.split >= 0:
        store_split(scratch, scratch_rows(work, item, share), sums, V)
    else:
        head = head_of(gradient, item.batch, item.head, V)
        if V.has_padding and V.owns_keys:
            # A padded key took no part, and its row may hold anything.
            sums = gl.where(beside_sums(own_tokens(work, item, share.row, DOWN, V, C).is_real, V), sums, 0.0)
        if V.continues:
            sums += load_sums(head, written_tokens(work, item, share, DOWN, V, C), V)
        store_sums(head, sums, spent, work, item, share, V, C)
