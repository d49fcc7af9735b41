"""The fused passes on the Hopper kernels. Importing this imports Gluon."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from layoutc.backends.call import Call, Upstream
from layoutc.backends.hopper import plans
from layoutc.backends.portable import attention as portable
from layoutc.backends.portable.launch import Launch
from layoutc.kernels.hopper.backward_kv import hopper_backward_kv
from layoutc.kernels.hopper.backward_q import hopper_backward_q
from layoutc.kernels.hopper.dialect import swizzled
from layoutc.kernels.hopper.forward import hopper_forward
from layoutc.kernels.records import Cta, constants
from layoutc.runtime.target import Target
from layoutc.schedule.settings import HopperSettings, Kernel, Slicing, hopper_slice_dim


def forward(call: Call, target: Target) -> tuple[Tensor, Tensor]:
    return portable.forward(call, target, HopperLaunch)


def backward(call: Call, upstream: Upstream, target: Target) -> tuple[Tensor, Tensor, Tensor]:
    grad_out = target.make(portable.with_vectors_in_memory, upstream.grad_out)
    upstream = upstream._replace(grad_out=target.make(_aligned, grad_out), kept=target.make(_aligned, upstream.kept))
    return portable.backward(call, upstream, target, HopperLaunch if plans.runs_dq(call) else Launch, HopperLaunch)


def _aligned(tensor: Tensor) -> Tensor:
    """Autograd, not the caller, lays out what a backward pass is given."""
    return tensor if plans.has_aligned_vectors(tensor) else tensor.clone(memory_format=torch.contiguous_format)


class HopperLaunch(Launch):
    KERNELS: ClassVar[dict[Kernel, Any]] = {
        "forward": hopper_forward,
        "dq": hopper_backward_q,
        "dkv": hopper_backward_kv,
    }
    choices = staticmethod(plans.settings_for)

    def _family_constants(self) -> dict[str, Any]:
        return {}

    def _slicing(self) -> Slicing:
        return Slicing(*map(hopper_slice_dim, self.call.dims))

    def _descriptors(self, walked: list[Tensor]) -> list[Any]:
        """One barrier counts both tiles of a step, so TMA takes both or neither. It stops only at a tensor's end."""
        self._by_tma = all(map(self._suits_tma, walked)) and not self._stops_on_the_device
        pairs = zip(walked, self.slicing[:2], strict=True)
        return [self._describe(TensorDescriptor, *pair, swizzled(4)) if self._by_tma else None for pair in pairs]

    def run(self) -> None:
        settings = self.plan.settings
        assert isinstance(settings, HopperSettings)
        of_call = {
            "vectors": plans.count_vectors(self.kernel, self.call),
            "by_tma": self._by_tma,
            "has_runs": self.plan.tiling.inline_runs,
        }
        cta = constants(
            Cta, **{name: getattr(settings, name) for name in Cta._fields if name not in of_call}, **of_call
        )
        # A fitted list brings its own counter.
        is_fitted = self.call.sequences is not None or self.plan.term is not None
        tickets_taken = None if is_fitted else self.target.make(Tensor.new_zeros, self.tables.steps, ())
        arguments = self.arguments | {"tickets_taken": tickets_taken, "C": cta}
        options = {"num_warps": 4, "maxnreg": settings.starting_registers}
        programs = self.target.multiprocessors * settings.programs
        self._start(self.KERNELS[self.kernel], self.plan.lists[0], arguments, programs, **options)
