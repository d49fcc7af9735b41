"""sdd, softmax and dsd against torch.sparse's Triton ops, on a tenth of the blocks drawn at random.

Those ops need a GPU. Without one, layoutc's plain PyTorch path is timed alone.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import layoutc as lc
from benchmarks.arguments import add_deadline, add_rounds, at_least
from benchmarks.findings import Findings, default_device, default_dtype, gather, host_mark
from benchmarks.harness.jobs import Job
from benchmarks.harness.timing import measure_copy_rate
from layoutc.bench.reference import TOLERANCE
from layoutc.bench.timing import time_interleaved

BATCH, TOKENS, HEAD_DIM, DENSITY, BLOCKS = 32, 4096, 64, 0.1, (16, 64)
MEMORY_ALLOWANCE = 4 << 30
OURS, PEER = "layoutc", "torch.sparse"
Stages = dict[str, Callable[[], Tensor]]


class Problem:
    """Every contender gets the same inputs for a stage, so that errors do not add up from one to the next."""

    def __init__(self, batch: int, tokens: int, block: int, dtype: torch.dtype, device: torch.device) -> None:
        side, self.block = tokens // block, block
        drawn = torch.rand(side, side, generator=torch.Generator().manual_seed(0)) < DENSITY
        self.layout = (drawn | torch.eye(side, dtype=torch.bool)).to(device)
        self.q, self.k, self.v = torch.randn(3, batch, 1, tokens, HEAD_DIM, dtype=dtype, device=device)
        self.scores, self.weights = torch.randn(
            2, batch, int(self.layout.sum()), block, block, dtype=dtype, device=device
        )

    def ours(self) -> Stages:
        sdd, dsd = lc.MatMul(self.layout, self.block, "sdd", trans_b=True), lc.MatMul(self.layout, self.block, "dsd")
        softmax = lc.Softmax(self.layout, self.block)
        return {
            "sdd": lambda: sdd(self.q, self.k),
            "softmax": lambda: softmax(self.scores),
            "dsd": lambda: dsd(self.weights, self.v),
        }

    def peer(self) -> Stages:
        from torch.sparse import _triton_ops as ops

        warnings.filterwarnings("ignore", message="Sparse BSR tensor support is in beta")
        q, k, v = self.q[:, 0], self.k[:, 0], self.v[:, 0]
        sampled, scores, weights = self._bsr(self.scores[0]), self._bsr(self.scores), self._bsr(self.weights)
        longest_row = int(self.layout.sum(1).max()) * self.block
        return {
            "sdd": lambda: ops.sampled_addmm(sampled, q, k.mT, beta=0.0).values(),
            "softmax": lambda: ops.bsr_softmax(scores, max_row_nnz=longest_row).values(),
            "dsd": lambda: ops.bsr_dense_mm(weights, v),
        }

    def expected(self, batch_row: int) -> dict[str, Tensor]:
        """Dense, in float64."""
        q, k, v = (tensor[batch_row, 0].double() for tensor in (self.q, self.k, self.v))
        scores, weights = q.new_full((len(q), len(k)), -torch.inf), q.new_zeros(len(q), len(k))
        self._by_block(scores)[self.layout] = self.scores[batch_row].double()
        self._by_block(weights)[self.layout] = self.weights[batch_row].double()
        return {
            "sdd": self._by_block(q @ k.T)[self.layout],
            "softmax": self._by_block(scores.softmax(1))[self.layout],
            "dsd": weights @ v,
        }

    def _by_block(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(1, (-1, self.block)).unflatten(0, (-1, self.block)).transpose(1, 2)

    def _bsr(self, packed: Tensor) -> Tensor:
        batch, tokens = packed.shape[:-3], self.q.shape[2]
        indices = torch.nn.functional.pad(self.layout.sum(1).cumsum(0), (1, 0)), self.layout.nonzero()[:, 1]
        starts, columns = (index.expand(*batch, -1).contiguous() for index in indices)
        return torch.sparse_bsr_tensor(starts, columns, packed, (*batch, tokens, tokens), check_invariants=True)


def jobs(batch: int, tokens: int, dtype: torch.dtype, device: torch.device, rounds: int) -> dict[str, Job]:
    return {f"staged {block}": partial(prepare, batch, tokens, block, dtype, device, rounds) for block in BLOCKS}


def prepare(
    batch: int, tokens: int, block: int, dtype: torch.dtype, device: torch.device, rounds: int, ready_by: float
) -> Callable[[], Findings]:
    """Checks the first and the last batch row of every result."""
    problem, findings = Problem(batch, tokens, block, dtype, device), Findings()
    expected = [problem.expected(batch_row) for batch_row in (0, -1)]
    runs: dict[str, Stages] = {stage: {} for stage in expected[0]}
    errors: dict[str, dict[str, str]] = {stage: {} for stage in runs}
    for name, stages_of in ({OURS: problem.ours} | ({PEER: problem.peer} if device.type == "cuda" else {})).items():
        for stage in runs:
            label = f"{name}'s {stage}, block {block}"
            with findings.attempt(label):
                run = stages_of()[stage]
                found, wanted = run()[[0, -1]].flatten(), torch.cat([row[stage].flatten() for row in expected])
                error = ((found - wanted).norm() / wanted.norm()).item()
                errors[stage][f"{name} error"] = findings.require(label, error, TOLERANCE[dtype])
                runs[stage][name] = run

    def measure() -> Findings:
        copy_rate = measure_copy_rate(device)
        for stage, contenders in runs.items():
            timings = time_interleaved({name: [run] for name, run in contenders.items()}, rounds, device)
            times = {name: timing.milliseconds[0] for name, timing in timings.items()}
            row = {"stage": f"{stage}, block {block}"}
            row |= {f"{name} ms": f"{times[name]:.3f}{host_mark(timing)}" for name, timing in timings.items()}
            if OURS in times and PEER in times:
                row["speed-up"] = f"{times[PEER] / times[OURS]:.2f}x"
            if OURS in times and stage == "softmax":
                row["of copy rate"] = f"{2 * problem.scores.nbytes / times[OURS] * 1e3 / copy_rate:.0%}"
            findings.add(f"The staged ops at {batch} x {tokens} x {HEAD_DIM}", row | errors[stage])
        return findings

    return measure


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.staged", description=__doc__)
    parser.add_argument("--batch", type=at_least(1), default=BATCH, help="default: %(default)s")
    parser.add_argument("--tokens", type=at_least(max(BLOCKS)), default=TOKENS, help="default: %(default)s")
    add_rounds(parser, 15)
    add_deadline(parser)
    arguments = parser.parse_args(argv)
    if arguments.tokens % max(BLOCKS):
        parser.error(f"--tokens must be a multiple of {max(BLOCKS)}, got {arguments.tokens}")
    device = default_device()
    work = jobs(arguments.batch, arguments.tokens, default_dtype(device), device, arguments.rounds)
    return gather(work, device, arguments.deadline).report()


if __name__ == "__main__":
    sys.exit(main())
