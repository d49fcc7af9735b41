"""Wall time of forward + backward with a new mask at every step, planning included. Exits with 1 on a wrong result.

top128, top64       each block of queries takes its top blocks: against the mask planned ahead, and FlexAttention
nsa, nsa_unshared   NSA's shape, with and without blocks that all share: against fla, if installed, and dense SDPA
moba, single_keys   each query takes its own blocks, or its own keys: against dense SDPA
longformer          a window and each sample's own global tokens: against static specs
documents, groups   sorted ids against cu_seqlens, and unsorted ones against the mask planned ahead
bigbird_packed, bigbird_lengths   random blocks on packed documents and at new lengths: against exact layouts
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.arguments import parser_of_parts
from benchmarks.findings import default_device, gather
from benchmarks.inputs import race
from benchmarks.inputs.cases import FULL, TOY


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_of_parts("inputs", __doc__, FULL, rounds=5)
    parser.add_argument(
        "--profile", action="store_true", help="also print the time of each of layoutc's kernels in one step"
    )
    arguments = parser.parse_args(argv)
    cases, device = TOY if arguments.toy else FULL, default_device()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        jobs = {
            name: partial(
                race.prepare, name, cases[name], Path(caches, name), device, arguments.rounds, arguments.profile
            )
            for name in arguments.parts or cases
        }
        return gather(jobs, device, arguments.deadline).report()


if __name__ == "__main__":
    sys.exit(main())
