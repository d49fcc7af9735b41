"""Takes checked arguments to the backend that serves them, or straight to the replay of an earlier call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from layoutc.backends import nearby
from layoutc.backends.availability import announce, runs_kernels
from layoutc.backends.call import Arguments, Call, Upstream, split
from layoutc.backends.dtypes import accumulator_dtype, empty_lse, empty_out
from layoutc.backends.paging import with_stand_ins
from layoutc.backends.prepare import prepare, warn_if_wasteful
from layoutc.backends.terms.inputs import check_indices
from layoutc.backends.torch import attention as torch_backend
from layoutc.runtime import replay
from layoutc.runtime.building import build_side_by_side
from layoutc.runtime.tables import is_capturing
from layoutc.runtime.target import Target, target_of

_compiled_ahead: set[Hashable] = set()


def forward(given: Arguments) -> Sequence[Tensor]:
    """The output and the base-2 log-normaliser."""
    signature, tensors = split(given)
    if given.q.is_cpu and any(tensor is not None for tensor in given.inputs):
        check_indices(with_stand_ins(given))
    if (run := find_replay(key := replay.key_of(signature, tensors), signature)) is not None:
        return run(tensors)
    is_fused = runs_kernels(given.backend, given.q.device, given.q.dtype)
    if (call := prepare(given, may_decode=True, is_fused=is_fused)) is None:
        return empty_out(given.q, given.v).zero_(), empty_lse(given.q).fill_(-math.inf)
    if not call.has_size_classes and call.terms is None:
        warn_if_wasteful(call.layout, "fused" if is_fused else "torch", given)
    if not is_fused:
        return torch_backend.forward(call)
    _compile_ahead_once(call)
    return _launch(partial(fused_forward, call), call, key, tensors, None)


def backward(upstream: Upstream, given: Arguments) -> Sequence[Tensor]:
    """The gradients of q, k, v and the wanted ones of `given.learnable`."""
    if given.page_table is not None:
        raise NotImplementedError("layoutc has no gradients for a call with a page_table")
    signature, inputs = split(given)
    saved = (upstream.lse, upstream.kept, *inputs)
    key, tensors = backward_key(signature, saved, upstream.grad_out, upstream.grad_lse, upstream.wanted_bias)
    if (run := find_replay(key, signature, upstream.wanted_bias)) is not None:
        return run(tensors)
    is_fused = runs_kernels(given.backend, given.q.device, given.q.dtype)
    if (call := prepare(given, may_decode=False, is_fused=is_fused)) is None:
        return [gradient.zero_() for gradient in empty_gradients(upstream, given)]
    if not is_fused:
        return _with_bias_gradients(lambda call: torch_backend.backward(call, upstream), call, upstream, operator.call)
    return _launch(partial(fused_backward, call, upstream), call, key, tensors, upstream.wanted_bias)


def find_replay(
    key: replay.Key | None, signature: replay.Signature, wanted_bias: int | None = None
) -> replay.Run | None:
    """Of this very call, or of one with nearby lengths."""
    return nearby.find(key, signature, wanted_bias) if (exact := replay.find(key)) is None else exact.run


def backward_key(
    signature: replay.Signature, saved: Sequence[Tensor], grad_out: Tensor, grad_lse: Tensor | None, wanted_bias: int
) -> tuple[replay.Key | None, Sequence[Tensor]]:
    """And the tensors that it is of. `saved` are the normaliser, the output and the call's own."""
    tensors = (*saved, grad_out) if grad_lse is None else (*saved, grad_out, grad_lse)
    return replay.key_of((signature, wanted_bias, torch.are_deterministic_algorithms_enabled()), tensors), tensors


def fused_forward(call: Call, target: Target) -> Sequence[Tensor]:
    if call.decodes:
        from layoutc.backends.portable.decoding import decode

        return decode(call, target)
    return family_for(call, target, is_backward=False).forward(call, target)


def fused_backward(call: Call, upstream: Upstream, target: Target) -> Sequence[Tensor]:
    def run(call: Call) -> Sequence[Tensor]:
        return family_for(call, target, is_backward=True).backward(call, upstream, target)

    return _with_bias_gradients(run, call, upstream, target.make)


