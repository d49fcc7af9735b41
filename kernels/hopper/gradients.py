"""What the Hopper backward kernels share: the gradient through dropout, and writing a result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from layoutc.kernels.hopper.scores import OwnTerms, Step, drop
from layoutc.kernels.hopper.tiles import beside_sums, load_sums, scratch_rows, store_piece, store_sums
from layoutc.kernels.hopper.work import Item, Share, Work
from layoutc.kernels.records import Strided
from layoutc.kernels.scores import kept_share
from layoutc.kernels.tiles import Tokens, head_of


@gluon.jit
def undropped_gradient(
    d_weights: gl.tensor, scoring: gl.tuple, terms: OwnTerms, step: Step, V: gl.constexpr
) -> gl.tensor:
    return kept_share(drop(d_weights, scoring, terms, step, V), scoring, V)


@gluon.jit
def finish_gradient(
    gradient: Strided,
    scratch: gl.tensor,
    sums: gl.tensor,
    work: Work,
    item: Item,
    share: Share,
    tokens: Tokens,
    V: gl.constexpr,
) -> None:
    if V.has_pieces and share.piece >= 0:
        store_piece(scratch, scratch_rows(work, item, share), sums, V)
    else:
        head, written = head_of(gradient, item.batch, item.head, V), tokens
        if V.has_padding and V.owns_keys:
            # A padded key took no part, and its row may hold anything. Its gradient is still written: zero.
            sums = gl.where(beside_sums(tokens.is_real, V), sums, 0.0)
            index = gl.where(tokens.index < 0, ~tokens.index, tokens.index)
            written = Tokens(tokens.first_slot, index, index < work.own_length, tokens.position)
        if V.continues:
            sums += load_sums(head, written, V)
        store_sums(head, written, sums, V)
