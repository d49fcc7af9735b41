"""The fused passes: each allocates its results and runs its launch plans. The Hopper family brings its own `Launch`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layoutc.backends.call import LOG2_E, Call, Upstream
from layoutc.backends.dtypes import empty_lse, empty_out, is_exact_float32
from layoutc.backends.portable.fitting import fit_plans, write_slack
from layoutc.backends.portable.launch import Launch
from layoutc.backends.portable.picked import spoil_bad_rows
from layoutc.backends.portable.sweeps import Sweep
from layoutc.backends.portable.terms import TermPlanner
from layoutc.backends.portable.variants import keys_seen_by_terms, length_arguments, stored_arguments, tokens_of
from layoutc.compiler.cost import MOST_ROUNDINGS
from layoutc.compiler.table import TILE
from layoutc.errors import warn_at_caller
from layoutc.kernels.forward import combine_forward_splits
from layoutc.kernels.gradients import combine_gradient_splits
from layoutc.kernels.records import strided_of
from layoutc.runtime.target import Target
from layoutc.schedule.fitting import rounded_up
from layoutc.schedule.settings import TALLEST_TILE


def forward(call: Call, target: Target, launch_type: type[Launch] = Launch) -> tuple[Tensor, Tensor]:
    planner, make = call.terms and TermPlanner(call, target), target.make
    sweep = Sweep("forward", call, target, launch_type, planner)
    out = target.allocate(empty_out, call.q, call.v, _running_dtype(call.q, sweep))
    lse = target.allocate(empty_lse, call.q)
    ends = write_slack(call, target, by_query=out, lse=lse)
    _fit([sweep], call, target, ends)
    stored, paging = stored_arguments(call)
    for kind, plan in sweep.launches(ends):
        launch = kind("forward", call, plan, target, lse, {"q": call.q, **stored, "out": out})
        launch.arguments.update(
            paging=paging,
            # The slices of one tile all read the earlier normaliser, and any of them may be first to replace it.
            earlier_lse=make(Tensor.clone, lse) if plan.continues and launch.slicing.slices > 1 else lse,
            split_out=launch.scratch("v"),
            split_lse=launch.scratch("lse"),
        )
        launch.run()
        launch.combine_splits(combine_forward_splits)
    if planner is not None:
        spoil_bad_rows(target, planner.operands, out, lse)
    return make(Tensor.to, out, call.q.dtype), lse


def backward(
    call: Call, upstream: Upstream, target: Target, q_launch: type[Launch] = Launch, kv_launch: type[Launch] = Launch
) -> tuple[Tensor, Tensor, Tensor]:
    """In two kernels: dQ, which also leaves each query's statistics, and then dK and dV."""
    if call.learns_captured and torch.are_deterministic_algorithms_enabled():
        _report_atomics()
    planner, make = call.terms and TermPlanner(call, target), target.make
    by_queries, by_keys = Sweep("dq", call, target, q_launch, planner), Sweep("dkv", call, target, kv_launch, planner)
    # dQ writes the statistics by its own tiles, and dK/dV must not read past them.
    assert all(own.tiling.height >= other.tiling.width for own in by_queries.plans for other in by_keys.plans)
    dq = _accumulator(target, call.q, by_queries)
    added = {
        f"added_d{name}": make(_float32_zeros, x)
        for name, x in zip("kv", (call.k, call.v), strict=True)
        if by_queries.adds_to_keys
    }
    dk, dv = (_accumulator(target, tensor, by_keys) for tensor in (call.k, call.v)) if len(by_keys) else added.values()
    written = length_arguments(call, target)["keys"] if call.has_static_pairs else keys_seen_by_terms(call, target)
    if written < call.k.shape[2]:
        dk, dv = (make(with_zeros_from, each, written) for each in (dk, dv))
    lse, d_out = make(Tensor.contiguous, upstream.lse), make(with_vectors_in_memory, upstream.grad_out)
    statistics = _statistics(call, target, lse)
    row_sums = make(_two_zeros_for_each, lse) if is_exact_float32(call.q) else None
    measuring = [] if row_sums is None else [Sweep("dq", call, target, q_launch, planner, splits=False)]
    ends = write_slack(call, target, by_query=dq, dk=dk, dv=dv)
    _fit([*measuring, by_queries, by_keys], call, target, ends)
    keeps_delta = row_sums is None and (len(by_queries) > 1 or planner is not None)
    delta = target.allocate(torch.empty_like, lse) if keeps_delta else None
    d_lse = None if upstream.grad_lse is None else make(Tensor.contiguous, upstream.grad_lse)
    inputs = {"q": call.q, "k": call.k, "v": call.v, "d_out": d_out}
    for sweep in (*measuring, by_queries):
        for kind, plan in sweep.launches(ends):
            tensors = inputs | {"out": upstream.kept, "dq": dq} | (added if plan.adds_to_keys else {})
            launch = kind("dq", call, plan, target, lse, tensors, measures=sweep is not by_queries)
            split_dq = launch.scratch("k")
            launch.arguments = dict.fromkeys(("added_dk", "added_dv")) | launch.arguments
            launch.arguments.update(
                _about(statistics, target), d_lse=d_lse, delta=delta, row_sums=row_sums, split_dq=split_dq
            )
            launch.run()
            _combine_gradients(launch, dq, split_dq)
    by_token = planner and len(by_keys) and make(_statistics_by_token, lse, delta, row_sums, d_lse)
    for kind, plan in by_keys.launches(ends):
        launch = kind("dkv", call, plan, target, lse, inputs | {"dk": dk, "dv": dv})
        split_dk, split_dv = launch.scratch("k"), launch.scratch("v")
        launch.arguments.update(
            _about(by_token if plan.term else statistics, target), split_dk=split_dk, split_dv=split_dv
        )
        launch.run()
        _combine_gradients(launch, dk, split_dk, dv, split_dv)
    if added and len(by_keys):
        dk, dv = (make(torch.add, *each) for each in zip(added.values(), (dk, dv), strict=True))
    return make(Tensor.to, dq, call.q.dtype), make(Tensor.to, dk, call.k.dtype), make(Tensor.to, dv, call.v.dtype)


