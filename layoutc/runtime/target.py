"""The card that the fused kernels are launched for."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from layoutc.codegen.hashing import hash_callees_first
from layoutc.runtime.launching import check_programs
from layoutc.schedule.settings import (
    HopperKernel,
    HopperSettings,
    Kernel,
    Settings,
    recorded_hopper_settings,
    recorded_settings,
)

# Triton 3.9 warns that it will stop fusing multiplications and additions by default.
COMPILER_OPTIONS = {"enable_fp_fusion": True}


def _launch(kernel: Any, programs: int, arguments: dict[str, Any]) -> Any:
    """Returns the compiled kernel."""
    hash_callees_first(kernel)
    return kernel[(programs,)](**arguments, **COMPILER_OPTIONS)


@dataclass(frozen=True)
class Target:
    """Tests and tuning replace `settings` to try others, and `launch` to compile for a card that is not there."""

    capability: int
    multiprocessors: int
    # The name of a real card, and whether it can run the Hopper kernels.
    card: str | None = None
    runs_gluon: bool = False
    settings: Callable[[Kernel, int, int, int], tuple[Settings, ...]] = recorded_settings
    hopper_settings: Callable[[HopperKernel, int], HopperSettings] = recorded_hopper_settings
    launch: Callable[[Any, int, dict[str, Any]], Any] = _launch
    # `make(function, *arguments)` returns `function(*arguments)`, a tensor. `replay` says why launchers go through it.
    make: Callable[..., Any] = operator.call
    # The same, for a tensor whose values are left unset. The first argument is a tensor on its device.
    allocate: Callable[..., Any] = operator.call
    # The same, for whatever follows from a length or a stride: a kernel's argument, a size or a number of programs.
    derive: Callable[..., Any] = operator.call
    # `launch` starts to compile its kernel, and runs nothing.
    only_builds: bool = False


def launch_named(
    target: Target, kernel: Any, programs: int, *arguments: dict[str, Any], warps: int = 4, **more: Any
) -> None:
    """With those of the arguments that the kernel names."""
    check_programs(programs)
    known = {name: value for each in (*arguments, more) for name, value in each.items()}
    target.launch(kernel, programs, {name: known[name] for name in kernel.arg_names} | {"num_warps": warps})


@functools.cache
def target_of(device: torch.device) -> Target:
    import triton

    if triton.knobs.runtime.interpret:
        _mend_interpreter()
        return Target(capability=90, multiprocessors=1)
    card = torch.cuda.get_device_properties(device)
    capability = card.major * 10 + card.minor
    return Target(capability, card.multi_processor_count, card.name, runs_gluon=capability == 90)


@functools.cache
def _mend_interpreter() -> None:
    """Under NumPy 2.4, Triton 3.6's interpreter cannot run a loop whose bounds are tensors. Later ones can."""
    import triton

    if not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
