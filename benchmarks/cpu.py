"""Forward + backward on the CPU against causal SDPA: a window of 256 keys, alone and with global tokens."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import layoutc as lc
from benchmarks.arguments import at_least
from benchmarks.table import table
from layoutc.bench.contender import Contender
from layoutc.bench.masks import Index
from layoutc.bench.reference import Inputs, Reference
from layoutc.bench.timing import time_interleaved

HEADS, HEAD_DIM, KEYS, GLOBAL_TOKENS = 8, 64, 256, 16
SDPA = "causal SDPA"


def _window(b: Index, h: Index, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i - j < KEYS)


def _window_and_global(b: Index, h: Index, i: Tensor, j: Tensor) -> Tensor:
    return _window(b, h, i, j) | (i < GLOBAL_TOKENS) | (j < GLOBAL_TOKENS)


def _attention(pattern: lc.Pattern, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return lc.attention(q, k, v, pattern)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--tokens", type=at_least(KEYS), default=4096, help="default: %(default)s")
    parser.add_argument("--rounds", type=at_least(1), default=5, help="timed runs of each (default: %(default)s)")
    parser.add_argument("--threads", type=at_least(1), default=torch.get_num_threads(), help="default: %(default)s")
    arguments = parser.parse_args(argv)
    torch.set_num_threads(arguments.threads)

    device, shape = torch.device("cpu"), (1, HEADS, arguments.tokens, HEAD_DIM)
    inputs = Inputs.random(shape, torch.float32, device)
    window = lc.window(last=KEYS)
    runs = {
        SDPA: (partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True), lambda b, h, i, j: j <= i),
        "window": (partial(_attention, window), _window),
        f"window + {GLOBAL_TOKENS} global": (
            partial(_attention, window | lc.global_(first=GLOBAL_TOKENS)),
            _window_and_global,
        ),
    }
    contenders = {name: Contender(attend, inputs) for name, (attend, _) in runs.items()}
    checks = {name: Reference(inputs, allowed).check(contenders[name].results()) for name, (_, allowed) in runs.items()}
    timings = time_interleaved({name: each.phases() for name, each in contenders.items()}, arguments.rounds, device)

    rows = [
        {
            "run": name,
            "forward ms": f"{timing.milliseconds[0]:.1f}",
            "backward ms": f"{timing.milliseconds[1]:.1f}",
            "spread": f"{timing.spread:.0%}",
            "speed-up": f"{sum(timings[SDPA].milliseconds) / sum(timing.milliseconds):.2f}x",
            "error": f"{max(checks[name].errors.values()):.1e}",
        }
        for name, timing in timings.items()
    ]
    print(table(f"{list(shape)} in float32, {arguments.threads} threads, torch {torch.__version__}", rows))
    failures = [f"FAILED {name}: {failure}" for name, check in checks.items() for failure in check.failures]
    for failure in failures:
        print(failure)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
