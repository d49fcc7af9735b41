"""The selected attention of NSA in flash-linear-attention, which is no dependency: `pip install fla-core`."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType

from torch import Tensor

from benchmarks.inputs.sides import Absent, Judge, Side, in_turn
from layoutc.bench.reference import Inputs


def side(block: int, samples: Sequence[Tensor], inputs: Inputs, judge: Judge) -> Side:
    """fla wants tokens before heads. With `inputs` laid out so, it copies nothing."""
    if importlib.util.find_spec("fla") is None:
        raise Absent("not installed")
    if not inputs.q.is_cuda:
        raise Absent("needs a GPU")
    # Or it would keep on disk what it chose while other jobs were using the GPU.
    os.environ["FLA_CACHE_RESULTS"] = "0"
    nsa = importlib.import_module("fla.ops.nsa.parallel")

    def attend(top: Tensor, *qkv: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
        return nsa.parallel_nsa(q, k, v, block_indices=top, block_counts=top.shape[3], block_size=block).transpose(1, 2)

    attends = [partial(attend, top.transpose(1, 2).contiguous()) for top in samples]
    return replace(in_turn(attends, inputs, judge), retune=partial(_forget_tuning, nsa))


def _forget_tuning(module: ModuleType) -> None:
    from triton.runtime.autotuner import Autotuner, Heuristics

    for kernel in vars(module).values():
        while isinstance(kernel, Heuristics):
            kernel = kernel.fn
        if isinstance(kernel, Autotuner):
            kernel.cache.clear()
