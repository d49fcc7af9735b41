"""A length that the process has not seen at every step, against a steady length in the middle of their range."""

from __future__ import annotations

import gc
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.cases import Case
from benchmarks.findings import Findings
from benchmarks.harness.timing import time_steps, waits_for_gpu
from benchmarks.lengths.calls import WRONG, Calls, Sizes, forward_and_backward, ratio_cell
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Inputs

COLUMNS = RATIO, STEPS, SLOWEST, FILES, WAITS = (
    "new lengths",
    "steps",
    "slowest, ms",
    "new cache files",
    "waits for GPU",
)
_TOKENS_LESS_EACH_STEP = 16
# Together they cross a multiple of 128 tokens, so a wait that comes only with another count of tiles shows too.
_STEPS_BEHIND_DELAY = 8
_LEAST_DELAY_MILLISECONDS = 100
# Slow steps end the series early, rather than take the time of the other jobs.
_MOST_SECONDS = 4


def prepare(case: Case, sizes: Sizes, cache: Path, device: torch.device, ready_by: float) -> Callable[[], Findings]:
    """`cache` is an empty folder: a length that an earlier run left on disk would not be new."""
    os.environ["LAYOUTC_CACHE_DIR"] = str(cache)
    torch.manual_seed(0)
    findings = Findings()
    calls = Calls(case, RATIO, device, findings)
    memory = calls.inputs(case.batch, case.tokens)
    # A power of two has kernels of its own, whose one compile would be most of the series' time.
    lengths = iter(range(case.tokens - _TOKENS_LESS_EACH_STEP, 0, -_TOKENS_LESS_EACH_STEP))
    timed, warm_up, probed = (list(itertools.islice(lengths, n)) for n in (sizes.new_lengths, 2, _STEPS_BEHIND_DELAY))
    steady = timed[len(timed) // 2]
    # Lengths just below the timed ones compile the kernels, for whole tiles and for ragged ones.
    for length in (*warm_up, steady):
        calls.plain(shortened(memory, length))
    torch.cuda.empty_cache()
    gc.freeze()

    def call_at(length: int) -> Contender:
        return Contender(calls.attend, shortened(memory, length))

    def steps(lengths: Iterable[int], stop_at: float) -> Iterator[Callable[[], None]]:
        for taken, length in enumerate(lengths):
            if taken > 1 and time.time() > stop_at:
                return
            yield partial(forward_and_backward, call_at(length))

    def measure() -> Findings:
        files_before, stop_at = _count_files(cache), time.time() + _MOST_SECONDS
        series = {"new": steps([warm_up[0], *timed], stop_at), "steady": steps(itertools.repeat(steady), stop_at)}
        new, usual = time_steps(series, len(timed), device).values()
        row = {RATIO: ratio_cell(fmean(new), fmean(usual)), STEPS: f"{len(new)} of {len(timed)}"}
        row |= {SLOWEST: f"{max(new):.2f}", FILES: str(_count_files(cache) - files_before)}
        if device.type == "cuda":
            probe = partial(forward_and_backward, *map(call_at, probed))
            delay = _LEAST_DELAY_MILLISECONDS + 2 * len(probed) * fmean(new)
            row[WAITS] = "yes" if waits_for_gpu(probe, delay) else "no"
        calls.plain(shortened(memory, timed[len(new) - 1]))
        torch.cuda.empty_cache()
        findings.add(sizes.title, {"pattern": case.name} | ({RATIO: WRONG} if calls.is_wrong else row))
        return findings

    return measure


def shortened(memory: Inputs, tokens: int) -> Inputs:
    """New contiguous tensors on the start of that memory."""
    rows, heads, _, head_dim = memory.q.shape
    size = rows * heads * tokens * head_dim
    *qkv, grad_out = (tensor.detach().flatten()[:size].view(rows, heads, tokens, head_dim) for tensor in memory)
    return Inputs(*(tensor.detach().requires_grad_() for tensor in qkv), grad_out)


def _count_files(folder: Path) -> int:
    return sum(path.is_file() for path in folder.rglob("*"))
