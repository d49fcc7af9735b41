"""The time of a call so small that the GPU waits for the host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import layoutc as lc
from benchmarks.findings import Findings, default_dtype
from benchmarks.harness.timing import time_on_the_clock
from layoutc.bench import flex
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Inputs, Reference


@dataclass(frozen=True)
class Sizes:
    shape: tuple[int, int, int, int]
    calls_per_round: int


LAYERS = 12
FULL = Sizes((1, 8, 512, 64), calls_per_round=50)
TOY = Sizes((1, 1, 128, 16), calls_per_round=2)


def prepare(sizes: Sizes, device: torch.device, rounds: int, ready_by: float) -> Callable[[], Findings]:
    """All three compute causal attention, on inputs that require gradients."""
    findings, inputs = Findings(), Inputs.random(sizes.shape, default_dtype(device), device)
    reference = Reference(inputs, lambda b, h, i, j: j <= i)
    builds = {
        "layoutc": lambda: partial(lc.attention, pattern=lc.causal()),
        "SDPA": lambda: partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True),
    }
    if device.type == "cuda":  # On the CPU, Flex refuses inputs that require gradients.
        mask = lc.compile(lc.causal(), sizes.shape[2]).to_flex(device)
        builds["compiled Flex"] = partial(flex.compiled, flex.SETTINGS[flex.DEFAULT], mask)
    contenders, errors = {}, {}
    for name, build in builds.items():
        with findings.attempt(label := f"host time of {name}"):
            contender = Contender(build(), inputs)
            errors[name] = findings.record(label, reference.check(contender.results()))
            contenders[name] = contender

    layers = [Inputs.random(sizes.shape, default_dtype(device), device) for _ in range(LAYERS)]

    def measure() -> Findings:
        forwards = {name: each.forward for name, each in contenders.items()}
        steps = {name: lambda each=each: each.backward(each.forward()) for name, each in contenders.items()}
        stacks = {name: partial(_through_layers, each, layers) for name, each in contenders.items()}
        forward, both = (time_on_the_clock(runs, sizes.calls_per_round, rounds, device) for runs in (forwards, steps))
        stacked = time_on_the_clock(stacks, max(sizes.calls_per_round // LAYERS, 1), rounds, device)
        for name, error in errors.items():
            times = {
                "forward": f"{forward[name] * 1e3:.0f}",
                "forward + backward": f"{both[name] * 1e3:.0f}",
                f"the same, as one of {LAYERS} layers": f"{stacked[name] / LAYERS * 1e3:.0f}",
            }
            findings.add(
                f"Microseconds for a call on {list(sizes.shape)}", {"attention": name, **times, "error": error}
            )
        return findings

    return measure


def _through_layers(contender: Contender, layers: list[Inputs]) -> None:
    """One backward pass for all, as in a model: autograd then wakes its thread once, not once for each call."""
    outs = [contender.attend(*inputs[:3]) for inputs in layers]
    torch.autograd.grad(outs, [x for inputs in layers for x in inputs[:3]], [inputs.grad_out for inputs in layers])
