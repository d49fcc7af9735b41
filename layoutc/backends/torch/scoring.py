"""The soft cap, ALiBi, bias and dropout of the `torch` backend, on any gathered set of pairs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from layoutc.backends.call import Call


@dataclass
class Pairs:
    """Where a tensor of scores lies in [batch, heads, queries, keys]: four indices that broadcast to its shape."""

    call: Call
    indices: tuple[Tensor, Tensor, Tensor, Tensor]
    q_offset: int
    _capped: Tensor | None = None

    def score(self, scores: Tensor) -> None:
        """Turns scaled products into scores, in place."""
        given = self.call.given
        if given.softcap is not None:
            self._capped = scores.div_(given.softcap).tanh()
            torch.mul(self._capped, given.softcap, out=scores)
        if given.alibi_slopes is not None:
            *_, queries, keys = self.indices
            distances = (queries + self.q_offset - keys).abs_().to(scores.dtype)
            scores.addcmul_(self._read(given.alibi_slopes).to(scores.dtype), distances, value=-1)
        for term in given.bias:
            scores.add_(self._read(term))

    def unscore(self, d_scores: Tensor) -> None:
        """Turns the gradient of the scores into that of the scaled products, in place."""
        if self._capped is not None:
            d_scores.mul_(1 - self._capped.square_())

    def drop(self, values: Tensor) -> Tensor:
        """In place: zeros for the dropped pairs, and the others scaled up."""
        given = self.call.given
        return values.masked_fill_(self._is_dropped, 0).mul_(given.keep_scale) if given.dropout_p else values

    def add_bias_gradients(self, d_scores: Tensor, divisor: Tensor) -> None:
        for gradient in self.call.bias_gradients:
            if gradient is not None:
                indices = self._indices_into(gradient)
                summed = (d_scores / divisor).sum_to_size(torch.broadcast_shapes(*(index.shape for index in indices)))
                gradient.index_put_(indices, summed.to(gradient.dtype), accumulate=True)

    @cached_property
    def _is_dropped(self) -> Tensor:
        given = self.call.given
        assert given.query_words is not None and given.key_words is not None
        return self._read(given.query_words) * self._read(given.key_words) <= given.drop_threshold

    def _read(self, term: Tensor) -> Tensor:
        return term[self._indices_into(term)]

    def _indices_into(self, term: Tensor) -> tuple[Tensor, ...]:
        first = self.indices[0].new_zeros((1,) * self.indices[0].ndim)
        return tuple(index if size > 1 else first for index, size in zip(self.indices, term.shape, strict=True))
