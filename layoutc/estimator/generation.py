"""What a `KVCache` holds when it is full, and how long a step then takes."""

from __future__ import annotations

from dataclasses import dataclass

from layoutc.compiler.cost import Kernels
from layoutc.estimator.speed import BYTES_PER_SECOND
from layoutc.estimator.workload import Workload
from layoutc.language.nodes import Pattern
from layoutc.layout.build import build_contents
from layoutc.layout.capacity import capacity_for, length_dependent_node
from layoutc.layout.layout import Layout
from layoutc.layout.request import Request
from layoutc.schedule.decoding import bundle_size, keys_of_row
from layoutc.schedule.slots import slots_for

# What a step takes however few keys it reads. Fitted to the decoding benchmark, for our kernel and for SDPA's alike.
_STEP_SECONDS = 24e-6


@dataclass(frozen=True)
class Cache:
    """For one layer. The dense figures are for a cache that keeps every key, and a step that reads them all."""

    bytes: int
    dense_bytes: int
    step_seconds: float
    dense_step_seconds: float


def cache_of(pattern: Pattern, workload: Workload) -> Cache | None:
    """None for a call that no `KVCache` serves. `pattern` has no `layers`."""
    if pattern.inputs or length_dependent_node(pattern) or workload.documents:
        return None
    tokens, heads, kv_heads = workload.kv_len, workload.heads, workload.kv_heads
    layout = Layout(build_contents(Request.checked(pattern, capacity_for(tokens), heads, None, None, None, Kernels())))
    # Each bundle of heads reads its own keys.
    bundles = range(0, heads, bundle_size(layout.contents, heads, heads // kv_heads))
    rows = (keys_of_row(layout, part, tokens - 1) for head in bundles for part in layout.contents.plan_of(head))
    keys_read, key_bytes = sum(int((row < tokens).sum()) for row in rows), workload.kv_bytes // (kv_heads * tokens)
    return Cache(
        bytes=(slots_for(layout, tokens, heads, kv_heads).size + 1) * key_bytes,
        dense_bytes=workload.kv_bytes,
        step_seconds=_STEP_SECONDS + keys_read * key_bytes / BYTES_PER_SECOND,
        dense_step_seconds=_STEP_SECONDS + workload.kv_bytes / BYTES_PER_SECOND,
    )
