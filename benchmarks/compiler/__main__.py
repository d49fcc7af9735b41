"""Times the compiler, tables included. Exits with 1 if a check fails.

cold     the suite's patterns against warm, compiled create_block_mask, both on the CPU
scaling  time and peak memory at a tenth of the length and at all of it, and to refuse tables too large (Linux)
disk     a hit in the disk cache against a cold compile that takes over a second
million  the window case against Flex's mask build on a GPU, then attention there (about 40 GiB)
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from benchmarks.arguments import at_least, one_of
from benchmarks.cases import MIN_TOKENS, SUITE
from benchmarks.compiler import scaling
from benchmarks.compiler.cold import empty_caches

TOKENS = {"cold": 1 << 15, "scaling": 1_000_000, "disk": 1 << 20, "million": 1 << 20}
CPU_PARTS = ("cold", "scaling", "disk")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compiler", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", type=one_of(TOKENS), help=f"default: {' '.join(CPU_PARTS)}")
    add("--tokens", type=at_least(MIN_TOKENS), help=f"the longest length, in place of {TOKENS}")
    add("--cases", nargs="+", metavar="CASE", type=one_of(SUITE), help="for the part `cold` (default: all)")
    add("--deadline", type=at_least(1), metavar="SECONDS", help="for the part `million` (default: 1800)")
    arguments = parser.parse_args(argv)
    parts = arguments.parts or CPU_PARTS
    if arguments.cases and "cold" not in parts:
        parser.error("--cases applies to the part `cold` only")
    if arguments.deadline and "million" not in parts:
        parser.error("--deadline applies to the part `million` only")
    if "million" in parts:
        import torch

        if not torch.cuda.is_available():
            parser.error("the part `million` needs a GPU, and PyTorch sees none")

    failed = False
    for part in parts:
        with empty_caches():
            failures = run(
                part, arguments.tokens or TOKENS[part], arguments.cases or list(SUITE), arguments.deadline or 1800
            )
        for failure in failures:
            print(f"FAILED {part}: {failure}", flush=True)
            failed = True
    return int(failed)


def run(part: str, tokens: int, cases: Sequence[str], seconds: int) -> list[str]:
    if part == "scaling":
        return scaling.scaling(tokens)
    if part == "disk":
        return scaling.disk(tokens)
    # Imported late: the other parts show that the compiler does without torch.
    import torch

    from benchmarks.compiler import against_flex

    if part == "cold":
        return against_flex.cold(tokens, cases)
    return against_flex.million(tokens, torch.device("cuda"), seconds)


if __name__ == "__main__":
    sys.exit(main())
