"""Joins the fused backends to autograd: through custom ops for tracers, and at half the host time without them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from layoutc.backends import dispatch
from layoutc.backends.call import Arguments, split
from layoutc.backends.dtypes import empty_lse, empty_out
from layoutc.ops.attention_ops import Ops, define_attention, in_order, operands_of, restore, save_for_backward
from layoutc.ops.tracing import is_observed, is_traced
from layoutc.runtime import replay


def attend(given: Arguments, source: object, return_lse: bool) -> Any:
    """The output, or with `return_lse` a pair of it and the base-2 log-normaliser."""
    signature, tensors = split(given)
    if not is_observed(tensors):
        return attend_eagerly(signature, tensors, source, return_lse, lambda _: dispatch.forward(given))
    results = _ops_for(given).forward(*operands_of(given))
    return results if return_lse else results[0]


def attend_eagerly(
    signature: replay.Signature, tensors: Sequence[Tensor], source: object, return_lse: bool, run: replay.Run
) -> Any:
    """As `attend`, where nothing observes the call."""
    if torch._C._any_requires_grad(*tensors) and torch.is_grad_enabled():
        return _EagerAttention.apply((signature, source, return_lse, run), *tensors)
    return run(tensors) if return_lse else run(tensors)[0]


def _ops_for(given: Arguments) -> Ops:
    ops = OPS if given.score_mod is None else SCORE_MOD_OPS
    if not (given.q.is_cuda and is_traced()):
        return ops[False]
    from layoutc.ops.capture import needs_the_host

    return ops[needs_the_host(given)]


# Unlike `Function`, this base does not look for transforms, which have been ruled out.
class _EagerAttention(torch.autograd.function._SingleLevelFunction):
    """Has the fewest inputs and outputs that it can, as each takes time."""

    apply: Any

    @staticmethod
    def forward(ctx: Any, call: tuple[replay.Signature, object, bool, replay.Run], *tensors: Tensor) -> Any:
        signature, source, return_lse, run = call
        out, lse = run(tensors)
        save_for_backward(ctx, signature, tensors, lse, out, source)
        return (out, lse) if return_lse else out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        saved, others_wanted = ctx.saved_tensors, ctx.needs_input_grad[4:]
        # With gradients enabled, the op is there to refuse a second derivative.
        needs_op = torch.is_grad_enabled() or is_traced()
        if not (needs_op or grad_out is None or any(others_wanted)):
            key, tensors = dispatch.backward_key(ctx.signature, saved, grad_out, grad_lse, 0)
            if (run := dispatch.find_replay(key, ctx.signature, 0)) is not None:
                return None, *run(tensors), *[None] * len(others_wanted)
        upstream, given = restore(ctx, saved, grad_out, grad_lse, others_wanted)
        if needs_op or is_observed((*saved, upstream.grad_out, grad_lse)):
            gradients = _ops_for(given).backward(*upstream, *operands_of(given))
        else:
            gradients = dispatch.backward(upstream, given)
        return None, *in_order(gradients, upstream, given, len(others_wanted))


def _fake(given: Arguments) -> tuple[Tensor, Tensor]:
    return empty_out(given.q, given.v), empty_lse(given.q)


OPS = define_attention("attention", dispatch.forward, _fake, dispatch.backward)
SCORE_MOD_OPS = define_attention("score_mod_attention", dispatch.forward, _fake, dispatch.backward, has_score_mod=True)
