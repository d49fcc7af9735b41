"""What each path holds on the GPU at its peak, item by item, inputs included.

Each function lists the moments at which its path can peak. tests/test_estimator_memory.py holds them to the
allocations that the paths really make.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from layoutc.backends.lookups import INLINE_RUNS
from layoutc.backends.schedule import HEADER_FIELDS, WALK_FIELDS
from layoutc.backends.settings import TALLEST_TILE, slice_dim_for
from layoutc.compiler.cost import MOST_ROUNDINGS
from layoutc.compiler.table import TILE
from layoutc.estimator.census import Census, CountedPass
from layoutc.estimator.workload import Workload

Items = dict[str, int]
# A launch of a fused kernel: the passes that one head's programs walk, and how many heads walk those.
Launch = Counter[tuple[CountedPass, ...]]

_FLOAT32 = _INDEX = 4
# As `backends` has them: a row is cut into pieces if it is four times the mean, longer than 16 tiles, and longer
# than an even share among 4 programs on each of an H100's 132 SMs.
_HEAVY, _SHORTEST_PIECE, _PROGRAMS = 4, 16, 4 * 132


def fused(workload: Workload, census: Census) -> Items:
    by_query, by_key = query_launches(census), key_launches(census, workload)
    q_bytes, k_bytes, per_query = workload.q_bytes, workload.k_bytes, workload.query_rows * _FLOAT32
    query_items = _item_bytes(by_query, owns_keys=False)
    tables = query_items + _lookup_bytes(by_query, census)
    held = {"q, k, v": q_bytes + 2 * k_bytes, "output": q_bytes, "row statistics": per_query, "tables": tables}
    query_pieces = _piece_bytes(by_query, workload, owns_keys=False)

    def running_sum(launches: list[Launch], size: int) -> int:
        return 2 * size if workload.itemsize < _FLOAT32 and len(launches) > MOST_ROUNDINGS else 0

    if not workload.training:
        return _peak(held | {"scratch": query_pieces + running_sum(by_query, q_bytes)})
    slots = max(part.tiles.row_weights.sum() for plan in set(census.plans) for part in plan) * TILE
    per_slot = workload.batch * workload.heads * -(-int(slots) // TALLEST_TILE) * TALLEST_TILE * _FLOAT32
    if workload.itemsize == _FLOAT32:
        held["row statistics"] += 3 * len(by_query) * per_slot + 2 * per_query
    else:
        held["row statistics"] += 2 * len(by_query) * per_slot + (len(by_query) > 1) * per_query
    held["tables"] = tables + query_items + _item_bytes(by_key, owns_keys=True) + _lookup_bytes(by_key, census)
    scratch = query_pieces + 2 * _piece_bytes(by_key, workload, owns_keys=True)
    scratch += running_sum(by_query, q_bytes) + 2 * running_sum(by_key, k_bytes)
    return _peak(held | {"gradients": 2 * q_bytes + 2 * k_bytes, "scratch": scratch})


def staged(workload: Workload, census: Census, block_density: float | None = None) -> Items:
    """With `block_density`, for a pattern that is like this one but for the share of blocks that it keeps."""
    blocks = census.blocks if block_density is None else block_density * census.grid_blocks
    values = workload.batch * blocks * census.block**2
    q_bytes, k_bytes = workload.q_bytes, workload.k_bytes
    rounded, wide = values * workload.itemsize, values * max(workload.itemsize, _FLOAT32)
    # A block has a column and a mask for softmax, and about two entries in each orientation of the products' tiles.
    tables = blocks * _INDEX * (6 if workload.training else 4) + census.block_masks * census.block**2
    held = {"q, k, v": q_bytes + 2 * k_bytes, "row statistics": workload.query_rows * _FLOAT32, "tables": tables}
    moments = [held | {"scores": wide + rounded}, held | {"scores": rounded, "output": q_bytes}]
    if workload.training:
        held["output"] = q_bytes
        # Grouped heads get a float32 gradient each, and then their sum.
        grouped = workload.repeated_kv_bytes and (workload.repeated_kv_bytes / 2 + k_bytes) * _FLOAT32
        held_later = held | {"scratch": grouped / workload.itemsize}
        moments += [
            held | {"scores": 2 * rounded + wide, "gradients": q_bytes},
            held_later | {"scores": 2 * rounded, "gradients": 2 * q_bytes + k_bytes},
            held_later | {"scores": rounded, "gradients": 2 * q_bytes + 2 * k_bytes},
        ]
    return _peak(*moments)


def dense_fused(workload: Workload, on_gpu: bool = True) -> Items:
    """SDPA's cuDNN backend, which needs least. It adds dQ up in float32, and gives grouped heads a dK and dV each."""
    q_bytes, k_bytes = workload.q_bytes, workload.k_bytes
    held = {"q, k, v": q_bytes + 2 * k_bytes, "output": q_bytes}
    if not workload.training:
        return _peak(held)
    scratch = on_gpu * (workload.query_rows * workload.head_dim * _FLOAT32 + workload.repeated_kv_bytes)
    statistics = 2 * workload.query_rows * _FLOAT32
    return _peak(held | {"row statistics": statistics, "gradients": 2 * q_bytes + 2 * k_bytes, "scratch": scratch})


