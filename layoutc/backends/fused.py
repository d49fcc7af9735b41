"""The `triton` and `hopper` backends: allocates the results and launches the fused kernels, stage by stage."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from layoutc.backends import replay
from layoutc.backends.building import build_side_by_side
from layoutc.backends.call import Call, empty_lse, is_exact_float32
from layoutc.backends.decoding import decode
from layoutc.backends.fused_launch import Launch
from layoutc.backends.launching import strided_of
from layoutc.backends.paths import has_aligned_vectors, path_for
from layoutc.backends.settings import TALLEST_TILE
from layoutc.backends.stages import stages_for
from layoutc.backends.target import Target, target_of
from layoutc.compiler.cost import MOST_ROUNDINGS
from layoutc.compiler.table import TILE
from layoutc.kernels.forward import merge_forward_pieces
from layoutc.kernels.gradients import sum_gradient_pieces

__all__ = ["backward", "decode", "forward"]

_compiled_ahead: set[Hashable] = set()


def forward(call: Call, target: Target | None = None) -> tuple[Tensor, Tensor]:
    if target is None and call.q.is_cuda:
        trains = call.q.requires_grad or call.k.requires_grad or call.v.requires_grad
        kind = (call.backend, call.q.device, call.q.dtype, call.q.shape[3], trains)
        if kind not in _compiled_ahead and not torch.cuda.is_current_stream_capturing():
            _compiled_ahead.add(kind)
            compile_ahead(call, target_of(call.q.device), with_backward=trains)
    return replay.run(_forward, call, target=target)


def backward(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, target: Target | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    return replay.run(_backward, call, out, lse, grad_out, grad_lse, target=target)


def compile_ahead(call: Call, target: Target, with_backward: bool) -> None:
    """The first call of a process would otherwise compile its kernels one after another."""
    bias = call.scoring.bias if call.scoring else ()

    def launch_all(target: Target) -> None:
        out, lse = _forward(call, target)
        if with_backward and not any(term.requires_grad for term in bias):
            scoring = call.scoring and replace(call.scoring, bias_gradients=(None,) * len(bias))
            _backward(replace(call, scoring=scoring), out, lse, out, None, target)

    build_side_by_side(launch_all, target, call.q.device)


def _forward(call: Call, target: Target) -> tuple[Tensor, Tensor]:
    (new_launch, stages), make = path_for("forward", call, target), target.make
    out, lse = make(_accumulator, call.q, len(stages)), make(empty_lse, call.q)
    for stage in stages:
        launch = new_launch("forward", call, stage, target, lse, {"q": call.q, "k": call.k, "v": call.v, "out": out})
        launch.walk_over(k=call.k, v=call.v)
        launch.arguments.update(
            # The slices of one tile all read the earlier normaliser, and any of them may be first to replace it.
            earlier_lse=make(Tensor.clone, lse) if stage.continues and launch.slices > 1 else lse,
            piece_out=launch.scratch(launch.slices * launch.slice_dim),
            piece_lse=launch.scratch(1),
        )
        launch.run()
        launch.join_pieces(merge_forward_pieces)
    return make(Tensor.to, out, call.q.dtype), lse


def _backward(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, target: Target
) -> tuple[Tensor, Tensor, Tensor]:
    q_path, kv_path, make = path_for("dq", call, target), path_for("dkv", call, target), target.make
    (new_q_launch, q_stages), (new_kv_launch, kv_stages) = q_path, kv_path
    # dQ writes the statistics by its own tiles, and dK/dV must not read past them.
    assert min(stage.height for stage in q_stages) >= max(stage.width for stage in kv_stages)
    dq = make(_accumulator, call.q, len(q_stages))
    dk, dv = (make(_accumulator, tensor, len(kv_stages), call.keys_seen) for tensor in (call.k, call.v))
    lse, d_out = make(Tensor.contiguous, lse), make(_with_vectors_in_memory, grad_out)
    if q_path.is_hopper or kv_path.is_hopper:
        out, d_out = make(_aligned, out), make(_aligned, d_out)
    statistics = make(Tensor.new_empty, lse, _statistics_shape(call))
    row_sums = make(Tensor.new_zeros, lse, (*lse.shape, 2)) if is_exact_float32(call.q) else None
    sweeps = [(stage, False) for stage in q_stages]
    if row_sums is not None:
        sweeps = [(stage, True) for stage in stages_for("dq", call, target, may_cut=False)] + sweeps
    delta = make(torch.empty_like, lse) if len(q_stages) > 1 and row_sums is None else None
    d_lse = None if grad_lse is None else make(Tensor.contiguous, grad_lse)
    shared = {"statistics": statistics, "passes": statistics.shape[2], "statistics_stride": statistics.shape[4]}
    inputs = {"q": call.q, "k": call.k, "v": call.v, "d_out": d_out}
    for stage, measures in sweeps:
        launch = new_q_launch("dq", call, stage, target, lse, inputs | {"out": out, "dq": dq}, measures)
        scratch = launch.scratch(launch.slices * launch.slice_dim)
        launch.walk_over(k=call.k, v=call.v)
        launch.arguments.update(shared, d_lse=d_lse, delta=delta, row_sums=row_sums, piece_dq=scratch)
        launch.run()
        _sum_pieces(launch, dq, scratch)
    for stage in kv_stages:
        launch = new_kv_launch("dkv", call, stage, target, lse, inputs | {"dk": dk, "dv": dv})
        piece_dk, piece_dv = (launch.scratch(launch.slices * launch.slice_dim) for _ in range(2))
        launch.walk_over(q=call.q, d_out=d_out)
        launch.arguments.update(shared, piece_dk=piece_dk, piece_dv=piece_dv)
        launch.run()
        _sum_pieces(launch, dk, piece_dk, dv, piece_dv)
    return make(Tensor.to, dq, call.q.dtype), make(Tensor.to, dk, call.k.dtype), make(Tensor.to, dv, call.v.dtype)


def _sum_pieces(
    launch: Launch,
    gradient: Tensor,
    scratch: Tensor | None,
    second_gradient: Tensor | None = None,
    second_scratch: Tensor | None = None,
) -> None:
    launch.join_pieces(
        sum_gradient_pieces,
        gradient=strided_of(gradient),
        scratch=scratch,
        second_gradient=None if second_gradient is None else strided_of(second_gradient),
        second_scratch=second_scratch,
        length=gradient.shape[2],
    )


def _accumulator(like: Tensor, launches: int, written_tokens: int | None = None) -> Tensor:
    total = torch.empty_like(like, dtype=torch.float32 if launches > MOST_ROUNDINGS else like.dtype)
    if written_tokens is not None and written_tokens < like.shape[2]:
        total[:, :, written_tokens:].zero_()
    return total


def _statistics_shape(call: Call) -> tuple[int, ...]:
    """[batch, heads, passes, statistic, slots]: what dK/dV needs of each query, in each pass's order of them."""
    plans = call.layout.contents.plans
    slots = call.q.shape[2] if call.sequences else max(part.table.rows for plan in plans for part in plan) * TILE
    return (
        *call.q.shape[:2],
        max(map(len, plans)),
        3 if is_exact_float32(call.q) else 2,
        -(-slots // TALLEST_TILE) * TALLEST_TILE,
    )


def _with_vectors_in_memory(gradient: Tensor) -> Tensor:
    """`out.sum().backward()` sends one number broadcast along every axis. Spelling out the last keeps loads wide."""
    if gradient.stride(-1) != 0:
        return gradient
    distinct = gradient[tuple(slice(None if stride else 1) for stride in gradient.stride()[:-1])]
    return distinct.contiguous().expand_as(gradient)


def _aligned(tensor: Tensor) -> Tensor:
    """Autograd, not the caller, lays out what a backward pass is given."""
    return tensor if has_aligned_vectors(tensor) else tensor.clone(memory_format=torch.contiguous_format)
