"""One contender's first call on a case, written as its user would write it."""

from __future__ import annotations

import time
from functools import partial

import torch
from torch.nn.attention.flex_attention import create_block_mask

import layoutc as lc
from benchmarks.cases import Case
from benchmarks.findings import default_device, default_dtype
from benchmarks.harness.reference import FullReference
from benchmarks.harness.timing import synchronize
from benchmarks.masks import mask_mod
from layoutc.bench import flex
from layoutc.bench.contender import Contender
from layoutc.bench.reference import Check, Inputs
from layoutc.bench.results import OURS
from layoutc.bench.timing import device_name


class Trial:
    def __init__(self, case: Case, contender: str) -> None:
        self.case, self.device = case, default_device()
        self.build = self._ours if contender.startswith(OURS) else self._flex
        self.inputs = Inputs.random(case.shape, default_dtype(self.device), self.device)
        self.results: list[torch.Tensor] = []
        self.setup = f"{device_name(self.device)}, torch {torch.__version__}"
        if self.device.type == "cpu":
            self.setup += "; Flex has no backward on the CPU"
        # The first backward pass of a process starts autograd's threads, whatever it differentiates.
        self.inputs.q.new_ones(1, requires_grad=True).exp().backward()
        synchronize(self.device)

    def first_call(self) -> float:
        """Seconds on the wall clock."""
        started = time.perf_counter()
        contender = self.build()
        out = contender.forward()
        self.results = [out, *(contender.backward(out) if contender.has_backward else ())]
        synchronize(self.device)
        return time.perf_counter() - started

    def check(self) -> Check:
        return FullReference(self.inputs, mask_mod(self.case, self.device)).check(self.results)

    def _ours(self) -> Contender:
        return Contender(partial(lc.attention, pattern=self.case.pattern()), self.inputs)

    def _flex(self) -> Contender:
        case, device = self.case, self.device
        heads = case.heads if case.distinct_heads > 1 else None
        mask = create_block_mask(mask_mod(case, device), None, heads, case.tokens, case.tokens, device)
        attend = flex.compiled(flex.SETTINGS[flex.DEFAULT], mask)
        return Contender(attend, self.inputs, has_backward=device.type == "cuda")
