"""Defines the ops that take `Arguments`: fused attention, staged attention and its weights."""

from __future__ import annotations

import typing
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layoutc import registry
from layoutc.backends.call import TENSOR_COUNT, Arguments, Upstream
from layoutc.backends.dispatch import empty_gradients
from layoutc.ops.registration import define, no_second_derivative
from layoutc.runtime import replay

_FIRST_BIAS = Arguments._fields.index("bias_0")
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}

Forward = Callable[[Arguments], Sequence[Tensor]]
Backward = Callable[[Upstream, Arguments], Sequence[Tensor]]


class Ops(NamedTuple):
    """They take the fields of `Arguments`, after those of `Upstream` for `backward`."""

    forward: Any
    backward: Any


def schema_of(record: type) -> str:
    def spell(hint: Any) -> str:
        required, *optional = typing.get_args(hint) or (hint,)
        return _SCHEMA_TYPES[required] + "?" * len(optional)

    return ", ".join(f"{spell(hint)} {name}" for name, hint in typing.get_type_hints(record).items())


def define_attention(
    name: str, forward: Forward, fake: Forward, backward: Backward, results: Sequence[str] = ("kept", "lse")
) -> dict[bool, Ops]:
    """By whether a call needs the host. Only a tag keeps an op out of Inductor's CUDA graphs, so each has a twin.

    `results` name what `forward` gives. The first has the gradient `grad_out`, and the second is the normaliser.
    """
    returns = ", ".join(f"Tensor {result}" for result in results)

    def on_arguments(function: Forward) -> Callable[..., Any]:
        return lambda *fields: tuple(function(Arguments(*fields)))

    def on_upstream(function: Backward) -> Callable[..., Any]:
        count = len(Upstream._fields)
        return lambda *fields: list(function(Upstream(*fields[:count]), Arguments(*fields[count:])))

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        given = Arguments(*inputs)
        lse, kept = output[1], output[results.index("kept")]
        save_for_backward(ctx, *replay.split(given, TENSOR_COUNT), lse, kept, registry.lookup(given.digest))

    def pair(op: str, *tags: torch.Tag) -> Ops:
        def differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> list[Tensor | None]:
            kinds = ctx.signature[0][:TENSOR_COUNT]
            wanted = [each for each, kind in zip(ctx.needs_input_grad, kinds, strict=False) if kind is not NoneType]
            upstream, given = restore(ctx, ctx.saved_tensors, grad_out, grad_lse, wanted[_FIRST_BIAS:])
            gradients = iter(in_order(back(*upstream, *given), upstream, len(wanted)))
            return [None if each is None else next(gradients, None) for each in given]

        schema = f"{op}_backward({schema_of(Upstream)}, {schema_of(Arguments)}) -> Tensor[]"
        back = define(
            schema, on_upstream(backward), on_upstream(empty_gradients), no_second_derivative(name), tags=tags
        )
        schema = f"{op}({schema_of(Arguments)}) -> ({returns})"
        return Ops(define(schema, on_arguments(forward), on_arguments(fake), differentiate, save, tags), back)

    return {False: pair(name), True: pair(f"{name}_on_host", torch.Tag.cudagraph_unsafe)}


def save_for_backward(
    ctx: Any, signature: replay.Signature, tensors: Sequence[Tensor], lse: Tensor, kept: Tensor, source: object
) -> None:
    ctx.save_for_backward(lse, kept, *tensors)
    # The caller may drop the pattern or layout before the backward pass needs it.
    ctx.signature, ctx.source = signature, source
    ctx.set_materialize_grads(False)


def restore(
    ctx: Any, saved: Sequence[Tensor], grad_out: Tensor | None, grad_lse: Tensor | None, wanted_bias: Sequence[bool]
) -> tuple[Upstream, Arguments]:
    lse, kept, *tensors = saved
    given = Arguments(*replay.join(ctx.signature, tensors))
    if grad_out is None:
        grad_out = given.q.new_zeros(()).expand_as(given.q)
    wanted = sum([wanted_bias[nth] << nth for nth in range(len(given.learnable))])
    return Upstream(grad_out, grad_lse, lse, kept, wanted), given


def in_order(gradients: Sequence[Tensor], upstream: Upstream, inputs: int) -> list[Tensor | None]:
    """For so many inputs, which begin with q, k, v and `Arguments.learnable`."""
    dq, dk, dv, *d_bias = gradients
    return [dq, dk, dv, *[d_bias.pop(0) if upstream.wants(nth) else None for nth in range(inputs - _FIRST_BIAS)]]
