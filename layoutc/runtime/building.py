"""Compiles the kernels of a call side by side. Most of a compile runs outside the interpreter's lock."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from layoutc.runtime.launching import on_device
from layoutc.runtime.target import COMPILER_OPTIONS, Target
from layoutc.runtime.threads import in_thread

_MOST_THREADS = 8


def build_side_by_side(launcher: Callable[[Target], object], target: Target, device: torch.device) -> None:
    """Runs `launcher`, allocating and launching nothing. A kernel that fails here raises when it is really launched."""

    turns, builds = threading.Semaphore(_MOST_THREADS), []

    def build(kernel: Any, arguments: dict[str, Any]) -> None:
        with turns, on_device(device):
            # Asking for a grid also builds the kernel's launcher, and loads it.
            kernel.run(grid=(1,), warmup=True, **arguments, **COMPILER_OPTIONS)[(1, 1, 1)]

    def start_building(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        hash(kernel)  # Hashes its source here, so that no thread is left with half a hash.
        builds.append(in_thread(build, kernel, arguments))

    try:
        with on_device(device):
            launcher(replace(target, launch=start_building, make=_make_without_memory, allocate=_make_without_memory))
    finally:
        futures.wait(builds)


def _make_without_memory(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    def hollow(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    return function(*(hollow(x) if isinstance(x, Tensor) else x for x in arguments))