def dense_naive(workload: Workload, census: Census) -> Items:
    """`((q * scale) @ k.mT).masked_fill(forbidden, -inf).softmax(-1) @ v`, after repeating grouped k and v."""
    q_bytes, k_bytes, repeated = workload.q_bytes, workload.k_bytes, workload.repeated_kv_bytes
    matrix = workload.query_rows * workload.kv_len * workload.itemsize
    mask = workload.seq_len * workload.kv_len * (workload.heads if census.varies_by_head else 1)
    held = {"q, k, v": q_bytes + 2 * k_bytes, "tables": mask, "scratch": repeated}
    if not workload.training:
        return _peak(held | {"scores": 2 * matrix}, held | {"scores": matrix, "output": q_bytes})
    # The scaled q and the repeated k are kept until the scores have their gradient.
    held |= {"output": q_bytes, "scratch": q_bytes + repeated // 2}
    d_value = repeated // 2 or k_bytes
    return _peak(
        # CUDA's softmax holds the weights, their gradient, the product of the two, and its result.
        held | {"scores": 4 * matrix, "gradients": q_bytes + d_value},
        held | {"scores": matrix, "gradients": 2 * q_bytes + 2 * d_value},
    )


def query_launches(census: Census) -> list[Launch]:
    """Forward and dQ: launch n runs pass n of every head that has one."""
    passes = max(map(len, census.plans))
    return [Counter((plan[nth],) for plan in census.plans if nth < len(plan)) for nth in range(passes)]


def key_launches(census: Census, workload: Workload) -> list[Launch]:
    """dK/dV: a KV head takes one launch for each key order that its query heads use."""
    launches: dict[int, Launch] = defaultdict(Counter)
    group = workload.heads // workload.kv_heads
    for first in range(0, workload.heads, group):
        by_order: dict[Hashable, list[CountedPass]] = defaultdict(list)
        for plan in census.plans[first : first + group]:
            for part in plan:
                by_order[part.key_order].append(part)
        for nth, parts in enumerate(by_order.values()):
            launches[nth][tuple(parts)] += 1
    return list(launches.values())


def _item_bytes(launches: list[Launch], owns_keys: bool) -> float:
    """One kernel's work list."""
    size = 0.0
    for launch in launches:
        fields = len(HEADER_FIELDS) + max(map(len, launch)) * WALK_FIELDS
        for (first, *_), heads in launch.items():
            size += heads * fields * _INDEX * (first.tiles.columns if owns_keys else first.tiles.row_weights.sum())
    return size


def _lookup_bytes(launches: list[Launch], census: Census) -> float:
    """The masks, and the lists of tiles and of tokens. Forward and dQ share theirs."""
    size = 0.0
    for launch in launches:
        passes = {part for parts in launch for part in parts}
        is_listed = any(part.tiles.most_runs_in_a_row > INLINE_RUNS for part in passes)
        for part in passes:
            entries = part.work.partial_tiles + is_listed * part.tiles.count
            size += census.copies * (entries * _INDEX + part.masks * TILE * TILE / 8)
        size += len({part.query_order for part in passes} - {None}) * census.request.seq_len * _INDEX
        size += len({part.key_order for part in passes} - {None}) * census.request.kv_len * _INDEX
    return size


def _piece_bytes(launches: list[Launch], workload: Workload, owns_keys: bool) -> int:
    """The float32 results of the pieces that long rows are cut into, for one tensor."""
    pieces = max(_pieces(launch, workload.batch, owns_keys) for launch in launches)
    slice_dim = slice_dim_for(workload.head_dim, workload.itemsize)
    return int(workload.batch * pieces * TILE * -(-workload.head_dim // slice_dim) * slice_dim * _FLOAT32)


def _pieces(launch: Launch, batch: int, owns_keys: bool) -> float:
    lengths, counts = [], []
    for parts, heads in launch.items():
        first = parts[0].tiles
        lengths.append(np.sum([part.tiles.per_column for part in parts], axis=0) if owns_keys else first.per_row)
        counts.append(heads * (np.ones(first.columns) if owns_keys else first.row_weights))
    length, count = np.concatenate(lengths), np.concatenate(counts)
    steps = length @ count
    longest = max(steps * (1 << batch.bit_length() - 1) // _PROGRAMS, _SHORTEST_PIECE)
    is_cut = (length > longest) & (length * count.sum() > _HEAVY * steps)
    return float(np.ceil(length[is_cut] / longest) @ count[is_cut])


_ORDER = ("q, k, v", "output", "gradients", "scores", "row statistics", "scratch", "tables")


def _peak(*moments: Mapping[str, float]) -> Items:
    highest = max(moments, key=lambda items: sum(items.values()))
    return {name: round(highest.get(name, 0)) for name in _ORDER}
