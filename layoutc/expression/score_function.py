"""A function of a score with its derivatives, as steps. The soft cap and ALiBi are two, and join a traced one here.

Besides those of `operations`, its steps are the variables `score`, `b` and `upstream`, which is the gradient of the
result, and `read`. That takes an index for each axis of the tensor whose number is its value. Negative indices count
from the end, and what lies outside the tensor is 0.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from layoutc.expression.program import Builder, Program, Step

# What `i` and `j` must lose to be positions: one number for each batch row, or one for each token.
Origins = Literal["by row", "by token"] | None


class Captured(NamedTuple):
    """The form of a tensor that is read. Only a learnt one has gradients, and layoutc's own may have any sizes."""

    shape: tuple[int | None, ...]
    dtype: str
    is_learnt: bool = False


class ScoreFunction(NamedTuple):
    """The operands of its last step are the new score, the old one's gradient, and learnt reads, each with its own."""

    steps: tuple[Step, ...]
    tensors: tuple[Captured, ...]

    @classmethod
    def of(
        cls, builder: Builder, score: int, d_score: int, gradients: Iterable[int], tensors: Sequence[Captured]
    ) -> ScoreFunction:
        return cls(builder.finish(builder.add("results", score, d_score, *gradients)).steps, tuple(tensors))

    def as_text(self) -> str:
        """An op takes no Python object. This holds only numbers, and the names of operations and dtypes."""
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> ScoreFunction:
        steps, tensors = json.loads(text)
        return cls(
            tuple(Step(operation, tuple(operands), value) for operation, operands, value in steps),
            tuple(Captured(tuple(shape), *rest) for shape, *rest in tensors),
        )

    def then(self, other: ScoreFunction) -> ScoreFunction:
        """`other` of this one's result. Its tensors follow this one's."""
        builder, first = Builder(), len(self.tensors)
        steps = (step._replace(value=first + int(step.value or 0)) if _reads(step) else step for step in other.steps)
        inner = self._results_in(builder, {})[0]
        score, d_inner, *gradients = other._replace(steps=tuple(steps))._results_in(builder, {"score": inner})
        _, d_score, *own_gradients = self._results_in(builder, {"upstream": d_inner})
        return self.of(builder, score, d_score, own_gradients + gradients, self.tensors + other.tensors)

    def counted_from(self, origins: Origins) -> ScoreFunction:
        """For `i` and `j` that count from the start of a row. The origins become its last tensor."""
        builder, slot, positions = Builder(), len(self.tensors), {}
        for name in ("i", "j"):
            index = builder.add(name)
            origin = builder.add("read", index if origins == "by token" else builder.add("b"), value=slot)
            positions[name] = builder.add("position", index, origin)
        score, d_score, *gradients = self._results_in(builder, positions)
        return self.of(builder, score, d_score, gradients, (*self.tensors, Captured((None,), "int32")))

    def _results_in(self, builder: Builder, variables: Mapping[str, int]) -> list[int]:
        numbers = builder.include(Program(self.steps[:-1], (), ""), variables)
        return [numbers[each] for each in self.steps[-1].operands]


def _reads(step: Step) -> bool:
    return step.operation == "read"


def soft_cap(cap: float) -> ScoreFunction:
    builder = Builder()
    add, limit = builder.add, builder.constant(cap)
    capped = add("tanh", add("div", add("score"), limit))
    slope = add("sub", builder.constant(1.0), add("mul", capped, capped))
    return ScoreFunction.of(builder, add("mul", limit, capped), add("mul", add("upstream"), slope), (), ())


def alibi(has_batch: bool) -> ScoreFunction:
    """Its slopes are [batch or 1, heads, 1, 1]."""
    builder = Builder()
    add, zero = builder.add, builder.constant(0)
    slope = add("read", add("b") if has_batch else zero, add("h"), zero, zero, value=0)
    score = add("sub", add("score"), add("mul", slope, add("abs", add("sub", add("i"), add("j")))))
    return ScoreFunction.of(builder, score, add("upstream"), (), [Captured((None,) * 4, "float32")])
