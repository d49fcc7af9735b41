"""Picks the backend for a call."""

from __future__ import annotations

import functools
import importlib
import warnings
from typing import cast

import torch

from layoutc.backends import gathered_sequences
from layoutc.backends.call import Backend

BACKEND_NAMES = ("auto", "hopper", "triton", "staged", "torch")


@functools.cache
def choose_backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    if name == "torch" or (name == "auto" and (device.type != "cuda" or dtype == torch.float64)):
        return gathered_sequences
    obstacle = (why_gluon_cannot_run(device) if name == "hopper" else None) or _why_triton_cannot_run(device, dtype)
    if obstacle is None:
        return cast(Backend, importlib.import_module("layoutc.backends.fused"))
    if name != "auto":
        raise ValueError(f"backend={name!r} cannot run: {obstacle}. backend='torch' runs anywhere.")
    _announce_torch_backend(obstacle)
    return gathered_sequences


@functools.cache
def _announce_torch_backend(obstacle: str) -> None:
    warnings.warn(f"layoutc is using its slower 'torch' backend: {obstacle}", RuntimeWarning, stacklevel=2)


def _why_triton_cannot_run(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "its kernels do not take float64"
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return f"it needs CUDA tensors (or TRITON_INTERPRET=1 from the start of the process), and got {device.type}"
    if torch.version.hip is not None:
        return "its kernels have been validated on NVIDIA GPUs only"
    major, minor = torch.cuda.get_device_capability(device)
    return None if major >= 8 else f"it needs sm_80 or later, and this GPU is sm_{major}{minor}"


def why_gluon_cannot_run(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip is not None:
        return f"it needs an NVIDIA GPU of sm_90, and got {device.type}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) != (9, 0):
        return f"it needs sm_90, and this GPU is sm_{major}{minor}"
    return "Triton's interpreter does not run Gluon kernels" if _is_interpreting() else None


def _is_interpreting() -> bool:
    try:
        import triton
    except ImportError:
        return False
    return bool(triton.knobs.runtime.interpret)
