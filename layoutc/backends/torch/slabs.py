"""Cuts a call into the groups of heads that the `torch` backend works on in turn, which bounds its memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.dtypes import precise_dtype, working_dtype
from layoutc.backends.torch.strips import StripPass, build_strips
from layoutc.compiler.table import TILE
from layoutc.layout.contents import Contents
from layoutc.runtime.tables import DeviceTables, tables_for
from layoutc.schedule.policy import MOST_DECODING_QUERIES

# Elements in one working tensor. A CPU is quickest while they stay in its cache; other devices want few launches.
_CPU_ELEMENTS_PER_THREAD = 1 << 19
_DEVICE_ELEMENTS = 1 << 23
_FEWEST_ELEMENTS_IN_PARALLEL = 1 << 16


class Workspace:
    """Buffers by name, reused for the length of a call. On a CPU, fresh memory costs a page fault every 4 KiB."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.budget = _CPU_ELEMENTS_PER_THREAD * torch.get_num_threads() if device.type == "cpu" else _DEVICE_ELEMENTS
        self._none = torch.empty(0, device=device, dtype=dtype)
        self._buffers: dict[str, Tensor] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        """Whatever was last taken under this name is overwritten."""
        size = math.prod(shape)
        if len(self._buffers.get(name, self._none)) < size:
            self._buffers[name] = self._none.new_empty(size)
        return self._buffers[name][:size].view(shape)

    def select(self, name: str, tensor: Tensor, indices: Tensor) -> Tensor:
        """tensor[:, indices] in the workspace's dtype."""
        selected = self.take(name, len(tensor), len(indices), *tensor.shape[2:])
        if tensor.dtype != selected.dtype:
            return selected.copy_(select(tensor, indices))
        return select(tensor, indices, selected)

    def matmul(self, name: str, left: Tensor, right: Tensor) -> Tensor:
        """On [pairs, rows, ...] operands. A sliding view is multiplied pair by pair: flattening it would copy it."""
        product = self.take(name, *left.shape[:-1], right.shape[-1])
        if right.stride(0) == right.shape[1] * right.stride(1) or right.shape[1] == 1:
            batches = [(product.flatten(0, 1), left.flatten(0, 1), right.flatten(0, 1))]
        else:
            batches = list(zip(product, left, right, strict=True))
        for result, *factors in batches:
            result.baddbmm_(*factors, beta=0)
        return product


@dataclass(frozen=True)
class Heads:
    """Some heads of some batch rows. Their values are [pairs of row and head, tokens, ...]."""

    rows: slice
    indices: Tensor
    workspace: Workspace

    def read(self, name: str, tensor: Tensor) -> Tensor:
        return self.workspace.select(name, tensor[self.rows], self.indices).flatten(0, 1)

    def write(self, tensor: Tensor, values: Tensor) -> None:
        assign(tensor[self.rows], self.indices, values.unflatten(0, (-1, len(self.indices))))

    def add(self, tensor: Tensor, values: Tensor) -> None:
        scatter_add(tensor[self.rows], self.indices, values)


@dataclass(frozen=True)
class Origin:
    """Where a call's batch rows [batch] and tokens [batch, tokens] lie in the tensors of its options."""

    rows: Tensor
    queries: Tensor
    keys: Tensor
    q_offset: int | Tensor

    @classmethod
    def of(cls, call: Call) -> Origin:
        (batch, _, queries, _), keys = call.q.shape, call.k.shape[2]
        count = functools.partial(torch.arange, device=call.q.device)
        return cls(count(batch), count(queries).expand(batch, -1), count(keys).expand(batch, -1), call.layout.q_offset)

    def per_head(self, rows: slice, heads: int) -> Origin:
        def repeat(indices: Tensor) -> Tensor:
            return indices[rows].repeat_interleave(heads, dim=0)

        return Origin(repeat(self.rows), repeat(self.queries), repeat(self.keys), self.q_offset)


@dataclass(frozen=True)
class Slab:
    """Heads that share a plan, with their inputs in float32 or float64. Padded and unseen keys are zeros."""

    passes: list[StripPass]
    heads: Heads
    kv_heads: Heads
    q: Tensor
    k: Tensor
    v: Tensor
    padding: Tensor | None
    call: Call
    workspace: Workspace
    # With a row for each pair of batch row and head. None if no option changes the scores.
    origin: Origin | None


