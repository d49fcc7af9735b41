"""A decoding step under `streaming` in each way of keeping the keys, against SDPA on just those that it needs."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import layoutc as lc
from benchmarks.findings import Findings, default_dtype
from benchmarks.harness.timing import time_on_the_clock
from layoutc.bench.reference import TOLERANCE
from layoutc.bench.timing import time_interleaved

PEER, FIXED = "SDPA on the keys needed", "fixed size, a position for each row"
_SINKS = 4


@dataclass(frozen=True)
class Sizes:
    batch: int
    heads: int
    kv_heads: int
    tokens: int
    head_dim: int
    allowed_keys: int
    steps_per_round: int


FULL = Sizes(batch=8, heads=32, kv_heads=8, tokens=32768, head_dim=128, allowed_keys=1024, steps_per_round=32)
TOY = Sizes(batch=2, heads=4, kv_heads=2, tokens=512, head_dim=16, allowed_keys=64, steps_per_round=2)

# A step gives its output, and how many tokens it attended over.
Step = Callable[[], tuple[Tensor, int]]


class Sequence:
    """One query that is asked at every step, and all the keys and values."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        random = partial(torch.randn, dtype=default_dtype(device), device=device)
        self.sizes, self.q = sizes, random(sizes.batch, sizes.heads, 1, sizes.head_dim)
        self.k, self.v = (random(sizes.batch, sizes.kv_heads, sizes.tokens, sizes.head_dim) for _ in range(2))
        self.pattern = lc.load("streaming", keys=sizes.allowed_keys - _SINKS, sinks=_SINKS)

    def needed(self, tokens: int) -> tuple[Tensor, Tensor]:
        seen = [*range(_SINKS), *range(tokens - self.sizes.allowed_keys + _SINKS, tokens)]
        return self.k[:, :, seen], self.v[:, :, seen]

    def error(self, step: Step) -> float:
        found, tokens = step()
        wanted = torch.nn.functional.scaled_dot_product_attention(
            self.q.double(), *(each.double() for each in self.needed(tokens)), enable_gqa=True
        )
        return float((found - wanted).norm() / wanted.norm())

    def on_sdpa(self, first: int) -> Step:
        k, v = self.needed(first)
        return lambda: (torch.nn.functional.scaled_dot_product_attention(self.q, k, v, enable_gqa=True), first)

    def on_a_growing_cache(self, first: int) -> Step:
        """The views are made beforehand, as SDPA's keys are."""
        views = iter([(self.k[:, :, :end], self.v[:, :, :end], end) for end in range(first, self.sizes.tokens)])

        def step() -> tuple[Tensor, int]:
            k, v, end = next(views)
            return lc.attention(self.q, k, v, self.pattern), end

        return step

    def on_a_kv_cache(self, first: int) -> Step:
        cache, new = (
            lc.KVCache(self.pattern, self.sizes.tokens),
            [x[:, :, first:].split(1, 2) for x in (self.k, self.v)],
        )
        for k, v in zip(*(x[:, :, :first].split(4096, 2) for x in (self.k, self.v)), strict=True):
            cache.attend(self.q.expand(-1, -1, k.shape[2], -1).contiguous(), k, v)
        tokens = zip(*new, itertools.count(first + 1), strict=False)

        def step() -> tuple[Tensor, int]:
            k, v, end = next(tokens)
            return cache.attend(self.q, k, v), end

        return step

    def on_fixed_keys(self, first: int, page_size: int | None = None) -> Step:
        k, v, table, batch = self.k, self.v, None, self.sizes.batch
        offsets = torch.full((batch,), first - 1, dtype=torch.int32, device=k.device)
        if page_size is not None:
            order = torch.randperm(batch * self.sizes.tokens // page_size, device=k.device)
            table = order.argsort().view(batch, -1).int()
            k, v = (x.unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1)[order] for x in (k, v))
        return lambda: (lc.attention(self.q, k, v, self.pattern, q_offset=offsets, page_table=table), first)


def prepare(sizes: Sizes, device: torch.device, rounds: int, ready_by: float) -> Callable[[], Findings]:
    findings, sequence = Findings(), Sequence(sizes, device)
    # Room for the checks, and for every round on the clock and on the device, which may be tried three times.
    first = sizes.tokens - 8 - (1 + rounds) * (sizes.steps_per_round + 3)
    builds = {
        PEER: sequence.on_sdpa,
        "a growing cache": sequence.on_a_growing_cache,
        "KVCache": sequence.on_a_kv_cache,
        FIXED: sequence.on_fixed_keys,
        **{f"pages of {size}": partial(sequence.on_fixed_keys, page_size=size) for size in (16, 256)},
    }
    steps: dict[str, Step] = {}

    def check(name: str, step: Step) -> str:
        return findings.require(f"generation, {name}", sequence.error(step), TOLERANCE[sequence.q.dtype])

    for name, build in builds.items():
        with findings.attempt(f"generation, {name}"), torch.no_grad():
            step = build(first)
            for _ in range(3):
                check(name, step)
            steps[name] = step

    def measure() -> Findings:
        with torch.no_grad(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            wall = time_on_the_clock(steps, sizes.steps_per_round, rounds, device)
            alone = time_interleaved({name: [step] for name, step in steps.items()}, rounds, device)
        for name, step in steps.items():
            row = {
                "keys": name,
                "wall": f"{wall[name] * 1e3:.1f}",
                "device": f"{alone[name].milliseconds[0] * 1e3:.1f}",
            }
            for heading, other in (("over SDPA", PEER), ("over fixed size", FIXED)):
                row[heading] = f"{wall[name] / wall[other]:.2f}x" if other in wall else "-"
            title = f"Microseconds for a step on {sizes.batch} rows of about {sizes.tokens:,} tokens"
            findings.add(title, row | {"error": check(name, step)})
        return findings

    return measure
