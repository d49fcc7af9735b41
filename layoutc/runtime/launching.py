"""What every launcher of Triton kernels needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

_MOST_PROGRAMS = (1 << 31) - 1


def check_programs(programs: int) -> None:
    if programs > _MOST_PROGRAMS:
        raise ValueError(f"the call needs {programs:,} programs, over CUDA's limit of {_MOST_PROGRAMS:,}")


def count_programs(copies: int, items: int, resident: int | None = None) -> int:
    """For `copies` of each item. So many `resident` programs would share them, and each take one ticket too many."""
    check_programs(copies * items + (resident or 0))
    return copies * items if resident is None else min(copies * items, resident)


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, wherever the tensors are."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):
        # Descriptors are encoded before a launch binds a context, and a new thread has none until this call.
        torch.cuda.set_device(device)
        yield
