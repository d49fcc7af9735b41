"""The tensors of a `KVCache`, and writing to them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from layoutc.backends.availability import runs_kernels
from layoutc.layout.layout import Layout
from layoutc.runtime import replay
from layoutc.runtime.tables import DeviceTables, tables_for
from layoutc.runtime.target import Target, launch_named, target_of
from layoutc.schedule.slots import slots_for

if TYPE_CHECKING:
    from layoutc.runtime.recording import Replay

_ROWS_AT_ONCE = 16


class Pool:
    """`k` and `v` are [batch, 1, slots, dim]. One more slot at the end takes what a masked write leaves out."""

    def __init__(self, layout: Layout, max_tokens: int, heads: int, k: Tensor, v: Tensor) -> None:
        self._layout, self._max_tokens, self.kv_heads = layout, max_tokens, k.shape[1]
        self.slots = slots_for(layout, max_tokens, heads, self.kv_heads)
        # Caches of one pattern share these.
        self.table, self._successors, self.slot_heads = tables_for(
            layout, ("slots", max_tokens, heads, self.kv_heads), k.device, self._upload
        )
        # Zeros, since a tile may read a slot that it then gives no weight.
        with torch.inference_mode(False):
            self.k, self.v = (x.new_zeros(len(x), 1, self.slots.size + 1, x.shape[3]) for x in (k, v))
            self.counts, self.offsets, self.starts = (k.new_zeros(len(k), dtype=torch.int32) for _ in range(3))

    def _upload(self, owner: DeviceTables) -> list[Tensor]:
        kinds, heads = self.slots.kinds, np.array(self.slots.heads, np.int32)
        arrays = np.stack([each.slots for each in kinds]), np.stack([each.successors for each in kinds]), heads
        return list(map(owner.upload, arrays))

    def appended(self, k: Tensor, v: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
        """What a replay of `append_step` takes. The forms of the others follow from the first five."""
        return k, v, self.k, self.v, starts, self.table, self.slot_heads, self.counts, self.offsets

    def append_step(self, k: Tensor, v: Tensor, starts: Tensor, backend: str) -> Replay | None:
        """So few tokens that none takes the slot of a key that another sees. `offsets` then say where they begin.

        Returns the replay that it ran, if any.
        """
        tensors = self.appended(k, v, starts)
        # A recording keeps the tables that it was made with.
        key = replay.key_of((backend, self._layout.digest, self._max_tokens), tensors[:5])
        if (found := replay.find(key)) is not None:
            found.run(tensors)
        elif runs_kernels(backend, k.device, k.dtype):
            replay.launch(partial(self._launch, k, v, starts), key, None, tensors, self._layout, target_of(k.device))
        else:
            self.append(k, v, starts)
        return found

    def _launch(self, k: Tensor, v: Tensor, starts: Tensor, target: Target) -> tuple[Tensor]:
        from layoutc.kernels.appending import append_to_slots
        from layoutc.kernels.records import strided_of

        tensors = {"k": k, "v": v, "k_pool": self.k, "v_pool": self.v}
        sizes = {"kv_heads": self.kv_heads, "tokens": k.shape[2], "max_tokens": self._max_tokens}
        constants = {"HEAD_DIM": k.shape[3], "VALUE_DIM": v.shape[3], "ROWS": _ROWS_AT_ONCE}
        strided = {name: strided_of(tensor) for name, tensor in tensors.items()}
        launch_named(target, append_to_slots, len(k), vars(self), strided, sizes, constants, starts=starts)
        return (self.offsets,)

    def append(self, k: Tensor, v: Tensor, starts: Tensor) -> None:
        """Any number of tokens, of which it keeps those that no later one replaces. It waits for no device."""
        tokens, count = k.shape[2], self.counts[:, None, None]
        fits, (kinds, first_slots) = count + tokens <= self._max_tokens, self.slot_heads[:, :2, None].unbind(1)
        positions = count - starts[:, None, None] + torch.arange(tokens, device=k.device)
        place = kinds, positions.clamp(0, self._max_tokens - 1)
        is_kept = fits & (positions >= 0) & (self._successors[place] > positions[..., -1:])
        slots = torch.where(is_kept, first_slots + self.table[place], self.slots.size)
        rows = torch.arange(len(k), device=k.device)[:, None, None]
        self.k[rows, 0, slots], self.v[rows, 0, slots] = k, v
        self.offsets.copy_(self.counts)
        self.counts.add_(fits.flatten() * tokens)

    def beside(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of `k`, `v` and `slot_heads` that hold these new tokens as well."""
        heads = self.slot_heads.clone()
        heads[:, 2] = self.counts[0]
        heads[:, 3] = self.k.shape[2] + k.shape[2] * torch.arange(self.kv_heads, device=k.device)
        keys, values = (torch.cat([held, new.flatten(1, 2)[:, None]], 2) for held, new in ((self.k, k), (self.v, v)))
        return keys, values, heads

    def reorder(self, rows: Tensor) -> None:
        for name in ("k", "v", "starts", "counts", "offsets"):
            with torch.inference_mode(False):
                chosen = (held := getattr(self, name)).index_select(0, rows)
            # In place where it can be, so that a CUDA graph stays valid.
            setattr(self, name, held.copy_(chosen) if len(rows) == len(held) else chosen)

    def clear(self) -> None:
        for tensor in (self.k, self.v, self.starts, self.counts):
            tensor.zero_()
