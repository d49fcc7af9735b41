"""Whether the Triton and Gluon kernels can run on a device."""

from __future__ import annotations

import functools
import warnings

import torch

BACKEND_NAMES = ("auto", "hopper", "triton", "staged", "torch")


@functools.cache
def runs_kernels(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    """False for plain PyTorch. A backend that is named and cannot run raises."""
    if backend == "torch" or (backend == "auto" and (device.type != "cuda" or dtype == torch.float64)):
        return False
    obstacle = (why_gluon_cannot_run(device) if backend == "hopper" else None) or _why_triton_cannot_run(device, dtype)
    if obstacle is not None:
        if backend != "auto":
            raise ValueError(f"backend={backend!r} cannot run: {obstacle}. backend='torch' runs anywhere.")
        announce(f"its slower 'torch' backend: {obstacle}")
    return obstacle is None


@functools.cache
def announce(second_choice: str) -> None:
    warnings.warn(f"layoutc is using {second_choice}", RuntimeWarning, stacklevel=2)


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
