"""What the fused and the staged attention ops share: both take `Arguments`, and keep their last two results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layoutc import registry
from layoutc.ops.registration import define, no_second_derivative
from layoutc.ops.request import SCHEMA, TENSOR_COUNT, Arguments

BIAS = slice(Arguments._fields.index("bias_0"), Arguments._fields.index("key_padding_mask"))
_BACKWARD_SCHEMA = f"Tensor grad_out, Tensor? grad_lse, Tensor kept_0, Tensor kept_1, bool[] wanted_bias, {SCHEMA}"


class Ops(NamedTuple):
    """`backward` gives the gradients of q, k, v and the wanted terms of the bias."""

    forward: Any
    backward: Any


def define_attention(
    name: str, results: str, forward: Callable[..., Any], fake: Callable[..., Any], backward: Callable[..., Any]
) -> dict[bool, Ops]:
    """By whether a call needs the host. Only a tag keeps an op out of Inductor's CUDA graphs, so each has a twin."""

    def pair(name: str, *tags: torch.Tag) -> Ops:
        refuse = no_second_derivative("attention")
        back = define(f"{name}_backward({_BACKWARD_SCHEMA}) -> Tensor[]", backward, empty_gradients, refuse, tags=tags)
        gradients = functools.partial(differentiate, back)
        return Ops(define(f"{name}({SCHEMA}) -> ({results})", forward, fake, gradients, save_for_backward, tags), back)

    return {False: pair(name), True: pair(f"{name}_on_host", torch.Tag.cudagraph_unsafe)}


def empty_gradients(
    grad_out: Tensor, grad_lse: Tensor | None, kept_0: Tensor, kept_1: Tensor, wanted_bias: list[bool], *arguments: Any
) -> list[Tensor]:
    given = Arguments(*arguments)
    d_bias = [term.new_empty(term.shape) for term, wanted in zip(given.bias, wanted_bias, strict=False) if wanted]
    return [*map(torch.empty_like, (given.q, given.k, given.v)), *d_bias]


def save_for_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output[-2:], *inputs[:TENSOR_COUNT])
    ctx.options = inputs[TENSOR_COUNT:]
    # The caller may drop the pattern or layout before the backward pass needs it.
    ctx.source = registry.lookup(inputs[TENSOR_COUNT])
    ctx.set_materialize_grads(False)


def differentiate(
    backward: Callable[..., Sequence[Tensor]], ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    kept_0, kept_1, q, *tensors = ctx.saved_tensors
    wanted_bias = list(ctx.needs_input_grad[BIAS])
    if grad_out is None:
        grad_out = q.new_zeros(()).expand_as(q)
    dq, dk, dv, *d_bias = backward(grad_out, grad_lse, kept_0, kept_1, wanted_bias, q, *tensors, *ctx.options)
    gradients = [dq, dk, dv, *(d_bias.pop(0) if wanted else None for wanted in wanted_bias)]
    return *gradients, *[None] * (len(Arguments._fields) - len(gradients))
