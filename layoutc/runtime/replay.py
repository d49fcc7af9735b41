"""Repeats a call's allocations and launches on new tensors, without the Python that decided them.

All that a launcher decides follows from the call's *key*: its numbers, and the form of each of its tensors. When a key
comes a second time, the run is recorded. For that, a launcher must make every tensor and launch through its `Target`.
Only checked calls are recorded, so arguments whose key has a replay need no checking.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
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

PLAIN_TENSORS = {Tensor, torch.nn.Parameter}
# Values of other types may change while they stay equal to themselves.
_RECORDED_TYPES = {type(None), bool, int, float, str, *PLAIN_TENSORS}
_form = operator.attrgetter("shape", "dtype", "device", "requires_grad")
# Triton specialises a kernel on whether each pointer is a multiple of this.
_ALIGNMENT = 16
# For one layout, which all the layers of a model may share, forward and backward.
_MOST_KEYS = 512

# Weak, since a replay belongs to the layout whose tables it holds.
_replays: weakref.WeakValueDictionary[Hashable, Replay] = weakref.WeakValueDictionary()


def key_of(values: tuple[Any, ...], tensors: int) -> Hashable:
    """All that a launcher may know of these values, checked or not. The first `tensors` are each a tensor or None.

    The types come first. True, 1 and 1.0 are equal, but the checks tell them apart.
    """
    key = [tuple(map(type, values)), values[tensors:]]
    try:
        for x in values[:tensors]:
            if x is not None:
                key += _form(x), x.stride(), x.data_ptr() % _ALIGNMENT, x.is_neg()
        if values[0].dtype is torch.float32:
            key.append(torch.backends.cuda.matmul.fp32_precision)
    except (AttributeError, RuntimeError):  # It is no tensor, or is sparse, nested or batched.
        return None
    return tuple(key)


def find(key: Hashable) -> Replay | None:
    try:
        found = _replays.get(key)
    except TypeError:  # An unchecked value has no hash.
        return None
    return None if found is None or found.would_hide_launches() else found


def launch(
    launcher: Launcher, key: Hashable, values: Sequence[Any], holder: Holder, target: Target
) -> Sequence[Tensor]:
    """Runs `launcher`, whose tensors are among `values`. The second time that a key comes, `holder` gets its replay."""
    from layoutc.runtime.recording import Recorder, Replay

    with on_device(values[0].device):
        if key is None or not _RECORDED_TYPES.issuperset(map(type, values)) or Replay.would_hide_launches():
            return launcher(target)
        history = holder.derived("replays", lambda: _Histories(_MOST_KEYS)).get(key, _History)
        tensors = [id(x) for x in values if isinstance(x, Tensor)]
        # A tensor that is given twice would stand for two that may differ later.
        if not history.has_run or len(set(tensors)) < len(tensors):
            history.has_run = True
            return launcher(target)
        recorder = Recorder(values, target)
        results = launcher(recorder.target)
    history.replay = _replays[key] = recorder.finish(results)
    return results


class _History:
    has_run = False
    replay: Replay | None = None


class _Histories(LruCache):
    nbytes = 0
