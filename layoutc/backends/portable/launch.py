"""One launch plan of a call, as the arguments of a portable kernel."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from layoutc.backends.call import Call
from layoutc.backends.portable import variants
from layoutc.backends.portable.fitting import may_end_early
from layoutc.backends.portable.plans import Items, LaunchPlan, launch_plans, load_of, portable_choices
from layoutc.codegen.formula import comparisons, jitted_formula
from layoutc.compiler.table import HOLE
from layoutc.kernels.backward_kv import attention_backward_kv
from layoutc.kernels.backward_q import attention_backward_q
from layoutc.kernels.forward import attention_forward
from layoutc.kernels.records import Variant, strided_of
from layoutc.layout.capacity import shared_formula
from layoutc.runtime.launching import count_programs
from layoutc.runtime.target import Target
from layoutc.schedule.launches import Load
from layoutc.schedule.settings import Kernel, Settings, Slicing, slicing_for


class Launch:
    """The arguments by the names that the kernels give them. Each kernel takes those that it names."""

    KERNELS: ClassVar[dict[Kernel, Any]] = {
        "forward": attention_forward,
        "dq": attention_backward_q,
        "dkv": attention_backward_kv,
    }
    choices: Any = staticmethod(portable_choices)

    @classmethod
    def plans(cls, kernel: Kernel, call: Call, target: Target, load: Load | None = None) -> list[LaunchPlan]:
        return launch_plans(kernel, call, cls.choices(kernel, call, target), load or load_of(call, target))

    def __init__(
        self,
        kernel: Kernel,
        call: Call,
        plan: LaunchPlan,
        target: Target,
        lse: Tensor,
        tensors: dict[str, Tensor],
        measures: bool = False,
    ) -> None:
        self.kernel, self.call, self.plan, self.target, self.lse = kernel, call, plan, target, lse
        (self.batch, heads), self.slicing = call.q.shape[:2], self._slicing()
        strided = {name: self._strided(name, tensor) for name, tensor in tensors.items()}

        self.tables, order_batch_stride = plan.tables, 0
        if plan.tables.padding is not None:
            order_batch_stride = target.derive(Tensor.stride, plan.tables.padding, 0)
        elif (padding := call.given.key_padding_mask) is not None:
            side = "own_orders" if kernel == "dkv" else "walk_orders"
            orders = target.make(_mark_padding, getattr(plan.tables, side), padding)
            self.tables, order_batch_stride = plan.tables._replace(**{side: orders}), orders.stride(0)

        scoring, functions = variants.scoring_arguments(call, target, plan.term is not None)
        self.arguments: dict[str, Any] = strided | {
            "lse": lse,
            "walks": plan.walks,
            "splits": plan.splits,
            "heads": heads,
            **variants.length_arguments(call, target),
            "q_offset": call.layout.q_offset,
            "order_batch_stride": order_batch_stride,
            **scoring,
            "scale": call.given.actual_scale,
        }
        variant = variants.call_constants(call, target, strided.values()) | functions | self._family_constants()
        variant.update(height=plan.tiling.height, width=plan.tiling.width, owns_keys=kernel == "dkv")
        variant.update(has_splits=plan.splits > 0, continues=plan.continues, measures=measures)
        if kernel != "forward":
            variant["skips_sole_keys"] = variant["has_dropout"] and not (variant["renormalises"] or call.has_grad_lse)
        if plan.term is not None:
            variant.update(variants.term_constants(call, target, plan.term.allowed))
            self.arguments["keys"] = variants.keys_seen_by_terms(call, target)
        variant = self._amended(variant)
        self.arguments["V"] = self._variant(variant)
        # Combining masks nothing, so all predicates share its build.
        self._combining_variant = (
            variants.variant_of(call, self.slicing, variant | {"allowed": None}) if plan.splits else None
        )
        walked = {name: tensors[name] for name in (("q", "d_out") if kernel == "dkv" else ("k", "v"))}
        self.arguments.update({f"{name}_descriptor": each for name, each in self._descriptors(walked).items()})

    def _slicing(self) -> Slicing:
        return slicing_for(self.kernel, *self.call.dims, self.call.q.element_size())

    def _variant(self, fields: dict[str, Any]) -> Variant:
        return variants.variant_of(self.call, self.slicing, fields)

    def _strided(self, name: str, tensor: Tensor) -> Any:
        return self.target.derive(strided_of, tensor)

    def _amended(self, variant: dict[str, Any]) -> dict[str, Any]:
        return variant

    def _family_constants(self) -> dict[str, Any]:
        settings, call, tables, formula = self.plan.settings, self.call, self.tables, None
        if self.plan.term is None:
            layout = (self.plan.region or call).layout
            formula = shared_formula(layout) if call.has_size_classes else layout.formula
        assert isinstance(settings, Settings)
        uses_formula = formula is not None and comparisons(formula) <= settings.formula_comparisons
        self.arguments["FORMULA"] = jitted_formula(formula) if uses_formula else None

        # Triton shares its stages among the loads of a chain, so each lookup ahead of a tile's load needs its own.
        # The tables that padding adds are read apart from that chain.
        listed = self.plan.tables
        full_lookups = (listed.full_columns is not None) + (listed.walk_orders is not None)
        partial_lookups = max((listed.partial_columns is not None) + (listed.walk_orders is not None), not uses_formula)
        paged = call.stored is not None
        owns_real_keys = self.kernel == "dkv" and tables.own_orders is None and call.sequences is None
        has_whole_tiles = call.k.shape[2] % settings.height == 0
        return {
            "has_full": not self.plan.tiling.masks_every_tile,
            "full_stages": 1 + (settings.buffers - 1) * (1 + full_lookups + paged),
            "partial_stages": 1 + (settings.buffers - 1) * (1 + partial_lookups + paged),
            "own_all_real": owns_real_keys and has_whole_tiles and bool(variants.matrix_terms(call)),
        }

    def _descriptors(self, walked: dict[str, Tensor]) -> dict[str, Any]:
        """For each walked tensor that TMA can fetch."""
        return dict(zip(walked, map(self._descriptor, walked.values(), self.slicing[:2]), strict=True))

    def _descriptor(self, tensor: Tensor, slice_dim: int) -> TensorDescriptor | None:
        if not self._suits_tma(tensor) or self.slicing.slices > 1 or tensor.shape[3] > slice_dim:
            return None
        if not self._stops_on_the_device:
            return self._describe(TensorDescriptor, tensor, slice_dim)
        if self.batch > 1:
            return None  # A descriptor that stops at a given token has no axis left for the batch.
        return self.target.derive(_ragged_descriptor, tensor, self.plan.tiling.width, slice_dim)

    def _describe(self, kind: type, tensor: Tensor, slice_dim: int, *layout: Any) -> Any:
        tokens = self.arguments["queries" if self.kernel == "dkv" else "keys"]
        checked = kind(
            tensor, list(tensor.shape), _tma_strides(tensor), [1, 1, self.plan.tiling.width, slice_dim], *layout
        )
        return self.target.derive(partial(_descriptor, kind, vars(checked) | {"base": None}), tensor, tokens)

    @property
    def _stops_on_the_device(self) -> bool:
        """Whether the walked tokens end where only a kernel knows. What follows may hold NaN."""
        sequences = self.call.sequences
        is_packed = sequences is not None and sequences.cu_seqlens is not None
        return is_packed or (self.kernel != "dkv" and may_end_early(self.call))

    def _suits_tma(self, tensor: Tensor) -> bool:
        """TMA fetches consecutive tokens from aligned memory. It cannot leave out a padded key, which may hold NaN."""
        if not self.plan.settings.descriptors or self.tables.walk_orders is not None or self.call.stored is not None:
            return False
        if self.kernel != "dkv" and self.call.given.key_padding_mask is not None:
            return False
        if self.plan.term is not None and self.call.has_size_classes:
            return False  # Its tiles do not begin where its sequences do.
        vector, (*strides, dim_stride) = variants.VECTOR_BYTES // tensor.element_size(), _tma_strides(tensor)
        is_aligned = not tensor.data_ptr() % variants.VECTOR_BYTES and all(s and not s % vector for s in strides)
        return dim_stride == 1 and is_aligned

    def scratch(self, like: str) -> Tensor | None:
        """For the results of splits, which for each token are like its "k", its "v" or its "lse"."""
        if not self.plan.splits:
            return None
        slice_dim, value_slice_dim, slices = self.slicing
        width = {"k": slices * slice_dim, "v": slices * value_slice_dim, "lse": 1}[like]
        shape = self.batch, self.plan.splits, self.plan.tiling.height, width
        return self.target.allocate(_empty_floats, self.lse, *shape)

    def run(self) -> None:
        settings = self.plan.settings
        assert isinstance(settings, Settings)
        options = {"num_warps": settings.warps, "maxnreg": settings.registers}
        self._start(self.KERNELS[self.kernel], self.plan.lists[0], self.arguments, **options)

    def combine_splits(self, kernel: Any, **arguments: Any) -> None:
        for combines in self.plan.lists[1:]:
            self._start(kernel, combines, self.arguments | arguments | {"V": self._combining_variant}, num_warps=8)

    def _start(
        self, kernel: Any, items: Items, arguments: dict[str, Any], most_programs: int | None = None, **options: Any
    ) -> None:
        batches = 1 if items.names_rows else self.batch
        listed = {"items": items.most, "heavy_items": items.heavy, "list_start": items.start, "batches": batches}
        arguments = arguments | listed | {"tables": self.tables._replace(items=items.records)}
        programs = self.target.derive(count_programs, batches * self.slicing.slices, items.most, most_programs)
        named = {name: arguments[name] for name in kernel.arg_names}
        self.target.launch(kernel, programs, named | options)


def _empty_floats(lse: Tensor, *shape: int) -> Tensor:
    return lse.new_empty(shape)


def _tma_strides(tensor: Tensor) -> list[int]:
    """Any aligned stride does for an axis of one."""
    if 1 not in tensor.shape:
        return list(tensor.stride())
    vector = variants.VECTOR_BYTES // tensor.element_size()
    return [vector if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _descriptor(kind: type, fields: dict[str, Any], tensor: Tensor, tokens: int) -> Any:
    """Skips the constructor's slow checks. TMA gives zeros outside the shape, which takes no empty axis."""
    (batch, heads, _, dim), descriptor = tensor.shape, cast(Any, object.__new__(kind))
    shape = [batch, heads, max(int(tokens), 1), dim]
    descriptor.__dict__ = fields | {"base": tensor, "shape": shape, "strides": _tma_strides(tensor)}
    return descriptor


def _ragged_descriptor(tensor: Tensor, width: int, slice_dim: int) -> TensorDescriptor:
    row = tensor.as_strided(tensor.shape[1:], _tma_strides(tensor)[1:])
    return replace(create_ragged_descriptor(row, [1, width, slice_dim], 1), base=tensor)


def _mark_padding(key_orders: Tensor, padding: Tensor) -> Tensor:
    """[batch, slots], with padded keys complemented, so that one lookup tells a kernel both which key and whether."""
    is_padded = padding.index_select(1, key_orders.clamp(max=padding.shape[1] - 1)) & (key_orders != HOLE)
    return torch.where(is_padded, ~key_orders, key_orders).contiguous()
