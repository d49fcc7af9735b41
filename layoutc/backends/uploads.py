"""Puts tables on a device, to be cached there."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_tables = WeakIdKeyDictionary()
# A CUDA graph reads the tables that it was captured with for as long as it is replayed.
_captured: dict[int, object] = {}


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """An ordinary tensor in ordinary memory, whatever the first call happens to run under."""
    table = _copy(array, device)
    _tables[table] = None
    return table


def is_table(tensor: Tensor) -> bool:
    return tensor in _tables


def keep_if_captured(holder: object, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _captured[id(holder)] = holder


def _copy(array: np.ndarray, device: torch.device) -> Tensor:
    if device.type != "cuda":
        with torch.inference_mode(False):
            return torch.tensor(array, device=device)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("layoutc must upload tables for this call. Make it once before capturing a CUDA graph.")
    # While torch.compile warms a CUDA graph up, this thread allocates from a pool in which nothing may stay.
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(torch.tensor, array, device=device).result()
