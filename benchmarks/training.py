"""A whole training step of a GPT-style model, with layoutc, causal SDPA and FlexAttention.

The pattern is a window with sinks. A step is forward and backward under bfloat16 autocast, then AdamW. Exits with 1
unless layoutc gives Flex's losses and gradient. Flex cannot train on the CPU, so there SDPA with the mask stands in.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

import layoutc as lc
from benchmarks.arguments import add_deadline, add_rounds
from benchmarks.findings import Findings, answers, default_device
from benchmarks.gpt import Gpt, Shape
from benchmarks.harness.block_masks import block_mask, pairs_per_block
from benchmarks.harness.timing import time_on_the_clock
from layoutc.bench import flex, masks
from layoutc.bench.contender import Attend
from layoutc.bench.memory import peak_bytes
from layoutc.bench.processes import Failure

OURS, DENSE, MASKED = "layoutc", "causal SDPA", "masked SDPA"
FULL = Shape(tokens=16384, layers=12, heads=8, head_dim=128, vocabulary=32768)
TOY = Shape(tokens=256, layers=2, heads=2, head_dim=16, vocabulary=64)
_SINKS, _TOKENS_PER_WINDOW_KEY = 4, 16
# The loss of an untrained model hardly depends on its attention. The gradient of the first projections does.
_MOST_DIFFERENCE = {"cuda": {"loss": 1e-3, "gradient": 5e-2}, "cpu": {"loss": 1e-5, "gradient": 1e-4}}


@dataclass(frozen=True)
class Run:
    milliseconds: float
    peak_bytes: int
    parameters: int
    losses: np.ndarray
    gradient: np.ndarray

    def differences(self, other: Run) -> dict[str, float]:
        return {
            "loss": float(np.abs(self.losses / other.losses - 1).max()),
            "gradient": float(np.linalg.norm(self.gradient - other.gradient) / np.linalg.norm(other.gradient)),
        }


class Trainer:
    """Every one starts from the same weights, and sees the same random text."""

    def __init__(self, shape: Shape, attend: Attend, device: torch.device) -> None:
        torch.manual_seed(0)
        self.shape, self.device, self.losses = shape, device, []
        self.text = torch.Generator(device).manual_seed(1)
        with device:
            self.model = Gpt(shape, attend)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True)

    def differentiate(self) -> None:
        text = torch.randint(self.shape.vocabulary, (1, self.shape.tokens + 1), generator=self.text, device=self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            loss = self.model(text)
        loss.backward()
        self.losses.append(loss.detach())

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self) -> None:
        self.differentiate()
        self.update()

    def resident_bytes(self) -> int:
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return sum(tensor.nbytes for tensor in (*self.model.parameters(), *moments))


def attention_of(name: str, tokens: int, device: torch.device) -> Attend:
    keys, sdpa = tokens // _TOKENS_PER_WINDOW_KEY, torch.nn.functional.scaled_dot_product_attention

    def allowed(b: masks.Index, h: masks.Index, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return (j <= i) & ((i - j < keys) | (j < _SINKS))

    if name == OURS:
        return partial(lc.attention, pattern=lc.load("streaming", keys=keys, sinks=_SINKS))
    if name == DENSE:
        return partial(sdpa, is_causal=True)
    if name == MASKED:
        return partial(sdpa, attn_mask=masks.token_mask(allowed, tokens, device, heads=1))
    setting, pairs = flex.SETTINGS[name], pairs_per_block(allowed, tokens, device)
    return flex.compiled(setting, block_mask(allowed, pairs, tokens, setting.block))


def prepare(name: str, shape: Shape, device: torch.device, rounds: int, ready_by: float) -> Callable[[], Run]:
    attend = attention_of(name, shape.tokens, device)
    is_tuned = name in flex.SETTINGS and name != flex.DEFAULT
    # One layer compiles all that the model needs, and leaves room on the GPU for the other jobs.
    with flex.without_duplicate_candidates(flex.SETTINGS[name].block) if is_tuned else contextlib.nullcontext():
        Trainer(replace(shape, layers=1, vocabulary=64), attend, device).step()
    torch.cuda.empty_cache()

    def measure() -> Run:
        run = train(Trainer(shape, attend, device), rounds)
        torch.cuda.empty_cache()
        return run

    return measure


def train(trainer: Trainer, rounds: int) -> Run:
    trainer.differentiate()
    gradient = trainer.model.blocks[0].qkv.weight.grad.cpu().numpy().copy()
    trainer.update()
    peak = trainer.resident_bytes() + peak_bytes(trainer.step, trainer.device)
    milliseconds = time_on_the_clock({"step": trainer.step}, 1, rounds, trainer.device)["step"]
    parameters = sum(tensor.numel() for tensor in trainer.model.parameters())
    return Run(milliseconds, peak, parameters, torch.stack(trainer.losses).double().cpu().numpy(), gradient)


def compare(runs: dict[str, Run], shape: Shape, device: torch.device, findings: Findings) -> None:
    ours = runs.get(OURS)
    for name, run in runs.items():
        row = {"attention": name, "ms": f"{run.milliseconds:.1f}", "peak MiB": f"{run.peak_bytes / 2**20:,.0f}"}
        row["last loss"] = f"{run.losses[-1]:.4f}"
        if ours and run is not ours:
            row["time over layoutc's"] = f"{run.milliseconds / ours.milliseconds:.2f}x"
            for what, difference in ours.differences(run).items():
                row[f"{what} differs by"] = f"{difference:.1e}"
                if name != DENSE:
                    findings.require(f"{what} against {name}", difference, _MOST_DIFFERENCE[device.type][what])
        title = (
            f"A training step at {shape.tokens:,} tokens: {shape.layers} layers, {shape.heads} heads of size "
            f"{shape.head_dim}, {run.parameters:,} parameters; {shape.tokens // _TOKENS_PER_WINDOW_KEY} recent keys "
            f"and {_SINKS} sinks. Causal SDPA sees every earlier token"
        )
        findings.add(title, row)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--toy", action="store_true", help="use a model that a CPU gets through")
    add_rounds(parser, 5)
    add_deadline(parser)
    arguments = parser.parse_args(argv)
    shape, device = TOY if arguments.toy else FULL, default_device()
    names = [OURS, DENSE, *(flex.SETTINGS if device.type == "cuda" else [MASKED])]
    jobs = {name: partial(prepare, name, shape, device, arguments.rounds) for name in names}
    findings, runs = Findings(), {}
    for name, answer in answers(jobs, device, arguments.deadline):
        if isinstance(answer, Failure):
            findings.take(name, answer)
        else:
            runs[name] = answer
            print(f"{name}: {answer.milliseconds:.1f} ms, {answer.peak_bytes / 2**20:,.0f} MiB", flush=True)
    compare(runs, shape, device, findings)
    return findings.report()


if __name__ == "__main__":
    sys.exit(main())
