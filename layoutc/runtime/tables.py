"""The one owner of every table on a device. It makes a table's memory outlast all the work that reads it.

A cache may drop a table at any time, and torch then reuses its memory in the order of the stream that allocated it.
That is too soon for a kernel that waits on another stream, and for a CUDA graph, which knows only addresses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, Protocol, TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from layoutc.runtime.threads import in_thread

T = TypeVar("T")

_uploaded = WeakIdKeyDictionary()
# Nothing tells when a graph is destroyed, so these stay until the process ends.
_captured: set[DeviceTables] = set()


class Holder(Protocol):
    """A layout, or a list of blocks."""

    def derived(self, key: Hashable, build: Callable[[], Any]) -> Any: ...


class DeviceTables:
    """Tables that are used together. Call `mark_used` before launching anything that reads them."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.nbytes = device, 0
        self._tensors: list[Tensor] = []
        self.marked_streams: set[int] = set()

    @overload
    def upload(self, array: np.ndarray) -> Tensor: ...
    @overload
    def upload(self, array: None) -> None: ...
    def upload(self, array: np.ndarray | None) -> Tensor | None:
        """An ordinary tensor in ordinary memory, whatever the first call happens to run under."""
        if array is None:
            return None
        if is_capturing(self.device):
            raise RuntimeError("layoutc must upload tables for this call. Make it once before capturing a CUDA graph.")
        table = _copy(array, self.device)
        _uploaded[table] = None
        self._tensors.append(table)
        self.nbytes += table.nbytes
        return table

    def borrow(self, tables: Iterable[Tensor]) -> None:
        """For tables that are used with these, but were uploaded and counted by another owner."""
        self._tensors += tables

    def shared(self, holder: Holder, key: Hashable, build: Callable[[DeviceTables], T]) -> T:
        """As `tables_for`, for a part that other owners use too."""
        kept = _kept(holder, key, self.device, build)
        self.borrow(kept.tables._tensors)
        return kept.value

    def mark_used(self) -> None:
        if self.device.type != "cuda":
            return
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self)
        elif (stream := torch._C._cuda_getCurrentRawStream(self.device.index)) not in self.marked_streams:
            # The allocator then waits for all that the stream holds at the time when a table is freed.
            for table in self._tensors:
                table.record_stream(torch.cuda.current_stream(self.device))
            self.marked_streams.add(stream)


def tables_for(holder: Holder, key: Hashable, device: torch.device, build: Callable[[DeviceTables], T]) -> T:
    """What `build` makes, kept with `holder` and safe to use on the current stream."""
    kept = _kept(holder, key, device, build)
    kept.tables.mark_used()
    return kept.value


def is_table(tensor: Tensor) -> bool:
    return tensor in _uploaded


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class _Kept(Generic[T]):
    def __init__(self, device: torch.device, build: Callable[[DeviceTables], T]) -> None:
        self.tables = DeviceTables(device)
        self.value = build(self.tables)
        self.nbytes = self.tables.nbytes


def _kept(holder: Holder, key: Hashable, device: torch.device, build: Callable[[DeviceTables], T]) -> _Kept[T]:
    return holder.derived((key, device), lambda: _Kept(device, build))


def _copy(array: np.ndarray, device: torch.device) -> Tensor:
    if device.type != "cuda":
        with torch.inference_mode(False):
            return torch.tensor(array, device=device)

    def copy() -> Tensor:
        with torch.inference_mode(False), torch.cuda.stream(_upload_stream(device)):
            return torch.tensor(array, device=device)

    # While torch.compile warms a CUDA graph up, this thread allocates from a pool in which nothing may stay.
    return in_thread(copy).result()


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    """A copy on it waits for no kernel, and takes no memory that another stream has freed.

    A warm-up of torch.compile frees its inputs on the default stream while its own has yet to read them. The priority
    keeps this one apart from the pool of ordinary streams.
    """
    return torch.cuda.Stream(device, priority=-1)
