"""DeepSpeed's SparseSelfAttention with a padding mask, against the bare `lc.attention` call on the `ds_fixed` case.

The bare call has the structural pattern and no mask. The module has the config's array of blocks.
"""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Sequence

import torch

import layoutc as lc
from benchmarks.arguments import at_least
from benchmarks.cases import CASES
from benchmarks.table import table
from layoutc.bench.contender import Contender
from layoutc.bench.masks import MaskMod
from layoutc.bench.reference import Inputs, Reference
from layoutc.bench.timing import time_interleaved
from layoutc.compat.deepspeed import FixedSparsityConfig, SparseSelfAttention

CASE, BLOCK, BARE = CASES["ds_fixed"], 16, "lc.attention"


def _allowed(lengths: Sequence[int]) -> MaskMod:
    def allowed(row, head, query, key):
        return ((query // 64 == key // 64) | (key // BLOCK % 4 == 3 - head % 4)) & (key < lengths[row])

    return allowed


def _contenders(inputs: Inputs) -> dict[str, tuple[Contender, Reference]]:
    batch, heads, tokens, _ = inputs.q.shape
    # From no padding to a quarter, in lengths that end within a block.
    lengths = [tokens - row * (tokens // 4 - 3) // max(batch - 1, 1) for row in range(batch)]
    is_real = (torch.arange(tokens) < torch.tensor(lengths)[:, None]).to(inputs.q)[:, None, None]
    config = FixedSparsityConfig(heads, BLOCK, different_layout_per_head=True, num_different_global_patterns=4)

    bare = Contender(functools.partial(lc.attention, pattern=CASE.pattern()), inputs)
    contenders = {BARE: (bare, Reference(inputs, _allowed([tokens] * batch)))}
    padded = Reference(inputs, _allowed(lengths))
    for mode, mask in (("add", (1 - is_real) * -10000), ("mul", is_real)):
        module = SparseSelfAttention(config, mode, max_seq_length=tokens).to(inputs.q.device)
        contenders[f"module, {mode} mask"] = Contender(functools.partial(module, key_padding_mask=mask), inputs), padded
    return contenders


def _step_milliseconds(contender: Contender, rounds: int) -> float:
    """By the host's clock, over steps that follow each other, so that a cost on the host shows too."""
    wait = torch.cuda.synchronize if contender.inputs.q.is_cuda else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(rounds):
        contender.backward(contender.forward())
    wait()
    return (time.perf_counter() - start) * 1e3 / rounds


def main(argv: Sequence[str] | None = None) -> int:
    on_gpu = torch.cuda.is_available()
    batch, tokens = (CASE.batch, CASE.tokens) if on_gpu else (2, 1024)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compat", description=__doc__)
    parser.add_argument("--batch", type=at_least(1), default=batch, help="default: %(default)s")
    parser.add_argument("--tokens", type=at_least(64), default=tokens, help="default: %(default)s")
    parser.add_argument("--rounds", type=at_least(1), default=15, help="timed runs of each (default: %(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.tokens % 64:
        parser.error(f"--tokens must be a multiple of 64, got {arguments.tokens}")

    device, dtype = (torch.device("cuda"), torch.bfloat16) if on_gpu else (torch.device("cpu"), torch.float32)
    shape = arguments.batch, CASE.heads, arguments.tokens, CASE.head_dim
    contenders, errors, failures = {}, {}, []
    for name, (contender, reference) in _contenders(Inputs.random(shape, dtype, device)).items():
        check = reference.check(contender.results())
        contenders[name], errors[name] = contender, max(check.errors.values())
        failures += [f"FAILED {name}: {failure}" for failure in check.failures]
        print(f"checked {name}: error {errors[name]:.1e}", flush=True)

    timings = time_interleaved({name: each.phases() for name, each in contenders.items()}, arguments.rounds, device)
    steps = {name: _step_milliseconds(each, arguments.rounds) for name, each in contenders.items()}
    rows = [
        {
            "call": name + "*" * timing.waited_for_host,
            "forward ms": f"{timing.milliseconds[0]:.3f}",
            "backward ms": f"{timing.milliseconds[1]:.3f}",
            "both, of bare": f"{sum(timing.milliseconds) / sum(timings[BARE].milliseconds):.2f}x",
            "wall-clock ms": f"{steps[name]:.3f}",
            "wall-clock, of bare": f"{steps[name] / steps[BARE]:.2f}x",
            "error": f"{errors[name]:.1e}",
        }
        for name, timing in timings.items()
    ]
    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(table(f"{' x '.join(map(str, shape))} in {dtype} on {where}. * includes host time", rows))
    for failure in failures:
        print(failure)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
