"""Fits the launch plans of a capacity to one call's sequences, without reading their bounds on the host."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.portable.plans import Items, LaunchPlan
from layoutc.backends.portable.variants import alignment_of, bounds_arguments
from layoutc.kernels.bounds import TOKENS_PER_PROGRAM, Vectors, clear_slack
from layoutc.kernels.fitting import CANDIDATES_PER_PROGRAM, fit_items
from layoutc.kernels.records import constants, strided_of
from layoutc.layout.capacity import all_see_themselves, keys_seen_by_query
from layoutc.runtime.launching import check_programs, count_programs
from layoutc.runtime.tables import DeviceTables, tables_for
from layoutc.runtime.target import Target, launch_named
from layoutc.schedule.fitting import LIST_FIELDS, UNIT, rounded_up
from layoutc.schedule.templates import Template, join_templates

# Triton specialises a kernel on whether a stride is a multiple of this.
_STRIDE_MULTIPLE = 16


def may_end_early(call: Call) -> bool:
    """Whether only the device knows the last key that a row's queries see, as in a static cache."""
    if (sequences := call.sequences) is None or sequences.cu_seqlens is not None or sequences.keys_seen is not None:
        return False
    if call.regions is not None:
        return False
    if isinstance(sequences.q_offset, Tensor) or sequences.q_offset + call.q.shape[2] < call.k.shape[2]:
        return True
    return not all_see_themselves(call.layout)


def fit_plans(plans: list[LaunchPlan], call: Call, target: Target, ends: Tensor | None) -> list[LaunchPlan]:
    """`ends` is what `write_slack` gave."""
    if call.sequences is None or not plans:
        return plans
    marks, lists = padding_marks(call, target), iter(_fit_lists(plans, call, target, ends))
    return [
        replace(
            plan,
            tables=plan.tables._replace(padding=marks),
            splits=_splits_of(plan, call, target),
            lists=tuple(next(lists) for _ in plan.templates),
        )
        for plan in plans
    ]


def padding_marks(call: Call, target: Target) -> Tensor | None:
    """`Tables.padding`."""
    padding = call.given.key_padding_mask
    return None if padding is None else target.make(_mark_padding, padding)


