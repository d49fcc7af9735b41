"""What each path holds on the GPU at its peak, item by item, inputs included.

Each function lists the moments at which its path can peak. tests/estimator holds them to the
allocations that the paths really make.
"""

from __future__ import annotations

from collections.abc import Mapping

from layoutc.compiler.cost import MOST_ROUNDINGS
from layoutc.compiler.table import TILE
from layoutc.estimator.census import Census
from layoutc.estimator.launches import Launches, adds_dq, list_bytes, table_bytes
from layoutc.estimator.workload import Workload
from layoutc.schedule.fitting import rounded_up
from layoutc.schedule.settings import TALLEST_TILE

Items = dict[str, int]

_FLOAT32 = _INDEX = 4


def fused(workload: Workload, census: Census) -> Items:
    forward = Launches.of("forward", workload, census)
    inputs, out_bytes, per_query = _input_bytes(workload), workload.out_bytes, workload.query_rows * _FLOAT32
    held: dict[str, float] = {"q, k, v": inputs, "output": out_bytes, "row statistics": per_query}

    def scratch(kernel: Launches, size: int) -> int:
        has_running_sum = workload.itemsize < _FLOAT32 and len(kernel.each) > MOST_ROUNDINGS
        return kernel.split_bytes() + has_running_sum * 2 * size

    if not workload.training:
        tables = table_bytes(forward) + list_bytes(forward)
        return _peak(held | {"tables": tables, "scratch": scratch(forward, out_bytes)})
    if adds_dq(workload, census):
        # The statistics of the backward pass are gone when dQ is allocated.
        slots = workload.batch * workload.heads * -(-workload.seq_len // TILE) * TILE
        held |= {"tables": table_bytes(forward, Launches.of("dkv", workload, census)), "gradients": inputs + out_bytes}
        return _peak(held | {"scratch": slots * workload.head_dim * _FLOAT32})
    dq, dkv, passes = Launches.of("dq", workload, census), Launches.of("dkv", workload, census), len(forward.each)
    # dQ leaves its statistics in each pass's order of the queries, or by position if the call is fitted.
    orders, slots = 1, rounded_up(workload.seq_len)
    if not census.classes:
        orders, slots = passes, int(max(part.tiles.row_weights.sum() for plan in census.plans for part in plan)) * TILE
    per_slot = workload.batch * workload.heads * orders * -(-slots // TALLEST_TILE) * TALLEST_TILE * _FLOAT32
    if workload.itemsize == _FLOAT32:
        held["row statistics"] += 3 * per_slot + 2 * per_query
    else:
        held["row statistics"] += 2 * per_slot + (passes > 1) * per_query
    held |= {"tables": table_bytes(forward, dq, dkv) + list_bytes(dq, dkv), "gradients": inputs + out_bytes}
    return _peak(held | {"scratch": scratch(dq, workload.q_bytes) + scratch(dkv, workload.kv_bytes)})


def staged(workload: Workload, census: Census, block_density: float | None = None) -> Items:
    """With `block_density`, for a pattern that is like this one but for the share of blocks that it keeps."""
    blocks = census.blocks if block_density is None else block_density * census.grid_blocks
    values = workload.batch * blocks * census.block**2
    inputs, out_bytes = _input_bytes(workload), workload.out_bytes
    rounded, wide = values * workload.itemsize, values * max(workload.itemsize, _FLOAT32)
    # A block has a column and a mask for softmax, and about two entries in each orientation of the products' tiles.
    tables = blocks * _INDEX * (6 if workload.training else 4) + census.block_masks * census.block**2
    held = {"q, k, v": inputs, "row statistics": workload.query_rows * _FLOAT32, "tables": tables}
    moments = [held | {"scores": wide + rounded}, held | {"scores": rounded, "output": out_bytes}]
    if workload.training:
        held["output"] = out_bytes
        # Grouped heads get a float32 gradient each, and then their sum.
        group, widest = workload.heads // workload.kv_heads, max(workload.k_bytes, workload.v_bytes)
        grouped = (group > 1) * (group + 1) * widest * _FLOAT32
        held_later = held | {"scratch": grouped / workload.itemsize}
        moments += [
            held | {"scores": 2 * rounded + wide, "gradients": out_bytes},
            held_later | {"scores": 2 * rounded, "gradients": inputs + out_bytes - workload.v_bytes},
            held_later | {"scores": rounded, "gradients": inputs + out_bytes},
        ]
    return _peak(*moments)


def dense_fused(workload: Workload, on_gpu: bool = True) -> Items:
    """SDPA's cuDNN backend, which needs least. It adds dQ up in float32, and gives grouped heads a dK and dV each."""
    held = {"q, k, v": _input_bytes(workload), "output": workload.out_bytes}
    if not workload.training:
        return _peak(held)
    scratch = on_gpu * (workload.query_rows * workload.head_dim * _FLOAT32 + workload.repeated_kv_bytes)
    statistics = 2 * workload.query_rows * _FLOAT32
    return _peak(held | {"row statistics": statistics, "gradients": sum(held.values()), "scratch": scratch})


def dense_naive(workload: Workload, census: Census) -> Items:
    """`((q * scale) @ k.mT).masked_fill(forbidden, -inf).softmax(-1) @ v`, after repeating grouped k and v."""
    q_bytes, out_bytes, repeated = workload.q_bytes, workload.out_bytes, workload.repeated_kv_bytes
    matrix, group = workload.query_rows * workload.kv_len * workload.itemsize, workload.heads // workload.kv_heads
    mask = workload.seq_len * workload.kv_len * (workload.heads if census.varies_by_head else 1)
    held = {"q, k, v": _input_bytes(workload), "tables": mask, "scratch": repeated}
    if not workload.training:
        return _peak(held | {"scores": 2 * matrix}, held | {"scores": matrix, "output": out_bytes})
    # The scaled q and the repeated k are kept until the scores have their gradient.
    held |= {"output": out_bytes, "scratch": q_bytes + (group > 1) * group * workload.k_bytes}
    return _peak(
        # CUDA's softmax holds the weights, their gradient, the product of the two, and its result.
        held | {"scores": 4 * matrix, "gradients": out_bytes + group * workload.v_bytes},
        held | {"scores": matrix, "gradients": q_bytes + out_bytes + group * workload.kv_bytes},
    )


def _input_bytes(workload: Workload) -> int:
    return workload.q_bytes + workload.kv_bytes


_ORDER = ("q, k, v", "output", "gradients", "scores", "row statistics", "scratch", "tables")


def _peak(*moments: Mapping[str, float]) -> Items:
    highest = max(moments, key=lambda items: sum(items.values()))
    return {name: round(highest.get(name, 0)) for name in _ORDER}
