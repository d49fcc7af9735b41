"""Writes one run of a launcher down as a Python function without branches, such as

    def steps(stream, t0, t1, t2):
        t3 = c0(c1, c2, c3)
        c4(stream, t0.data_ptr(), t1.data_ptr(), t2.data_ptr(), t3.data_ptr())
        return (t3, )

Each `t` is a tensor of the run, and each `c` a value that is the same in every run.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from triton import knobs
from triton.runtime import driver

from layoutc.backends.direct_launch import direct_launch
from layoutc.backends.launching import on_device
from layoutc.backends.tables import DeviceTables, is_table
from layoutc.backends.target import Target

_ALLOCATORS = (torch.empty, torch.empty_like, Tensor.new_empty)
# What Inductor's code allocates with, on the current device. It skips the dispatcher, and takes half the time.
_guards: Any = torch._C._dynamo.guards
_EMPTY_STRIDED = {"cuda": _guards._empty_strided_cuda, "cpu": _guards._empty_strided_cpu}


class _Thread(threading.local):
    # The device whose context `on_device` has bound to this thread.
    bound_index: int | None = None


_thread = _Thread()


class Replay:
    def __init__(self, steps: Callable[..., Any], device: torch.device, tables: list[Tensor]) -> None:
        self._steps, self._device = steps, device
        self._index = device.index if device.type == "cuda" else None
        # The steps know these by their addresses alone.
        self._tables = DeviceTables(device)
        self._tables.borrow(tables)

    @staticmethod
    def would_hide_launches() -> bool:
        """Whether a profiler or a debugger has asked Triton to report launches, or to build other kernels."""
        runtime = knobs.runtime
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        has_hooks = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
        return bool(has_hooks or runtime.debug or knobs.compilation.instrumentation_mode)

    def run(self, *inputs: Tensor) -> Any:
        index = self._index
        if index is None:
            return self._steps(0, *inputs)
        stream = driver.active.get_current_stream(index)
        if _thread.bound_index == index == torch.cuda.current_device():
            if stream:  # Tables are allocated on the default stream, and it cannot be captured.
                self._tables.mark_used()
            return self._steps(stream, *inputs)
        with on_device(self._device):
            _thread.bound_index = index
            self._tables.mark_used()
            return self._steps(stream, *inputs)


class Recorder:
    """Give `target` to a launcher, and its results to `finish`."""

    def __init__(self, inputs: Sequence[Tensor], target: Target) -> None:
        self.target = dataclasses.replace(target, launch=self._launch, make=self._make)
        self._real, self._device = target, inputs[0].device
        # Weak, so that recording holds no more memory than an ordinary run.
        self._names = WeakIdKeyDictionary()
        self._tensor_count = 0
        self._parameters = [self._name(tensor) for tensor in inputs]
        self._steps = _Source()
        self._tables: list[Tensor] = []
        self._last_lines: dict[str, int] = {}

    def finish(self, results: tuple[Tensor, ...]) -> Replay:
        lines = self._steps.lines
        lines.append(f"return {self._spell(results)}")
        for name, line in self._last_lines.items():
            if line < len(lines) - 1 and name not in self._parameters:
                lines[line] += f"; del {name}"
        return Replay(self._steps.define(["stream", *self._parameters]), self._device, self._tables)

    def _make(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        with _Makers() as makers:
            made = function(*arguments)
        # Whether a conversion returns its own argument follows from the signature too.
        if any(made is argument for argument in arguments):
            return made
        if len(makers.seen) == 1 and makers.seen[0] in _ALLOCATORS and made.device.type in _EMPTY_STRIDED:
            function, arguments = _EMPTY_STRIDED[made.device.type], (tuple(made.shape), made.stride(), made.dtype)
        call = self._steps.call(function, map(self._spell, arguments))
        self._steps.lines.append(f"{self._name(made)} = {call}")
        return made

    def _launch(self, kernel: Any, programs: int, arguments: dict[str, Any]) -> Any:
        compiled = self._real.launch(kernel, programs, arguments)
        values = tuple(arguments[name] for name in kernel.arg_names)
        if compiled is None:
            interpret = functools.partial(_interpret, self._real.launch, kernel, programs)
            self._steps.lines.append(self._steps.call(interpret, map(self._spell, values)))
            return None
        source, names = _Source(), list[str]()
        source.lines.append(f"return {self._spell_by_address(values, source, names)}")
        launch = direct_launch(compiled, programs, source.define(names))
        self._steps.lines.append(self._steps.call(launch, ["stream", *(f"{name}.data_ptr()" for name in names)]))
        return compiled

    def _spell(self, value: Any) -> str:
        """An expression for the like of `value` in a later run."""
        steps = self._steps
        if all(map(is_table, tensors := _tensors_in(value))):
            self._tables += tensors
            return steps.constant(value)
        if isinstance(value, Tensor):
            return self._use(value)
        if _is_descriptor(value):
            return steps.call(_rebuilder(value), [self._spell(value.base)])
        items = _tuple_of(map(self._spell, value))
        return items if type(value) is tuple else steps.call(getattr(value, "_make", type(value)), [items])

    def _spell_by_address(self, value: Any, source: _Source, names: list[str]) -> str:
        """As `_spell`, where names stand for addresses. Adds those that it uses to `names`."""
        if not _tensors_in(value):
            return source.constant(value)
        if _is_descriptor(value):
            base = source.call(_Address, [self._spell_by_address(value.base, source, names)])
            return source.call(_rebuilder(value), [base])
        if not isinstance(value, Tensor):
            return _tuple_of(self._spell_by_address(item, source, names) for item in value)
        if is_table(value):
            self._tables.append(value)
            return source.constant(value.data_ptr())
        if (name := self._use(value)) not in names:
            names.append(name)
        return name

    def _name(self, tensor: Tensor) -> str:
        name = self._names[tensor] = f"t{self._tensor_count}"
        self._tensor_count += 1
        return name

    def _use(self, tensor: Tensor) -> str:
        assert tensor in self._names, "a launcher made a tensor without `Target.make`"
        name: str = self._names[tensor]
        self._last_lines[name] = len(self._steps.lines)
        return name


class _Source:
    """The body of a function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._constants: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def call(self, function: Callable[..., Any], arguments: Iterable[str]) -> str:
        return self.constant(function) + _tuple_of(arguments)

    def define(self, parameters: Iterable[str]) -> Callable[..., Any]:
        defined: dict[str, Any] = {}
        exec(_compiled("\n    ".join([f"def steps{_tuple_of(parameters)}:", *self.lines])), self._constants, defined)
        return defined["steps"]


