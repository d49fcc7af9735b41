"""One query for each sequence against a KV cache, under the `streaming` preset."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import layoutc as lc
from benchmarks.findings import Findings, default_dtype, host_mark
from benchmarks.harness.timing import time_on_the_clock
from layoutc.bench.contender import Attend
from layoutc.bench.reference import TOLERANCE
from layoutc.bench.timing import time_interleaved

OURS, PEER = "layoutc", "SDPA"
_SINKS = 4


@dataclass(frozen=True)
class Sizes:
    caches: tuple[int, int]
    batches: tuple[int, ...]
    allowed_keys: int
    heads: int
    kv_heads: int
    head_dim: int
    steps_per_round: int


FULL = Sizes((8 << 10, 128 << 10), (1, 16), allowed_keys=1024, heads=32, kv_heads=8, head_dim=128, steps_per_round=32)
TOY = Sizes((256, 1024), (2,), allowed_keys=64, heads=4, kv_heads=2, head_dim=16, steps_per_round=2)


class Decoder:
    """Attends to a little more of a cache at each step. After `steps` of them it is full, and stays so."""

    def __init__(self, attend: Attend, q: Tensor, cache: Tensor, steps: int) -> None:
        self.attend, self.q, (self.k, self.v) = attend, q, cache
        self.length = max(self.k.shape[2] - steps, 1)

    def step(self) -> Tensor:
        self.length = min(self.length + 1, self.k.shape[2])
        return self.attend(self.q, self.k[:, :, : self.length], self.v[:, :, : self.length])

    def error_of_step(self, recent_keys: int | None) -> float:
        """Against float64 on the last batch row, over the sinks and the recent keys, or over all keys."""
        found, length = self.step()[-1], self.length
        seen = [*range(_SINKS), *range(max(length - (recent_keys or length), _SINKS), length)]
        k, v = (tensor[-1].index_select(1, torch.tensor(seen, device=found.device)) for tensor in (self.k, self.v))
        by_kv_head = self.q[-1].view(len(k), -1, k.shape[2]).double()
        wanted = ((by_kv_head @ k.double().mT * k.shape[2] ** -0.5).softmax(-1) @ v.double()).view(found.shape)
        return ((found - wanted).norm() / wanted.norm()).item()


def prepare(sizes: Sizes, batch: int, device: torch.device, rounds: int, ready_by: float) -> Callable[[], Findings]:
    findings, dtype = Findings(), default_dtype(device)
    recent_keys = sizes.allowed_keys - _SINKS
    attends = {
        OURS: partial(lc.attention, pattern=lc.load("streaming", keys=recent_keys, sinks=_SINKS)),
        PEER: partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True),
    }
    q = torch.randn(batch, sizes.heads, 1, sizes.head_dim, dtype=dtype, device=device)
    # No length comes twice in the growing cache: one step is checked, and the rest are timed after a round of warm-up.
    steps = 1 + (1 + rounds) * sizes.steps_per_round
    decoders: dict[str, Decoder] = {}

    def check(label: str, decoder: Decoder) -> str:
        error = decoder.error_of_step(recent_keys if decoder.attend is attends[OURS] else None)
        return findings.require(f"decoding, batch {batch}, {label}", error, TOLERANCE[dtype])

    # SDPA's cuDNN backend would build a new plan for every length.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for length in sizes.caches:
            cache = torch.empty(2, batch, sizes.kv_heads, length, sizes.head_dim, dtype=dtype, device=device)
            for half in cache:
                half.normal_()
            for name, attend in attends.items():
                with findings.attempt(label := f"{name} at {length}"):
                    check(label, decoder := Decoder(attend, q, cache, steps))
                    decoders[label] = decoder

    @sdpa_kernel(SDPBackend.FLASH_ATTENTION)
    def measure() -> Findings:
        steppers = {label: decoder.step for label, decoder in decoders.items()}
        wall = time_on_the_clock(steppers, sizes.steps_per_round, rounds, device)
        alone = time_interleaved({label: [step] for label, step in steppers.items()}, rounds, device)
        for name in attends:
            row = {"attention": name, "batch": str(batch)}
            labels = {length: label for length in sizes.caches if (label := f"{name} at {length}") in decoders}
            for kind, times in (("wall", wall), ("device", {label: alone[label].milliseconds[0] for label in alone})):
                for length, label in labels.items():
                    mark = host_mark(alone[label]) if kind == "device" else ""
                    row[f"{kind} at {length:,}"] = f"{times[label] * 1e3:,.1f}{mark}"
                if len(labels) == 2:
                    short, long = (times[label] for label in labels.values())
                    row[f"{kind} growth"] = f"{long / short:.2f}x"
            row["error"] = max((check(label, decoders[label]) for label in labels.values()), key=float, default="-")
            title = (
                f"Microseconds for a decoding step. layoutc reads {sizes.allowed_keys} keys, and SDPA the whole cache"
            )
            findings.add(title, row)
        return findings

    return measure