def _report_atomics() -> None:
    """As torch's own operations do that cannot repeat their results."""
    problem = (
        "layoutc's fused kernels sum the gradient of a tensor that score_mod reads in no fixed order, "
        "but torch.use_deterministic_algorithms(True) is set. backend='torch' keeps an order."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(problem)
    warn_at_caller(UserWarning(problem))


def _fit(sweeps: list[Sweep], call: Call, target: Target, ends: Tensor | None) -> None:
    """One launch fits the plans of all."""
    fitted = iter(fit_plans([plan for sweep in sweeps for plan in sweep.plans], call, target, ends))
    for sweep in sweeps:
        sweep.plans = [next(fitted) for _ in sweep.plans]


def _about(statistics: Any, target: Target) -> dict[str, Any]:
    stride = target.derive(Tensor.size, statistics, 4)
    return {"statistics": statistics, "passes": statistics.shape[2], "statistics_stride": stride}


def _statistics_by_token(lse: Tensor, delta: Tensor | None, row_sums: Tensor | None, d_lse: Tensor | None) -> Tensor:
    """For the terms. What dQ leaves lies in the orders of the layout's passes, and covers only their rows."""
    queries = lse.shape[2]
    whole = lse.new_empty((*lse.shape[:2], 1, 2 if row_sums is None else 3, rounded_up(queries)))
    own_lse, own_delta, *correction = whole[:, :, 0, :, :queries].unbind(2)
    torch.nan_to_num(lse, math.nan, math.inf, math.inf, out=own_lse)
    if row_sums is not None:
        divisor = row_sums[..., 0].masked_fill(row_sums[..., 0] == 0, 1)
        delta = row_sums[..., 1] / divisor - (0 if d_lse is None else d_lse * LOG2_E)
        torch.reciprocal(divisor, out=correction[0])
    assert delta is not None
    own_delta.copy_(delta)
    return whole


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


def _running_dtype(like: Tensor, sweep: Sweep) -> torch.dtype:
    return torch.float32 if sweep.most_roundings > MOST_ROUNDINGS else like.dtype


def _accumulator(target: Target, like: Tensor, sweep: Sweep) -> Tensor:
    return target.allocate(partial(torch.empty_like, dtype=_running_dtype(like, sweep)), like)


def _float32_zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.float32)


def _two_zeros_for_each(lse: Tensor) -> Tensor:
    return lse.new_zeros((*lse.shape, 2))


def with_zeros_from(total: Tensor, token: int) -> Tensor:
    total[:, :, token:].zero_()
    return total.detach()  # `make` takes a function that returns its own argument for one that does nothing.


def _statistics(call: Call, target: Target, lse: Tensor) -> Tensor:
    """[batch, heads, passes, statistic, slots]: what dK/dV needs of each query, in each pass's order of them."""
    plans, passes, slots = call.layout.contents.plans, 1, None
    if call.sequences is None:
        passes, slots = max(map(len, plans)), max(part.table.rows for plan in plans for part in plan) * TILE
    return target.allocate(_empty_statistics, lse, passes, 3 if is_exact_float32(call.q) else 2, slots)


def _empty_statistics(lse: Tensor, passes: int, count: int, slots: int | None) -> Tensor:
    slots = rounded_up(lse.shape[2]) if slots is None else slots
    return lse.new_empty((*lse.shape[:2], passes, count, -(-slots // TALLEST_TILE) * TALLEST_TILE))


def with_vectors_in_memory(gradient: Tensor) -> Tensor:
    """`out.sum().backward()` sends one number broadcast along every axis. Spelling out the last keeps loads wide."""
    if gradient.stride(-1) != 0:
        return gradient
    distinct = gradient[tuple(slice(None if stride else 1) for stride in gradient.stride()[:-1])]
    return distinct.contiguous().expand_as(gradient)
