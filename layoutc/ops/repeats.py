"""Recognises a call to `attention` that has come before, and goes straight to its replay, forward and backward.

A call's *key* holds all that the checks, the choice of layout, the estimator and the launcher read. A key is learnt
from a call that went the long way and came to nothing but one replay on the caller's own tensors. So no bad input is
ever recognised, nor a call whose tensors are converted or are read on the host.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from layoutc import limits
from layoutc.backends.call import is_exact_float32
from layoutc.backends.signatures import Run, collected_runs, form_of
from layoutc.ops import library
from layoutc.ops.request import TENSOR_COUNT, Arguments, draw_dropout_words, split_dropout_words
from layoutc.ops.tracing import PLAIN_TYPES, is_traced

if TYPE_CHECKING:
    from layoutc.backends.recording import Replay

_MOST_KEYS = 1024
# Values of other types may change while they stay equal to themselves.
_IMMUTABLE_TYPES = {type(None), bool, int, float, str}


class Extras(NamedTuple):
    """The tensors besides q, k and v that a recognised call may have, in their order in `Arguments`."""

    key_padding_mask: Tensor | None = None
    dropout_words: Tensor | None = None
    cu_seqlens: Tensor | None = None
    starts: Tensor | None = None
    q_offset_tensor: Tensor | None = None


class _Known(NamedTuple):
    # Weak, as a replay holds its layout's tables.
    replay: weakref.ref[Replay]
    # The fields of `Arguments` after its tensors.
    options: tuple[Any, ...]


_DROPOUT_P = Arguments._fields.index("dropout_p") - TENSOR_COUNT
_known: dict[Hashable, _Known] = {}


def key_of(q: Any, k: Any, v: Any, pattern: Any, extras: Extras | None, options: tuple[Any, ...]) -> Hashable | None:
    """For unchecked arguments, where nothing traces. None if the call must go the long way."""
    if (forms := _forms((q, k, v) if extras is None else (q, k, v, *extras))) is None:
        return None
    # True, 1 and 1.0 are equal, but the checks tell them apart.
    types = tuple(map(type, options))
    if not _IMMUTABLE_TYPES.issuperset(types):
        return None
    device_type = "cuda" if q.is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    trains = q.requires_grad or k.requires_grad or v.requires_grad
    return trains, pattern.digest, types, options, autocast, is_exact_float32(q), *forms


def repeat(key: Any, q: Tensor, k: Tensor, v: Tensor, pattern: object, extras: Extras | None, return_lse: bool) -> Any:
    """What `attention` returns, or None if the key is not known."""
    if (known := _known.get(key)) is None or (replay := known.replay()) is None or replay.would_hide_launches():
        return None
    if known.options[_DROPOUT_P]:
        extras = (extras or Extras())._replace(dropout_words=draw_dropout_words(q, k))
    if key[0] and torch.is_grad_enabled():
        returned = _apply(q, k, v, (replay, known.options, pattern, extras, return_lse))
        if not return_lse:
            return returned
        out, lse = returned
    else:
        out, lse = replay.run(q, k, v, *_replay_inputs(q, extras))
    return (out, lse * math.log(2)) if return_lse else out


def attend_and_learn(
    key: Hashable, qkv: tuple[Tensor, Tensor, Tensor], extras: Extras | None, given: Arguments
) -> tuple[Tensor, Tensor]:
    """`library.attend(given)`. The other arguments are as the caller gave them."""
    with collected_runs() as runs:
        results = library.attend(given)
    extras = extras or Extras()
    # Bounds that lie on the host are checked there, value by value.
    if runs and not any(bound is not None and bound.is_cpu for bound in extras[2:]):
        inputs = (*qkv, *_replay_inputs(given.q, extras._replace(dropout_words=given.dropout_words)))
        _learn(key, runs, inputs, results, given[TENSOR_COUNT:])
    return results


def _forms(tensors: Sequence[Any]) -> list[Hashable] | None:
    """None unless each is None or a tensor whose values a kernel can read as they lie in memory."""
    forms = []
    try:
        for x in tensors:
            if type(x) not in PLAIN_TYPES or (x is not None and x.is_neg()):
                return None
            forms.append(None if x is None else form_of(x))
    except RuntimeError:  # It is sparse, nested or batched, and has no strides or no address.
        return None
    return None if forms[0] is None or forms[1] is None or forms[2] is None else forms


def _replay_inputs(q: Tensor, extras: Extras | None) -> Sequence[Tensor]:
    if extras is None:
        return ()
    padding, words, *bounds = extras
    halves = () if words is None else split_dropout_words(words, q.shape[2])
    return [x for x in (padding, *halves, *bounds) if x is not None]


def _learn(
    key: Hashable, runs: list[Run], inputs: Sequence[Tensor], results: Sequence[Tensor], options: tuple[Any, ...]
) -> None:
    def places(*tensors: Tensor) -> list[Hashable]:
        return [(x.data_ptr(), form_of(x)) for x in tensors]

    if len(runs) == 1 and places(*runs[0].inputs, *runs[0].results) == places(*inputs, *results):
        if len(_known) >= _MOST_KEYS:
            _known.clear()
        _known[key] = _Known(weakref.ref(runs[0].replay), options)


class _RepeatedAttention(torch.autograd.Function):
    """Has the fewest inputs and outputs that it can, as each takes time."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, rest: tuple[Any, ...]) -> Any:
        replay, ctx.options, ctx.source, extras, return_lse = rest
        out, lse = replay.run(q, k, v, *_replay_inputs(q, extras))
        # In the long way's order: a checkpoint may go one way at first, and the other when it recomputes.
        ctx.save_for_backward(out, lse, q, k, v, *extras or ())
        ctx.set_materialize_grads(False)
        return (out, lse) if return_lse else out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        saved, options = ctx.saved_tensors, ctx.options
        out, lse, q, k, v, *others = saved
        extras = Extras(*others) if others else None
        # Hooks may have brought the saved tensors back in other forms, so this pass has a key of its own.
        if (
            grad_out is None
            or is_traced()
            or torch.is_grad_enabled()
            or (forms := _forms((*saved, grad_out, grad_lse))) is None
        ):
            return _differentiate(saved, options, grad_out, grad_lse)
        key = (options, is_exact_float32(q), *forms)
        inputs = (q, k, v, *_replay_inputs(q, extras), out, lse, grad_out, *(() if grad_lse is None else (grad_lse,)))
        known = _known.get(key)
        if known is not None and (replay := known.replay()) is not None and not replay.would_hide_launches():
            return *replay.run(*inputs), None
        with collected_runs() as runs:
            gradients = _differentiate(saved, options, grad_out, grad_lse)
        _learn(key, runs, inputs, gradients[:3], options)
        return gradients


def _differentiate(
    saved: Sequence[Any], options: tuple[Any, ...], grad_out: Tensor | None, grad_lse: Tensor | None
) -> tuple[Any, ...]:
    """The long way."""
    out, lse, q, k, v, *others = saved
    given = {"q": q, "k": k, "v": v} | Extras(*others)._asdict()
    tensors, wanted_bias = map(given.get, Arguments._fields[:TENSOR_COUNT]), [False] * limits.MAX_BIAS_TERMS
    grad_out = out.new_zeros(()).expand_as(out) if grad_out is None else grad_out
    dq, dk, dv = library.gradients_of(grad_out, grad_lse, out, lse, wanted_bias, *tensors, *options)
    return dq, dk, dv, None


# `Function.apply` first looks for functorch's transforms and wrappers, which `key_of` has ruled out.
_apply = super(torch.autograd.Function, _RepeatedAttention).apply
