"""Wall time of forward + backward with a new mask at every step, planning included. Exits with 1 on a wrong result.

top128, top64       each block of queries takes its top blocks: against the mask planned ahead, and FlexAttention
nsa, nsa_unshared   NSA's shape, with and without blocks that all share: against fla, if installed, and dense SDPA
moba, single_keys   each query takes its own blocks, or its own keys: against dense SDPA
longformer          a window and each sample's own global tokens: against static specs
documents, groups   sorted ids against cu_seqlens, and unsorted ones against the mask planned ahead
bigbird_packed, bigbird_lengths   random blocks on packed documents and at new lengths: against exact layouts
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.arguments import add_deadline, add_rounds, one_of
from benchmarks.findings import default_device, gather
from benchmarks.inputs import race
from benchmarks.inputs.cases import FULL, TOY


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.inputs", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", type=one_of(FULL), help="default: all")
    add("--toy", action="store_true", help="use sizes that a CPU gets through")
    add("--profile", action="store_true", help="also print the time of each of layoutc's kernels in one step")
    add_rounds(parser, 5)
    add_deadline(parser)
    arguments = parser.parse_args(argv)
    cases, device = TOY if arguments.toy else FULL, default_device()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        jobs = {
            name: partial(
                race.prepare, name, cases[name], Path(caches, name), device, arguments.rounds, arguments.profile
            )
            for name in arguments.cases or cases
        }
        return gather(jobs, device, arguments.deadline).report()


if __name__ == "__main__":
    sys.exit(main())
