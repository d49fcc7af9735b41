"""Where the time of one step goes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness.timing import synchronize

_LONGEST_NAME = 90


def kernel_times(step: Callable[[], None], device: torch.device) -> list[dict[str, str]]:
    """A row for each kernel, the slowest first, and one for their sum. On a CPU, operators stand in for kernels."""
    on_gpu = device.type == "cuda"
    synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        step()
        synchronize(device)
    times = [
        (event.self_device_time_total if on_gpu else event.self_cpu_time_total, event.count, event.key)
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    total = sum(each[0] for each in times), sum(each[1] for each in times), "all"
    return [
        {"kernel": name[:_LONGEST_NAME], "launches": str(count), "ms": f"{microseconds / 1e3:.3f}"}
        for microseconds, count, name in [*sorted(times, reverse=True), total]
    ]
