"""Our cold compile against warm, compiled `create_block_mask`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import layoutc as lc
from benchmarks import masks
from benchmarks.cases import SUITE, Case
from benchmarks.compiler.cold import HEADS, cold_seconds
from benchmarks.findings import Findings, default_dtype, gather
from benchmarks.harness.reference import FullReference
from benchmarks.harness.timing import synchronize
from benchmarks.table import table
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Inputs
from layoutc.bench.timing import device_name, time_interleaved

_WINDOW_KEYS = 1024


def cold(tokens: int, names: Sequence[str]) -> list[str]:
    """Both on the CPU. Prints its table and returns what failed."""
    rows, speedups, failures = [], [], []
    for name in names:
        case = SUITE[name].resized(tokens)
        pattern = case.pattern()
        ours = cold_seconds(pattern, case.tokens)
        build, block_mask = _compiled_flex_build(case, torch.device("cpu"))
        theirs = _warm_seconds(build, torch.device("cpu"))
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


def million(tokens: int, device: torch.device, seconds: float) -> list[str]:
    """The `window` case at batch 1: our compile on the CPU against Flex's on `device`, and attention there."""
    case = replace(SUITE["window"], batch=1, tokens=tokens)
    jobs = {"attention": partial(_prepare_attention, case, device), "masks": partial(_prepare_masks, case, device)}
    findings = gather(jobs, device, seconds)
    replace(findings, failures=[]).report()
    return findings.failures


def _prepare_masks(case: Case, device: torch.device, ready_by: float) -> Callable[[], Findings]:
    findings, pattern = Findings(), case.pattern()
    build, block_mask = _compiled_flex_build(case, device)
    their_blocks = (block_mask.kv_num_blocks + block_mask.full_kv_num_blocks).flatten().tolist()
    if lc.compile(pattern, case.tokens).to_scipy(128).sum(1).tolist() != their_blocks:
        findings.failures.append("our rows of blocks differ in length from Flex's")

    def measure() -> Findings:
        row = {"case": case.name} | _cells(cold_seconds(pattern, case.tokens), _warm_seconds(build, device))
        findings.add(f"{case.tokens:,} tokens: layoutc compiles on the CPU, Flex on {device_name(device)}", row)
        return findings

    return measure


def _prepare_attention(case: Case, device: torch.device, ready_by: float) -> Callable[[], Findings]:
    findings, pattern, tokens = Findings(), case.pattern(), case.tokens
    inputs = Inputs.random(case.shape, default_dtype(device), device)
    ours = Contender(lambda q, k, v: lc.attention(q, k, v, pattern), inputs)
    results = [out := ours.forward(), *ours.backward(out)]
    allowed = masks.mask_mod(case, device)
    checks = []
    length = min(4 * _WINDOW_KEYS, tokens)
    for start in sorted({0, (tokens - length) // 2, tokens - length}):
        # A window looks the same everywhere, so a span is a problem of its own, except within reach of a cut.
        span = slice(start, start + length)
        exact = slice(_WINDOW_KEYS if start else 0, -_WINDOW_KEYS if span.stop < tokens else None)
        reference = FullReference(Inputs(*(tensor[:, :, span] for tensor in inputs)), allowed, exact)
        checks.append(reference.check([result[:, :, span] for result in results]))
        findings.record(f"attention from token {start:,}", checks[-1])
    if not all(head.isfinite().all() for result in results for head in result[0]):
        findings.failures.append("a result holds NaN or infinity")

    def measure() -> Findings:
        forward, backward = time_interleaved({"ours": ours.phases()}, 3, device)["ours"].milliseconds
        row = {
            "shape": "x".join(map(str, case.shape)),
            "forward ms": f"{forward:.1f}",
            "backward ms": f"{backward:.1f}",
            "error": f"{max(error for check in checks for error in check.errors.values()):.1e}",
            "over plain": f"{max(check.over_plain for check in checks):.2f}x",
        }
        findings.add("Attention, checked on the first, the middle and the last rows", row)
        return findings

    return measure


def _compiled_flex_build(case: Case, device: torch.device) -> tuple[Callable[[], BlockMask], BlockMask]:
    """A call that builds the mask, and the mask from its first run, which compiles."""
    # Past a few different masks Dynamo would stop compiling, and Flex would be timed eagerly.
    torch.compiler.reset()
    compiled = torch.compile(create_block_mask, dynamic=False)
    allowed = masks.mask_mod(case, device)
    build = partial(compiled, allowed, None, case.distinct_heads, case.tokens, case.tokens, device=device.type)
    return build, build()


def _warm_seconds(build: Callable[[], BlockMask], device: torch.device) -> float:
    """The faster of two calls."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        build()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _cells(ours: float, theirs: float) -> dict[str, str]:
    return {
        "layoutc cold ms": f"{ours * 1e3:.1f}",
        "Flex warm ms": f"{theirs * 1e3:.1f}",
        "speed-up": f"{theirs / ours:.1f}x",
    }
