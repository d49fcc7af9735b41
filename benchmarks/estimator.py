"""`lc.estimate` against measurement: the peak memory of four paths, and whether sparse is faster or slower than dense.

Exits with 1 if a peak is off by more than 5%, or a verdict is wrong where the times differ by more than 20%. The
estimator describes a GPU, so a run on the CPU only tries the script out, and is not judged.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import layoutc as lc
from benchmarks.arguments import at_least, one_of
from benchmarks.cases import MIN_TOKENS, SUITE, Case
from benchmarks.harness.jobs import run_jobs
from layoutc.bench.contender import Attend, Contender
from layoutc.bench.memory import allocated_bytes, free_host_bytes, peak_bytes
from layoutc.bench.processes import Failure
from layoutc.bench.race import DENSE_BACKENDS, dense_attention
from layoutc.bench.reference import TENSOR_NAMES, TOLERANCE, Inputs
from layoutc.bench.timing import time_interleaved
from layoutc.estimator.workload import PATHS

MODES = ("inference", "training")
SPARSE_PATHS = ("fused", "staged")
MEMORY_TOLERANCE, CLEAR_DIFFERENCE = 0.05, 1.2
_ROUNDS, _TRIES, _SECONDS_AT_MOST = 3, 15, 300
_SPARE_BYTES = 1 << 30

# The suite has one case that is level with dense attention. These are too, or come close.
_DENSER: dict[str, tuple[Case, Callable[[int], lc.Pattern]]] = {
    "full": (Case("full", tokens=4096), lambda tokens: lc.full()),
    "scattered": (Case("scattered", batch=8, tokens=2048), lambda tokens: lc.random(tokens // 10)),
    "wide_window": (Case("wide_window", batch=2, tokens=8192), lambda tokens: lc.window(last=tokens * 3 // 4)),
    "half_blocks": (Case("half_blocks", tokens=4096), lambda tokens: lc.block(64, lc.random(tokens // 128))),
}
CASES = SUITE | {name: case for name, (case, _) in _DENSER.items()}

# A case's figures, as they are written to the JSON file.
Figures = dict[str, Any]


def naive_attention(q: Tensor, k: Tensor, v: Tensor, forbidden: Tensor) -> Tensor:
    """The estimator's `dense_naive`."""
    if k.shape[1] != q.shape[1]:
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    return ((q * q.shape[3] ** -0.5) @ k.mT).masked_fill(forbidden, -math.inf).softmax(-1) @ v


def step(attend: Attend, inputs: Inputs, mode: str) -> list[Tensor]:
    """The output, and in training the gradients."""
    # A first call on tensors that require gradients readies the backward kernels too, and uploads their tables.
    out = attend(*(tensor if mode == "training" else tensor.detach() for tensor in inputs[:3]))
    return [out.detach(), *(torch.autograd.grad(out, inputs[:3], inputs.grad_out) if mode == "training" else ())]


def _once_there_is_room(run: Callable[[], list[Tensor]]) -> list[Tensor]:
    """While cases warm up side by side, the memory that one lacks is about to be freed by another."""
    for _ in range(_TRIES - 1):
        with contextlib.suppress(torch.OutOfMemoryError):
            return run()
        torch.cuda.empty_cache()
        time.sleep(1)
    return run()


