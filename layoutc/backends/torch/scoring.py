"""The score function, bias and dropout of the `torch` backend, on any gathered set of pairs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.scoring import document_starts, scoring_of
from layoutc.backends.torch.primitives import Evaluation, locate
from layoutc.expression.scoring import Scoring


@dataclass
class Pairs:
    """Where a tensor of scores lies in [batch, heads, queries, keys]: four indices that broadcast to its shape."""

    call: Call
    indices: tuple[Tensor, Tensor, Tensor, Tensor]
    # One for all, or one for each batch row.
    q_offset: int | Tensor
    _evaluation: Evaluation | None = None

    def score(self, scores: Tensor) -> None:
        """Turns scaled products into scores, in place."""
        given = self.call.given
        if (scoring := self._scoring) is not None:
            indices = (index for read, _ in self._learnt for index in scoring.steps[read].operands)
            results = [scoring.score, scoring.d_score, *indices, *(gradient for _, gradient in self._learnt)]
            tensors = given.captured if given.alibi_slopes is None else (*given.captured, given.alibi_slopes)
            self._evaluation = evaluation = Evaluation(scoring.steps, results, tensors, scores)
            evaluation.variables.update(self._positions(), score=scores)
            result = evaluation.take(scoring.score)
            evaluation.protect("score")
            torch.mul(result.expand_as(scores), scoring.factor, out=scores)
        for term in given.bias:
            scores.add_(self._read(term))

    def unscore(self, d_scores: Tensor, divisor: Tensor) -> None:
        """Turns the scores' gradient into the scaled products', in place. The others' are divided, and added up."""
        for gradient in self.call.bias_gradients:
            if gradient is not None:
                _add_at(gradient, self._indices_into(gradient), d_scores / divisor)
        if (scoring := self._scoring) is None or (evaluation := self._evaluation) is None:
            return
        evaluation.variables["upstream"] = d_scores
        for read, gradient_step in self._learnt:
            total = self.call.captured_gradients[int(scoring.steps[read].value or 0)]
            assert total is not None
            indices, exists = locate(total, list(map(evaluation.take, scoring.steps[read].operands)))
            _add_at(total, indices, (evaluation.take(gradient_step) / divisor).where(exists, 0))
        d_scores.copy_(evaluation.take(scoring.d_score))

    def drop(self, values: Tensor) -> Tensor:
        """In place: zeros for the dropped pairs, and the others scaled up."""
        given = self.call.given
        return values.masked_fill_(self._is_dropped, 0).mul_(given.keep_scale) if given.dropout_p else values

    @cached_property
    def _scoring(self) -> Scoring | None:
        return scoring_of(self.call)

    @cached_property
    def _learnt(self) -> list[tuple[int, int]]:
        """The reads whose gradients are wanted, with those."""
        scoring, totals = self._scoring, self.call.captured_gradients
        pairs = scoring.gradients if scoring and totals else ()
        return [each for each in pairs if scoring and totals[int(scoring.steps[each[0]].value or 0)] is not None]

    def _positions(self) -> dict[str, Tensor]:
        given, (rows, heads, queries, keys) = self.call.given, self.indices
        offset = self.q_offset[rows] if isinstance(self.q_offset, Tensor) else self.q_offset
        tokens: tuple[Tensor, ...] = queries + offset, keys
        # ALiBi needs only their distance.
        if given.score_mod is not None and given.cu_seqlens is not None:
            tokens = tuple(each - document_starts(given.cu_seqlens, each) for each in tokens)
        elif given.score_mod is not None and given.starts is not None:
            tokens = tuple(each - given.starts[rows] for each in tokens)
        return dict(zip("bhij", (rows, heads, *tokens), strict=True))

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


def _add_at(total: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> None:
    summed = values.sum_to_size(torch.broadcast_shapes(*(index.shape for index in indices))).to(total.dtype)
    if indices:
        total.index_put_(indices, summed, accumulate=True)
    else:
        total.add_(summed)
