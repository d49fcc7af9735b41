"""Trains the model with any attention, and keeps what shows whether two contenders trained alike."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness.gpt import Batch, Gpt, Shape
from layoutc.bench import flex
from layoutc.bench.contender import Attend

# The loss of an untrained model hardly depends on its attention. The gradient of the first projections does.
MOST_DIFFERENCE = {"cuda": {"loss": 1e-3, "gradient": 5e-2}, "cpu": {"loss": 1e-5, "gradient": 1e-4}}


@dataclass(frozen=True)
class History:
    losses: np.ndarray
    gradient: np.ndarray
    """Of the first projections, at the first step."""

    def differences(self, other: History) -> dict[str, float]:
        return {
            "loss": float(np.abs(self.losses / other.losses - 1).max()),
            "gradient": float(np.linalg.norm(self.gradient - other.gradient) / np.linalg.norm(other.gradient)),
        }


class Trainer:
    """Every one starts from the same weights."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        torch.manual_seed(0)
        self.device = device
        self._losses: list[Tensor] = []
        with device:
            self.model = Gpt(shape)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True)

    def step(self, batch: Batch, attend: Attend) -> None:
        with autocast(self.device):
            loss = self.model(batch, attend)
        loss.backward()
        if not self._losses:
            self._first_gradient = self.model.blocks[0].qkv.weight.grad.cpu().numpy().copy()
        self._losses.append(loss.detach())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def history(self) -> History:
        return History(torch.stack(self._losses).double().cpu().numpy(), self._first_gradient)

    def resident_bytes(self) -> int:
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return sum(tensor.nbytes for tensor in (*self.model.parameters(), *moments))


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def quick_tuning(contender: str) -> AbstractContextManager[None]:
    """Surrounds a contender's first steps, in case it is one of Flex's tuned settings."""
    setting = flex.SETTINGS.get(contender)
    return flex.without_duplicate_candidates(setting.block) if setting and setting.kernel_options else nullcontext()
