"""The warnings of the ops. A `path` is "fused" for the fused kernels, "staged", or "torch" for plain PyTorch."""

from __future__ import annotations

from collections.abc import Hashable

from layoutc.compiler.table import TILE
from layoutc.errors import warn_at_caller
from layoutc.estimator import advice, speed
from layoutc.estimator.census import Census
from layoutc.estimator.shards import ShardRequest
from layoutc.estimator.workload import Workload, dtype_name
from layoutc.layout.layout import Layout
from layoutc.layout.request import Request
from layoutc.lru import LruCache

# Up to this many pairs, allowed or not, neither memory nor time can matter, and nothing is counted.
_TRIVIAL_PAIRS = 1 << 20
# A CPU core takes about 50 ms over this many visited pairs times dimensions.
_TRIVIAL_PLAIN_WORK = 1 << 29
# Masks to look at: far fewer than a compile has worked out, if it took any time.
_BUDGET = 1 << 12
_MOST_REMEMBERED_CALLS = 1 << 12

_judged = LruCache(_MOST_REMEMBERED_CALLS)
_warned: set[tuple[str, str, type]] = set()


def warn_once(
    layout: Layout,
    path: str,
    *,
    batch: int,
    heads: int,
    kv_heads: int,
    dims: tuple[int, int],
    dtype: Hashable,
    training: bool,
    on_gpu: bool,
    lengths: tuple[int, int, int | None] | None = None,
) -> None:
    """Each shape is judged, as a small first call must not hide a large one; a layout and path are warned of once.

    `lengths` are the queries, keys and offset of a call that the layout is fitted to. The first stand for the others.
    """
    if path not in ("fused", "staged", "torch"):
        raise ValueError(f"path must be 'fused', 'staged' or 'torch', got {path!r}")

    def judge() -> None:
        # A shard's keys were picked because it needs them, so dense attention on those alone is no alternative.
        if isinstance(request := layout.contents.request, ShardRequest):
            return
        if lengths is not None:
            request = Request.checked(request.pattern, lengths[0], request.heads, *lengths[1:], None, request.kernels)
        if batch * heads * max(request.seq_len, TILE) * max(request.kv_len, TILE) <= _TRIVIAL_PAIRS:
            return
        sizes = (batch, heads, kv_heads, request.seq_len, request.kv_len, *dims)
        census = Census(request, heads, None if lengths else layout, _BUDGET)
        if lengths:
            census.classes = [Census(layout.contents.request, heads, layout, _BUDGET)]
        workload = Workload(*sizes, dtype_name(dtype), training)
        for warning in _judge(path, workload, census, on_gpu):
            if warning is not None and (layout.digest, path, type(warning)) not in _warned:
                _warned.add((layout.digest, path, type(warning)))
                warn_at_caller(warning)

    _judged.get((layout.digest, path, batch, heads, kv_heads, dims, dtype, training, on_gpu), judge)


def _judge(path: str, workload: Workload, census: Census, on_gpu: bool) -> list[Warning | None]:
    if path == "fused" and not on_gpu:
        # Triton's interpreter is for debugging, and no one expects it to be quick.
        return []
    # The `torch` backend works on a few heads at a time, in a workspace of bounded size.
    found: list[Warning | None] = [] if path == "torch" else [advice.memory_warning(path, workload, census, on_gpu)]
    if on_gpu and path != "torch":
        if speed.SPARSE[path](workload, census, None) > advice.TRIVIAL_SECONDS:
            found.append(advice.speed_warning(path, workload, census))
    elif census.tile_density * workload.query_rows * workload.kv_len * workload.mean_dim > _TRIVIAL_PLAIN_WORK:
        found.append(advice.plain_speed_warning(path, workload, census))
    return found
