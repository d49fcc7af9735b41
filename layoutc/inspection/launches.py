"""What a call would launch on a given card. The real launchers run, on tensors that hold no memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from unittest import mock

import torch

from layoutc.backends.call import Arguments, Call, Upstream
from layoutc.backends.portable import attention as portable
from layoutc.backends.staged import triton_ops
from layoutc.codegen.listing import Launch
from layoutc.layout.blocks import Blocks
from layoutc.layout.layout import Layout
from layoutc.runtime.target import Target

# Those of the H100, A100 and RTX 3090. The count decides only whether long rows are cut into splits.
MULTIPROCESSORS = {90: 132, 80: 108, 86: 82}


@dataclass
class Rehearsal:
    layout: Layout
    batch: int
    kv_heads: int
    head_dim: int
    dtype: str
    capability: int
    training: bool
    launches: list[Launch] = field(default_factory=list)

    def attention(self) -> None:
        q, k = self._queries(), self._keys()
        call = Call(Arguments(q, k, torch.empty_like(k)), self.layout)
        out, lse = portable.forward(call, self._target())
        if self.training:
            portable.backward(call, Upstream(torch.empty_like(out), None, lse, out), self._target())

    def stage(self, name: str, blocks: Blocks) -> None:
        """`name` is "sdd", "softmax" or "dsd". Only softmax has a backward kernel of its own."""
        q, k = self._queries(), self._keys()
        packed, scale = q.new_empty(self.batch, blocks.slots, blocks.size, blocks.size), self.head_dim**-0.5
        with mock.patch.object(triton_ops, "target_of", lambda device: self._target()):
            if name == "sdd":
                triton_ops.sampled_product(blocks, q, k, packed)
            elif name == "dsd":
                triton_ops.sparse_product(blocks, packed, k, False, q)
            else:
                triton_ops.softmax(blocks, packed, [], scale, packed)
                if self.training:
                    triton_ops.softmax_backward(blocks, packed, packed, scale, packed)

    def _queries(self) -> torch.Tensor:
        return self._tensor(self.layout.heads, self.layout.seq_len)

    def _keys(self) -> torch.Tensor:
        return self._tensor(self.kv_heads, self.layout.kv_len)

    def _tensor(self, heads: int, tokens: int) -> torch.Tensor:
        return torch.empty(self.batch, heads, tokens, self.head_dim, dtype=getattr(torch, self.dtype), device="meta")

    def _target(self) -> Target:
        return Target(
            self.capability,
            MULTIPROCESSORS[self.capability],
            launch=lambda kernel, programs, arguments: self.launches.append(Launch(kernel, programs, arguments)),
        )
