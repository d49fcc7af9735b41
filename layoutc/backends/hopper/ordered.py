"""The backward pass in five products, where dK/dV's kernel also adds up dQ. See `kernels.hopper.ordered_dq`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from layoutc.backends.call import Call, Upstream
from layoutc.backends.hopper import plans
from layoutc.backends.hopper.launch import HopperLaunch
from layoutc.backends.portable.attention import with_zeros_from
from layoutc.backends.portable.fitting import empty_indices
from layoutc.backends.portable.plans import load_of
from layoutc.compiler.table import TILE
from layoutc.kernels.hopper.dialect import swizzled
from layoutc.kernels.hopper.dq_totals import begin_dq_totals, finish_dq_totals
from layoutc.kernels.records import strided_of
from layoutc.runtime.target import Target, launch_named
from layoutc.schedule.settings import STATISTICS


class OrderedLaunch(HopperLaunch):
    choices = staticmethod(plans.ordered_settings)


def backward(call: Call, upstream: Upstream, target: Target) -> tuple[Tensor, Tensor, Tensor]:
    """For a call that `plans.adds_dq`, and so has one launch of a layout of its own lengths."""
    dk, dv = (target.allocate(torch.empty_like, tensor) for tensor in (call.k, call.v))
    if call.keys_seen < call.k.shape[2]:
        dk, dv = (target.make(with_zeros_from, each, call.keys_seen) for each in (dk, dv))
    arguments = _add_up(call, upstream, dk, dv, target)
    # Only now, when the statistics are gone, so that the peak stays below dense attention's.
    dq = target.allocate(torch.empty_like, call.q)
    launch_named(target, finish_dq_totals, len(arguments["counters"]), arguments, dq=strided_of(dq))
    return dq, dk, dv


def _add_up(call: Call, upstream: Upstream, dk: Tensor, dv: Tensor, target: Target) -> dict[str, Any]:
    """Returns what `finish_dq_totals` takes, but for dQ."""
    (plan,), (batch, heads, queries, _) = OrderedLaunch.plans("dkv", call, target, load_of(call, target)), call.q.shape
    lse, tiles = target.make(Tensor.contiguous, upstream.lse), -(-queries // TILE)
    tensors = {"q": call.q, "k": call.k, "v": call.v, "d_out": upstream.grad_out, "out": upstream.kept}
    launch = OrderedLaunch("dkv", call, plan, target, lse, tensors | {"dk": dk, "dv": dv})
    all_tiles = batch * heads * tiles
    totals = target.allocate(Tensor.new_empty, lse, (all_tiles * launch.slicing.slice_dim, TILE))
    launch.arguments.update(
        d_lse=None if upstream.grad_lse is None else target.make(Tensor.contiguous, upstream.grad_lse),
        statistics=target.allocate(Tensor.new_empty, lse, (batch, heads, STATISTICS, tiles * TILE)),
        statistics_stride=tiles * TILE,
        passes=1,
        split_dk=None,
        split_dv=None,
        totals=totals,
        totals_descriptor=TensorDescriptor(totals, list(totals.shape), [TILE, 1], [TILE, TILE], swizzled(2, 32)),
        counters=target.allocate(empty_indices, lse, all_tiles),
        tiles=tiles,
    )
    launch_named(target, begin_dq_totals, all_tiles, launch.arguments)
    launch.run()
    return {name: launch.arguments[name] for name in finish_dq_totals.arg_names if name != "dq"}