def _mark_padding(padding: Tensor) -> Tensor:
    room = -(-rounded_up(padding.shape[1]) // _STRIDE_MULTIPLE) * _STRIDE_MULTIPLE
    keys = torch.arange(room, dtype=torch.int32, device=padding.device)
    return torch.where(torch.nn.functional.pad(padding, (0, room - padding.shape[1])), ~keys, keys).contiguous()


def write_slack(call: Call, target: Target, **results: Tensor) -> Tensor | None:
    """Where only the device knows the bounds. `results` are named as `clear_slack` names them, and it gives `ends`."""
    if call.sequences is None or call.sequences.keys_seen is not None:
        return None
    (batch, heads), keys_seen = call.q.shape[:2], None
    if may_end_early(call):
        seen = keys_seen_by_query(call.layout)
        keys_seen = tables_for(call.layout, "keys seen", call.q.device, lambda owner: owner.upload(seen))
    strided = {name: target.derive(strided_of, tensor) for name, tensor in results.items() if name != "lse"}
    alignment = alignment_of(strided.values(), call.q.element_size())
    programs_per_head = target.derive(_programs_for_slack, call.k)
    arguments = {"lse": results.get("lse"), "dk": None, "dv": None, **strided, **bounds_arguments(call, target)} | {
        "keys_seen": keys_seen,
        "ends": (ends := target.allocate(empty_indices, call.q, batch)),
        "heads": heads,
        "kv_heads": call.k.shape[1],
        "programs_per_head": programs_per_head,
        "longest": target.derive(getattr, call.sequences, "longest"),
    }
    for name, dim in zip(("V", "FOR_VALUES"), call.dims, strict=True):
        arguments[name] = constants(Vectors, head_dim=dim, slice_dim=1 << (dim - 1).bit_length(), alignment=alignment)
    launch_named(target, clear_slack, target.derive(count_programs, batch * heads, programs_per_head), arguments)
    return ends


def _programs_for_slack(k: Tensor) -> int:
    return -(-rounded_up(k.shape[2]) // TOKENS_PER_PROGRAM.value)


def empty_indices(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def _splits_of(plan: LaunchPlan, call: Call, target: Target) -> int:
    if call.given.cu_seqlens is None or not plan.splits:
        return plan.splits
    return target.derive(_count_splits, plan.templates[0].directory.splits_per_unit, call.k, call.given.cu_seqlens)


def _count_splits(splits_per_unit: int, k: Tensor, cu_seqlens: Tensor) -> int:
    return ((rounded_up(k.shape[2]) // UNIT + rounded_up(cu_seqlens.shape[-1])) * splits_per_unit >> 16) + 1


def _fit_lists(plans: list[LaunchPlan], call: Call, target: Target, ends: Tensor | None) -> list[Items]:
    templates = [template for plan in plans for template in plan.templates]

    def upload(owner: DeviceTables) -> tuple[Tensor, Tensor, Callable[..., tuple[int, ...]]]:
        regions = [plan.region for plan in plans for _ in plan.templates]
        joined, directories = map(owner.upload, join_templates(templates, regions))
        return joined, directories, functools.cache(functools.partial(_list_sizes, templates))

    joined, directories, sizes_at = tables_for(call.layout, tuple(plan.name for plan in plans), call.q.device, upload)
    # One list serves all the batch rows if the host knows their sequence.
    rows = 1 if ends is None else len(call.q)
    sizes = target.derive(_at_rounded_lengths, sizes_at, rows, call.q, call.k, call.given.cu_seqlens)
    fields, programs, programs_per_list, programs_per_row, stride, *of_lists = (
        target.derive(operator.getitem, sizes, nth) for nth in range(len(sizes))
    )
    lists = target.allocate(empty_indices, call.q, fields)
    arguments = bounds_arguments(call, target) | {
        "lists": lists,
        "templates": joined,
        "directories": directories,
        "ends": ends,
        "classes": templates[0].classes,
        "programs_per_list": programs_per_list,
        "programs_per_row": programs_per_row,
        "first_list": programs,
        "list_stride": stride,
    }
    for is_counting in (0,) if ends is None else (1, 0):
        launch_named(target, fit_items, programs, arguments, is_counting=is_counting, warps=2)
    pairs = zip(of_lists[::2], of_lists[1::2], strict=True)
    return [Items(lists, most, 0, start, ends is not None) for most, start in pairs]


def _at_rounded_lengths(
    sizes_at: Callable[..., tuple[int, ...]], rows: int, q: Tensor, k: Tensor, cu_seqlens: Tensor | None
) -> tuple[int, ...]:
    cuts = 0 if cu_seqlens is None else rounded_up(cu_seqlens.shape[-1])
    return sizes_at(rows, rounded_up(q.shape[2]), rounded_up(k.shape[2]), cuts)


def _list_sizes(templates: list[Template], rows: int, queries: int, keys: int, cuts: int) -> tuple[int, ...]:
    """The fields of all lists; the programs that fit them, one list and one row; the lists' stride.

    Then for each list, its most items and its start. `cuts` is 0 unless documents are packed.
    """
    most, candidates = [], 0
    for each in templates:
        tokens = keys if each.directory.owns_keys else queries
        most.append(rows * max(each.most_when_packed(tokens, cuts - 1) if cuts else each.most_in_a_row(tokens), 1))
        candidates = max(candidates, (keys // UNIT + cuts) * each.directory.per_unit if cuts else each.most_in_a_class)
    check_programs(rows * candidates)
    programs_per_row = -(-candidates // CANDIDATES_PER_PROGRAM.value)
    programs = len(templates) * rows * programs_per_row
    stride = len(LIST_FIELDS) + max(count * each.fitted_fields for count, each in zip(most, templates, strict=True))
    of_lists = (size for nth, count in enumerate(most) for size in (count, programs + nth * stride))
    return programs + len(templates) * stride, programs, rows * programs_per_row, programs_per_row, stride, *of_lists