class Trial:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        pattern = _DENSER[case.name][1](case.tokens) if case.name in _DENSER else case.pattern()
        self.reports = {
            mode: lc.estimate(
                pattern, case.tokens, case.batch, case.heads, case.head_dim, self.dtype, mode == "training"
            )
            for mode in MODES
        }
        layout, causal = lc.compile(pattern, case.tokens, case.heads), self.reports["training"].causal
        backend = DENSE_BACKENDS["sdpa cudnn" if device.type == "cuda" else "sdpa flash"]
        self.paths: dict[str, Attend] = {
            "fused": lambda q, k, v: lc.attention(q, k, v, layout),
            "staged": lambda q, k, v: lc.attention(q, k, v, layout, backend="staged"),
            "dense_fused": partial(dense_attention, backend=backend, causal=causal),
        }
        self.tables: dict[tuple[str, str], int] = {}
        self.problems: list[str] = []

    def warm_up(self) -> None:
        """Compiles the kernels, and holds the two sparse paths' results to each other.

        Other cases share the GPU meanwhile, so the staged path, whose kernels do not depend on it, runs at batch 1.
        """
        # cuBLAS takes a workspace on each thread that first uses it.
        few = Inputs.random((1, 2, 64, 64), self.dtype, self.device)
        step(partial(naive_attention, forbidden=few.q.new_zeros(64, 64, dtype=torch.bool)), few, "training")
        inputs = self._inputs()
        self._first_run("dense_fused", inputs)
        fused = self._first_run("fused", inputs)
        inputs = Inputs(*(tensor[:1].detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs))
        for name, ours, theirs in zip(TENSOR_NAMES, fused, self._first_run("staged", inputs), strict=True):
            error = ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()
            if not error <= TOLERANCE[self.dtype]:
                self.problems.append(f"the fused and the staged {name} differ by {error:.1e}")

    def _first_run(self, path: str, inputs: Inputs) -> list[Tensor]:
        """Notes the tables that stay on the device, and returns the results of the first batch row.

        Only once for each mode: from its third run on a call is replayed, and frees some scratch sooner.
        """
        before = allocated_bytes()
        for mode in MODES:
            results = _once_there_is_room(lambda mode=mode: [x[:1].cpu() for x in step(self.paths[path], inputs, mode)])
            self.tables[path, mode] = allocated_bytes() - before
            torch.cuda.empty_cache()
        return results

    def measure(self) -> Figures:
        inputs = self._inputs()
        measured = {mode: {path: self._peak(path, mode, inputs) for path in PATHS} for mode in MODES}
        phases = {
            path: Contender(attend, inputs).phases()
            for path, attend in self.paths.items()
            if measured["training"][path] is not None
        }
        timings = time_interleaved(phases, _ROUNDS, self.device)
        return {
            "problems": self.problems,
            **{
                mode: {
                    "predicted": self.reports[mode].to_dict(),
                    "peak_bytes": measured[mode],
                    "table_bytes": {path: self.tables[path, mode] for path in self.paths},
                    "seconds": {path: sum(timing.milliseconds[: nth + 1]) / 1e3 for path, timing in timings.items()},
                }
                for nth, mode in enumerate(MODES)
            },
        }

    def _peak(self, path: str, mode: str, inputs: Inputs) -> int | None:
        """None if the path is predicted not to fit, or runs out of memory after all."""
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0] if self.device.type == "cuda" else free_host_bytes()
        if self.reports[mode].peak_bytes[path] + _SPARE_BYTES > free:
            return None
        held = sum(tensor.nbytes for tensor in inputs[: 4 if mode == "training" else 3])
        try:
            if path == "dense_naive":
                # What the mask holds makes no difference to the memory.
                shape = (self.case.heads if self.case.distinct_heads > 1 else 1, self.case.tokens, self.case.tokens)
                forbidden = torch.zeros(shape, dtype=torch.bool, device=self.device)
                attend, tables = partial(naive_attention, forbidden=forbidden), forbidden.nbytes
            else:
                attend, tables = self.paths[path], self.tables[path, mode]
            return held + tables + peak_bytes(lambda: step(attend, inputs, mode), self.device)
        except torch.OutOfMemoryError:
            self.problems.append(f"{path} in {mode} was predicted to fit, and ran out of memory")
            return None

    def _inputs(self) -> Inputs:
        return Inputs.random(self.case.shape, self.dtype, self.device)


def prepare(case: Case, device: torch.device, ready_by: float) -> Callable[[], Figures]:
    for category in (lc.SparseMemoryWarning, lc.SparseSpeedWarning):
        warnings.simplefilter("ignore", category)
    # PyTorch's own note, the first time that autograd's thread calls cuBLAS.
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")
    # Each measurement collects garbage first, which is slow while the imports' objects count.
    gc.freeze()
    trial = Trial(case, device)
    trial.warm_up()
    torch.cuda.empty_cache()
    gc.freeze()

    def measure() -> Figures:
        try:
            return trial.measure()
        finally:
            torch.cuda.empty_cache()

    return measure


