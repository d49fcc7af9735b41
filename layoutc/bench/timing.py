"""One way to time every contender."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from layoutc.text import counted

Phases = Sequence[Callable[[], object]]
"""Steps that run in order and are timed apart, such as forward and backward."""

# About 4, 16 and 64 ms. A longer delay is tried only when the host needed more time than the last.
_DELAY_CYCLES = (1 << 23, 1 << 25, 1 << 27)
_CACHE_FLUSH_BYTES = 256 << 20


@dataclass(frozen=True)
class Timing:
    milliseconds: list[float]
    """The median of each phase."""
    spread: float
    """The interquartile range of the phases' sum, over its median."""
    waited_for_host: bool
    """The GPU could not be kept behind the host, as happens when a call synchronises."""


def time_interleaved(contenders: Mapping[str, Phases], rounds: int, device: torch.device) -> dict[str, Timing]:
    """After a round of warm-up, each round runs every contender once, in a new order, so that drift hits all alike."""
    flush = torch.empty(_CACHE_FLUSH_BYTES, dtype=torch.uint8, device=device) if device.type == "cuda" else None
    samples: dict[str, list[tuple[list[float], bool]]] = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(1 + rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            phases = contenders[name]
            samples[name].append((_on_host(phases), False) if flush is None else _on_gpu(phases, flush))
    return {name: _summarise(taken[1:]) for name, taken in samples.items()}


def _on_host(phases: Phases) -> list[float]:
    milliseconds = []
    for phase in phases:
        start = time.perf_counter()
        phase()
        milliseconds.append((time.perf_counter() - start) * 1e3)
    return milliseconds


def _on_gpu(phases: Phases, flush: torch.Tensor) -> tuple[list[float], bool]:
    """Queues all the work behind a delay on the GPU, so that the time to launch it does not count."""
    for cycles in _DELAY_CYCLES:
        spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in phases]
        delay_over = torch.cuda.Event()
        torch.cuda._sleep(cycles)
        delay_over.record()
        for phase, (start, end) in zip(phases, spans, strict=True):
            flush.zero_()
            start.record()
            phase()
            end.record()
        waited_for_host = delay_over.query()
        torch.cuda.synchronize()
        if not waited_for_host:
            break
    return [start.elapsed_time(end) for start, end in spans], waited_for_host


def _summarise(samples: list[tuple[list[float], bool]]) -> Timing:
    times = [milliseconds for milliseconds, _ in samples]
    totals = sorted(map(sum, times))
    quarter = len(totals) // 4
    return Timing(
        milliseconds=[statistics.median(phase) for phase in zip(*times, strict=True)],
        spread=(totals[-1 - quarter] - totals[quarter]) / statistics.median(totals),
        waited_for_host=2 * sum(waited for _, waited in samples) >= len(samples),
    )


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({counted(torch.get_num_threads(), 'thread')})"
