"""The `triton` backend: allocates the results and launches the fused kernels, stage by stage."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from layoutc.backends import replay
from layoutc.backends.call import Call, empty_lse, is_exact_float32
from layoutc.backends.decoding import decode
from layoutc.backends.launching import check_programs, strided_of
from layoutc.backends.sequence_stages import fit_to_sequences
from layoutc.backends.settings import TALLEST_TILE, Kernel
from layoutc.backends.stages import Stage, stages_for
from layoutc.backends.target import Target
from layoutc.backends.variants import VECTOR_BYTES, call_constants, count_matrices, score_scale, scoring_record, variant
from layoutc.compiler.cost import MOST_ROUNDINGS
from layoutc.compiler.table import HOLE, TILE
from layoutc.kernels.backward_kv import attention_backward_kv
from layoutc.kernels.backward_q import attention_backward_q
from layoutc.kernels.forward import attention_forward, merge_forward_pieces
from layoutc.kernels.gradients import sum_gradient_pieces

__all__ = ["backward", "decode", "forward"]


def forward(call: Call, target: Target | None = None) -> tuple[Tensor, Tensor]:
    return replay.run(_forward, call, target=target)


def backward(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, target: Target | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    return replay.run(_backward, call, out, lse, grad_out, grad_lse, target=target)


def _forward(call: Call, target: Target) -> tuple[Tensor, Tensor]:
    stages, make = stages_for("forward", call, target), target.make
    out, lse = make(_accumulator, call.q, len(stages)), make(empty_lse, call.q)
    for stage in stages:
        launch = _Launch("forward", call, stage, target, lse, {"q": call.q, "k": call.k, "v": call.v, "out": out})
        launch.arguments.update(
            k_descriptor=launch.descriptor(call.k),
            v_descriptor=launch.descriptor(call.v),
            # The slices of one tile all read the earlier normaliser, and any of them may be first to replace it.
            earlier_lse=make(Tensor.clone, lse) if stage.continues and launch.slices > 1 else lse,
            piece_out=launch.scratch(launch.slices * launch.slice_dim),
            piece_lse=launch.scratch(1),
        )
        launch.run(attention_forward)
        launch.join_pieces(merge_forward_pieces)
    return make(Tensor.to, out, call.q.dtype), lse


def _backward(
    call: Call, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, target: Target
) -> tuple[Tensor, Tensor, Tensor]:
    q_stages, kv_stages, make = stages_for("dq", call, target), stages_for("dkv", call, target), target.make
    # dQ writes the statistics by its own tiles, and dK/dV must not read past them.
    assert min(stage.settings.height for stage in q_stages) >= max(stage.settings.width for stage in kv_stages)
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
        launch = _Launch("dq", call, stage, target, lse, inputs | {"out": out, "dq": dq}, measures)
        scratch = launch.scratch(launch.slices * launch.slice_dim)
        launch.arguments.update(
            shared,
            k_descriptor=launch.descriptor(call.k),
            v_descriptor=launch.descriptor(call.v),
            d_lse=d_lse,
            delta=delta,
            row_sums=row_sums,
            piece_dq=scratch,
        )
        launch.run(attention_backward_q)
        launch.join_pieces(sum_gradient_pieces, gradient=strided_of(dq), scratch=scratch, length=dq.shape[2])
    for stage in kv_stages:
        launch = _Launch("dkv", call, stage, target, lse, inputs | {"dk": dk, "dv": dv})
        piece_dk, piece_dv = (launch.scratch(launch.slices * launch.slice_dim) for _ in range(2))
        launch.arguments.update(
            shared,
            q_descriptor=launch.descriptor(call.q),
            d_out_descriptor=launch.descriptor(d_out),
            piece_dk=piece_dk,
            piece_dv=piece_dv,
        )
        launch.run(attention_backward_kv)
        for gradient, scratch in ((dk, piece_dk), (dv, piece_dv)):
            launch.join_pieces(sum_gradient_pieces, gradient=strided_of(gradient), scratch=scratch, length=dk.shape[2])
    return make(Tensor.to, dq, call.q.dtype), make(Tensor.to, dk, call.k.dtype), make(Tensor.to, dv, call.v.dtype)


class _Launch:
    """The arguments of one stage, by the names that the kernels give them. Each kernel takes those that it names."""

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
            stage = fit_to_sequences(stage, kernel == "dkv", call, target)
        self.stage, self.target, self.lse = stage, target, lse
        self.is_packed = call.sequences is not None and call.sequences.cu_seqlens is not None
        self.batch, heads, queries, _ = call.q.shape
        strided = {name: strided_of(tensor) for name, tensor in tensors.items()}
        constants = call_constants(call, target, strided.values())
        self.slice_dim, self.slices = constants["slice_dim"], constants["slices"]

        self.tables, order_batch_stride = stage.tables, 0
        if call.key_padding_mask is not None:
            side = "own_orders" if kernel == "dkv" else "walk_orders"
            orders = target.make(_mark_padding, getattr(stage.tables, side), call.key_padding_mask)
            self.tables, order_batch_stride = stage.tables._replace(**{side: orders}), orders.stride(0)

        constants.update(
            owns_keys=kernel == "dkv",
            height=stage.settings.height,
            width=stage.settings.width,
            has_full=stage.has_full,
            full_stages=stage.pipeline_stages(partial=False),
            partial_stages=stage.pipeline_stages(partial=True),
            has_pieces=stage.pieces > 0,
            continues=stage.continues,
            measures=measures,
            own_all_real=kernel == "dkv" and count_matrices(call) > 0 and self._owns_only_real_keys(call),
        )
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
            "keys": call.k.shape[2],
            "q_offset": call.layout.q_offset,
            "order_batch_stride": order_batch_stride,
            "score_scale": score_scale(call),
            "scoring": scoring_record(call, target),
            "scale": call.scale,
            "FORMULA": stage.formula,
            "V": variant(**constants),
        }

    def _owns_only_real_keys(self, call: Call) -> bool:
        is_natural = self.tables.own_orders is None and call.sequences is None
        return is_natural and call.k.shape[2] % self.stage.settings.height == 0

    def descriptor(self, tensor: Tensor) -> TensorDescriptor | None:
        """For the copy engine, which fetches consecutive tokens from aligned memory."""
        settings = self.stage.settings
        if not settings.descriptors or self.tables.walk_orders is not None or self.slices > 1:
            return None
        vector = VECTOR_BYTES // tensor.element_size()
        *strides, dim_stride = (
            vector if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        if (
            dim_stride != 1
            or tensor.data_ptr() % VECTOR_BYTES
            or any(stride % vector or not stride for stride in strides)
        ):
            return None
        if self.is_packed:
            row = tensor.as_strided(tensor.shape[1:], [*strides[1:], 1])
            return replace(create_ragged_descriptor(row, [1, settings.width, self.slice_dim], 1), base=tensor)
        return TensorDescriptor(tensor, list(tensor.shape), [*strides, 1], [1, 1, settings.width, self.slice_dim])

    def scratch(self, values_per_token: int) -> Tensor | None:
        if not self.stage.pieces:
            return None
        shape = (self.batch, self.stage.pieces, self.stage.settings.height, values_per_token)
        return self.target.make(Tensor.new_empty, self.lse, shape)

    def run(self, kernel: Any) -> None:
        settings = self.stage.settings
        self._start(kernel, self.arguments, num_warps=settings.warps, maxnreg=settings.registers)

    def join_pieces(self, kernel: Any, **arguments: Any) -> None:
        if (merges := self.stage.merges) is not None:
            arguments |= {"tables": self.tables._replace(items=merges), "items": len(merges)}
            self._start(kernel, self.arguments | arguments, num_warps=8)

    def _start(self, kernel: Any, arguments: dict[str, Any], **options: int | None) -> None:
        programs = self.batch * arguments["items"] * self.slices
        check_programs(programs)
        self.target.launch(kernel, programs, {name: arguments[name] for name in kernel.arg_names} | options)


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


def _mark_padding(key_orders: Tensor, padding: Tensor) -> Tensor:
    """[batch, slots], with padded keys complemented, so that one lookup tells a kernel both which key and whether."""
    is_padded = padding.index_select(1, key_orders.clamp(max=padding.shape[1] - 1)) & (key_orders != HOLE)
    return torch.where(is_padded, ~key_orders, key_orders).contiguous()
