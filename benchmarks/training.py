"""A whole training step of a GPT-style model, with layoutc, causal SDPA and FlexAttention.

The pattern is a window with sinks. A step is forward and backward under bfloat16 autocast, then AdamW. Exits with 1
unless layoutc gives Flex's losses and gradient. Flex cannot train on the CPU, so there SDPA with the mask stands in.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

import layoutc as lc
from benchmarks.arguments import add_deadline, add_rounds
from benchmarks.findings import Findings, answers, default_device
from benchmarks.harness.block_masks import block_mask, pairs_per_block
from benchmarks.harness.gpt import Batch, Shape
from benchmarks.harness.timing import time_on_the_clock
from benchmarks.harness.trainer import MOST_DIFFERENCE, History, Trainer, quick_tuning
from layoutc.bench import flex, masks
from layoutc.bench.contender import Attend
from layoutc.bench.memory import peak_bytes
from layoutc.bench.processes import Failure

OURS, DENSE, MASKED = "layoutc", "causal SDPA", "masked SDPA"
FULL = Shape(tokens=16384, layers=12, heads=8, head_dim=128, vocabulary=32768)
TOY = Shape(tokens=256, layers=2, heads=2, head_dim=16, vocabulary=64)
_SINKS, _TOKENS_PER_WINDOW_KEY = 4, 16


@dataclass(frozen=True)
class Run:
    milliseconds: float
    peak_bytes: int
    parameters: int
    history: History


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
    # One layer compiles all that the model needs, and leaves room on the GPU for the other jobs.
    one_layer = replace(shape, layers=1, vocabulary=64)
    with quick_tuning(name):
        Trainer(one_layer, device).step(random_batch(one_layer, device), attend)
    torch.cuda.empty_cache()

    def measure() -> Run:
        run = train(shape, attend, device, rounds)
        torch.cuda.empty_cache()
        return run

    return measure


def random_batch(shape: Shape, device: torch.device, generator: torch.Generator | None = None) -> Batch:
    text = torch.randint(shape.vocabulary, (1, shape.tokens + 1), generator=generator, device=device)
    return Batch(text[:, :-1], text[:, 1:])


def train(shape: Shape, attend: Attend, device: torch.device, rounds: int) -> Run:
    """Every contender sees the same random text."""
    trainer, generator = Trainer(shape, device), torch.Generator(device).manual_seed(1)

    def step() -> None:
        trainer.step(random_batch(shape, device, generator), attend)

    step()
    peak = trainer.resident_bytes() + peak_bytes(step, device)
    milliseconds = time_on_the_clock({"step": step}, 1, rounds, device)["step"]
    return Run(milliseconds, peak, sum(tensor.numel() for tensor in trainer.model.parameters()), trainer.history())


def compare(runs: dict[str, Run], shape: Shape, device: torch.device, findings: Findings) -> None:
    ours = runs.get(OURS)
    for name, run in runs.items():
        row = {"attention": name, "ms": f"{run.milliseconds:.1f}", "peak MiB": f"{run.peak_bytes / 2**20:,.0f}"}
        row["last loss"] = f"{run.history.losses[-1]:.4f}"
        if ours and run is not ours:
            row["time over layoutc's"] = f"{run.milliseconds / ours.milliseconds:.2f}x"
            for what, difference in ours.history.differences(run.history).items():
                row[f"{what} differs by"] = f"{difference:.1e}"
                if name != DENSE:
                    findings.require(f"{what} against {name}", difference, MOST_DIFFERENCE[device.type][what])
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
