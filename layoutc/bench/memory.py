"""How much memory PyTorch allocates, and how much the machine has left."""

from __future__ import annotations

import gc
import itertools
import math
import os
from collections.abc import Callable
from pathlib import Path

import torch


def allocated_bytes() -> int:
    """On the GPU, once garbage is gone. Zero in a process that has not used one."""
    gc.collect()
    return torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that `call()` holds in tensors at once, beyond what was there before."""
    before = allocated_bytes()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    # The CPU's allocator keeps no count, but tells the profiler of each block that it hands out or takes back.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs its every start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


def free_host_bytes() -> float:
    """Infinite where the system does not say."""
    try:
        fields = dict(line.split(":", 1) for line in Path("/proc/meminfo").read_text().splitlines())
        return int(fields["MemAvailable"].split()[0]) * 1024
    except (OSError, KeyError):
        return math.inf
