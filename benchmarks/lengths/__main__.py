"""Wall time of forward + backward where lengths differ and change. Checks every result, and exits with 1 if any fails.

calls     packed documents, left padding and a new length at every step, each over the plain calls that do its work
training  a GPT on packed documents and an encoder on padded rows, against FlexAttention and SDPA. Masks are counted
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.arguments import at_least, parser_of_parts
from benchmarks.cases import CASES
from benchmarks.findings import Findings, default_device, gather
from benchmarks.lengths import calls, new_lengths, training
from layoutc.bench import flex

PATTERNS = ("strided", "fixed", "dilated", "longformer", "longnet")
# The default setting is the slowest on these patterns, so it is the first to go when time is short.
_FLEX_SETTINGS = sorted(flex.SETTINGS, key=lambda name: name == flex.DEFAULT)


def run_calls(arguments: argparse.Namespace, device: torch.device) -> Findings:
    sizes, jobs = calls.TOY if arguments.toy else calls.FULL, {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for name in arguments.patterns:
            case = sizes.fit(CASES[name])
            for label, columns in calls.COLUMNS_OF_JOB.items():
                jobs[f"{name}, {label}"] = partial(calls.prepare, case, sizes, columns, device, arguments.rounds)
            jobs[f"{name}, new lengths"] = partial(new_lengths.prepare, case, sizes, Path(caches, name), device)
        findings = gather(jobs, device, arguments.deadline)
    findings.join_rows(sizes.title, ["pattern", *calls.COLUMNS, *new_lengths.COLUMNS])
    return findings


def run_training(arguments: argparse.Namespace, device: torch.device) -> Findings:
    jobs = {
        f"{model}, {name}": partial(training.prepare, task, CASES[name], arguments.flex, arguments.steps, device)
        for model, task in (training.TOY if arguments.toy else training.FULL).items()
        for name in arguments.patterns
    }
    return gather(jobs, device, arguments.deadline)


PARTS = {"calls": run_calls, "training": run_training}


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_of_parts("lengths", __doc__, PARTS, rounds=7)
    parser.epilog = "Each part has the whole deadline, and keeps up to half of it for timing. --rounds is for calls."
    add = parser.add_argument
    add("--patterns", nargs="+", choices=PATTERNS, default=PATTERNS, help="default: all")
    add("--flex", nargs="+", choices=_FLEX_SETTINGS, default=_FLEX_SETTINGS, help="its settings (default: all)")
    add("--steps", type=at_least(1), default=12, help="timed steps of training (default: %(default)s)")
    arguments = parser.parse_args(argv)
    exit_code = 0
    for part in arguments.parts or PARTS:
        started = time.time()
        exit_code |= PARTS[part](arguments, default_device()).report()
        print(f"Finished {part} in {time.time() - started:.0f} s", flush=True)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
