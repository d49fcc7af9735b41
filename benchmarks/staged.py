"""sdd, softmax and dsd against torch.sparse's Triton ops, on a tenth of the blocks drawn at random.

Those ops need a GPU. Without one, layoutc's plain PyTorch path is timed alone.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import layoutc as lc
from benchmarks.arguments import at_least
from benchmarks.table import table
from layoutc.bench.reference import TOLERANCE
from layoutc.bench.timing import measure_ceilings, time_interleaved

HEAD_DIM, DENSITY, BLOCKS = 64, 0.1, (16, 64)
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


def race(problem: Problem, rounds: int, copy_rate: float) -> tuple[list[dict[str, str]], list[str]]:
    """A row of the table for each stage, and the results that are wrong in the first or last batch row."""
    device = problem.q.device
    contenders = {OURS: problem.ours()} | ({PEER: problem.peer()} if device.type == "cuda" else {})
    expected = {batch_row: problem.expected(batch_row) for batch_row in (0, -1)}
    timings = time_interleaved({name: list(stages.values()) for name, stages in contenders.items()}, rounds, device)
    rows, failures = [], []
    for nth, stage in enumerate(contenders[OURS]):
        row = {"stage": f"{stage}, block {problem.block}"}
        for name, stages in contenders.items():
            result = stages[stage]()
            found, wanted = result[list(expected)].flatten(), torch.cat([x[stage].flatten() for x in expected.values()])
            error = ((found - wanted).norm() / wanted.norm()).item()
            row[f"{name} ms"] = f"{timings[name].milliseconds[nth]:.3f}" + "*" * timings[name].waited_for_host
            row[f"{name} error"] = f"{error:.1e}"
            if not error <= TOLERANCE[problem.q.dtype]:
                failures.append(f"FAILED {name}'s {row['stage']}: off by {error:.1e}")
        milliseconds = timings[OURS].milliseconds[nth]
        if PEER in timings:
            row["speed-up"] = f"{timings[PEER].milliseconds[nth] / milliseconds:.2f}x"
        if stage == "softmax":
            row["of copy rate"] = f"{2 * problem.scores.nbytes / milliseconds * 1e3 / copy_rate:.0%}"
        rows.append(row)
    return rows, failures


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.staged", description=__doc__)
    parser.add_argument("--batch", type=at_least(1), default=32, help="default: %(default)s")
    parser.add_argument("--tokens", type=at_least(max(BLOCKS)), default=4096, help="default: %(default)s")
    parser.add_argument("--rounds", type=at_least(1), default=15, help="timed runs of each (default: %(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.tokens % max(BLOCKS):
        parser.error(f"--tokens must be a multiple of {max(BLOCKS)}, got {arguments.tokens}")

    on_gpu = torch.cuda.is_available()
    device, dtype = (torch.device("cuda"), torch.bfloat16) if on_gpu else (torch.device("cpu"), torch.float32)
    copy_rate = measure_ceilings(dtype, device).bytes_per_second
    races = [
        race(Problem(arguments.batch, arguments.tokens, block, dtype, device), arguments.rounds, copy_rate)
        for block in BLOCKS
    ]
    where = torch.cuda.get_device_name() if on_gpu else f"the CPU, where {PEER}'s ops do not run"
    title = f"{arguments.batch} x {arguments.tokens} x {HEAD_DIM} in {dtype} on {where}. * includes host time"
    print(table(title, [row for rows, _ in races for row in rows]))
    failures = [failure for _, failures in races for failure in failures]
    for failure in failures:
        print(failure)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
