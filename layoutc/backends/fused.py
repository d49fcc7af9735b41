"""The `triton` and `hopper` backends: allocates the results and launches the fused kernels, stage by stage."""

from __future__ import annotations

import torch
from torch import Tensor

from layoutc.backends import replay
from layoutc.backends.call import Call, empty_lse, is_exact_float32
from layoutc.backends.decoding import decode
from layoutc.backends.launching import strided_of
from layoutc.backends.paths import path_for
from layoutc.backends.settings import TALLEST_TILE
from layoutc.backends.stages import stages_for
from layoutc.backends.target import Target
from layoutc.compiler.cost import MOST_ROUNDINGS
from layoutc.compiler.table import TILE
from layoutc.kernels.forward import merge_forward_pieces
from layoutc.kernels.gradients import sum_gradient_pieces

__all__ = ["backward", "decode", "forward"]


def forward(call: Call, target: Target | None = None) -> tuple[Tensor, Tensor]:
    return replay.run(_forward, call, target=target)


def backward(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, target: Target | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    return replay.run(_backward, call, out, lse, grad_out, grad_lse, target=target)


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
    new_q_launch, q_stages = path_for("dq", call, target, out, grad_out)
    new_kv_launch, kv_stages = path_for("dkv", call, target, grad_out)
    make = target.make
    # dQ writes the statistics by its own tiles, and dK/dV must not read past them.
    assert min(stage.height for stage in q_stages) >= max(stage.width for stage in kv_stages)
    dq = make(_accumulator, call.q, len(q_stages))
    dk, dv = (make(_accumulator, tensor, len(kv_stages)) for tensor in (call.k, call.v))
    lse, d_out = make(Tensor.contiguous, lse), make(_with_vectors_in_memory, grad_out)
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
        launch.join_pieces(sum_gradient_pieces, gradient=strided_of(dq), scratch=scratch, length=dq.shape[2])
    for stage in kv_stages:
        launch = new_kv_launch("dkv", call, stage, target, lse, inputs | {"dk": dk, "dv": dv})
        piece_dk, piece_dv = (launch.scratch(launch.slices * launch.slice_dim) for _ in range(2))
        launch.walk_over(q=call.q, d_out=d_out)
        launch.arguments.update(shared, piece_dk=piece_dk, piece_dv=piece_dv)
        launch.run()
        for gradient, scratch in ((dk, piece_dk), (dv, piece_dv)):
            launch.join_pieces(sum_gradient_pieces, gradient=strided_of(gradient), scratch=scratch, length=dk.shape[2])
    return make(Tensor.to, dq, call.q.dtype), make(Tensor.to, dk, call.k.dtype), make(Tensor.to, dv, call.v.dtype)


def _accumulator(like: Tensor, launches: int) -> Tensor:
    return torch.empty_like(like, dtype=torch.float32 if launches > MOST_ROUNDINGS else like.dtype)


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
