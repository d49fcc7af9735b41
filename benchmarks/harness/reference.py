"""The reference for grouped heads and attention's options, which also compares errors with plain PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from layoutc.bench.masks import MaskMod
from layoutc.bench.reference import NEGLIGIBLE, Check, Inputs, Reference, dense_head, masked_softmax, relative_errors

PairMod = Callable[[Tensor, int, int, Tensor, Tensor], Tensor]
"""(values, batch row, head, query positions, key positions) -> new values."""


@dataclass(frozen=True)
class Extras:
    """What attention does beyond its mask, to the scaled scores and to the weights after softmax."""

    scores: PairMod = lambda values, *_: values
    weights: PairMod = lambda values, *_: values

    def weigh(self, row: int, head: int, scores: Tensor, mask: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        where = row, head, queries, keys
        return self.weights(masked_softmax(self.scores(scores, *where).to(scores.dtype), mask), *where)


@dataclass(frozen=True)
class FullCheck(Check):
    row_errors: dict[str, float]
    """By tensor, the relative error of the worst row."""
    over_plain: float
    """The largest ratio of an error to that of plain PyTorch in the same dtype."""


class FullReference(Reference):
    """With `rows`, only those tokens are compared."""

    def __init__(
        self, inputs: Inputs, allowed: MaskMod, rows: slice = slice(None), extras: Extras | None = None
    ) -> None:
        self._heads = inputs.q.shape[1]
        self._extras = extras or Extras()
        self._rows = rows
        super().__init__(inputs, allowed)
        plain = self._dense(inputs, allowed, inputs.q.dtype)
        self._plain_errors = [relative_errors(*pair)[0] for pair in zip(plain, self._expected, strict=True)]

    def _dense(self, inputs: Inputs, allowed: MaskMod, dtype: torch.dtype) -> list[Tensor]:
        by_sample = [self._sample(inputs, allowed, row, head, dtype) for row, head in self._samples]
        return [torch.stack(tensors)[:, self._rows] for tensors in zip(*by_sample, strict=True)]

    def _sample(self, inputs: Inputs, allowed: MaskMod, row: int, head: int, dtype: torch.dtype) -> list[Tensor]:
        """The head's output and dQ, and the dK and dV that its whole group adds up to."""

        def dense(member: int) -> list[Tensor]:
            tensors = [self._head_of(tensor, row, member) for tensor in inputs]
            return dense_head(tensors, partial(allowed, row, member), dtype, partial(self._extras.weigh, row, member))

        group = self._heads // inputs.k.shape[1]
        nth = head % group
        outs, dqs, dks, dvs = zip(*(dense(head - nth + n) for n in range(group)), strict=True)
        return [outs[nth], dqs[nth], torch.stack(dks).sum(0), torch.stack(dvs).sum(0)]

    def _head_of(self, tensor: Tensor, row: int, head: int) -> Tensor:
        """That query head, or its KV head."""
        return tensor.detach()[row, head * tensor.shape[1] // self._heads]

    def _sampled(self, result: Tensor) -> Tensor:
        return torch.stack([self._head_of(result, *sample)[self._rows] for sample in self._samples])

    def check(self, results: Sequence[Tensor]) -> FullCheck:
        check = super().check(results)
        row_errors = {
            name: relative_errors(self._sampled(result), expected)[1]
            for name, result, expected in zip(check.errors, results, self._expected, strict=False)
        }
        pairs = zip(check.errors.values(), self._plain_errors, strict=False)
        over_plain = max(error / max(plain, NEGLIGIBLE) for error, plain in pairs)
        return FullCheck(check.errors, check.failures, row_errors, over_plain)
