"""Times attention beyond the bare call, and checks every result. Exits with 1 if any part fails.

dropout     forward + backward with dropout against none
options     the same with ALiBi, softcap, key_padding_mask, a bias on the keys and a bias matrix
decoding    one step under the `streaming` preset at a short and a long cache, against SDPA on all of it
generation  the same on a growing cache, a KVCache and pages, against SDPA on just the keys needed
host        the time that a call takes at 512 tokens, against compiled FlexAttention and SDPA
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from benchmarks.arguments import parser_of_parts
from benchmarks.cases import SUITE
from benchmarks.features import decoding, generation, host, options
from benchmarks.findings import default_device, gather
from benchmarks.harness.jobs import Job

PARTS = ("dropout", "options", "decoding", "generation", "host")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser_of_parts("features", __doc__, PARTS, rounds=9).parse_args(argv)
    device = default_device()
    work: dict[str, Job] = {}
    for part in arguments.parts or PARTS:
        work |= jobs(part, arguments.toy, device, arguments.rounds)
    return gather(work, device, arguments.deadline).report()


def jobs(part: str, toy: bool, device: torch.device, rounds: int) -> dict[str, Job]:
    if part == "host":
        return {part: partial(host.prepare, host.TOY if toy else host.FULL, device, rounds)}
    if part == "generation":
        return {part: partial(generation.prepare, generation.TOY if toy else generation.FULL, device, rounds)}
    if part == "decoding":
        sizes = decoding.TOY if toy else decoding.FULL
        return {f"decoding, batch {n}": partial(decoding.prepare, sizes, n, device, rounds) for n in sizes.batches}
    if part == "dropout":
        names, features = ("window", "longformer", "strided"), [options.DROPOUT]
    else:
        names, features = ("window", "longformer"), [name for name in options.FEATURES if name != options.DROPOUT]
    cases = [replace(SUITE[name].resized(320), batch=2, heads=2) if toy else SUITE[name] for name in names]
    return {
        f"{case.name}, {feature}": partial(options.prepare, case, feature, device, rounds)
        for case in cases
        for feature in features
    }


if __name__ == "__main__":
    sys.exit(main())