class _Address(int):
    """Stands for a descriptor's tensor."""

    def data_ptr(self) -> int:
        return int(self)


class _Makers(TorchFunctionMode):
    """Lists the functions of torch that return a tensor meanwhile."""

    def __init__(self) -> None:
        self.seen: list[Callable[..., Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.seen.append(func)
        return result


def _is_descriptor(value: Any) -> bool:
    """Triton and Gluon each have their own class."""
    return hasattr(value, "block_shape") and hasattr(value, "base")


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else [value.base] if _is_descriptor(value) else []


def _tuple_of(expressions: Iterable[str]) -> str:
    return f"({''.join(f'{expression}, ' for expression in expressions)})"


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Runs that differ in their numbers alone, as the steps of decoding do, have the same source."""
    return compile(source, "<layoutc replay>", "exec")


def _rebuilder(descriptor: Any) -> Callable[[Any], Any]:
    """Gives the same descriptor on another base, without the constructor's checks, which this one has passed."""
    kind, fields = type(descriptor), vars(descriptor) | {"base": None}

    def rebuild(base: Any) -> Any:
        rebuilt = object.__new__(kind)
        rebuilt.__dict__ = fields | {"base": base}
        return rebuilt

    return rebuild


def _interpret(launch: Callable[..., Any], kernel: Any, programs: int, *values: Any) -> None:
    launch(kernel, programs, dict(zip(kernel.arg_names, values, strict=True)))
