"""The one-time broadcast that gives every data-parallel rank the same random layout."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor


class LayoutBroadcast:
    """`among` is True for all ranks (with `mpu`, its data-parallel group), a process group, or False for none."""

    def __init__(self, among: bool | dist.ProcessGroup, mpu: Any = None) -> None:
        if not isinstance(among, bool):
            if not isinstance(among, dist.ProcessGroup):
                raise TypeError(f"sync_layout must be a bool or a process group, got {type(among).__name__}")
            if mpu is not None:
                raise ValueError("give either mpu or a process group as sync_layout, not both")
        self._among, self._mpu = among, mpu

    def __deepcopy__(self, memo: dict[int, object]) -> LayoutBroadcast:
        return LayoutBroadcast(self._among, self._mpu)

    def __reduce__(self) -> tuple[type[LayoutBroadcast], tuple[bool]]:
        # A group cannot leave its process, and the default group in its place would overwrite other ranks' layouts.
        return LayoutBroadcast, (self._among is True and self._mpu is None,)

    def run_once(self, layout: Tensor) -> bool:
        """Overwrites `layout` with that of the group's first rank, if that is still to do. Says whether it did."""
        if self._among is False or not (dist.is_available() and dist.is_initialized()):
            return False
        group = None if self._among is True else self._among
        if self._mpu is not None:
            group = self._mpu.get_data_parallel_group()
        dist.broadcast(layout, src=0 if group is None else dist.get_global_rank(group, 0), group=group)
        self._among, self._mpu = False, None
        return True
