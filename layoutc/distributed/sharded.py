"""`attention` on shards of a sequence: checks the call, has the ranks agree on it, and runs its plan."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from layoutc import limits
from layoutc.distributed.agreement import Peers
from layoutc.distributed.plans import Plan, make_plan
from layoutc.estimator.ranks import EXCHANGES
from layoutc.estimator.workload import Workload, dtype_name
from layoutc.language.inputs import refuse_inputs
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.layout.layout import Layout
from layoutc.layout.request import Request, checked_layer, not_a_pattern
from layoutc.lru import LruCache
from layoutc.ops import checks
from layoutc.ops.attention import attention as attention_on_one_rank

_slots = LruCache(limits.MAX_LAYOUTS_IN_MEMORY, limits.MAX_LAYOUT_BYTES_IN_MEMORY)


@dataclass
class _Slot:
    """Planning is a collective, so a rank must learn whether every other has its plan before it starts on its own."""

    plan: Plan | None = None

    @property
    def nbytes(self) -> int:
        return 0 if self.plan is None else self.plan.nbytes


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    group: dist.ProcessGroup | None = None,
    *,
    layer: int | None = None,
    scale: float | None = None,
    exchange: str = "auto",
) -> Tensor:
    """This rank's shard of `layoutc.attention` on the whole sequence. Every rank of the group must call it.

    Args:
        q, k, v: as for `layoutc.attention`. Rank r holds the rth of equal, contiguous shards of the tokens.
        pattern: a pattern for the whole sequence.
        group: the ranks that share the sequence. By default all.
        layer, scale: as for `layoutc.attention`.
        exchange: "keys" fetches the keys and values that the rank's queries see, and "heads" trades tokens for
            heads. "auto" picks by the bytes and the work that each would take.
    """
    # Tracing would fix what the ranks tell each other, so a compiled graph breaks here.
    attend = torch.compiler.disable(_attend) if torch.compiler.is_compiling() else _attend
    return attend(q, k, v, pattern, group, layer, scale, exchange)


def _attend(q: Any, k: Any, v: Any, pattern: Any, group: Any, layer: Any, scale: Any, exchange: Any) -> Tensor:
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        raise NotImplementedError("layoutc.distributed does not run under torch.func or torch.jit.trace")
    peers = Peers(group)
    # NCCL sends the ranks' small messages from the current device.
    with torch.cuda.device(q.device) if isinstance(q, Tensor) and q.is_cuda else contextlib.nullcontext():
        with peers.before_agreeing():
            _check_choices(pattern, exchange)
            queries, keys, values = checks.checked_qkv(q, k, v)
            if q.device.type not in peers.device_types:
                raise ValueError(f"the group serves {' and '.join(peers.device_types)} tensors, but q is on {q.device}")
            layer, scale = checked_layer(pattern, layer), checks.checked_scale(scale)
            refuse_inputs(in_layer(pattern, layer), "distributed attention")
            scale = q.shape[-1] ** -0.5 if scale is None else scale
            sizes = queries.shape[1:], keys.shape[1:], values.shape[3], queries.dtype
            slot = _slots.get(
                (in_layer(pattern, layer).digest, sizes, exchange, q.device, peers.rank, peers.count), _Slot
            )
        learned = [name for name, x in (("q", q), ("k", k), ("v", v)) if x.requires_grad and torch.is_grad_enabled()]
        facts = {
            "the pattern": pattern,
            "q's shape": list(q.shape),
            "k's shape": list(k.shape),
            "v's shape": list(v.shape),
            "the dtype": queries.dtype,
            "the device type": q.device.type,
            "which inputs need gradients": f"[{', '.join(learned)}]",
            "layer": layer,
            "scale": scale,
            "exchange": repr(exchange),
        }
        all_have_plans = peers.agree(facts, is_prepared=slot.plan is not None)
        if q.numel() == 0 or k.numel() == 0 or peers.count == 1:
            return attention_on_one_rank(q, k, v, pattern, layer=layer, scale=scale)
        if slot.plan is None or not all_have_plans:
            slot.plan = make_plan(*_whole_call(queries, values, pattern, layer, peers.count), exchange, q.device, peers)
        out = slot.plan.run(queries, keys, values, scale, peers.group)
    return out if q.ndim == 4 else out.squeeze(1)


def _check_choices(pattern: object, exchange: object) -> None:
    if isinstance(pattern, Layout):
        raise TypeError("each rank compiles its own share, so this takes a Pattern, not a Layout. Pass layout.pattern.")
    if not isinstance(pattern, Pattern):
        raise not_a_pattern(pattern, "a Pattern")
    checks.check_choice("exchange", exchange, ("auto", *EXCHANGES))


def _whole_call(q: Tensor, v: Tensor, pattern: Pattern, layer: int | None, ranks: int) -> tuple[Request, Workload]:
    """For one batch row. Bytes and work both grow with the batch, so one plan serves every batch size."""
    (_, heads, queries, dim), (_, kv_heads, keys, value_dim) = q.shape, v.shape
    request = Request.checked(pattern, ranks * queries, heads, ranks * keys, None, layer)
    return request, Workload(
        1, heads, kv_heads, request.seq_len, request.kv_len, dim, value_dim, dtype_name(q.dtype), True
    )
