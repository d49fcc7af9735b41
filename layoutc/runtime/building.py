"""Compiles the kernels of a call side by side. Most of a compile runs outside the interpreter's lock."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from concurrent import futures
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from layoutc.codegen.hashing import hash_callees_first
from layoutc.runtime.launching import on_device
from layoutc.runtime.target import COMPILER_OPTIONS, Target
from layoutc.runtime.threads import in_thread

_MOST_THREADS = 8


def build_side_by_side(launcher: Callable[[Target], object], target: Target, device: torch.device) -> None:
    """Runs `launcher`, allocating and launching nothing. A kernel that fails here raises when it is really launched."""
    turns, builds = threading.Semaphore(_MOST_THREADS), dict[Hashable, futures.Future[None]]()

    def build(kernel: Any, arguments: dict[str, Any]) -> None:
        with turns, on_device(device):
            # Asking for a grid also builds the kernel's launcher, and loads it.
            kernel.run(grid=(1,), warmup=True, **arguments, **COMPILER_OPTIONS)[(1, 1, 1)]

    def start_building(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        # Hashing the kernel here reads its source, so that no thread is left with half a hash.
        hash_callees_first(kernel)
        if (key := _variant_of(kernel, arguments)) not in builds:
            builds[key] = in_thread(build, kernel, arguments)

    hollow = replace(target, make=_make_without_memory, allocate=_make_without_memory)
    try:
        with on_device(device):
            launcher(replace(hollow, launch=start_building, only_builds=True))
    finally:
        futures.wait(builds.values())


def _variant_of(kernel: Any, arguments: dict[str, Any]) -> Hashable:
    """About what Triton tells builds apart by. Two that this confuses cost only a later compile."""

    def form(value: Any) -> object:
        if isinstance(value, Tensor):
            return value.dtype
        if isinstance(value, tuple):
            return tuple(map(form, value))
        if isinstance(value, int):
            return value == 1, value % 16 == 0
        return repr(value.value) if hasattr(value, "value") else value if callable(value) else type(value)

    unspecialised = getattr(kernel, "do_not_specialize", ())
    return kernel, *(form(value) for name, value in arguments.items() if name not in unspecialised)


def _make_without_memory(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    def hollow(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    return function(*(hollow(x) if isinstance(x, Tensor) else x for x in arguments))
