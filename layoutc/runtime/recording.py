"""Writes one run of a launcher down as a list of steps. Each calls a function on some *slots*, and fills another.

The slots begin with the call's inputs and the stream. The rest hold constants, and what the steps make.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from triton import knobs

from layoutc.runtime.c_launcher import launcher_by_address, launcher_by_value
from layoutc.runtime.launching import on_device
from layoutc.runtime.tables import DeviceTables, is_table
from layoutc.runtime.target import Target

# The function, what takes its arguments from the slots, the slot of its result, and the slots that it uses last.
_Step = tuple[Callable[..., Any], Callable[[list[Any]], Sequence[Any]], int, list[int]]
_Filler = Callable[[Sequence[Any]], Any]


class _Thread(threading.local):
    # The device whose context `on_device` has bound to this thread.
    bound_index: int | None = None


_thread = _Thread()


class _Size(int):
    """A derived number, which can be told from an equal constant."""

    def _refuse(self, _: object) -> Any:
        raise AssertionError("a launcher computed with a length without its `Target`, and a replay would not follow")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = _refuse


class Replay:
    def __init__(self, steps: list[_Step], later_slots: list[Any], results: list[int], tables: DeviceTables) -> None:
        self._steps, self._later_slots, self._results, self._tables = steps, later_slots, _taker(results), tables
        self._index = tables.device.index if tables.device.type == "cuda" else None

    @staticmethod
    def would_hide_launches() -> bool:
        """Whether a profiler or a debugger has asked Triton to report launches, or to build other kernels."""
        runtime = knobs.runtime
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        has_hooks = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
        return bool(has_hooks or runtime.debug or knobs.compilation.instrumentation_mode)

    def run(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        index, stream = self._index, 0
        if index is not None:
            if not _thread.bound_index == index == torch._C._cuda_getDevice():
                with on_device(self._tables.device):
                    _thread.bound_index = index
                    return self.run(inputs)
            # The default stream cannot be captured.
            if (stream := torch._C._cuda_getCurrentRawStream(index)) or stream not in self._tables.marked_streams:
                self._tables.mark_used()
        slots = [*inputs, stream, *self._later_slots]
        for function, take, result, spent in self._steps:
            slots[result] = function(*take(slots))
            for slot in spent:
                slots[slot] = None
        return self._results(slots)


class Recorder:
    """Give `target` to a launcher, and its results to `finish`. A `loose` recording serves other lengths too."""

    def __init__(self, inputs: Sequence[Any], target: Target, loose: bool) -> None:
        self.target = dataclasses.replace(target, launch=self._launch, make=self._make, allocate=self._allocate)
        if loose:
            self.target = dataclasses.replace(self.target, allocate=self._make, derive=self._derive)
        self._real, self._loose = target, loose
        self._tables, self._stream = DeviceTables(inputs[0].device), len(inputs)
        # Weak, so that recording holds no more memory than an ordinary run.
        self._slot_of = WeakIdKeyDictionary({x: slot for slot, x in enumerate(inputs) if isinstance(x, Tensor)})
        # The other values that vary, by their ids, and those that have been derived, by how.
        self._varying = {id(x): (slot, x) for slot, x in enumerate(inputs) if not isinstance(x, Tensor)}
        self._derived: dict[Hashable, Any] = {}
        self._later_slots: list[Any] = []
        # Each one's function, the slots of its arguments, and that of its result.
        self._steps: list[tuple[Callable[..., Any], list[int], int]] = []

    def finish(self, results: Sequence[Tensor]) -> Replay:
        kept, made = [self._slot_for(result) for result in results], {result for *_, result in self._steps}
        derived = {self._varying[id(value)][0] for value in self._derived.values()}
        # What a later step or the caller reads. Whatever the last step uses is dropped with the slots.
        needed, steps = set(kept), list[_Step]()
        for function, slots, result in reversed(self._steps):
            if result in needed or result not in derived:
                spent = [slot for slot in dict.fromkeys(slots) if slot not in needed and slot in made]
                steps.append((function, _taker(slots), result, spent if steps else []))
                needed.update(slots)
        # These hold tensors, and the recorder is in a cycle with its target.
        self._varying.clear()
        self._derived.clear()
        return Replay(steps[::-1], self._later_slots, kept, self._tables)

    def _make(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        made = function(*map(_plain, arguments))
        # Whether a conversion returns its own argument follows from the key.
        if not any(made is argument for argument in arguments):
            self._slot_of[made] = self._add_step(function, [self._slot_for(argument) for argument in arguments])
        return made

    def _derive(self, function: Callable[..., Any], *arguments: Any) -> Any:
        slots = list(map(self._varying_slot, arguments))
        if not any(slots):
            return function(*arguments)
        how = (function, *((*slot,) or (None, argument) for slot, argument in zip(slots, arguments, strict=True)))
        if how not in self._derived:
            value = function(*map(_plain, arguments))
            self._derived[how] = value = _Size(value) if isinstance(value, int) else value
            self._varying[id(value)] = self._add_step(function, list(map(self._slot_for, arguments))), value
        return self._derived[how]

    def _varying_slot(self, value: Any) -> list[int]:
        """Empty for a constant."""
        if isinstance(value, Tensor) and not is_table(value):
            assert value in self._slot_of, "a launcher made a tensor without its `Target`"
            return [self._slot_of[value]]
        return [self._varying[id(value)][0]] if id(value) in self._varying else []

    def _allocate(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        made = function(*arguments)
        form, like = (made.shape, made.stride(), made.dtype), arguments[0]
        # These are the quickest ways to allocate.
        if form == (like.shape, like.stride(), like.dtype):
            step = self._add_step(torch.empty_like, [self._slot_for(like)])
        else:
            step = self._add_step(
                functools.partial(torch.empty_strided, *form[:2], dtype=form[2], device=like.device), []
            )
        self._slot_of[made] = step
        return made

    def _launch(self, kernel: Any, programs: int, arguments: dict[str, Any]) -> Any:
        plain = {name: _plain(value) for name, value in arguments.items()}
        compiled, slots = self._real.launch(kernel, int(programs), plain), list[int]()
        _, fill = self._template(tuple(arguments[name] for name in kernel.arg_names), slots, compiled is not None)
        assert fill is not None
        if compiled is None or self._loose:
            launch = _interpreted(self._real, kernel, fill) if compiled is None else launcher_by_value(compiled, fill)
            self._add_step(launch, [self._slot_for(programs), self._stream, *slots])
        else:
            self._add_step(launcher_by_address(compiled, programs, fill), [self._stream, *slots])
        return compiled

    def _template(self, value: Any, slots: list[int], by_address: bool) -> tuple[Any, _Filler | None]:
        """`value` without the parts that vary, and what puts those in. Adds their slots to `slots`."""
        if isinstance(value, Tensor) and is_table(value):
            self._tables.borrow([value])
            return value.data_ptr() if by_address else value, None
        if slot := self._varying_slot(value):
            slots += slot
            return None, operator.itemgetter(len(slots) - 1)
        if hasattr(value, "block_shape"):  # Triton and Gluon each have their own class of descriptors.
            slots.append(self._slot_for(value.base))
            return None, functools.partial(_rebased, type(value), vars(value) | {"base": None}, len(slots) - 1)
        if not isinstance(value, tuple):
            return value, None
        parts = [self._template(item, slots, by_address) for item in value]
        build, fixed = getattr(type(value), "_make", tuple), [item for item, _ in parts]
        fillers = [(nth, fill) for nth, (_, fill) in enumerate(parts) if fill is not None]
        return (None, functools.partial(_filled, build, fixed, fillers)) if fillers else (build(fixed), None)

    def _slot_for(self, value: Any) -> int:
        if slot := self._varying_slot(value):
            return slot[0]
        if isinstance(value, Tensor):
            self._tables.borrow([value])
        assert _plain(value) is value, "a length is hidden in a tuple"
        self._later_slots.append(value)
        return self._stream + len(self._later_slots)

    def _add_step(self, function: Callable[..., Any], slots: list[int]) -> int:
        self._steps.append((function, slots, result := self._slot_for(None)))
        return result


def _plain(value: Any) -> Any:
    """As Triton takes it."""
    if isinstance(value, tuple) and any(isinstance(item, _Size) for item in value):
        return getattr(type(value), "_make", tuple)(map(_plain, value))
    return int(value) if isinstance(value, _Size) else value


def _taker(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _filled(build: Any, fixed: list[Any], fillers: list[tuple[int, _Filler]], tensors: Sequence[Any]) -> Any:
    items = fixed.copy()
    for nth, fill in fillers:
        items[nth] = fill(tensors)
    return build(items)


def _rebased(kind: type, fields: dict[str, Any], nth: int, tensors: Sequence[Any]) -> Any:
    """Skips the constructor's checks, which want a real tensor."""
    descriptor: Any = object.__new__(kind)
    descriptor.__dict__ = fields | {"base": tensors[nth]}
    return descriptor


def _interpreted(target: Target, kernel: Any, fill: Callable[..., Any]) -> Callable[..., Any]:
    def launch(programs: int, _: int, *values: Any) -> Any:
        return target.launch(kernel, programs, dict(zip(kernel.arg_names, fill(values), strict=True)))

    return launch
