"""One rank's part in each of the two exchanges, and how the ranks settle on one."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from layoutc.distributed.agreement import Peers
from layoutc.distributed.compaction import compact
from layoutc.distributed.routes import End, Route, Rows, exchange
from layoutc.estimator.census import Census
from layoutc.estimator.ranks import Load, Split
from layoutc.estimator.shards import Shard
from layoutc.estimator.workload import Workload
from layoutc.language.narrowing import narrow_heads
from layoutc.layout.build import compile
from layoutc.layout.layout import Layout
from layoutc.layout.request import Request
from layoutc.ops.attention import attention
from layoutc.runtime.tables import DeviceTables


@dataclass(frozen=True)
class KeyExchange:
    """The rank's queries attend to the keys that their layout names, wherever those lie."""

    route: Route
    layout: Layout

    @property
    def nbytes(self) -> int:
        return self.route.nbytes + self.layout.nbytes

    def run(self, q: Tensor, k: Tensor, v: Tensor, scale: float, group: dist.ProcessGroup) -> Tensor:
        k, v = exchange((k, v), (self.route, self.route), group)
        return attention(q, k, v, self.layout, scale=scale)


@dataclass(frozen=True)
class _HeadCall:
    """Some of a rank's heads, among which each KV head serves equally many."""

    heads: slice
    kv_heads: slice
    layout: Layout


@dataclass(frozen=True)
class HeadExchange:
    """The rank computes its own heads for the whole sequence."""

    query_route: Route
    key_route: Route
    calls: tuple[_HeadCall, ...]

    @property
    def nbytes(self) -> int:
        return sum(call.layout.nbytes for call in self.calls)

    def run(self, q: Tensor, k: Tensor, v: Tensor, scale: float, group: dist.ProcessGroup) -> Tensor:
        q, k, v = exchange((q, k, v), (self.query_route, self.key_route, self.key_route), group)
        outs = [
            attention(q[:, call.heads], k[:, call.kv_heads], v[:, call.kv_heads], call.layout, scale=scale)
            for call in self.calls
        ]
        # A rank with no head passes its empty q on, which keeps both exchanges in its backward pass.
        out = (
            torch.cat(outs, dim=1) if len(outs) > 1 else outs[0] if outs else q[..., :1].expand(-1, -1, -1, v.shape[3])
        )
        return exchange((out,), (self.query_route.reversed(),), group)[0]


Plan = KeyExchange | HeadExchange


def make_plan(request: Request, workload: Workload, choice: str, device: torch.device, peers: Peers) -> Plan:
    """A collective. Each rank counts its own share, so the time that this takes hardly grows with their number."""
    split = Split(workload, Census(request, request.heads), peers.count)
    if choice == "heads":
        return peers.together(lambda: _plan_heads(split, peers.rank))
    shard = peers.together(lambda: split.shard(peers.rank))
    if choice == "auto":
        loads: list[dict[str, Load]] = peers.gather(peers.together(lambda: split.loads(peers.rank, shard)))
        # Rank 0 decides, as machines that round differently might break a near tie differently.
        if peers.gather(split.combine(loads).exchange)[0] == "heads":
            return peers.together(lambda: _plan_heads(split, peers.rank))
    return _plan_keys(split, shard, device, peers)


def _plan_keys(split: Split, shard: Shard, device: torch.device, peers: Peers) -> KeyExchange:
    layout = peers.together(lambda: compact(shard))
    wanted, places, tables = [], [], DeviceTables(device)
    for owner in range(split.ranks):
        first, codes, own_places = owner * split.keys, [], []
        for head, named in enumerate(shard.named_keys):
            begin, end = np.searchsorted(named.positions, (first, first + split.keys))
            codes.append(head * split.keys + named.positions[begin:end] - first)
            own_places.append(head * layout.kv_len + np.arange(begin, end))
        wanted.append(np.concatenate(codes))
        places.append(Rows.listed(np.concatenate(own_places), layout.kv_len, tables))
    asked_for = tuple(Rows.listed(codes, split.keys, tables) for codes in peers.deliver(wanted))
    kv_heads = split.workload.kv_heads
    source, target = End(kv_heads, split.keys, asked_for, repeats=True), End(kv_heads, layout.kv_len, tuple(places))
    return KeyExchange(Route(source, target, tables), layout)


def _plan_heads(split: Split, rank: int) -> HeadExchange:
    ranks, whole = range(split.ranks), split.census.request
    # A slice of the heads may not show that the pattern does not fit all of them.
    whole.lower()

    def route(total: int, heads_of: list[range], tokens: int) -> Route:
        own, repeats = range(len(heads_of[rank])), sum(map(len, heads_of)) > total
        taken = tuple(Rows.box(heads, range(tokens)) for heads in heads_of)
        placed = tuple(Rows.box(own, range(peer * tokens, (peer + 1) * tokens)) for peer in ranks)
        return Route(End(total, tokens, taken, repeats), End(len(own), split.ranks * tokens, placed))

    heads, first_kv_head, group = split.heads_of(rank), split.kv_heads_of(rank).start, split.group
    # The first and the last KV head may be shared with other ranks, and so serve fewer heads here.
    whole_groups = -(-heads.start // group) * group, heads.stop // group * group
    edges = sorted({heads.start, heads.stop, *(edge for edge in whole_groups if edge in heads)})
    calls = tuple(
        _HeadCall(
            slice(start - heads.start, stop - heads.start),
            slice(start // group - first_kv_head, (stop - 1) // group + 1 - first_kv_head),
            compile(
                narrow_heads(whole.pattern, start, stop), whole.seq_len, stop - start, whole.kv_len, None, whole.layer
            ),
        )
        for start, stop in itertools.pairwise(edges)
    )
    return HeadExchange(
        route(whole.heads, [split.heads_of(peer) for peer in ranks], split.queries),
        route(split.workload.kv_heads, [split.kv_heads_of(peer) for peer in ranks], split.keys),
        calls,
    )
