"""`estimate`: whether a pattern will pay, before anything is compiled or run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from layoutc.compiler.cost import Kernels
from layoutc.estimator import advice, memory, speed
from layoutc.estimator.census import Census
from layoutc.estimator.heads import HeadCycle
from layoutc.estimator.ranks import Ranks, Split
from layoutc.estimator.report import Report
from layoutc.estimator.sequences import PackedCensus, plain_census
from layoutc.estimator.workload import Workload, checked_documents
from layoutc.language.binding import named_inputs
from layoutc.language.inputs import refuse_inputs, refuse_unused
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.layout.layout import Layout
from layoutc.layout.request import Request, checked_group, checked_layer, not_a_pattern, whole_number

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
    value_dim: int | None = None,
    ranks: int | None = None,
    documents: Iterable[int] | None = None,
    inputs: Mapping[str, Any] | None = None,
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
        value_dim: the head size of v and the output, if it is not `head_dim`.
        ranks: also counts what `layoutc.distributed.attention` exchanges and computes on each of so many ranks.
        documents: in place of `seq_len`, the lengths of the documents that one call packs with `cu_seqlens`.
        inputs: one sample's arrays or tensors, as for `compile`. It stands for every row of the batch.
    """
    heads_taken = None
    if documents is not None:
        _refuse_beside_documents(pattern, batch, seq_len=seq_len, kv_len=kv_len, ranks=ranks)
        seq_len = sum(documents := checked_documents(documents))
    if isinstance(pattern, Layout):
        refuse_unused(pattern.pattern, named_inputs(inputs))
        request, heads = pattern.contents.request, _heads_for_layout(pattern, seq_len, heads, kv_len, layer)
    elif not isinstance(pattern, Pattern):
        raise not_a_pattern(pattern, "a Pattern or a Layout")
    elif seq_len is None:
        raise TypeError("estimate needs seq_len or documents for a pattern, which holds no length")
    else:
        if heads is None:
            cycle = HeadCycle.of(pattern, checked_layer(pattern, layer), inputs)
            heads, heads_taken = cycle.heads, cycle.describe()
            if not cycle.is_whole:
                warnings.warn(f"layoutc: the estimate is for {heads_taken}. Give the number of heads.", stacklevel=2)
        request = Request.checked(pattern, seq_len, heads, kv_len, None, layer)
        if documents is not None or ranks is not None:
            refuse_inputs(request.without_layer().pattern, f"an estimate for {'documents' if documents else 'ranks'}")
        heads = request.heads
        request = request.bound(inputs, checked_group(heads, kv_heads))
    workload = Workload.checked(request, batch, heads, kv_heads, head_dim, value_dim, dtype, training)
    if isinstance(pattern, Layout):
        census = Census(request, heads, pattern)
    elif documents is None:
        census = plain_census(replace(request, kernels=workload.kernels))
    else:
        workload = replace(workload, documents=documents)
        census = PackedCensus(replace(request, kernels=workload.kernels), documents)
    in_this_layer = (
        in_layer(pattern.pattern, pattern.layer) if isinstance(pattern, Layout) else in_layer(pattern, layer)
    )
    if ranks is None:
        return _report(in_this_layer, workload, census, None, heads_taken)
    # A run knows only the pattern, and plans alike on every card. The two must count alike.
    whole = Census(replace(request, heads=heads, kernels=Kernels()), heads)
    return _report(
        in_this_layer,
        workload,
        census,
        Split(workload, whole, whole_number(ranks, "ranks", 1)).count_all(),
        heads_taken,
    )


def _refuse_beside_documents(pattern: Any, batch: Any, **others: Any) -> None:
    if isinstance(pattern, Layout):
        raise ValueError(
            "documents have their own lengths, but a Layout is compiled for one. Pass its pattern instead."
        )
    if whole_number(batch, "batch", 1) != 1:
        raise ValueError(f"documents are packed into a batch of 1, got batch={batch}. List the documents of every row.")
    for name, value in others.items():
        if value is not None:
            reason = "distributed attention takes no cu_seqlens" if name == "ranks" else "they give every length"
            raise ValueError(f"documents cannot go with {name}, since {reason}")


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


def _report(
    pattern: Pattern, workload: Workload, census: Census, ranks: Ranks | None, heads_taken: str | None
) -> Report:
    # The staged path takes no packed call.
    has_staged = workload.documents is None
    sparse = {path: model for path, model in speed.SPARSE.items() if has_staged or path == "fused"}

    def peaks(training: bool) -> dict[str, memory.Items]:
        call = replace(workload, training=training)
        return {
            "fused": memory.fused(call, census),
            **({"staged": memory.staged(call, census)} if has_staged else {}),
            "dense_fused": memory.dense_fused(call),
            "dense_naive": memory.dense_naive(call, census),
        }

    def warnings_for(path: str) -> list[Warning]:
        found = advice.memory_warning(path, workload, census), advice.speed_warning(path, workload, census)
        return [warning for warning in found if warning is not None]

    work = {path: model(workload, census, None) for path, model in sparse.items()}
    work["dense_fused"] = speed.dense_fused(workload, census, census.dense_share)
    break_even = {
        f"{path}_time": _break_even(partial(model, workload, census), work["dense_fused"])
        for path, model in sparse.items()
    }
    if has_staged:
        dense_bytes = sum(memory.dense_fused(workload).values())
        break_even["staged_memory"] = _break_even(
            lambda share: sum(memory.staged(workload, census, share).values()), dense_bytes
        )
    return Report(
        density=census.density,
        tile_density=census.tile_density,
        head_density=tuple(min(pairs / census.grid_pairs, 1.0) for pairs in census.by_head(lambda work: work.pairs)),
        head_tile_density=tuple(tiles / census.grid_tiles for tiles in census.by_head(lambda work: work.tiles)),
        block=census.block if has_staged else None,
        block_density=census.block_density if has_staged else None,
        causal=census.is_causal,
        memory={"inference": peaks(False), "training": peaks(True)},
        seconds={path: seconds + speed.launch_seconds(path, workload, census) for path, seconds in work.items()},
        break_even=break_even,
        ranks=ranks,
        _workload=workload,
        _pattern=pattern,
        _heads_taken=heads_taken,
        _warnings={path: warnings_for(path) for path in sparse},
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
