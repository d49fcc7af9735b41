"""Joins the fused backends to autograd: through custom ops for tracers, and at half the host time without them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from layoutc.backends import dispatch
from layoutc.backends.call import TENSOR_COUNT, Arguments
from layoutc.backends.dtypes import empty_lse
from layoutc.ops.attention_ops import Ops, define_attention, in_order, restore, save_for_backward
from layoutc.ops.tracing import is_observed, is_traced

if TYPE_CHECKING:
    from layoutc.runtime.recording import Replay


def attend(given: Arguments, source: object, return_lse: bool, replay: Replay | None = None) -> Sequence[Tensor]:
    """The output, and with `return_lse` the base-2 log-normaliser. `replay`, if known, is that of these arguments."""
    if replay is None and is_observed(given[:TENSOR_COUNT]):
        return _ops_for(given).forward(*given)
    operands: tuple[Any, ...] = given[:3] if given.bias_0 is None else (*given[:3], *given.bias)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*operands):
        results = _EagerAttention.apply((given, source, return_lse, replay), *operands)
        return results if return_lse else (results,)
    return dispatch.forward(given) if replay is None else replay.run(given)


def _ops_for(given: Arguments) -> Ops:
    if not (given.q.is_cuda and is_traced()):
        return OPS[False]
    from layoutc.ops.capture import needs_the_host

    return OPS[needs_the_host(given)]


# Unlike `Function`, this base does not look for transforms, which have been ruled out.
class _EagerAttention(torch.autograd.function._SingleLevelFunction):
    """Has the fewest inputs and outputs that it can, as each takes time."""

    apply: Any

    @staticmethod
    def forward(ctx: Any, call: tuple[Arguments, object, bool, Replay | None], *operands: Tensor) -> Any:
        given, source, return_lse, replay = call
        out, lse = dispatch.forward(given) if replay is None else replay.run(given)
        save_for_backward(ctx, given, lse, out, source)
        return (out, lse) if return_lse else out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        upstream, given = restore(ctx, grad_out, grad_lse, ctx.needs_input_grad[4:])
        # With gradients enabled, the op is there to refuse a second derivative.
        needs_op = torch.is_grad_enabled() or is_traced()
        if needs_op or (gradients := dispatch.replayed_backward(upstream, given)) is None:
            if needs_op or is_observed((*upstream[:-1], *given[:TENSOR_COUNT])):
                gradients = _ops_for(given).backward(*upstream, *given)
            else:
                gradients = dispatch.backward(upstream, given)
        return None, *in_order(gradients, upstream, given)


OPS = define_attention(
    "attention", dispatch.forward, lambda given: (torch.empty_like(given.q), empty_lse(given.q)), dispatch.backward
)
