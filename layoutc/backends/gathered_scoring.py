"""The soft cap, ALiBi, bias and dropout of the `torch` backend, on any gathered set of pairs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from layoutc.backends.call import Scoring


@dataclass(frozen=True)
class Pairs:
    """Where a tensor of scores lies in [batch, heads, queries, keys]: four indices that broadcast to its shape."""

    scoring: Scoring
    indices: tuple[Tensor, Tensor, Tensor, Tensor]
    q_offset: int

    def score(self, scores: Tensor) -> Tensor | None:
        """Turns scaled products into scores, in place. Returns their tanh under a cap, for the backward pass."""
        capped = None
        if (cap := self.scoring.softcap) is not None:
            capped = scores.div_(cap).tanh()
            torch.mul(capped, cap, out=scores)
        if self.scoring.alibi_slopes is not None:
            *_, queries, keys = self.indices
            distances = (queries + self.q_offset - keys).abs_().to(scores.dtype)
            scores.addcmul_(self._read(self.scoring.alibi_slopes).to(scores.dtype), distances, value=-1)
        for term in self.scoring.bias:
            scores.add_(self._read(term))
        return capped

    def drop(self, values: Tensor) -> Tensor:
        """In place: zeros for the dropped pairs, and the others scaled up."""
        dropout = self.scoring.dropout
        return values if dropout is None else values.masked_fill_(self._is_dropped, 0).mul_(dropout.keep_scale)

    def add_bias_gradients(self, d_scores: Tensor, divisor: Tensor) -> None:
        for gradient in self.scoring.bias_gradients:
            if gradient is not None:
                indices = self._indices_into(gradient)
                summed = (d_scores / divisor).sum_to_size(torch.broadcast_shapes(*(index.shape for index in indices)))
                gradient.index_put_(indices, summed.to(gradient.dtype), accumulate=True)

    @cached_property
    def _is_dropped(self) -> Tensor:
        dropout = self.scoring.dropout
        assert dropout is not None
        return self._read(dropout.query_words) * self._read(dropout.key_words) <= dropout.threshold

    def _read(self, term: Tensor) -> Tensor:
        return term[self._indices_into(term)]

    def _indices_into(self, term: Tensor) -> tuple[Tensor, ...]:
        first = self.indices[0].new_zeros((1,) * self.indices[0].ndim)
        return tuple(index if size > 1 else first for index, size in zip(self.indices, term.shape, strict=True))
