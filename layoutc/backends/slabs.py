"""Cuts a call into the groups of heads that the `torch` backend works on in turn, which bounds its memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from layoutc.backends.call import LOG2_E, Call, accumulator_dtype
from layoutc.backends.strips import StripPass, build_strip_plan
from layoutc.compiler.table import TILE

# Elements in one working tensor. A CPU is quickest while they stay in its cache; other devices want few launches.
_CPU_ELEMENTS_PER_THREAD = 1 << 18
_DEVICE_ELEMENTS = 1 << 23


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
            return selected.copy_(tensor.index_select(1, indices))
        return torch.index_select(tensor, 1, indices, out=selected)

    def matmul(self, name: str, left: Tensor, right: Tensor) -> Tensor:
        product = self.take(name, *left.shape[:-1], right.shape[-1])
        torch.bmm(left.flatten(0, 1), right.flatten(0, 1), out=product.flatten(0, 1))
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
        tensor[self.rows].index_copy_(1, self.indices, values.to(tensor.dtype).unflatten(0, (-1, len(self.indices))))

    def add(self, tensor: Tensor, values: Tensor) -> None:
        scatter_add(tensor[self.rows], self.indices, values)


@dataclass(frozen=True)
class Slab:
    """Heads that share a plan, with their inputs in float32 or float64. Padded keys and values are zeros."""

    passes: list[StripPass]
    heads: Heads
    kv_heads: Heads
    q: Tensor
    k: Tensor
    v: Tensor
    padding: Tensor | None
    score_scale: float
    workspace: Workspace


def slabs(call: Call) -> Iterator[Slab]:
    layout, device = call.layout, call.q.device
    batch, heads, queries, dim = call.q.shape
    workspace = Workspace(device, accumulator_dtype(call.q))
    pairs_per_slab = max(workspace.budget // (max(queries, layout.kv_len, TILE) * max(dim, TILE)), 1)
    plan_of_head = torch.tensor(layout.contents.head_plans or [0], device="cpu").expand(heads)
    for index, plan in enumerate(layout.contents.plans):
        build = functools.partial(build_strip_plan, plan, queries, layout.kv_len, device)
        passes = layout.derived(("strips", index, device), build).passes
        for indices in (plan_of_head == index).nonzero()[:, 0].to(device).split(pairs_per_slab):
            rows_per_slab = pairs_per_slab // len(indices)
            for rows in (slice(first, first + rows_per_slab) for first in range(0, batch, rows_per_slab)):
                own = Heads(rows, indices, workspace)
                shared = Heads(rows, indices // (heads // call.k.shape[1]), workspace)
                q, k, v = own.read("q", call.q), shared.read("k", call.k), shared.read("v", call.v)
                padding = call.key_padding_mask
                if padding is not None:
                    padding = padding[rows].repeat_interleave(len(indices), dim=0)
                    k.masked_fill_(padding[..., None], 0)
                    v.masked_fill_(padding[..., None], 0)
                yield Slab(passes, own, shared, q, k, v, padding, call.scale * LOG2_E, workspace)


def scatter_add(total: Tensor, indices: Tensor, values: Tensor) -> None:
    """total[:, indices] += values, with repeated indices added in a fixed order, which takes another op off the CPU."""
    values = values.reshape(len(total), indices.numel(), *total.shape[2:])
    if total.device.type == "cpu":
        total.index_add_(1, indices.flatten(), values)
    else:
        total.transpose(0, 1).index_put_((indices.flatten(),), values.transpose(0, 1), accumulate=True)
