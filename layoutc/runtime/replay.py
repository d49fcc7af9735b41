"""Repeats a call's allocations and launches on new tensors, without the Python that decided them.

All that a launcher decides follows from the call's *key*: its numbers, and the form of each of its tensors. When a key
comes a second time, the run is recorded. For that, a launcher must make every tensor and launch through its `Target`.
Only checked calls are recorded, so arguments whose key has a replay need no checking.

Calls on sequences also have a *loose* key, which nearby lengths share. Its replay works out anew whatever the launcher
passed through `Target.derive`. All else that the launcher decides must follow from the loose key.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from layoutc.lru import LruCache
from layoutc.runtime.launching import on_device
from layoutc.runtime.tables import Holder
from layoutc.runtime.target import Target
from layoutc.schedule.fitting import rounded_up

if TYPE_CHECKING:
    from layoutc.runtime.recording import Replay

Launcher = Callable[[Target], Sequence[Tensor]]
# The types of a call's values, and those that are no tensors. True, 1 and 1.0 are equal, but not to the checks.
Signature = tuple[tuple[type, ...], tuple[Any, ...]]

PLAIN_TENSORS = {Tensor, torch.nn.Parameter}
# Triton specialises a kernel on whether each pointer is a multiple of this.
_ALIGNMENT = 16
# For one layout, which all the layers of a model may share, forward and backward.
_MOST_KEYS = 512
# Where lengths change, a key is likely to come once for each layer and never again, which repays no recording.
_RUNS_WORTH_A_RECORDING = 128
# Triton passes larger strides in 64 bits. The room is for those of tensors that are made like these.
_LARGEST_LOOSE_EXTENT = 1 << 30

# Weak, since a replay belongs to the layout whose tables it holds.
_replays: weakref.WeakValueDictionary[Hashable, Replay] = weakref.WeakValueDictionary()


def split(values: tuple[Any, ...], tensor_count: int) -> tuple[Signature, list[Tensor]]:
    """The first `tensor_count` values are each a tensor or None. `join` undoes this."""
    return (tuple(map(type, values)), values[tensor_count:]), [x for x in values[:tensor_count] if x is not None]


def join(signature: Signature, tensors: Iterable[Tensor]) -> tuple[Any, ...]:
    (types, numbers), remaining = signature, iter(tensors)
    return *(None if kind is NoneType else next(remaining) for kind in types[: -len(numbers)]), *numbers


def key_of(signature: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    """All that a launcher may know of a call, checked or not. None if a replay cannot take one of the tensors."""
    key = [signature]
    try:
        for x in tensors:
            if type(x) not in PLAIN_TENSORS or x.is_neg():
                return None
            key += x.shape, x.stride(), (dtype := x.dtype), x.device, x.data_ptr() % _ALIGNMENT, x.requires_grad
            if dtype is torch.float32:
                key.append(torch.backends.cuda.matmul.fp32_precision)
    except RuntimeError:  # It is sparse, nested or batched, and has no strides or no address.
        return None
    return tuple(key)


def find(key: Hashable) -> Replay | None:
    try:
        found = _replays.get(key)
    except TypeError:  # An unchecked number has no hash.
        return None
    return None if found is None or found.would_hide_launches() else found


def loose_key_of(signature: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    """Of checked tensors. It keeps what Triton specialises a kernel on, for their strides and for a dense copy's."""
    key: list[Any] = [
        signature,
        torch.backends.cuda.matmul.fp32_precision if tensors[0].dtype is torch.float32 else None,
    ]
    for x in tensors:
        shape, strides = x.shape, x.stride()
        if max(x.numel(), *strides, 0) >= _LARGEST_LOOSE_EXTENT:
            return None
        key += x.dtype, x.device, x.data_ptr() % _ALIGNMENT == 0, *map(rounded_up, shape)
        # Kernels take only the address of what has one value for each query, or for each sequence.
        if len(shape) in (2, 4):
            key += [stride if stride < 2 else -math.gcd(stride, _ALIGNMENT) for stride in strides]
        if len(shape) == 4 and (strides[3] != 1 or shape[3] % _ALIGNMENT):
            key += *(math.gcd(size, _ALIGNMENT) for size in shape), *sorted(range(4), key=strides.__getitem__)
    return tuple(key)


class Loose(NamedTuple):
    """`lengths` is what a launcher derives from, besides the tensors."""

    key: Hashable
    lengths: object


def launch(
    launcher: Launcher, key: Hashable, loose: Loose | None, tensors: Sequence[Tensor], holder: Holder, target: Target
) -> Sequence[Tensor]:
    """Runs `launcher` on the `tensors` of its keys, either of which may be None. `holder` keeps their replays."""
    histories = holder.derived("replays", lambda: _Histories(_MOST_KEYS))
    exact, near = (_History() if each is None else histories.get(each, _History) for each in (key, loose and loose.key))
    exact.runs, near.runs = exact.runs + 1, near.runs + 1
    inputs, is_worth_recording = [*tensors, loose and loose.lengths], exact.runs > 1
    if near.replay is not None and not near.replay.would_hide_launches():
        is_worth_recording = exact.runs > _RUNS_WORTH_A_RECORDING
        if not is_worth_recording:
            return near.replay.run(inputs)
    # A tensor that is given twice would stand for two that may differ later.
    may_record = (is_worth_recording or near.runs > 1) and len(set(map(id, tensors))) == len(tensors)
    from layoutc.runtime.recording import Recorder, Replay

    with on_device(tensors[0].device):
        if not may_record or Replay.would_hide_launches():
            return launcher(target)
        recorder = Recorder(tensors if is_worth_recording else inputs, target, loose=not is_worth_recording)
        results = launcher(recorder.target)
    if is_worth_recording:
        exact.replay = _replays[key] = recorder.finish(results)
    else:
        near.replay = recorder.finish(results)
    return results


class _History:
    runs = 0
    replay: Replay | None = None


class _Histories(LruCache):
    nbytes = 0
