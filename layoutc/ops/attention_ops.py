"""Defines the ops that take `Arguments`: fused attention, staged attention and its weights."""

from __future__ import annotations

import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layoutc import limits, registry
from layoutc.backends.call import Arguments, ScoreMod, Upstream, join, split
from layoutc.backends.dispatch import empty_gradients
from layoutc.ops.registration import define, no_second_derivative
from layoutc.runtime import replay

_FIRST_BIAS = Arguments._fields.index("bias_0")
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}

Forward = Callable[[Arguments], Sequence[Tensor]]
Backward = Callable[[Upstream, Arguments], Sequence[Tensor]]


class Ops(NamedTuple):
    """They take the `operands_of` a call, after the fields of `Upstream` for `backward`."""

    forward: Any
    backward: Any


def schema_of(record: type) -> str:
    def spell(hint: Any) -> str:
        required, *optional = typing.get_args(hint) or (hint,)
        return _SCHEMA_TYPES[required] + "?" * len(optional)

    return ", ".join(
        f"{spell(hint)} {name}" for name, hint in typing.get_type_hints(record).items() if name != "score_mod"
    )


def operands_of(given: Arguments) -> tuple[Any, ...]:
    """Each operand takes time, so a score function has ops of its own. Its tensors come last."""
    if given.score_mod is None:
        return tuple(given)[:-1]
    text, tensors = given.score_mod
    return *tuple(given)[:-1], text, *[None] * (limits.MAX_CAPTURED_TENSORS - len(tensors)), *tensors


def _with_score_mod(*operands: Any) -> Arguments:
    text, *tensors = operands[-1 - limits.MAX_CAPTURED_TENSORS :]
    score_mod = ScoreMod(text, tuple(each for each in tensors if each is not None))
    return Arguments._make((*operands[: -1 - len(tensors)], score_mod))


def define_attention(
    name: str,
    forward: Forward,
    fake: Forward,
    backward: Backward,
    results: Sequence[str] = ("kept", "lse"),
    has_score_mod: bool = False,
) -> dict[bool, Ops]:
    """By whether a call needs the host. Only a tag keeps an op out of Inductor's CUDA graphs, so each has a twin.

    `results` name what `forward` gives. The first has the gradient `grad_out`, and the second is the normaliser.
    """
    returns = ", ".join(f"Tensor {result}" for result in results)
    operands, arguments_of = schema_of(Arguments), _with_score_mod if has_score_mod else Arguments
    if has_score_mod:
        operands += ", str score_mod" + "".join(
            f", Tensor? captured_{nth}" for nth in range(limits.MAX_CAPTURED_TENSORS)
        )

    def on_arguments(function: Forward) -> Callable[..., Any]:
        return lambda *fields: tuple(function(arguments_of(*fields)))

    def on_upstream(function: Backward) -> Callable[..., Any]:
        count = len(Upstream._fields)
        return lambda *fields: list(function(Upstream(*fields[:count]), arguments_of(*fields[count:])))

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        given = arguments_of(*inputs)
        lse, kept = output[1], output[results.index("kept")]
        save_for_backward(ctx, *split(given), lse, kept, registry.lookup(given.digest))

    def pair(op: str, *tags: torch.Tag) -> Ops:
        def differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> list[Tensor | None]:
            needed = ctx.needs_input_grad[_FIRST_BIAS : len(front._schema.arguments)]
            upstream, given = restore(ctx, ctx.saved_tensors, grad_out, grad_lse, needed)
            return in_order(back(*upstream, *operands_of(given)), upstream, given, len(needed))

        schema = f"{op}_backward({schema_of(Upstream)}, {operands}) -> Tensor[]"
        back = define(
            schema, on_upstream(backward), on_upstream(empty_gradients), no_second_derivative(name), tags=tags
        )
        schema = f"{op}({operands}) -> ({returns})"
        front = define(schema, on_arguments(forward), on_arguments(fake), differentiate, save, tags)
        return Ops(front, back)

    return {False: pair(name), True: pair(f"{name}_on_host", torch.Tag.cudagraph_unsafe)}


def save_for_backward(
    ctx: Any, signature: replay.Signature, tensors: Sequence[Tensor], lse: Tensor, kept: Tensor, source: object
) -> None:
    ctx.save_for_backward(lse, kept, *tensors)
    # The caller may drop the pattern or layout before the backward pass needs it.
    ctx.signature, ctx.source = signature, source
    ctx.set_materialize_grads(False)


def restore(
    ctx: Any, saved: Sequence[Tensor], grad_out: Tensor | None, grad_lse: Tensor | None, needed: Sequence[bool]
) -> tuple[Upstream, Arguments]:
    """`needed` says which of the inputs after q, k and v need a gradient."""
    lse, kept, *tensors = saved
    given = join(ctx.signature, tensors)
    if grad_out is None:
        grad_out = given.q.new_zeros(()).expand(*given.q.shape[:3], given.v.shape[3])
    wanted = sum([needed[place] << nth for nth, place in enumerate(_places(given))])
    return Upstream(grad_out, grad_lse, lse, kept, wanted), given


def in_order(gradients: Sequence[Tensor], upstream: Upstream, given: Arguments, others: int) -> list[Tensor | None]:
    """For q, k, v and so many other inputs."""
    dq, dk, dv, *wanted = gradients
    placed: list[Tensor | None] = [None] * others
    for nth, place in enumerate(_places(given)):
        placed[place] = wanted.pop(0) if upstream.wants(nth) else None
    return [dq, dk, dv, *placed]


def _places(given: Arguments) -> list[int]:
    """Of `given.learnable` among those inputs: the bias comes first, and what a score function reads comes last."""
    return [*range(len(given.bias)), *range(-len(given.captured), 0)]