def memory_error(figures: Figures, mode: str, path: str) -> float | None:
    measured = figures[mode]["peak_bytes"][path]
    return None if measured is None else figures[mode]["predicted"]["peak_bytes"][path] / measured - 1


def speedups(figures: Figures, mode: str, path: str) -> tuple[float, float] | None:
    """Predicted and measured, over fused dense attention."""
    seconds = figures[mode]["seconds"]
    if not {path, "dense_fused"} <= seconds.keys():
        return None
    return figures[mode]["predicted"]["speedup"][path], seconds["dense_fused"] / seconds[path]


def misses(figures: Figures) -> Iterator[str]:
    for mode in MODES:
        for path in PATHS:
            if abs(error := memory_error(figures, mode, path) or 0) > MEMORY_TOLERANCE:
                yield f"the peak of {path} in {mode} is off by {error:+.1%}"
        for path in SPARSE_PATHS:
            predicted, measured = speedups(figures, mode, path) or (1, 1)
            if max(measured, 1 / measured) > CLEAR_DIFFERENCE and (predicted > 1) != (measured > 1):
                yield f"{path} in {mode} was predicted at {predicted:.2f}x dense, and ran at {measured:.2f}x"


def markdown(cases: dict[str, Figures]) -> str:
    def peak(figures: Figures, mode: str, path: str) -> str:
        error = memory_error(figures, mode, path)
        return "too large" if error is None else f"{figures[mode]['peak_bytes'][path] / 2**20:,.0f} ({error:+.1%})"

    def pace(figures: Figures, mode: str, path: str) -> str:
        both = speedups(figures, mode, path)
        return "too large" if both is None else "{:.2f} / {:.2f}".format(*both)

    lines = []
    for mode in MODES:
        headings = ["Case", *(f"`{path}`, MiB" for path in PATHS), *(f"`{path}` speed-up" for path in SPARSE_PATHS)]
        lines += [
            "",
            f"{mode.capitalize()}: measured peak (error of the prediction); predicted / measured speed-up.",
            "",
        ]
        lines += [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
        for name, figures in cases.items():
            cells = [peak(figures, mode, path) for path in PATHS] + [pace(figures, mode, path) for path in SPARSE_PATHS]
            lines.append(f"| `{name}` | {' | '.join(cells)} |")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimator", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", type=one_of(CASES), help=f"default: all of {', '.join(CASES)}")
    add("--tokens", type=at_least(MIN_TOKENS), help="run every case at about this length, say 256 on a CPU")
    add("--jobs", type=at_least(1), default=os.cpu_count(), help="cases that compile at once (default: the cores)")
    add("--json", type=Path, metavar="PATH", help="write all figures here, after each case")
    arguments = parser.parse_args(argv)
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")

    started, on_gpu = time.time(), torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    cases = [CASES[name] for name in arguments.cases or CASES]
    cases = [case.resized(arguments.tokens) if arguments.tokens else case for case in cases]
    # Left whole, a freed score matrix serves the next one. Cut up for a small tensor, it would crowd that one out.
    os.environ.update(OMP_NUM_THREADS="1", PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:1024")
    jobs = {case.name: partial(prepare, case, device) for case in cases}
    finished: dict[str, Figures] = {}
    problems: list[str] = []
    for name, answer in run_jobs(jobs, arguments.jobs, started + _SECONDS_AT_MOST):
        if isinstance(answer, Failure):
            found = [answer.reason]
        else:
            finished[name], found = answer, answer["problems"] + list(misses(answer) if on_gpu else ())
        problems += [f"FAILED {name}: {problem}" for problem in found]
        print(f"{name}, after {time.time() - started:.0f} s: {'; '.join(found) or 'done'}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps({"torch": torch.__version__, "cases": finished}, indent=1) + "\n")
    where = torch.cuda.get_device_name() if on_gpu else "the CPU, so not judged"
    print(f"\nOn {where}, with torch {torch.__version__}.\n{markdown(finished)}\n", *problems, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
