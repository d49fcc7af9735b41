"""Launches a compiled kernel on new addresses, past the Python that Triton runs around its C launcher.

That Python flattens the arguments and encodes the descriptors, which takes longer than the launch. What it hands the C
launcher follows from the stream and the addresses, and torch's allocator returns the same addresses step after step.
So it runs once for each set of them, and its result is kept, without being looked into: it differs between Tritons.
"""

from __future__ import annotations

import copy
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

_overheard = threading.local()
_address_of = Tensor.data_ptr


class _Address(int):
    """Stands for a tensor, in a descriptor too."""

    def data_ptr(self) -> int:
        return int(self)


def launcher_by_value(compiled: Any, fill: Callable[..., tuple[Any, ...]]) -> Callable[..., None]:
    """A function of the number of programs, the stream, and the values from which `fill` gives the arguments."""
    return functools.partial(_through, compiled.run, compiled, fill)


def launcher_by_address(compiled: Any, programs: int, fill: Callable[..., tuple[Any, ...]]) -> Callable[..., None]:
    """The same for so many `programs`, where the values are all tensors. `fill` gets stand-ins for them."""
    if (parts := _take_apart(compiled.run)) is None:
        return functools.partial(launcher_by_value(compiled, fill), programs)
    c_launcher, rehearse = parts[0], functools.partial(_through, parts[1], compiled, fill, programs)
    return lambda stream, *tensors: c_launcher(*_c_arguments(rehearse, stream, *map(_address_of, tensors)))


def _through(run: Callable[..., None], compiled: Any, fill: Any, programs: int, stream: int, *values: Any) -> None:
    # As `CompiledKernel.__getitem__` calls it, less the hooks.
    run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *fill(values))


@functools.lru_cache(maxsize=2048)
def _c_arguments(rehearse: Callable[..., None], stream: int, *addresses: int) -> tuple[Any, ...]:
    rehearse(stream, *map(_Address, addresses))
    return _overheard.arguments


def _overhear(*arguments: Any) -> None:
    _overheard.arguments = arguments


def _take_apart(run: Any) -> tuple[Callable[..., None], Callable[..., None]] | None:
    """The C launcher, and a copy of `run` that calls `_overhear` instead.

    None if `run` allocates scratch memory for each launch, or is not built as in the Tritons that this was written for.
    """
    if getattr(run, "global_scratch_size", None) != 0 or getattr(run, "profile_scratch_size", None) != 0:
        return None
    launch, stand_in = getattr(run, "launch", None), _overhear
    # For a kernel that takes descriptors, the C launcher is wrapped in a closure.
    if isinstance(launch, types.FunctionType) and "launcher" in launch.__code__.co_freevars:
        cells = dict(zip(launch.__code__.co_freevars, launch.__closure__ or (), strict=True))
        replaced = cells | {"launcher": types.CellType(_overhear)}
        stand_in = types.FunctionType(launch.__code__, launch.__globals__, closure=tuple(replaced.values()))
        launch = cells["launcher"].cell_contents
    if not isinstance(launch, types.BuiltinFunctionType):
        return None
    rehearsal = copy.copy(run)
    rehearsal.launch = stand_in
    return launch, rehearsal
