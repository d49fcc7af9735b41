"""Which calls the Hopper kernels serve, and with which settings. Nothing here imports Gluon."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import triton
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.portable.plans import LaunchPlan, launch_plans, load_of
from layoutc.backends.portable.variants import VECTOR_BYTES, count_operands, matrix_terms
from layoutc.backends.scoring import scoring_of
from layoutc.kernels.records import strided_of
from layoutc.runtime.target import Target
from layoutc.schedule import ordered_dq, policy
from layoutc.schedule.hopper import count_tiles, tiles_per_row
from layoutc.schedule.settings import STATISTICS, HopperSettings, Kernel, hopper_width


def unserved(call: Call) -> str | None:
    """What the call has that the Hopper kernels do not serve."""
    if call.q.element_size() != 2:
        return str(call.q.dtype).removeprefix("torch.")
    for dim in itertools.filterfalse(policy.hopper_takes_head, call.dims):
        return f"a head size of {dim}, only multiples of {policy.HOPPER_VECTOR} up to {policy.LARGEST_HOPPER_HEAD}"
    if call.stored is not None:
        return "a page_table, or the slots of a KVCache, for over 8 queries"
    if not all(map(has_aligned_vectors, (call.q, call.k, call.v))):
        return f"tensors whose tokens are not contiguous and aligned to {VECTOR_BYTES} bytes"
    if bias := _unserved_bias(call):
        return bias
    if count_operands(call) > policy.MOST_HOPPER_OPERANDS:
        return f"a score_mod with over {policy.MOST_HOPPER_OPERANDS} numbers, sizes and strides"
    return next((name for name in call.scoring_options if name not in policy.HOPPER_SCORING), None)


def _unserved_bias(call: Call) -> str | None:
    matrices = list(matrix_terms(call).values())
    if sum(strided_of(term).token_stride != 0 for term in call.given.bias) > len(matrices):
        return "a bias that varies along the queries alone"
    if not matrices:
        return None
    (matrix, *others), given = matrices, call.given
    if others:
        return "several bias matrices"
    if matrix.element_size() > 4:
        return "a bias matrix of float64"
    if not has_aligned_vectors(matrix) or matrix.shape[3] % policy.HOPPER_VECTOR:
        return f"a bias matrix whose rows are not contiguous, aligned multiples of {policy.HOPPER_VECTOR} values"
    if hopper_width(*call.dims) > policy.WIDEST_BESIDE_MATRIX:
        return "a bias matrix beside heads that are padded to 256"
    if given.cu_seqlens is not None or given.starts is not None:
        return "a bias matrix beside cu_seqlens or starts"
    if call.terms is not None or call.regions is not None or is_reordered(call):
        return "a bias matrix under a pattern that reorders tokens, has inputs or counts from the end"
    return None


def is_reordered(call: Call) -> bool:
    return any(part.is_gathered for plan in call.layout.contents.plans for part in plan)


def has_aligned_vectors(tensor: Tensor) -> bool:
    """And so do the results that are made like it."""
    if {0, 1} <= set(tensor.stride()[:3]):
        return False  # `empty_like` may then put another axis innermost.
    _, *strides, dim_stride = strided_of(tensor)
    is_aligned = not tensor.data_ptr() % VECTOR_BYTES and not any(stride % policy.HOPPER_VECTOR for stride in strides)
    return dim_stride == 1 and is_aligned


def is_preferred(call: Call) -> bool:
    tokens, is_fitted = max(call.q.shape[2], call.k.shape[2]), call.sequences is not None

    def count_listed() -> np.integer:
        return np.sum([count_tiles(part, False, is_fitted)[1] for plan in call.layout.contents.plans for part in plan])

    is_quicker = policy.prefers_hopper(call.dims, 2, tokens)
    return is_quicker and policy.can_list_for_hopper(int(call.layout.derived(("listed", is_fitted), count_listed)))


def runs_dq(call: Call) -> bool:
    """Otherwise this family's backward pass takes the portable dQ kernel."""
    if _learns_terms(call):
        return False  # Summing their gradients takes shared memory, which the rings have filled.
    loads_more = call.given.key_padding_mask is not None or call.terms is not None or bool(matrix_terms(call))
    return call.given.backend == "hopper" or policy.hopper_is_quicker("dq", call.widest_dim, loads_more)


def _learns_terms(call: Call) -> bool:
    return call.learns_captured or any(gradient is not None for gradient in call.bias_gradients)


def count_vectors(kernel: Kernel, call: Call) -> int:
    """That come with each walked tile. A matrix must count too: only with vectors does a slot wait for `cp.async`."""
    return (STATISTICS if kernel == "dkv" else len(call.given.bias)) + (call.given.dropout_p > 0)


def settings_for(kernel: Kernel, call: Call, target: Target, for_term: bool = False) -> HopperSettings:
    settings = target.hopper_settings(kernel, hopper_width(*call.dims))
    # With a second bound, or a term under Triton 3.8, ptxas would run out of registers and make products wait in turn.
    is_short_of_registers = triton.__version__.startswith("3.8.") if for_term else call.regions is not None
    if kernel == "forward" and is_short_of_registers:
        settings = replace(settings, own_in_registers=False)
    if not _has_plain_weights(call):
        settings = policy.beside_changed_weights(settings)
    if matrix_terms(call):
        settings = policy.beside_matrix(settings, hopper_width(*call.dims))
    if scoring := scoring_of(call):
        settings = policy.beside_score_function(settings, kernel, scoring.is_light, scoring.only_adds)
    return settings


def _has_plain_weights(call: Call) -> bool:
    """Whether dK/dV makes one tile of weights from the products alone, for dV and dS both. That spares registers."""
    return not (call.given.dropout_p or scoring_of(call) or matrix_terms(call))


def ordered_settings(kernel: Kernel, call: Call, target: Target, for_term: bool = False) -> HopperSettings:
    return target.hopper_settings("dqkv", hopper_width(*call.dims))


def adds_dq(call: Call, target: Target) -> bool:
    """Whether the backward pass takes five products, not seven. The order of its adds needs an exact layout."""
    is_exact = call.sequences is None and call.terms is None and call.given.key_padding_mask is None
    if _learns_terms(call) or not (is_exact and _has_plain_weights(call) and policy.may_add_up_dq(call.dims)):
        return False
    settings, contents, load = ordered_settings("dkv", call, target), call.layout.contents, load_of(call, target)
    heads, group = call.q.shape[1], call.q.shape[1] // call.k.shape[1]

    def suits() -> np.bool_:
        plans, lengths = list(map(contents.plan_of, range(heads))), partial(tiles_per_row, transposed=True)
        return np.bool_(ordered_dq.suits(plans, lengths, ordered_dq.spans_of, group, settings, load))

    return bool(call.layout.derived(("adds dq", settings, heads, group, load), suits))


def plans_of(call: Call, target: Target, is_backward: bool) -> list[LaunchPlan]:
    """Of every Hopper kernel in that direction."""
    if is_backward and adds_dq(call, target):
        return launch_plans("dkv", call, ordered_settings("dkv", call, target), load_of(call, target))
    kernels: list[Kernel] = ["forward"] if not is_backward else ["dq", "dkv"] if runs_dq(call) else ["dkv"]
    load = load_of(call, target)
    return [plan for kernel in kernels for plan in launch_plans(kernel, call, settings_for(kernel, call, target), load)]
