"""What every launcher of Triton kernels needs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from layoutc.kernels.records import Strided

_MOST_PROGRAMS = (1 << 31) - 1


def check_programs(programs: int) -> None:
    if programs > _MOST_PROGRAMS:
        raise ValueError(f"the call needs {programs:,} programs, over CUDA's limit of {_MOST_PROGRAMS:,}")


def strided_of(tensor: Tensor) -> Strided:
    """An axis of one has an arbitrary stride, which must not make Triton compile another kernel."""
    (batch, heads, tokens, dim), strides = tensor.shape, tensor.stride()
    return Strided(
        tensor,
        strides[0] * (batch > 1),
        strides[1] * (heads > 1),
        strides[2] * (tokens > 1),
        strides[3] if dim > 1 else 1,
    )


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