def dtype_of_slabs(call: Call) -> torch.dtype:
    """With few queries nothing evens out a recomputed weight's rounding, and a `score_mod` may magnify a score's."""
    is_delicate = call.q.shape[2] <= MOST_DECODING_QUERIES or call.given.score_mod is not None
    return precise_dtype(call.q) if is_delicate else working_dtype(call.q)


def slabs(call: Call, origin: Origin | None) -> Iterator[Slab]:
    origin = origin or Origin.of(call) if call.scoring_options else None
    layout, device = call.layout, call.q.device
    batch, heads, queries, _ = call.q.shape
    workspace = Workspace(device, dtype_of_slabs(call))
    pairs_per_slab = max(workspace.budget // (max(queries, layout.kv_len, TILE) * max(call.widest_dim, TILE)), 1)
    heads_by_plan = tables_for(layout, ("heads", heads), device, functools.partial(_list_heads, layout.contents, heads))
    for index, plan in enumerate(layout.contents.plans):
        build = functools.partial(build_strips, plan, queries, layout.kv_len)
        passes = tables_for(layout, ("strips", index), device, build)
        for indices in heads_by_plan[index].split(pairs_per_slab):
            rows_per_slab = pairs_per_slab // len(indices)
            for rows in (slice(first, first + rows_per_slab) for first in range(0, batch, rows_per_slab)):
                own = Heads(rows, indices, workspace)
                shared = Heads(rows, indices // (heads // call.k.shape[1]), workspace)
                q, k, v = own.read("q", call.q), shared.read("k", call.k), shared.read("v", call.v)
                k[:, layout.keys_seen :] = v[:, layout.keys_seen :] = 0
                padding = call.given.key_padding_mask
                if padding is not None:
                    padding = padding[rows].repeat_interleave(len(indices), dim=0)
                    k.masked_fill_(padding[..., None], 0)
                    v.masked_fill_(padding[..., None], 0)
                own_origin = None if origin is None else origin.per_head(rows, len(indices))
                yield Slab(passes, own, shared, q, k, v, padding, call, workspace, own_origin)


def _list_heads(contents: Contents, heads: int, owner: DeviceTables) -> list[Tensor]:
    """Those that each plan serves."""
    plan_of_head = np.broadcast_to(contents.head_plans or 0, heads)
    return [owner.upload(np.flatnonzero(plan_of_head == index)) for index in range(len(contents.plans))]


def select(tensor: Tensor, indices: Tensor, out: Tensor | None = None) -> Tensor:
    """tensor[:, indices]. On a CPU only a selection along the first axis runs in parallel, so it is made one."""
    if out is None:
        out = tensor.new_empty((len(tensor), len(indices), *tensor.shape[2:]))
    if not tensor.is_contiguous() or out.numel() < _FEWEST_ELEMENTS_IN_PARALLEL:
        return torch.index_select(tensor, 1, indices, out=out)
    firsts = torch.arange(0, len(tensor) * tensor.shape[1], tensor.shape[1], device=tensor.device)
    torch.index_select(tensor.flatten(0, 1), 0, (firsts[:, None] + indices).flatten(), out=out.flatten(0, 1))
    return out


def _as_slice(indices: Tensor) -> slice | None:
    """For consecutive indices on a CPU. Elsewhere, reading them would wait for the device."""
    if indices.device.type != "cpu":
        return None
    listed = indices.tolist()
    return slice(listed[0], listed[-1] + 1) if listed == list(range(listed[0], listed[-1] + 1)) else None


def assign(tensor: Tensor, indices: Tensor, values: Tensor) -> None:
    """tensor[:, indices] = values."""
    if span := _as_slice(indices):
        tensor[:, span] = values
    else:
        tensor.index_copy_(1, indices, values.to(tensor.dtype))


def scatter_add(total: Tensor, indices: Tensor, values: Tensor) -> None:
    """total[:, indices] += values, with repeated indices added in a fixed order, which takes another op off the CPU."""
    values = values.reshape(len(total), indices.numel(), *total.shape[2:])
    if total.device.type == "cpu":
        total.index_add_(1, indices.flatten(), values)
    else:
        total.transpose(0, 1).index_put_((indices.flatten(),), values.transpose(0, 1), accumulate=True)
