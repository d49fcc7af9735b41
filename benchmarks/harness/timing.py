"""Times that include the host's, and the device's two ceilings."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from layoutc.bench.timing import time_interleaved

# No card's clock is much faster, so a delay lasts about as long as was asked, or longer.
_CYCLES_PER_MILLISECOND = 2_000_000


@dataclass(frozen=True)
class Ceilings:
    flops_per_second: float
    bytes_per_second: float


def time_on_the_clock(
    contenders: Mapping[str, Callable[[], object]], calls: int, rounds: int, device: torch.device
) -> dict[str, float]:
    """Milliseconds for each of `calls` calls in a row, as a program sees them: the host's time counts."""

    def repeat(call: Callable[[], object]) -> None:
        for _ in range(calls):
            call()
        synchronize(device)

    synchronize(device)
    repeated = {name: [partial(repeat, call)] for name, call in contenders.items()}
    timings = time_interleaved(repeated, rounds, torch.device("cpu"))
    return {name: timing.milliseconds[0] / calls for name, timing in timings.items()}


def time_steps(
    contenders: Mapping[str, Iterator[Callable[[], object]]], steps: int, device: torch.device
) -> dict[str, list[float]]:
    """Milliseconds on the clock for each of `steps` that differ, since a median would hide those that build something.

    A contender yields its steps, a warm-up first, and may end early. What it does between them is not timed.
    """
    taken: dict[str, list[float]] = {name: [] for name in contenders}

    def take(name: str) -> None:
        if step := next(contenders[name], None):
            synchronize(device)
            started = time.perf_counter()
            step()
            synchronize(device)
            taken[name].append((time.perf_counter() - started) * 1e3)

    time_interleaved({name: [partial(take, name)] for name in contenders}, steps, torch.device("cpu"))
    return {name: milliseconds[1:] for name, milliseconds in taken.items()}


def waits_for_gpu(call: Callable[[], object], milliseconds: float) -> bool:
    """Whether `call` outlasts a delay that is queued before it, which must be longer than its own work on the host."""
    delay_over = torch.cuda.Event()
    torch.cuda._sleep(int(milliseconds * _CYCLES_PER_MILLISECOND))
    delay_over.record()
    call()
    waited = delay_over.query()
    torch.cuda.synchronize()
    return waited


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def measure_ceilings(dtype: torch.dtype, device: torch.device) -> Ceilings:
    """A large matrix product, and a large copy."""
    side = 8192 if device.type == "cuda" else 512
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    (milliseconds,) = time_interleaved({"product": [lambda: left @ right]}, 9, device)["product"].milliseconds
    return Ceilings(2 * side**3 / milliseconds * 1e3, measure_copy_rate(device))


def measure_copy_rate(device: torch.device) -> float:
    """Bytes a second, counting those read and those written."""
    source = torch.randn(1 << 28 if device.type == "cuda" else 1 << 24, device=device)
    target = torch.empty_like(source)
    (milliseconds,) = time_interleaved({"copy": [lambda: target.copy_(source)]}, 9, device)["copy"].milliseconds
    return 2 * source.nbytes / milliseconds * 1e3
