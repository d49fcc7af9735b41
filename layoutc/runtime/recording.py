"""Writes one run of a launcher down as a list of steps. Each calls a function on some *slots*, and fills another.

The slots begin with the call's values and the stream. The rest hold constants, and the tensors that the steps make.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from triton import knobs
from triton.runtime import driver

from layoutc.runtime.c_launcher import launcher_by_address
from layoutc.runtime.launching import on_device
from layoutc.runtime.tables import DeviceTables, is_table
from layoutc.runtime.target import Target

# The function, what takes its arguments from the slots, the slot of its result, and the slots that it uses last.
_Step = tuple[Callable[..., Any], Callable[[list[Any]], Sequence[Any]], int, list[int]]


class _Thread(threading.local):
    # The device whose context `on_device` has bound to this thread.
    bound_index: int | None = None


_thread = _Thread()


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

    def run(self, values: Sequence[Any]) -> Sequence[Tensor]:
        index, stream = self._index, 0
        if index is not None:
            if not _thread.bound_index == index == torch.cuda.current_device():
                with on_device(self._tables.device):
                    _thread.bound_index = index
                    return self.run(values)
            if stream := driver.active.get_current_stream(index):
                self._tables.mark_used()  # They are allocated on the default stream, and it cannot be captured.
        slots = [*values, stream, *self._later_slots]
        for function, take, result, spent in self._steps:
            slots[result] = function(*take(slots))
            for slot in spent:
                slots[slot] = None
        return self._results(slots)


class Recorder:
    """Give `target` to a launcher, and its results to `finish`."""

    def __init__(self, values: Sequence[Any], target: Target) -> None:
        self.target = dataclasses.replace(target, launch=self._launch, make=self._make)
        self._real, self._tables, self._stream = target, DeviceTables(values[0].device), len(values)
        # Weak, so that recording holds no more memory than an ordinary run.
        self._slot_of = WeakIdKeyDictionary({x: slot for slot, x in enumerate(values) if isinstance(x, Tensor)})
        self._later_slots: list[Any] = []
        self._steps: list[_Step] = []
        self._last_uses: dict[int, _Step] = {}

    def finish(self, results: Sequence[Tensor]) -> Replay:
        kept = [self._slot_for(result) for result in results]
        for slot, (*_, spent) in self._last_uses.items():
            # What only the last step uses is dropped with the slots.
            if slot not in kept and spent is not self._steps[-1][-1]:
                spent.append(slot)
        return Replay(self._steps, self._later_slots, kept, self._tables)

    def _make(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        made = function(*arguments)
        # Whether a conversion returns its own argument follows from the key too.
        if not any(made is argument for argument in arguments):
            self._slot_of[made] = self._add_step(function, [self._slot_for(argument) for argument in arguments])
        return made

    def _launch(self, kernel: Any, programs: int, arguments: dict[str, Any]) -> Any:
        compiled, slots = self._real.launch(kernel, programs, arguments), list[int]()
        fill = self._filler(tuple(arguments[name] for name in kernel.arg_names), slots)
        if compiled is None:
            launch = _interpreted(self._real, kernel, programs, fill)
        else:
            launch = launcher_by_address(compiled, programs, fill)
        self._add_step(launch, [self._stream, *slots])
        return compiled

    def _filler(self, value: Any, slots: list[int]) -> Callable[[Sequence[Any]], Any]:
        """Makes the like of `value` from stand-ins for its tensors. Adds the slots of those to `slots`."""
        if isinstance(value, Tensor):
            slots.append(self._slot_for(value))
            return operator.itemgetter(len(slots) - 1)
        if hasattr(value, "block_shape"):  # Triton and Gluon each have their own class of descriptors.
            base, bare = self._filler(value.base, slots), _rebased(value, None)
            return lambda tensors: _rebased(bare, base(tensors))
        before = len(slots)
        items = [self._filler(item, slots) for item in value] if isinstance(value, tuple) else []
        if len(slots) == before:
            return lambda tensors: value
        build = getattr(type(value), "_make", tuple)
        return lambda tensors: build([item(tensors) for item in items])

    def _slot_for(self, value: Any) -> int:
        if isinstance(value, Tensor) and not is_table(value):
            assert value in self._slot_of, "a launcher made a tensor without `Target.make`"
            return self._slot_of[value]
        if isinstance(value, Tensor):
            self._tables.borrow([value])
        self._later_slots.append(value)
        return self._stream + len(self._later_slots)

    def _add_step(self, function: Callable[..., Any], slots: list[int]) -> int:
        made = [slot for slot in slots if slot > self._stream and self._later_slots[slot - self._stream - 1] is None]
        self._steps.append((function, _taker(slots), result := self._slot_for(None), []))
        self._last_uses |= dict.fromkeys(made, self._steps[-1])
        return result


def _taker(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return operator.itemgetter(*slots) if len(slots) > 1 else lambda held: [held[slot] for slot in slots]


def _rebased(descriptor: Any, base: Any) -> Any:
    """Copying skips the constructor's checks, which want a real tensor."""
    copied = copy.copy(descriptor)
    copied.base = base
    return copied


def _interpreted(target: Target, kernel: Any, programs: int, fill: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *tensors: target.launch(kernel, programs, dict(zip(kernel.arg_names, fill(tensors), strict=True)))
