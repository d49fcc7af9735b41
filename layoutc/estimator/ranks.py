"""What each rank exchanges and computes when a sequence is split over ranks. `layoutc.distributed` runs on this count.

Under the "keys" exchange a rank keeps its queries and fetches the keys that they see. Under "heads" it trades its
tokens of every head for every token of its own heads. A *row* is one token of one head, over the whole batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from layoutc.compiler.predicate import Predicate
from layoutc.estimator import speed
from layoutc.estimator.census import Census
from layoutc.estimator.shards import Shard, ShardRequest
from layoutc.estimator.workload import Workload

EXCHANGES = ("keys", "heads")
# Assumed, not measured: one 400 Gb/s link for each GPU.
_LINK_BYTES_PER_SECOND = 50e9


@dataclass(frozen=True, kw_only=True)
class Ranks:
    """docs/estimator.md describes each attribute. The dicts have an entry for each exchange."""

    count: int
    exchange: str
    sent_bytes: dict[str, tuple[int, ...]]
    received_bytes: dict[str, tuple[int, ...]]
    tiles: dict[str, tuple[int, ...]]
    all_gather_bytes: int

    @property
    def balance(self) -> dict[str, float]:
        return {name: sum(work) / (self.count * max(work)) if any(work) else 1.0 for name, work in self.tiles.items()}

    def to_dict(self) -> dict[str, Any]:
        per_rank = {
            member: {name: list(values) for name, values in getattr(self, member).items()}
            for member in ("sent_bytes", "received_bytes", "tiles")
        }
        return vars(self) | per_rank | {"balance": self.balance}


@dataclass(frozen=True)
class Load:
    """One rank's forward pass under one exchange: the rows that come from each rank, and a batch row's tiles."""

    rows_from: tuple[int, ...]
    tiles: int


class Split:
    """A call on `ranks` equal, contiguous shards. `workload` and `census` are those of the whole sequence."""

    def __init__(self, workload: Workload, census: Census, ranks: int) -> None:
        for name, tokens in (("seq_len", workload.seq_len), ("kv_len", workload.kv_len)):
            if tokens % ranks:
                raise ValueError(f"{name} must be a multiple of ranks, for equal shards; got {tokens} and {ranks}")
        self.workload, self.census, self.ranks = workload, census, ranks
        self.queries, self.keys = workload.seq_len // ranks, workload.kv_len // ranks
        self.group = workload.heads // workload.kv_heads

    def shard(self, rank: int) -> Shard:
        whole = self.census.request
        offset = whole.q_offset + rank * self.queries
        sizes = (self.queries, whole.kv_len, offset, whole.heads, whole.layer)
        request = ShardRequest(whole.pattern, *sizes, whole.kernels, lowered=self._lowered)
        return Shard(request, self.workload.kv_heads)

    def heads_of(self, rank: int) -> range:
        """Empty for some ranks if there are fewer heads than ranks."""
        return range(rank * self.workload.heads // self.ranks, (rank + 1) * self.workload.heads // self.ranks)

    def kv_heads_of(self, rank: int) -> range:
        heads = self.heads_of(rank)
        return range(heads[0] // self.group, heads[-1] // self.group + 1) if heads else range(0)

    def loads(self, rank: int, shard: Shard) -> dict[str, Load]:
        edges = np.arange(self.ranks + 1) * self.keys
        key_rows = 2 * np.diff([np.searchsorted(named.positions, edges) for named in shard.named_keys]).sum(0)
        heads = self.heads_of(rank)
        inputs = len(heads) * self.queries + 2 * len(self.kv_heads_of(rank)) * self.keys
        head_rows = tuple(inputs + len(self.heads_of(other)) * self.queries for other in range(self.ranks))
        head_tiles = sum(part.tiles.count for head in heads for part in self.census.plans[head])
        return {"keys": Load(tuple(key_rows.tolist()), shard.tiles), "heads": Load(head_rows, round(head_tiles))}

    def count_all(self) -> Ranks:
        return self.combine([self.loads(rank, self.shard(rank)) for rank in range(self.ranks)])

    def combine(self, loads: Sequence[dict[str, Load]]) -> Ranks:
        """From every rank's `loads`. The choice is made for training, so that inference gives the same bits."""
        call, passes = self.workload, 2 if self.workload.training else 1
        head_bytes = round(call.mean_dim * call.itemsize)
        sent, received, tiles, seconds = {}, {}, {}, {}
        for name in EXCHANGES:
            rows = np.array([load[name].rows_from for load in loads])
            np.fill_diagonal(rows, 0)
            # Gradients go back the way that their rows came.
            rows_in, rows_out, both_ways = rows.sum(1), rows.sum(0), rows.sum(1) + rows.sum(0)
            received[name], sent[name] = (
                tuple(call.batch * head_bytes * count for count in (both_ways if call.training else forward).tolist())
                for forward in (rows_in, rows_out)
            )
            tiles[name] = tuple(load[name].tiles for load in loads)
            # Links carry both directions at once, and every rank waits for the slowest in each pass.
            exchanging = 2 * max(rows_in.max(), rows_out.max()) * head_bytes / _LINK_BYTES_PER_SECOND
            seconds[name] = exchanging + max(tiles[name]) * self._seconds_per_tile
        return Ranks(
            count=self.ranks,
            exchange=min(EXCHANGES, key=seconds.__getitem__),
            sent_bytes=sent,
            received_bytes=received,
            tiles=tiles,
            all_gather_bytes=passes * 2 * call.k_bytes // self.ranks * (self.ranks - 1),
        )

    @cached_property
    def _lowered(self) -> tuple[list[Predicate], bool]:
        return self.census.request.lower()

    @cached_property
    def _seconds_per_tile(self) -> float:
        seconds = speed.fused(replace(self.workload, batch=1, training=True), self.census)
        return seconds / max(self.census.tiles, 1)
