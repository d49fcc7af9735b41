"""Repeats a call's allocations and launches on new tensors, without the Python that decided them.

All that a launcher decides follows from the call's *key*: its numbers, and the form of each of its tensors. When a key
comes a second time, the run is recorded. For that, a launcher must make every tensor and launch through its `Target`.
Only checked calls are recorded, so arguments whose key has a replay need no checking.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from layoutc.lru import LruCache
from layoutc.runtime.launching import on_device
from layoutc.runtime.tables import Holder
from layoutc.runtime.target import Target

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


def launch(
    launcher: Launcher, key: Hashable, tensors: Sequence[Tensor], holder: Holder, target: Target
) -> Sequence[Tensor]:
    """Runs `launcher` on the `tensors` of its key. The second time that a key comes, `holder` gets its replay."""
    with on_device(tensors[0].device):
        if key is None:
            return launcher(target)
        history = holder.derived("replays", lambda: _Histories(_MOST_KEYS)).get(key, _History)
        # A tensor that is given twice would stand for two that may differ later.
        if not history.has_run or len(set(map(id, tensors))) < len(tensors):
            history.has_run = True
            return launcher(target)
        from layoutc.runtime.recording import Recorder, Replay

        if Replay.would_hide_launches():
            return launcher(target)
        recorder = Recorder(tensors, target)
        results = launcher(recorder.target)
    history.replay = _replays[key] = recorder.finish(results)
    return results


class _History:
    has_run = False
    replay: Replay | None = None


class _Histories(LruCache):
    nbytes = 0
