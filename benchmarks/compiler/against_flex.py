"""Our cold compile against warm, compiled `create_block_mask`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import layoutc as lc
from benchmarks import masks
from benchmarks.cases import SUITE, Case
from benchmarks.compiler.cold import HEADS, cold_seconds
from benchmarks.table import table
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Inputs, Reference
from layoutc.bench.timing import time_interleaved

_WINDOW_KEYS = 1024


def cold(tokens: int, names: Sequence[str]) -> list[str]:
    """Both on the CPU. Prints its table and returns what failed."""
    rows, speedups, failures = [], [], []
    for name in names:
        case = SUITE[name].resized(tokens)
        pattern = case.pattern()
        ours = cold_seconds(pattern, case.tokens)
        theirs, block_mask = _warm_flex_seconds(case, torch.device("cpu"))
        blocks = lc.compile(pattern, case.tokens, heads=HEADS).block_mask(128)[: case.distinct_heads]
        if not torch.equal(torch.tensor(blocks), block_mask.to_dense()[0].bool()):
            failures.append(f"{name}: our blocks differ from Flex's")
        speedups.append(theirs / ours)
        rows.append({"case": name, "Flex heads": str(case.distinct_heads)} | _cells(ours, theirs))
        print(", ".join(f"{heading} {cell}" for heading, cell in rows[-1].items()), flush=True)
    rows.append({"case": "geomean", "speed-up": f"{statistics.geometric_mean(speedups):.1f}x"})
    threads = torch.get_num_threads()
    title = f"{tokens:,} tokens, {HEADS} heads. Flex builds only the heads that differ, on {threads} threads"
    print(table(title, rows), flush=True)
    return failures


def million(tokens: int, device: torch.device) -> list[str]:
    """The `window` case at batch 1: our compile on the CPU against Flex's on `device`, then attention there."""
    case = replace(SUITE["window"], batch=1, tokens=tokens)
    pattern = case.pattern()
    row = {"case": case.name} | _cells(cold_seconds(pattern, tokens), _warm_flex_seconds(case, device)[0])
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(table(f"{tokens:,} tokens: layoutc compiles on the CPU, Flex on {where}", [row]), flush=True)

    inputs = Inputs.random(case.shape, torch.bfloat16, device)
    ours = Contender(lambda q, k, v: lc.attention(q, k, v, pattern), inputs)
    forward, backward = time_interleaved({"ours": ours.phases()}, 3, device)["ours"].milliseconds
    results = [out := ours.forward(), *ours.backward(out)]
    allowed = masks.mask_mod(case, device)
    checks = []
    length = min(4 * _WINDOW_KEYS, tokens)
    for start in sorted({0, (tokens - length) // 2, tokens - length}):
        # A window looks the same everywhere, so a span is a problem of its own, except within reach of a cut.
        span = slice(start, start + length)
        exact = slice(_WINDOW_KEYS if start else 0, -_WINDOW_KEYS if span.stop < tokens else None)
        reference = Reference(Inputs(*(tensor[:, :, span] for tensor in inputs)), allowed, exact)
        checks.append(reference.check([result[:, :, span] for result in results]))
    row = {
        "shape": "x".join(map(str, case.shape)),
        "forward ms": f"{forward:.1f}",
        "backward ms": f"{backward:.1f}",
        "error": f"{max(error for check in checks for error in check.errors.values()):.1e}",
        "over plain": f"{max(check.over_plain for check in checks):.2f}x",
    }
    print(table("Attention in bfloat16, checked on the first, the middle and the last rows", [row]), flush=True)
    failures = [failure for check in checks for failure in check.failures]
    if not all(result.isfinite().all() for result in results):
        failures.append("a result holds NaN or infinity")
    return failures


def _warm_flex_seconds(case: Case, device: torch.device) -> tuple[float, BlockMask]:
    """The faster of two calls after the one that compiles."""
    # Past a few different masks Dynamo would stop compiling, and Flex would be timed eagerly.
    torch.compiler.reset()
    build = torch.compile(create_block_mask, dynamic=False)
    allowed = masks.mask_mod(case, device)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        block_mask = build(allowed, None, case.distinct_heads, case.tokens, case.tokens, device=device.type)
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:]), block_mask


def _cells(ours: float, theirs: float) -> dict[str, str]:
    return {
        "layoutc cold ms": f"{ours * 1e3:.1f}",
        "Flex warm ms": f"{theirs * 1e3:.1f}",
        "speed-up": f"{theirs / ours:.1f}x",
    }
