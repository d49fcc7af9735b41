"""One implementation of attention on fixed inputs, and how to run it for a check, a timing or its peak memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from layoutc.bench.memory import peak_bytes
from layoutc.bench.reference import Inputs
from layoutc.bench.timing import Phases

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Unsupported(Exception):
    """A peer is known not to take the problem, so its absence is no fault."""


@dataclass(frozen=True)
class Contender:
    attend: Attend
    inputs: Inputs
    has_backward: bool = True
    mask_bytes: int = 0
    """What it keeps between calls. Only the CPU needs telling: on a GPU that is measured."""

    def forward(self) -> Tensor:
        qkv = self.inputs[:3]
        return self.attend(*(qkv if self.has_backward else (tensor.detach() for tensor in qkv)))

    def backward(self, out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, self.inputs[:3], self.inputs.grad_out)

    def results(self) -> list[Tensor]:
        """The output and the gradients, written over NaN on a GPU so that an element left unwritten shows."""
        if self.inputs.q.is_cuda:
            torch.cuda.empty_cache()
            # Freed at once, this block is the one that the allocator cuts the results from.
            self.inputs.q.new_full((5, max(tensor.numel() for tensor in self.inputs)), torch.nan)
        out = self.forward()
        return [out.detach(), *(self.backward(out) if self.has_backward else ())]

    def phases(self) -> Phases:
        if not self.has_backward:
            return [self.forward]
        pending: list[Tensor] = []
        return [lambda: pending.append(self.forward()), lambda: self.backward(pending.pop())]

    def step_bytes(self) -> int:
        """The memory that a forward and backward pass needs at its peak, inputs included."""
        peak = peak_bytes(lambda: self.backward(self.forward()), self.inputs.q.device)
        return peak + sum(tensor.nbytes for tensor in self.inputs)
