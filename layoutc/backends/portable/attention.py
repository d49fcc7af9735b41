"""The fused passes: each allocates its results and runs its launch plans. The Hopper family brings its own `Launch`."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from layoutc.backends.call import Call, Upstream
from layoutc.backends.dtypes import empty_lse, is_exact_float32
from layoutc.backends.portable.fitting import fit_plans
from layoutc.backends.portable.launch import Launch
from layoutc.backends.portable.plans import LaunchPlan, most_launches
from layoutc.backends.portable.variants import length_arguments, tokens_of
from layoutc.compiler.cost import MOST_ROUNDINGS
from layoutc.compiler.table import TILE
from layoutc.kernels.forward import combine_forward_splits
from layoutc.kernels.gradients import combine_gradient_splits
from layoutc.kernels.records import strided_of
from layoutc.runtime.target import Target
from layoutc.schedule.fitting import rounded_up
from layoutc.schedule.launches import NEVER_SPLIT
from layoutc.schedule.settings import TALLEST_TILE


def forward(call: Call, target: Target, launch_type: type[Launch] = Launch) -> tuple[Tensor, Tensor]:
    plans, make = launch_type.plans("forward", call, target), target.make
    out, lse = _accumulator(target, call.q, plans), target.allocate(empty_lse, call.q)
    for plan in fit_plans(plans, call, target, by_query=out, lse=lse):
        launch = launch_type("forward", call, plan, target, lse, {"q": call.q, "k": call.k, "v": call.v, "out": out})
        launch.arguments.update(
            # The slices of one tile all read the earlier normaliser, and any of them may be first to replace it.
            earlier_lse=make(Tensor.clone, lse) if plan.continues and launch.slices > 1 else lse,
            split_out=launch.scratch(),
            split_lse=launch.scratch(1),
        )
        launch.run()
        launch.combine_splits(combine_forward_splits)
    return make(Tensor.to, out, call.q.dtype), lse


def backward(
    call: Call, upstream: Upstream, target: Target, q_launch: type[Launch] = Launch, kv_launch: type[Launch] = Launch
) -> tuple[Tensor, Tensor, Tensor]:
    """In two kernels: dQ, which also leaves each query's statistics, and then dK and dV."""
    q_plans, kv_plans, make = q_launch.plans("dq", call, target), kv_launch.plans("dkv", call, target), target.make
    # dQ writes the statistics by its own tiles, and dK/dV must not read past them.
    assert min(plan.tiling.height for plan in q_plans) >= max(plan.tiling.width for plan in kv_plans)
    dq = _accumulator(target, call.q, q_plans)
    dk, dv = (_accumulator(target, tensor, kv_plans) for tensor in (call.k, call.v))
    if call.keys_seen < call.k.shape[2]:
        dk, dv = (make(_with_zeros_from, each, length_arguments(call, target)["keys"]) for each in (dk, dv))
    lse, d_out = make(Tensor.contiguous, upstream.lse), make(with_vectors_in_memory, upstream.grad_out)
    statistics = target.allocate(Tensor.new_empty, lse, _statistics_shape(call))
    row_sums = make(_two_zeros_for_each, lse) if is_exact_float32(call.q) else None
    measuring = [] if row_sums is None else q_launch.plans("dq", call, target, NEVER_SPLIT)
    plans = fit_plans([*measuring, *q_plans, *kv_plans], call, target, by_query=dq, dk=dk, dv=dv)
    delta = target.allocate(torch.empty_like, lse) if len(q_plans) > 1 and row_sums is None else None
    d_lse = None if upstream.grad_lse is None else make(Tensor.contiguous, upstream.grad_lse)
    shared = {"statistics": statistics, "passes": statistics.shape[2], "statistics_stride": statistics.shape[4]}
    inputs = {"q": call.q, "k": call.k, "v": call.v, "d_out": d_out}
    for nth, plan in enumerate(plans[: -len(kv_plans)]):
        tensors = inputs | {"out": upstream.kept, "dq": dq}
        launch = q_launch("dq", call, plan, target, lse, tensors, measures=nth < len(measuring))
        split_dq = launch.scratch()
        launch.arguments.update(shared, d_lse=d_lse, delta=delta, row_sums=row_sums, split_dq=split_dq)
        launch.run()
        _combine_gradients(launch, dq, split_dq)
    for plan in plans[-len(kv_plans) :]:
        launch = kv_launch("dkv", call, plan, target, lse, inputs | {"dk": dk, "dv": dv})
        split_dk, split_dv = launch.scratch(), launch.scratch()
        launch.arguments.update(shared, split_dk=split_dk, split_dv=split_dv)
        launch.run()
        _combine_gradients(launch, dk, split_dk, dv, split_dv)
    return make(Tensor.to, dq, call.q.dtype), make(Tensor.to, dk, call.k.dtype), make(Tensor.to, dv, call.v.dtype)


def _combine_gradients(
    launch: Launch,
    gradient: Tensor,
    scratch: Tensor | None,
    second_gradient: Tensor | None = None,
    second_scratch: Tensor | None = None,
) -> None:
    derive = launch.target.derive
    launch.combine_splits(
        combine_gradient_splits,
        gradient=derive(strided_of, gradient),
        scratch=scratch,
        second_gradient=None if second_gradient is None else derive(strided_of, second_gradient),
        second_scratch=second_scratch,
        length=derive(tokens_of, gradient),
    )


def _accumulator(target: Target, like: Tensor, plans: list[LaunchPlan]) -> Tensor:
    dtype = torch.float32 if most_launches(plans) > MOST_ROUNDINGS else like.dtype
    return target.allocate(partial(torch.empty_like, dtype=dtype), like)


def _two_zeros_for_each(lse: Tensor) -> Tensor:
    return lse.new_zeros((*lse.shape, 2))


def _with_zeros_from(total: Tensor, token: int) -> Tensor:
    total[:, :, token:].zero_()
    return total.detach()  # `make` takes a function that returns its own argument for one that does nothing.


def _statistics_shape(call: Call) -> tuple[int, ...]:
    """[batch, heads, passes, statistic, slots]: what dK/dV needs of each query, in each pass's order of them."""
    plans, passes, slots = call.layout.contents.plans, 1, rounded_up(call.q.shape[2])
    if call.sequences is None:
        passes, slots = max(map(len, plans)), max(part.table.rows for plan in plans for part in plan) * TILE
    return (
        *call.q.shape[:2],
        passes,
        3 if is_exact_float32(call.q) else 2,
        -(-slots // TALLEST_TILE) * TALLEST_TILE,
    )


def with_vectors_in_memory(gradient: Tensor) -> Tensor:
    """`out.sum().backward()` sends one number broadcast along every axis. Spelling out the last keeps loads wide."""
    if gradient.stride(-1) != 0:
        return gradient
    distinct = gradient[tuple(slice(None if stride else 1) for stride in gradient.stride()[:-1])]
    return distinct.contiguous().expand_as(gradient)
