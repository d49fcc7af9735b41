"""Whether the Hopper kernels give right results with this Triton on this card.

Gluon changes with every release, and ptxas has miscompiled such kernels at one head size alone. So wherever the GPU
tests have not been run, each kind of call is first compared with plain PyTorch, and the verdict is kept on disk.
"""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.nvidia.compiler import get_ptxas

from layoutc.backends import self_check_call
from layoutc.backends.call import Call
from layoutc.backends.hopper import plans as hopper_plans
from layoutc.backends.portable.variants import matrix_terms
from layoutc.backends.scoring import scoring_of
from layoutc.backends.self_check_call import Kind
from layoutc.layout import cache
from layoutc.runtime.target import Target


class Machine(NamedTuple):
    card: str
    triton: str
    ptxas: str

    def __str__(self) -> str:
        return f"Triton {self.triton} with ptxas {self.ptxas} on {self.card}"


VALIDATED = tuple(Machine(card, "3.6.0", "12.8") for card in ("NVIDIA H100 80GB HBM3", "NVIDIA H200"))


def fault_of(call: Call, target: Target, is_backward: bool) -> str | None:
    """None if the call's Hopper kernels are right. A target without a card launches nothing on one."""
    if target.card is None or (machine := machine_of(target.card)) in VALIDATED:
        return None
    kind = kind_of(call, target, is_backward)
    if target.only_builds and str(kind) not in verdicts(machine):
        # The check's kernels are built beside the call's own, and often are the same.
        self_check_call.start_building(kind, target, call.q.device)
        return None
    return _fault(machine, kind, call.q.device)


@functools.cache
def machine_of(card: str) -> Machine:
    return Machine(card, triton.__version__, get_ptxas(90).version)


def kind_of(call: Call, target: Target, is_backward: bool) -> Kind:
    given, plans = call.given, hopper_plans.plans_of(call, target, is_backward)
    return Kind(
        call.q.dtype,
        call.dims,
        is_backward=is_backward,
        has_dq=is_backward and hopper_plans.runs_dq(call),
        adds_dq=any(plan.tiling.adds_dq for plan in plans),
        is_grouped=call.q.shape[1] > call.k.shape[1],
        is_reordered=hopper_plans.is_reordered(call),
        has_passes=any(len(plan) > 1 for plan in call.layout.contents.plans),
        has_splits=any(plan.splits for plan in plans),
        has_runs=any(plan.tiling.inline_runs for plan in plans),
        has_padding=given.key_padding_mask is not None,
        is_fitted=call.sequences is not None,
        is_packed=call.sequences is not None and call.sequences.cu_seqlens is not None,
        has_regions=call.regions is not None,
        has_terms=call.terms is not None,
        has_score_function=scoring_of(call) is not None,
        has_dropout=given.dropout_p > 0,
        bias_terms=len(given.bias),
        matrices=tuple((nth, term.dtype) for nth, term in matrix_terms(call).items()),
    )


@functools.cache
def _fault(machine: Machine, kind: Kind, device: torch.device) -> str | None:
    if str(kind) in (known := verdicts(machine)):
        fault = known[str(kind)]
    else:
        try:
            fault = self_check_call.compare(kind, device)
        except self_check_call.Unbuilt as error:
            # Not kept: the cause may be a full disk, or a missing C compiler.
            fault = str(error)
        else:
            cache.store_verdicts(_name(machine), json.dumps(verdicts(machine) | {str(kind): fault}))
    return fault and f"under {machine} ({kind}), {fault}"


def verdicts(machine: Machine) -> dict[str, str | None]:
    """The kinds of call that have been compared, each with its fault or None."""
    try:
        stored = json.loads(cache.verdicts_path(_name(machine)).read_bytes())
    except (OSError, ValueError):
        return {}
    entries = stored.items() if isinstance(stored, dict) else ()
    return {kind: fault for kind, fault in entries if fault is None or (isinstance(fault, str) and fault)}


@functools.cache
def _name(machine: Machine) -> str:
    package, digest = Path(__file__).parent.parent, hashlib.sha256(str(machine).encode())
    for folder in ("schedule", "runtime", "backends", "kernels"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
