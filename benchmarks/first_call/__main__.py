"""Times the first forward + backward of a fresh process, for layoutc and for compiled FlexAttention, and checks it.

Each runs with empty caches, then again with what that left on disk. The time includes compiling the pattern, or
building the block mask. Flex has its default setting and an eager `create_block_mask`, which are its quickest to start.
On a card that is not listed as validated, our first call also checks the Hopper kernels.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.arguments import add_deadline, at_least, one_of
from benchmarks.cases import MIN_TOKENS, SUITE
from benchmarks.first_call.start import CONTENDERS, FirstCall, prepare
from benchmarks.harness.jobs import run_jobs
from benchmarks.table import markdown
from layoutc.bench.processes import Failure

DEFAULT_CASES = ("window", "longformer")
_CORES_PER_JOB = 4


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", type=one_of(SUITE), help=f"default: {' '.join(DEFAULT_CASES)}")
    add("--tokens", type=at_least(MIN_TOKENS), help="run every case at about this length, say 512 on a CPU")
    add("--jobs", type=at_least(1), help=f"processes at once (default: one for every {_CORES_PER_JOB} cores)")
    add_deadline(parser)
    arguments = parser.parse_args(argv)
    deadline = time.time() + arguments.deadline
    at_once = arguments.jobs or max((os.cpu_count() or 1) // _CORES_PER_JOB, 1)
    cases = [SUITE[name] for name in arguments.cases or DEFAULT_CASES]
    cases = [case.resized(arguments.tokens) if arguments.tokens else case for case in cases]

    runs: dict[str, dict[str, FirstCall]] = {}
    failures = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        jobs = {
            f"{case.name}, {contender}": partial(prepare, case, contender, Path(folder, case.name, contender))
            for case in cases
            for contender in CONTENDERS
        }
        for caches in ("cold", "warm"):
            for name, answer in run_jobs(jobs, at_once, deadline):
                problems = [answer.reason] if isinstance(answer, Failure) else answer.failures
                failures += [f"FAILED {name}, {caches}: {problem}" for problem in problems]
                if not problems:
                    runs.setdefault(name, {})[caches] = answer
                    print(f"{name}, {caches}: {answer.seconds:.2f} s", flush=True)

    if finished := {name: both for name, both in runs.items() if len(both) == 2}:
        setup = next(iter(finished.values()))["cold"].setup
        title = f"Seconds for the first call, in {min(at_once, len(jobs))} processes at once. {setup}"
        print(markdown(title, [_row(name, **both) for name, both in finished.items()]))
    print(*failures, sep="\n", flush=True)
    return int(bool(failures))


def _row(name: str, cold: FirstCall, warm: FirstCall) -> dict[str, str]:
    return {
        "Case": name,
        "Empty caches": f"{cold.seconds:.2f}",
        "Warm caches": f"{warm.seconds:.2f}",
        "Empty over warm": f"{cold.seconds / warm.seconds:.1f}x",
        "Imports and device start-up, not included": f"{cold.startup_seconds:.1f} / {warm.startup_seconds:.1f}",
        "Cached files at the start": f"{cold.cached_files} / {warm.cached_files}",
        "Error": f"{max(cold.error, warm.error):.1e}",
    }


if __name__ == "__main__":
    sys.exit(main())
