"""Races layoutc against FlexAttention, dense SDPA and, where it is installed, FlashAttention-4.

Every result is checked, and the exit code is 1 if any case fails.

A group stands for its cases: `suite` is the twelve of the headline, `extra` four further patterns, `baselined` those
that race another run of our own, and `variants` patterns of the suite in float16, with grouped KV heads, on views and
at other lengths. `flash` is FlashAttention-4's own masks and shapes, without Flex. The case `staged` races sdd, softmax
and dsd against torch.sparse.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import layoutc as lc
from benchmarks import lineup, staged
from benchmarks.arguments import add_deadline, add_rounds, at_least, one_of
from benchmarks.cases import CASES, GROUPS, MIN_TOKENS
from benchmarks.findings import Findings, share_cores
from benchmarks.harness.jobs import Job, run_jobs
from benchmarks.harness.timing import measure_ceilings
from benchmarks.lineup import Outcome
from benchmarks.report import Report
from layoutc.atomic import write_atomically
from layoutc.backends.availability import BACKEND_NAMES
from layoutc.bench.processes import Failure
from layoutc.bench.results import FLASH_PACKAGE, flash_version
from layoutc.bench.timing import device_name

STAGED = "staged"
NAMES = [*CASES, STAGED]
DTYPE_HELP = "of the cases that name none (default: bfloat16, and float32 on the CPU)"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", type=one_of([*GROUPS, *NAMES]), help=f"default: {', '.join(NAMES)}")
    add("--also", action="append", default=[], choices=BACKEND_NAMES, help="race this backend beside the default")
    add("--peers", choices=lineup.PEERS, default="all", help="each choice drops the slowest peers of the one before it")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=("bfloat16", "float16", "float32"), help=DTYPE_HELP)
    add("--tokens", type=at_least(MIN_TOKENS), help="run every case at about this length, say 512 on a CPU")
    add_rounds(parser, 15)
    add("--jobs", type=at_least(1), help="cases that compile at once (default: what cores and GPU memory allow)")
    add_deadline(parser)
    add("--json", type=Path, metavar="PATH", help="write all figures here, after each case")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    started = time.time()
    arguments = parse(argv)
    device = torch.device(arguments.device)
    dtype = getattr(torch, arguments.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    options = lineup.Options(device, dtype, arguments.peers, arguments.rounds, tuple(dict.fromkeys(arguments.also)))
    names = [name for asked in arguments.cases or NAMES for name in GROUPS.get(asked, [asked])]
    cases = {name: CASES[name] for name in names if name != STAGED}
    if arguments.tokens:
        cases = {name: case.resized(arguments.tokens) for name, case in cases.items()}

    setup = describe(options)
    report = Report(options, measure_ceilings(dtype, device))
    heading = ", ".join(f"{key} {value}" for key, value in setup.items())
    if options.wants_flash and not options.races_flash:
        heading += f"\nFlashAttention-4 is left out: {FLASH_PACKAGE} is not installed."
    if device.type == "cpu":
        heading += "\nFlex has no backward on the CPU, and no 64-token settings."
    else:
        torch.cuda.empty_cache()
    print(heading, flush=True)

    jobs: dict[str, Job] = {name: partial(lineup.prepare, case, options) for name, case in cases.items()}
    allowances = [options.memory_allowance(case) for case in cases.values()]
    if STAGED in names:
        tokens = (arguments.tokens or staged.TOKENS) // max(staged.BLOCKS) * max(staged.BLOCKS)
        jobs |= staged.jobs(staged.BATCH, tokens, dtype, device, arguments.rounds)
        allowances += [staged.MEMORY_ALLOWANCE] * len(staged.BLOCKS)
    at_once = arguments.jobs or jobs_that_fit(allowances, device)
    finished: dict[str, Outcome] = {}
    outcomes: list[Outcome] = []
    stages = Findings()
    share_cores(device)
    for name, answer in run_jobs(jobs, at_once, started + arguments.deadline):
        if name in cases:
            finished[name] = Outcome(cases[name], problems=[answer.reason]) if isinstance(answer, Failure) else answer
            outcomes = [finished[name] for name in cases if name in finished]
            print(report.line(finished[name]), flush=True)
        else:
            stages.take(name, answer)
        if arguments.json:
            write_json(arguments.json, setup | report.as_json(outcomes) | {STAGED: asdict(stages)})
    flops, traffic = report.ceilings.flops_per_second / 1e12, report.ceilings.bytes_per_second / 1e12
    print(f"\n{heading}\nCeilings: {flops:.3g} TFLOP/s, {traffic:.3g} TB/s")
    print(report.tables(outcomes) if outcomes else "", flush=True)
    stages_failed = stages.report()
    print(f"Finished in {time.time() - started:.0f} s", flush=True)
    return int(stages_failed or any(outcome.problems for outcome in outcomes))


def describe(options: lineup.Options) -> dict[str, str]:
    setup = {"layoutc": lc.__version__, "torch": str(torch.__version__)}
    setup["triton"] = next((package.version for package in metadata.distributions(name="triton")), "absent")
    if version := flash_version():
        setup[FLASH_PACKAGE] = version
    setup["device"] = device_name(options.device)
    return setup | {"dtype": str(options.dtype).removeprefix("torch.")}


def jobs_that_fit(allowances: Sequence[int], device: torch.device) -> int:
    cores = os.cpu_count() or 1
    if device.type == "cpu":
        return cores
    free_bytes, _ = torch.cuda.mem_get_info()
    fitting = sum(total <= free_bytes for total in itertools.accumulate(sorted(allowances, reverse=True)))
    # A few more jobs than cores finish sooner than a second wave would.
    return max(min(cores * 3 // 2, fitting), 1)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replaces the file whole, so that a run that is cut off leaves valid JSON."""
    write_atomically(path, (json.dumps(content, indent=1) + "\n").encode(), durable=False)


if __name__ == "__main__":
    sys.exit(main())
