"""One stage of a fused call, as the arguments of a Hopper kernel. Importing this imports Gluon."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import triton.language as tl
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from layoutc.backends.call import Call
from layoutc.backends.crew_stages import CrewStage, count_vectors
from layoutc.backends.fused_launch import Launch
from layoutc.backends.sequence_stages import fit_crews_to_sequences
from layoutc.backends.settings import CrewSettings, Kernel, crew_slice_dim
from layoutc.backends.stages import Stage
from layoutc.backends.target import Target
from layoutc.compiler.table import TILE
from layoutc.kernels.hopper.backward_kv import hopper_backward_kv
from layoutc.kernels.hopper.backward_q import hopper_backward_q
from layoutc.kernels.hopper.dialect import swizzled
from layoutc.kernels.hopper.forward import hopper_forward
from layoutc.kernels.records import Crew


class CrewLaunch(Launch):
    KERNELS: ClassVar[dict[Kernel, Any]] = {
        "forward": hopper_forward,
        "dq": hopper_backward_q,
        "dkv": hopper_backward_kv,
    }
    stage: CrewStage

    def _fit_to_sequences(self, stage: Stage, owns_keys: bool, call: Call, target: Target) -> Stage:
        assert isinstance(stage, CrewStage)
        return fit_crews_to_sequences(stage, owns_keys, call, target)

    def _tile_constants(self) -> dict[str, Any]:
        portable_only = dict.fromkeys(("has_full", "full_stages", "partial_stages", "own_all_real"), False)
        return portable_only | {"height": TILE, "width": TILE, "slice_dim": crew_slice_dim(self.call.q.shape[3])}

    def walk_over(self, **tensors: Tensor) -> None:
        """One barrier counts both tiles of a step, so the copy engine takes both or neither. It knows of no bounds."""
        strides = [self._engine_strides(tensor) for tensor in tensors.values()]
        self._by_engine = all(strides) and self.call.sequences is None
        for (name, tensor), its_strides in zip(tensors.items(), strides, strict=True):
            form = (self._walked_shape(tensor), its_strides, [1, 1, TILE, self.slice_dim], swizzled(4))
            self.arguments[f"{name}_descriptor"] = TensorDescriptor(tensor, *form) if self._by_engine else None

    def run(self) -> None:
        settings, steps = self.stage.settings, self.stage.steps
        tickets_taken = self.target.make(Tensor.new_zeros, steps, ())
        crew = _crew(settings, count_vectors(self.kernel, self.call), self._by_engine)
        arguments = self.arguments | {"steps": steps, "tickets_taken": tickets_taken, "C": crew}
        options = {"num_warps": 4, "maxnreg": settings.starting_registers}
        self._start(self.KERNELS[self.kernel], arguments, self.target.multiprocessors * settings.programs, **options)


@functools.cache
def _crew(settings: CrewSettings, vectors: int, by_engine: bool) -> Crew:
    return Crew(*map(tl.constexpr, (*(getattr(settings, name) for name in Crew._fields[:-2]), vectors, by_engine)))