def family_for(call: Call, target: Target, is_backward: bool) -> ModuleType:
    """The module whose `forward` or `backward` serves a call. Only here are Triton and Gluon imported."""
    from layoutc.backends import self_check
    from layoutc.backends.hopper import plans
    from layoutc.backends.portable import attention as portable

    if call.given.backend == "hopper":
        if feature := plans.unserved(call):
            raise NotImplementedError(f"backend='hopper' does not take {feature}. backend='auto' does.")
    elif call.given.backend != "auto" or not target.runs_gluon or plans.unserved(call) or not plans.is_preferred(call):
        return portable
    if (fault := self_check.fault_of(call, target, is_backward)) is None:
        from layoutc.backends.hopper import attention as hopper

        return hopper
    if call.given.backend == "hopper":
        raise RuntimeError(f"backend='hopper' fails its self-check here: {fault}. backend='auto' does without it.")
    announce(f"its portable kernels, not the Hopper ones: {fault}")
    return portable


def empty_gradients(upstream: Upstream, given: Arguments) -> list[Tensor]:
    d_bias = [term.new_empty(term.shape) for nth, term in enumerate(given.learnable) if upstream.wants(nth)]
    return [*map(torch.empty_like, (given.q, given.k, given.v)), *d_bias]


def _launch(
    launcher: replay.Launcher, call: Call, key: replay.Key | None, tensors: Sequence[Tensor], wanted_bias: int | None
) -> Sequence[Tensor]:
    """An exact key holds no values, so it cannot stand for a call whose bounds the host has read."""
    given = call.given
    has_read_bounds = (
        any(bound is not None and bound.is_cpu for bound in (given.cu_seqlens, given.starts, given.q_offset_tensor))
        or (given.cu_seqlens is not None and given.max_seqlen is None)
        or (given.q_offset_tensor is not None and call.sequences is None)
    )
    serves_nearby = call.sequences is not None and call.stored is None
    loose = nearby.loose_of(call, key, wanted_bias, has_read_bounds) if key and serves_nearby else None
    key, target = None if has_read_bounds else key, target_of(call.q.device)
    return replay.launch(launcher, key, loose, tensors, call.layout, target)


def _with_bias_gradients(
    run: Callable[[Call], Sequence[Tensor]], call: Call, upstream: Upstream, make: Callable[..., Tensor]
) -> list[Tensor]:
    def zeros_for(term: Tensor, is_bias: bool) -> Tensor:
        # A term that is broadcast sums many gradients, which takes more precision than it may have itself.
        is_broadcast = not is_bias or term.shape != (*call.q.shape[:3], call.k.shape[2])
        dtype = accumulator_dtype(call.q) if is_broadcast else term.dtype
        return make(partial(torch.zeros_like, dtype=dtype, memory_format=torch.contiguous_format), term)

    terms, count = call.given.learnable, len(call.given.bias)
    totals = tuple(zeros_for(term, nth < count) if upstream.wants(nth) else None for nth, term in enumerate(terms))
    call = replace(call, has_grad_lse=upstream.grad_lse is not None)
    gradients = run(replace(call, bias_gradients=totals[:count], captured_gradients=totals[count:]))
    pairs = zip(terms, totals, strict=True)
    return [*gradients, *(make(Tensor.to, total, term.dtype) for term, total in pairs if total is not None)]


def _compile_ahead_once(call: Call) -> None:
    """The first call of a process would otherwise compile its kernels one after another."""
    q, trains = call.q, call.q.requires_grad or call.k.requires_grad or call.v.requires_grad
    kind = (call.given.backend, q.device, q.dtype, q.shape[3], call.v.shape[3], trains)
    if q.is_cuda and not call.decodes and kind not in _compiled_ahead and not is_capturing(q.device):
        _compiled_ahead.add(kind)
        compile_ahead(call, target_of(q.device), trains and call.stored is None)


def compile_ahead(call: Call, target: Target, with_backward: bool) -> None:
    def launch_all(target: Target) -> None:
        out, lse = fused_forward(call, target)
        if with_backward and not any(term.requires_grad for term in call.given.learnable):
            fused_backward(call, Upstream(out, None, lse, out), target)

    build_side_by_side(launch_all, target, call.q.device)
