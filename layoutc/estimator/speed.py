"""How long each path keeps an H100 busy, in seconds. Other cards differ in both paths, so ratios carry over best.

A kernel takes as long as its arithmetic, or as one pass over its tensors if that is longer. Arithmetic is priced by
the visited pair: a fixed part for the softmax, and a part for each of the head's dimensions.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean

from layoutc.compiler.cost import Kernels
from layoutc.compiler.table import TILE
from layoutc.estimator.census import Census
from layoutc.estimator.launches import Launches, adds_dq, runs_on_hopper
from layoutc.estimator.workload import Workload
from layoutc.schedule.settings import Kernel, hopper_slice_dim, hopper_width, slice_dim_for

_PICOSECOND = 1e-12
BYTES_PER_SECOND = 3.0e12
_LAUNCH_SECONDS = 4e-6
# Exact float32 cannot use the 16-bit tensor cores. This is the ratio of the two peak rates, and is not measured.
_FLOAT32_SLOWDOWN = 15


@dataclass(frozen=True)
class _Rate:
    """Picoseconds for one pair in 16 bits."""

    softmax: float
    dimension: float

    def seconds_per_pair(self, head_dim: float, itemsize: int) -> float:
        return (self.softmax + self.dimension * head_dim * (_FLOAT32_SLOWDOWN if itemsize > 2 else 1)) * _PICOSECOND


# Forward, then forward and backward together. Fitted to the times of the suite's cases.
_PORTABLE = _Rate(0.12, 0.0070), _Rate(0.40, 0.0260)
# Where forward is a Hopper kernel. At head sizes up to 64, the sum includes the portable dQ.
_HOPPER = _Rate(0.21, 0.0042), _Rate(0.66, 0.0177)
# Forward and backward together, where that takes five products.
_ADDING_DQ = _Rate(0.61, 0.0154)
_DENSE = _Rate(0.26, 0.0039), _Rate(0.75, 0.0168)
# In tiles: the start and end of one of its rows.
_DENSE_ROW = 3.5
# The staged products read their dense operands from the L2 cache for each tile, and the packed ones from memory.
_STAGED_PRODUCT = _Rate(0, 0.0038)


def fused(workload: Workload, census: Census, tile_density: float | None = None) -> float:
    """With `tile_density`, for a pattern that is like this one but for the share of tiles that it visits."""
    # Forward alone shares nothing within a group.
    group = workload.kernels.group if workload.training else 1
    kernels = Kernels("hopper" if runs_on_hopper(workload, census) else "portable", group)
    model = replace(kernels.model, launch=0, key_launch=0)
    steps = sum(census.by_head(model.of_tiles))
    all_work = sum(
        count * len(group) * model.of_group(group) for group, count in Counter(kernels.groups(census.work)).items()
    )
    if kernels.family == "hopper":
        width = hopper_width(*workload.dims)
        rates, dimensions = _HOPPER, (width + hopper_slice_dim(width)) / 2
    else:
        rates, dimensions = _PORTABLE, fmean(_sliced_dimensions(dim, workload.itemsize) for dim in workload.dims)
    if tile_density is not None:
        all_work += tile_density * census.heads * census.grid_tiles * (steps / census.tiles if steps else 1) - steps
    rate = _ADDING_DQ if workload.training and adds_dq(workload, census) else rates[workload.training]
    per_pair = rate.seconds_per_pair(dimensions, workload.itemsize)
    return max(
        workload.batch * all_work * TILE * TILE * per_pair,
        _one_pass_over_tensors(workload, _share_of_keys(census)),
    )


def _sliced_dimensions(dim: int, itemsize: int) -> int:
    """Each slice of a wide head repeats the score products, which are half of the work."""
    slices = -(-dim // (slice_dim := slice_dim_for(dim, itemsize)))
    return slices * slice_dim * (slices + 1) // 2


def staged(workload: Workload, census: Census, block_density: float | None = None) -> float:
    blocks = census.blocks if block_density is None else block_density * census.grid_blocks
    # Each packed matrix is written once. The float32 ones are read once, and the others by every product of theirs.
    traffic = 2 * 4 + 2 * workload.itemsize
    products = 2
    if workload.training:
        traffic, products = traffic + 2 * 4 + 5 * workload.itemsize, 6
    # Smaller blocks share fewer operands, unless they lie side by side.
    operands = _STAGED_PRODUCT.seconds_per_pair(workload.mean_dim, workload.itemsize) * (TILE / census.block) ** 0.5
    per_pair = traffic / BYTES_PER_SECOND + products * operands
    return workload.batch * blocks * census.block**2 * per_pair + _one_pass_over_tensors(
        workload, _share_of_keys(census)
    )


def dense_fused(workload: Workload, census: Census, share_of_tiles: float) -> float:
    """SDPA's cuDNN backend with no mask, visiting that share of all tiles."""
    steps = workload.batch * workload.heads * (census.grid_tiles * share_of_tiles + census.grid_rows * _DENSE_ROW)
    per_pair = _DENSE[workload.training].seconds_per_pair(max(workload.mean_dim, 32), workload.itemsize)
    return max(steps * TILE * TILE * per_pair, _one_pass_over_tensors(workload))


def launch_seconds(path: str, workload: Workload, census: Census) -> float:
    """What the GPU spends on starting and draining the kernels, however little they do."""
    if path == "staged":
        return _LAUNCH_SECONDS * (8 if workload.training else 3)
    names: tuple[Kernel, ...] = ("forward", "dq", "dkv") if workload.training else ("forward",)
    if path != "fused":
        return _LAUNCH_SECONDS * len(names)
    # Each direction of a fitted call first lists its work. A packed one also counts it, and clears its slack.
    fitting = bool(census.classes) * (1 if workload.documents is None else 3) * (1 + workload.training)
    return _LAUNCH_SECONDS * (fitting + sum(len(Launches.of(name, workload, census).each) for name in names))


def _share_of_keys(census: Census) -> float:
    """At most this share of the keys is read. It is small where a few queries meet a long cache."""
    return min(census.tile_density * census.grid_rows, 1)


def _one_pass_over_tensors(workload: Workload, share_of_keys: float = 1) -> float:
    by_query = workload.q_bytes + workload.out_bytes
    forward = by_query + workload.kv_bytes * share_of_keys
    backward = forward + by_query + workload.kv_bytes
    return (forward + backward * workload.training) / BYTES_PER_SECOND


SPARSE = {"fused": fused, "staged": staged}
