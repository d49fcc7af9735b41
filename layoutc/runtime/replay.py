"""Repeats a call's allocations and launches on new tensors, without the Python that decided them.

All that a launcher decides follows from the call's *key*: its numbers, and the form of each of its tensors. When a key
comes a second time, the run is recorded. For that, a launcher must make every tensor and launch through its `Target`.
Only checked calls are recorded, so arguments whose key has a replay need no checking.

Calls on sequences also have a *loose* key, which a size class shares. Its replay works out anew whatever the launcher
passed through `Target.derive`. All else that the launcher decides must follow from the loose key. That key keeps which
sizes are equal, so it too stands for the checks.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from layoutc.layout.capacity import capacity_for
from layoutc.lru import LruCache
from layoutc.runtime.launching import on_device
from layoutc.runtime.tables import Holder
from layoutc.runtime.target import Target
from layoutc.schedule import policy

if TYPE_CHECKING:
    from layoutc.runtime.recording import Replay

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]
Launcher = Callable[[Target], Sequence[Tensor]]
# The types of a call's values, and those that are no tensors. True, 1 and 1.0 are equal, but not to the checks.
Signature = tuple[tuple[type, ...], tuple[Any, ...]]
# A signature, and then the same fields for each tensor, of which the first two are its shape and strides.
Key = tuple[Any, ...]
_FIELDS_PER_TENSOR = 6

PLAIN_TENSORS = {Tensor, torch.nn.Parameter}
# Triton specialises a kernel on whether each pointer is a multiple of this.
_ALIGNMENT = 16
# For one layout, which all the layers of a model may share, forward and backward.
_MOST_KEYS = 512
# Where lengths change, a key is likely to come once for each layer and never again, which repays no recording.
_RUNS_WORTH_A_RECORDING = 128
# The decoding kernel is launched for its exact number of queries.
_LONGEST_TOLD_APART = policy.MOST_DECODING_QUERIES
# Triton passes larger strides in 64 bits. The room is for those of tensors that are made like these.
_LARGEST_LOOSE_EXTENT = 1 << 30

# Weak, since a replay belongs to the layout whose tables it holds.
_replays: weakref.WeakValueDictionary[Hashable, Replay] = weakref.WeakValueDictionary()
_loose: weakref.WeakValueDictionary[Hashable, _History] = weakref.WeakValueDictionary()


def split(values: tuple[Any, ...], tensor_count: int) -> tuple[Signature, list[Tensor]]:
    """The first `tensor_count` values are each a tensor or None. `join` undoes this."""
    return (tuple(map(type, values)), values[tensor_count:]), [x for x in values[:tensor_count] if x is not None]


def join(signature: Signature, tensors: Iterable[Tensor]) -> tuple[Any, ...]:
    (types, numbers), remaining = signature, iter(tensors)
    return *(None if kind is NoneType else next(remaining) for kind in types[: -len(numbers)]), *numbers


def key_of(signature: Hashable, tensors: Sequence[Tensor]) -> Key | None:
    """All that a launcher may know of a call, checked or not. None if a replay cannot take one of the tensors."""
    key = [signature]
    try:
        for x in tensors:
            if type(x) not in PLAIN_TENSORS or x.is_neg():
                return None
            precision = torch.backends.cuda.matmul.fp32_precision if (dtype := x.dtype) is torch.float32 else dtype
            key += x.shape, x.stride(), precision, x.device, not x.data_ptr() % _ALIGNMENT, x.requires_grad
    except RuntimeError:  # It is sparse, nested or batched, and has no strides or no address.
        return None
    return tuple(key)


def shapes_in(key: Key) -> Sequence[tuple[int, ...]]:
    return key[1::_FIELDS_PER_TENSOR]


def find(key: Hashable) -> Replay | None:
    try:
        found = _replays.get(key)
    except TypeError:  # An unchecked number has no hash.
        return None
    return None if found is None or found.would_hide_launches() else found


def loose_key_of(signature: Hashable, key: Key, sizes: tuple[int, int, int]) -> Hashable:
    """`sizes` are the batch, the queries and the keys. None if a tensor is too large."""
    loose = [*key, sizes[0], _class_of(sizes[1]), _class_of(sizes[2])]
    loose[0], shape, strides = signature, None, None
    for place in range(1, len(key), _FIELDS_PER_TENSOR):
        # Neighbours, such as k and v, are mostly alike.
        if key[place] != shape or key[place + 1] != strides:
            shape, strides = key[place], key[place + 1]
            if (form := _usual_form(shape, strides, sizes) or _loose_form(shape, strides, sizes)) is None:
                return None
        loose[place], loose[place + 1] = form, None
    return tuple(loose)


def _usual_form(shape: tuple[int, ...], strides: tuple[int, ...], sizes: tuple[int, int, int]) -> Hashable:
    """A quick `_loose_form` for aligned vectors of tokens, whose length is new at each step. None for any other."""
    if len(shape) != 4:
        return None
    (batch, heads, tokens, dim), (first, second, third, last) = shape, strides
    if last != 1 or (first | second | third | dim) % _ALIGNMENT or not (first and second and third) or dim in sizes:
        return None
    if (first | second | third | batch * tokens * dim | heads * tokens * dim) >= _LARGEST_LOOSE_EXTENT:
        return None
    is_queries, is_keys = tokens == sizes[1], tokens == sizes[2]
    return batch, heads, dim, is_queries, is_keys, 0 if is_queries or is_keys else tokens


def _class_of(length: int) -> int:
    return length if length <= _LONGEST_TOLD_APART else capacity_for(length)


@functools.lru_cache(maxsize=64)
def _loose_form(shape: tuple[int, ...], strides: tuple[int, ...], sizes: tuple[int, int, int]) -> Hashable:
    """It keeps what Triton specialises a kernel on, for these strides and for a dense copy's."""
    outermost = min((size for size in shape if size > 1), default=1)
    if max(math.prod(shape) // outermost, *strides, 0) >= _LARGEST_LOOSE_EXTENT:
        return None
    batch, queries, keys = sizes
    if len(shape) == 1:
        return min(shape[0], 2), shape[0] == batch, strides
    form: list[Any] = [(size == queries, size == keys) if size in (queries, keys) else size for size in shape]
    if len(shape) == 3:
        # Kernels take only the address of a normaliser. A launcher that passes such strides puts them in its variant.
        form.append(strides == (shape[1] * shape[2], shape[2], 1) or strides)
    else:
        form += map(stride_form, strides)
    if len(shape) == 4 and (strides[3] != 1 or shape[3] % _ALIGNMENT):
        form += *(math.gcd(size, _ALIGNMENT) for size in shape), *sorted(range(4), key=strides.__getitem__)
    return tuple(form)


def stride_form(stride: int) -> int:
    """All that Triton can assume of it."""
    return stride if stride < 2 else -math.gcd(stride, _ALIGNMENT)


def has_loose_replays() -> bool:
    return bool(_loose)


def find_loose(loose_key: Hashable, key: Hashable) -> tuple[Replay, object] | None:
    """And its `Loose.note`. None once the exact `key` has come so often in a row that it gets its own recording."""
    if (near := _loose.get(loose_key)) is None or near.replay is None or near.replay.would_hide_launches():
        return None
    return None if near.is_steady(key) else (near.replay, near.note)


class Loose(NamedTuple):
    """`variant` tells calls of one key apart, and `lengths` is what a launcher derives from, besides the tensors.

    With a `note`, `find_loose` finds the recording by the key alone.
    """

    key: Hashable
    variant: Hashable
    lengths: object
    note: object


def launch(
    launcher: Launcher, key: Hashable, loose: Loose | None, tensors: Sequence[Tensor], holder: Holder, target: Target
) -> Sequence[Tensor]:
    """Runs `launcher` on the `tensors` of its keys, either of which may be None. `holder` keeps their replays."""
    histories = holder.derived("replays", lambda: _Histories(_MOST_KEYS))
    near_key = None if loose is None or loose.key is None else (loose.key, loose.variant, loose.note)
    exact, near = (_History() if each is None else histories.get(each, _History) for each in (key, near_key))
    exact.runs, near.runs = exact.runs + 1, near.runs + 1
    inputs, is_worth_recording = [*tensors, loose and loose.lengths], exact.runs > 1
    if near.replay is not None and not near.replay.would_hide_launches():
        is_worth_recording = key is not None and near.is_steady(key)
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
        if loose is not None and loose.note is not None:
            near.note, _loose[loose.key] = loose.note, near
    return results


class _History:
    runs = 0
    replay: Replay | None = None
    note: object = None

    _latest_key: Hashable = None
    _repeats = 0

    def is_steady(self, key: Hashable) -> bool:
        """Counts a run of a loose replay."""
        self._latest_key, self._repeats = key, self._repeats + 1 if key == self._latest_key else 0
        return self._repeats >= _RUNS_WORTH_A_RECORDING


class _Histories(LruCache):
    nbytes = 0
