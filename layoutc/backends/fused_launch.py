"""One stage of a fused call, as the arguments of a portable kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from layoutc.backends.call import Call
from layoutc.backends.launching import check_programs, strided_of
from layoutc.backends.sequence_stages import fit_to_sequences, may_end_early
from layoutc.backends.settings import Kernel
from layoutc.backends.stages import PortableStage, Stage
from layoutc.backends.target import Target
from layoutc.backends.variants import VECTOR_BYTES, call_constants, count_matrices, score_scale, scoring_record, variant
from layoutc.compiler.table import HOLE
from layoutc.kernels.backward_kv import attention_backward_kv
from layoutc.kernels.backward_q import attention_backward_q
from layoutc.kernels.forward import attention_forward


class Launch:
    """The arguments of one stage, by the names that the kernels give them. Each kernel takes those that it names."""

    KERNELS: ClassVar[dict[Kernel, Any]] = {
        "forward": attention_forward,
        "dq": attention_backward_q,
        "dkv": attention_backward_kv,
    }

    def __init__(
        self,
        kernel: Kernel,
        call: Call,
        stage: Stage,
        target: Target,
        lse: Tensor,
        tensors: dict[str, Tensor],
        measures: bool = False,
    ) -> None:
        if call.sequences is not None:
            stage = self._fit_to_sequences(stage, kernel == "dkv", call, target)
        self.kernel, self.call, self.stage, self.target, self.lse = kernel, call, stage, target, lse
        self.batch, heads, queries, _ = call.q.shape
        strided = {name: strided_of(tensor) for name, tensor in tensors.items()}

        self.tables, order_batch_stride = stage.tables, 0
        if call.key_padding_mask is not None:
            side = "own_orders" if kernel == "dkv" else "walk_orders"
            orders = target.make(_mark_padding, getattr(stage.tables, side), call.key_padding_mask)
            self.tables, order_batch_stride = stage.tables._replace(**{side: orders}), orders.stride(0)

        constants = call_constants(call, target, strided.values()) | self._tile_constants()
        constants.update(
            owns_keys=kernel == "dkv", has_pieces=stage.pieces > 0, continues=stage.continues, measures=measures
        )
        self.slice_dim, self.slices = constants["slice_dim"], constants["slices"]
        self.arguments: dict[str, Any] = strided | {
            "lse": lse,
            "tables": self.tables,
            "batches": self.batch,
            "items": stage.items,
            "heavy_items": stage.heavy_items,
            "walks": stage.walks,
            "pieces": stage.pieces,
            "heads": heads,
            "queries": queries,
            "keys": call.keys_seen,
            "q_offset": call.layout.q_offset,
            "order_batch_stride": order_batch_stride,
            "score_scale": score_scale(call),
            "scoring": scoring_record(call, target),
            "scale": call.scale,
            "V": variant(**constants),
        }

    def _fit_to_sequences(self, stage: Stage, owns_keys: bool, call: Call, target: Target) -> Stage:
        return fit_to_sequences(stage, owns_keys, call, target)

    def _tile_constants(self) -> dict[str, Any]:
        stage, call = self.stage, self.call
        assert isinstance(stage, PortableStage)
        owns_real_keys = self.kernel == "dkv" and self.tables.own_orders is None and call.sequences is None
        return {
            "height": stage.height,
            "width": stage.width,
            "has_full": stage.has_full,
            "full_stages": stage.pipeline_stages(partial=False),
            "partial_stages": stage.pipeline_stages(partial=True),
            "own_all_real": owns_real_keys and count_matrices(call) > 0 and call.k.shape[2] % stage.height == 0,
        }

    def walk_over(self, **tensors: Tensor) -> None:
        """Hands the walked tensors to the copy engine, where it can fetch them."""
        self.arguments.update({f"{name}_descriptor": self._descriptor(tensor) for name, tensor in tensors.items()})

    def _descriptor(self, tensor: Tensor) -> TensorDescriptor | None:
        if (strides := self._engine_strides(tensor)) is None:
            return None
        width, sequences = self.stage.width, self.call.sequences
        ends_early = self.kernel != "dkv" and may_end_early(self.call)
        if ends_early or (sequences is not None and sequences.cu_seqlens is not None):
            if self.batch > 1:
                return None  # A descriptor that stops at a given token has no axis left for the batch.
            row = tensor.as_strided(tensor.shape[1:], strides[1:])
            return replace(create_ragged_descriptor(row, [1, width, self.slice_dim], 1), base=tensor)
        return TensorDescriptor(tensor, self._walked_shape(tensor), strides, [1, 1, width, self.slice_dim])

    def _walked_shape(self, tensor: Tensor) -> list[int]:
        """The copy engine gives zeros for what lies outside it. It takes no empty axis."""
        batch, heads, tokens, dim = tensor.shape
        return [batch, heads, tokens if self.kernel == "dkv" else max(self.call.keys_seen, 1), dim]

    def _engine_strides(self, tensor: Tensor) -> list[int] | None:
        """The copy engine fetches consecutive tokens from aligned memory."""
        if not self.stage.settings.descriptors or self.tables.walk_orders is not None or self.slices > 1:
            return None
        vector = VECTOR_BYTES // tensor.element_size()
        *strides, dim_stride = (
            vector if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if dim_stride != 1 or tensor.data_ptr() % VECTOR_BYTES:
            return None
        return None if any(stride % vector or not stride for stride in strides) else [*strides, 1]

    def scratch(self, values_per_token: int) -> Tensor | None:
        if not self.stage.pieces:
            return None
        shape = (self.batch, self.stage.pieces, self.stage.height, values_per_token)
        return self.target.make(Tensor.new_empty, self.lse, shape)

    def run(self) -> None:
        stage = self.stage
        assert isinstance(stage, PortableStage)
        arguments, settings = self.arguments | {"FORMULA": stage.formula}, stage.settings
        self._start(self.KERNELS[self.kernel], arguments, num_warps=settings.warps, maxnreg=settings.registers)

    def join_pieces(self, kernel: Any, **arguments: Any) -> None:
        if (merges := self.stage.merges) is not None:
            arguments |= {"tables": self.tables._replace(items=merges), "items": len(merges)}
            self._start(kernel, self.arguments | arguments, num_warps=8)

    def _start(
        self, kernel: Any, arguments: dict[str, Any], most_programs: int | None = None, **options: int | None
    ) -> None:
        programs = self.batch * arguments["items"] * self.slices
        check_programs(programs + (most_programs or 0))
        named = {name: arguments[name] for name in kernel.arg_names}
        self.target.launch(kernel, min(programs, most_programs or programs), named | options)


def _mark_padding(key_orders: Tensor, padding: Tensor) -> Tensor:
    """[batch, slots], with padded keys complemented, so that one lookup tells a kernel both which key and whether."""
    is_padded = padding.index_select(1, key_orders.clamp(max=padding.shape[1] - 1)) & (key_orders != HOLE)
    return torch.where(is_padded, ~key_orders, key_orders).contiguous()
