"""One launch plan of a call, as the arguments of a Hopper kernel. Importing this imports Gluon."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from layoutc.backends.hopper import plans
from layoutc.backends.portable import variants
from layoutc.backends.portable.launch import Launch
from layoutc.kernels.hopper.backward_kv import hopper_backward_kv
from layoutc.kernels.hopper.backward_q import hopper_backward_q
from layoutc.kernels.hopper.dialect import swizzled
from layoutc.kernels.hopper.forward import hopper_forward
from layoutc.kernels.records import NO_MATRIX, Cta, Variant, constants
from layoutc.schedule.settings import (
    HopperSettings,
    Kernel,
    Result,
    Slicing,
    hopper_results,
    hopper_slicing,
    hopper_width,
)

_REST_DIM = 64
_WITHOUT_DQ = dict.fromkeys(("totals_descriptor", "counters", "tiles"))
_LEFT_OUT: dict[str, dict[str, Any]] = {"dk": {"dv": None}, "dv": {"dk": None}}


class HopperLaunch(Launch):
    KERNELS: ClassVar[dict[Kernel, Any]] = {
        "forward": hopper_forward,
        "dq": hopper_backward_q,
        "dkv": hopper_backward_kv,
    }
    choices = staticmethod(plans.settings_for)

    def _family_constants(self) -> dict[str, Any]:
        return {"matrix_term": next(iter(variants.matrix_terms(self.call)), NO_MATRIX.value)}

    def _slicing(self) -> Slicing:
        return hopper_slicing(hopper_width(*self.call.dims))

    def _variant(self, fields: dict[str, Any]) -> Variant:
        scratch_dim, slice_dim, _ = self.slicing
        if scratch_dim == slice_dim:
            return super()._variant(fields)
        for_values = variants.constants_for_values(self.call, self.slicing, fields)
        fields = fields | {"head_dim": self.call.q.shape[3]}
        # Here `slices` gives the length of a row of scratch.
        rest = {"slice_dim": _REST_DIM, "slices": scratch_dim // _REST_DIM, "first_dim": slice_dim, "allowed": None}
        first = {"slice_dim": slice_dim, "slices": scratch_dim // slice_dim, "for_values": for_values}
        return constants(Variant, **fields | first, has_rest=True, for_rest=constants(Variant, **fields | rest))

    def _descriptors(self, walked: dict[str, Tensor]) -> dict[str, Any]:
        """One barrier counts a slot's tiles, so TMA takes all or none. It stops only at a tensor's end."""
        self._by_tma = all(map(self._suits_tma, walked.values())) and not self._stops_on_the_device
        tiles = {name: (tensor, self.slicing.value_slice_dim) for name, tensor in walked.items()}
        if self.slicing.slice_dim > self.slicing.value_slice_dim:
            tiles["rest"] = next(iter(walked.values())), _REST_DIM
        described = {
            name: self._describe(TensorDescriptor, *tile, swizzled(4)) for name, tile in tiles.items() if self._by_tma
        }
        return dict.fromkeys((*walked, "rest")) | described

    def run(self) -> None:
        assert isinstance(self.plan.settings, HopperSettings)
        for nth, result in enumerate(hopper_results(self.kernel, hopper_width(*self.call.dims), self.plan.settings)):
            # A fitted list brings a counter for one launch.
            has_counter = not nth and (self.call.sequences is not None or self.plan.term is not None)
            self._run_for(result, None if has_counter else self.target.make(Tensor.new_zeros, self.tables.steps, ()))

    def _run_for(self, result: Result, tickets_taken: Tensor | None) -> None:
        assert isinstance(self.plan.settings, HopperSettings)
        vectors = plans.count_vectors(self.kernel, self.call)
        width, operands = hopper_width(*self.call.dims), variants.count_operands(self.call)
        matrix_itemsize = sum(term.element_size() for term in variants.matrix_terms(self.call).values())
        settings = self.plan.settings.fitted(result, width, vectors, operands, matrix_itemsize)
        of_call = {"vectors": vectors, "by_tma": self._by_tma, "has_runs": self.plan.tiling.inline_runs}
        # The tile that only the step's first product reads.
        of_call["early_tile"] = int(settings.is_apart and result in ("dq", "dk"))
        cta = constants(
            Cta, **{name: getattr(settings, name) for name in Cta._fields if name not in of_call}, **of_call
        )
        arguments = (
            _WITHOUT_DQ | self.arguments | {"tickets_taken": tickets_taken, "C": cta} | _LEFT_OUT.get(result, {})
        )
        options = {"num_warps": 4, "maxnreg": settings.starting_registers}
        programs = self.target.multiprocessors * settings.programs
        self._start(self.KERNELS[self.kernel], self.plan.lists[0], arguments, programs, **options)
