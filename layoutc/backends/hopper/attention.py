"""The fused passes on the Hopper kernels. Importing this imports Gluon."""

from __future__ import annotations

import torch
from torch import Tensor

from layoutc.backends.call import Call, Upstream
from layoutc.backends.hopper import ordered, plans
from layoutc.backends.hopper.launch import HopperLaunch
from layoutc.backends.portable import attention as portable
from layoutc.backends.portable.launch import Launch
from layoutc.runtime.target import Target


def forward(call: Call, target: Target) -> tuple[Tensor, Tensor]:
    return portable.forward(call, target, HopperLaunch)


def backward(call: Call, upstream: Upstream, target: Target) -> tuple[Tensor, Tensor, Tensor]:
    grad_out = target.make(portable.with_vectors_in_memory, upstream.grad_out)
    upstream = upstream._replace(grad_out=target.make(_aligned, grad_out), kept=target.make(_aligned, upstream.kept))
    if plans.adds_dq(call, target):
        return ordered.backward(call, upstream, target)
    return portable.backward(call, upstream, target, HopperLaunch if plans.runs_dq(call) else Launch, HopperLaunch)


def _aligned(tensor: Tensor) -> Tensor:
    """Autograd, not the caller, lays out what a backward pass is given."""
    return tensor if plans.has_aligned_vectors(tensor) else tensor.clone(memory_format=torch.contiguous_format)
