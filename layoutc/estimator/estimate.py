"""`estimate`: whether a pattern will pay, before anything is compiled or run."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from layoutc.compiler.cost import Kernels
from layoutc.estimator import advice, memory, speed
from layoutc.estimator.census import Census
from layoutc.estimator.heads import HeadCycle
from layoutc.estimator.ranks import Ranks, Split
from layoutc.estimator.report import Report
from layoutc.estimator.workload import Workload
from layoutc.language.nodes import Pattern
from layoutc.layout.layout import Layout
from layoutc.layout.request import Request, checked_layer, not_a_pattern, whole_number

_BISECTIONS = 40


def estimate(
    pattern: Pattern | Layout,
    seq_len: int | None = None,
    batch: int = 1,
    heads: int | None = None,
    head_dim: int = 64,
    dtype: Any = "bfloat16",
    training: bool = True,
    kv_heads: int | None = None,
    kv_len: int | None = None,
    layer: int | None = None,
    *,
    ranks: int | None = None,
) -> Report:
    """Predicts the density, peak memory and time of one attention call, and compares them with dense attention's.

    Args:
        pattern: a pattern, for which no tables are built, or a layout.
        seq_len, kv_len: queries and keys. A layout knows its own; a pattern needs `seq_len`, and has as many keys.
        heads, kv_heads: by default one whole cycle of the pattern's heads, which is 1 if they are all alike, or as
            many as a layout was compiled for; and as many KV heads.
        dtype: "float16", "bfloat16" or "float32", or torch's dtype of that name.
        training: whether `peak_bytes`, the times and the warnings include the backward pass.
        layer: which layer this is, for a pattern that has `layers`.
        ranks: also counts what `layoutc.distributed.attention` exchanges and computes on each of so many ranks.
    """
    heads_taken = None
    if isinstance(pattern, Layout):
        request, heads = pattern.contents.request, _heads_for_layout(pattern, seq_len, heads, kv_len, layer)
    elif not isinstance(pattern, Pattern):
        raise not_a_pattern(pattern, "a Pattern or a Layout")
    elif seq_len is None:
        raise TypeError("estimate needs seq_len for a pattern, which holds no length")
    else:
        if heads is None:
            cycle = HeadCycle.of(pattern, checked_layer(pattern, layer))
            heads, heads_taken = cycle.heads, cycle.describe()
            if not cycle.is_whole:
                warnings.warn(f"layoutc: the estimate is for {heads_taken}. Give the number of heads.", stacklevel=2)
        request = Request.checked(pattern, seq_len, heads, kv_len, None, layer)
        heads = request.heads
    workload = Workload.checked(request, batch, heads, kv_heads, head_dim, dtype, training)
    if isinstance(pattern, Layout):
        census = Census(request, heads, pattern)
    else:
        census = Census(replace(request, kernels=workload.kernels), heads)
    if ranks is None:
        return _report(workload, census, None, heads_taken)
    # A run knows only the pattern, and plans alike on every card. The two must count alike.
    whole = Census(replace(request, heads=heads, kernels=Kernels()), heads)
    return _report(workload, census, Split(workload, whole, whole_number(ranks, "ranks", 1)).count_all(), heads_taken)


def _heads_for_layout(layout: Layout, seq_len: Any, heads: Any, kv_len: Any, layer: Any) -> int:
    """Refuses sizes that are not the layout's."""
    count = layout.heads if heads is None else whole_number(heads, "heads", 1)
    serves_any_heads = layout.heads == 1 and layout.contents.head_plans is None
    given = {
        "seq_len": None if seq_len is None else whole_number(seq_len, "seq_len", 1),
        "kv_len": None if kv_len is None else whole_number(kv_len, "kv_len", 1),
        "heads": None if serves_any_heads else count,
        "layer": None if layer is None else checked_layer(layout.pattern, layer),
    }
    for name, value in given.items():
        if value not in (None, getattr(layout, name)):
            raise ValueError(
                f"the layout was compiled for {name}={getattr(layout, name)}, but {name}={value} was given. "
                "Pass its pattern instead."
            )
    return count


def _report(workload: Workload, census: Census, ranks: Ranks | None, heads_taken: str | None) -> Report:
    def peaks(training: bool) -> dict[str, memory.Items]:
        call = replace(workload, training=training)
        return {
            "fused": memory.fused(call, census),
            "staged": memory.staged(call, census),
            "dense_fused": memory.dense_fused(call),
            "dense_naive": memory.dense_naive(call, census),
        }

    def warnings_for(path: str) -> list[Warning]:
        found = advice.memory_warning(path, workload, census), advice.speed_warning(path, workload, census)
        return [warning for warning in found if warning is not None]

    work = {path: model(workload, census, None) for path, model in speed.SPARSE.items()}
    work["dense_fused"] = speed.dense_fused(workload, census.dense_share)
    dense_bytes, head_pairs = sum(memory.dense_fused(workload).values()), workload.seq_len * workload.kv_len
    return Report(
        density=census.density,
        tile_density=census.tile_density,
        head_density=tuple(min(sum(part.tiles.pairs for part in plan) / head_pairs, 1.0) for plan in census.plans),
        head_tile_density=tuple(sum(part.tiles.count for part in plan) / census.grid_tiles for plan in census.plans),
        block=census.block,
        block_density=census.block_density,
        causal=census.is_causal,
        memory={"inference": peaks(False), "training": peaks(True)},
        seconds={path: seconds + speed.launch_seconds(path, workload, census) for path, seconds in work.items()},
        break_even={
            "fused_time": _break_even(lambda share: speed.fused(workload, census, share), work["dense_fused"]),
            "staged_time": _break_even(lambda share: speed.staged(workload, census, share), work["dense_fused"]),
            "staged_memory": _break_even(
                lambda share: sum(memory.staged(workload, census, share).values()), dense_bytes
            ),
        },
        ranks=ranks,
        _workload=workload,
        _heads_taken=heads_taken,
        _warnings={path: warnings_for(path) for path in speed.SPARSE},
        # Last, since the census counts on demand.
        exact=census.is_exact,
    )


def _break_even(cost: Callable[[float], float], dense_cost: float) -> float:
    """The density up to which `cost`, which grows with it, is below dense attention's. 0 if it never is."""
    low, high = 0.0, 1.0
    if cost(high) < dense_cost:
        return high
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if cost(middle) < dense_cost else (low, middle)
    return low
