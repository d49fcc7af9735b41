"""Decides when a path loses to fused dense attention, and words the warning: both figures, the cause, what to do."""

from __future__ import annotations

from collections.abc import Callable

from layoutc.compiler.table import TILE
from layoutc.errors import SparseMemoryWarning, SparseSpeedWarning
from layoutc.estimator import memory, speed
from layoutc.estimator.census import Census
from layoutc.estimator.workload import Workload
from layoutc.text import counted, percent, readable_bytes

# A path loses once it needs this many times what dense attention does. The time model is no finer than that.
MARGIN = 1.1
TRIVIAL_BYTES = 16 << 20
# A call from Python takes about this long to launch, whatever it computes.
TRIVIAL_SECONDS = 2e-4
# A pattern that leaves this share of dense attention's tiles to be visited saves nothing, unless it is quicker.
_NEARLY_ALL = 0.95
# Below this share of allowed pairs in its visited tiles, a pattern is scattered rather than dense.
_WELL_FILLED = 0.5
# What a visited pair costs in plain PyTorch at the least, against SDPA's on the same CPU.
_PLAIN_COST = {"torch": 1.4, "staged": 3.3}


def memory_warning(path: str, workload: Workload, census: Census, on_gpu: bool = True) -> SparseMemoryWarning | None:
    ours = (memory.staged if path == "staged" else memory.fused)(workload, census)
    dense = memory.dense_fused(workload, on_gpu)
    needed, baseline = sum(ours.values()), sum(dense.values())
    if needed <= MARGIN * baseline or needed - baseline <= TRIVIAL_BYTES:
        return None
    item = max(ours, key=lambda name: ours[name] - dense[name])
    size = readable_bytes(ours[item])
    if path == "staged":
        advice = (
            f"The staged path stores the scores of {percent(census.block_density)} of all {census.block} x "
            f"{census.block} blocks ({readable_bytes(ours['scores'])}), and fused attention stores none. "
            "Use the default backend, which is fused, unless you need the scores"
        )
    elif item == "tables":
        advice = (
            f"Its tables take {size}, as a scattered pattern needs an entry or a mask for each tile. "
            f"Group the pairs with `block: {TILE}`"
        )
    else:
        advice = (
            f"It holds {size} of float32 partial results, as the pattern takes several passes or has a few very long "
            "rows. Use a union of fewer parts, or fewer global tokens"
        )
    return SparseMemoryWarning(
        f"{_subject(path, workload)} will need {readable_bytes(needed)} at its peak, against "
        f"{readable_bytes(baseline)} for fused dense attention. {advice}."
    )


def speed_warning(path: str, workload: Workload, census: Census) -> SparseSpeedWarning | None:
    """On a GPU, whatever the size. The kernels' work is compared, without the time to launch them."""
    ours = speed.SPARSE[path](workload, census, None)

    def takes_over(times: float) -> bool:
        return _loses(census, lambda share: ours > times * speed.dense_fused(workload, census, share))

    saves_nothing = path == "fused" and _nearly_all(census) and takes_over(1 / MARGIN)
    if not (saves_nothing or takes_over(MARGIN)):
        return None
    ours += speed.launch_seconds(path, workload, census)
    dense = speed.dense_fused(workload, census, census.dense_share)
    dense += speed.launch_seconds("dense_fused", workload, census)
    return SparseSpeedWarning(
        f"{_subject(path, workload)} {'saves nothing: it ' * saves_nothing}will take about {readable_seconds(ours)} "
        f"on an H100, against {readable_seconds(dense)} for {dense_name(census.is_causal)}. "
        + _why_slow(path, workload, census)
    )


def plain_speed_warning(path: str, workload: Workload, census: Census) -> SparseSpeedWarning | None:
    """For the paths in plain PyTorch, whose times are known only as multiples of dense attention's."""
    cost = _PLAIN_COST[path] * (census.block_density if path == "staged" else census.tile_density)
    if not _loses(census, lambda share: cost > MARGIN * share):
        return None
    return SparseSpeedWarning(
        f"{_subject(path, workload)} will take about {cost / census.dense_share:.1f} times as long as "
        f"{dense_name(census.is_causal)}, or longer. {_why_slow(path, workload, census)}"
    )


def dense_name(is_causal: bool) -> str:
    return "fused causal dense attention" if is_causal else "fused dense attention"


def readable_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.3g} us" if seconds < 1e-4 else f"{seconds * 1e3:.2f} ms"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def _loses(census: Census, against: Callable[[float], bool]) -> bool:
    """What beats causal dense attention beats the other too, and that spares finding out which one applies."""
    return against(census.causal_share) and against(census.dense_share)


def _nearly_all(census: Census) -> bool:
    return _loses(census, lambda share: census.tile_density >= _NEARLY_ALL * share)


def _subject(path: str, workload: Workload) -> str:
    shape = [workload.batch, workload.heads, workload.seq_len, workload.head_dim]
    packed = "" if workload.documents is None else f" in {counted(len(workload.documents), 'document')}"
    return f"{'Staged' if path == 'staged' else 'Sparse'} attention on {shape}{packed}"


def _why_slow(path: str, workload: Workload, census: Census) -> str:
    against = f"where dense attention computes {percent(census.dense_share)}"
    if path == "staged":
        return (
            f"It writes out and reads back the scores of {percent(census.block_density)} of all {census.block} x "
            f"{census.block} blocks, {against} and stores none. "
            "Use the default backend, which is fused, unless you need the scores."
        )
    visited = f"{percent(census.tile_density)} of the {TILE} x {TILE} tiles, {against}"
    if census.pairs < _WELL_FILLED * TILE * TILE * census.tiles:
        return (
            f"The pattern allows {percent(census.density)} of all pairs, but they are scattered over {visited}, and "
            f"a tile costs the same however few pairs it holds. Group the pairs with `block: {TILE}`."
        )
    call = "scaled_dot_product_attention(q, k, v" + (", is_causal=True)" if census.is_causal else ")")
    if workload.documents is not None:
        call = "a dense kernel that takes cu_seqlens"
    return (
        f"The pattern fills {visited}, and dense kernels are about as quick for each tile, or quicker. "
        f"Make the pattern sparser, or if the model can do without it, use {call}."
    )
