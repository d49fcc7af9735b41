"""Chooses between the Hopper and the portable kernels, for each of forward, dQ and dK/dV."""

from __future__ import annotations

import functools
import warnings
from typing import NamedTuple

from torch import Tensor

from layoutc.backends import trust
from layoutc.backends.call import Call, Scoring
from layoutc.backends.crew_stages import count_tiles, crew_stages_for
from layoutc.backends.fused_launch import Launch
from layoutc.backends.launching import strided_of
from layoutc.backends.settings import (
    CREW_VECTOR,
    LARGEST_CREW_HEAD,
    LONGEST_UNSPECIALISED,
    MOST_LISTED_TILES,
    Kernel,
    crew_is_quicker,
    crew_takes_head,
)
from layoutc.backends.stages import Stage, stages_for
from layoutc.backends.target import Target
from layoutc.backends.variants import VECTOR_BYTES


class Path(NamedTuple):
    new_launch: type[Launch]
    stages: list[Stage]

    @property
    def is_hopper(self) -> bool:
        return self.new_launch is not Launch


def path_for(kernel: Kernel, call: Call, target: Target) -> Path:
    if _suits_hopper(kernel, call, target):
        stages = crew_stages_for(kernel, call, target)
        if (fault := trust.fault_of(call, any(stage.pieces for stage in stages), target)) is None:
            from layoutc.backends.crew_launch import CrewLaunch

            return Path(CrewLaunch, stages)
        if call.backend == "hopper":
            raise RuntimeError(f"backend='hopper' cannot be trusted here: {fault}. backend='auto' does without it.")
        _announce(fault)
    return Path(Launch, stages_for(kernel, call, target))


def _suits_hopper(kernel: Kernel, call: Call, target: Target) -> bool:
    if call.backend == "hopper":
        if feature := unserved_by_hopper(call):
            raise NotImplementedError(f"backend='hopper' does not take {feature}. backend='auto' does.")
        return True
    return call.backend == "auto" and target.runs_gluon and not unserved_by_hopper(call) and _is_quicker(kernel, call)


@functools.cache
def _announce(fault: str) -> None:
    warnings.warn(f"layoutc is using its portable kernels, not the Hopper ones: {fault}", RuntimeWarning, stacklevel=2)


def _is_quicker(kernel: Kernel, call: Call) -> bool:
    if max(call.q.shape[2], call.k.shape[2]) <= LONGEST_UNSPECIALISED:
        return False
    is_quicker = crew_is_quicker(kernel, call.q.shape[3], call.key_padding_mask is not None)
    return is_quicker and count_tiles(call.layout) <= MOST_LISTED_TILES


def unserved_by_hopper(call: Call) -> str | None:
    """What the call has that the Hopper kernels do not serve."""
    head_dim, scoring = call.q.shape[3], call.scoring or Scoring()
    if call.q.element_size() != 2:
        return str(call.q.dtype).removeprefix("torch.")
    if not crew_takes_head(head_dim):
        return f"a head size of {head_dim}, only multiples of {CREW_VECTOR} up to {LARGEST_CREW_HEAD}"
    if not all(map(has_aligned_vectors, (call.q, call.k, call.v))):
        return f"tensors whose tokens are not contiguous and aligned to {VECTOR_BYTES} bytes"
    if scoring.softcap is not None:
        return "softcap"
    if scoring.alibi_slopes is not None:
        return "alibi_slopes"
    if any(strided_of(term).token_stride for term in scoring.bias):
        return "a bias that varies along the queries"
    if any(gradient is not None for gradient in scoring.bias_gradients):
        return "a bias that needs a gradient"
    return None


def has_aligned_vectors(tensor: Tensor) -> bool:
    """And so do the results that are made like it."""
    if {0, 1} <= set(tensor.stride()[:3]):
        return False  # `empty_like` may then put another axis innermost.
    _, *strides, dim_stride = strided_of(tensor)
    is_aligned = not tensor.data_ptr() % VECTOR_BYTES and not any(stride % CREW_VECTOR for stride in strides)
    return dim_stride == 1 and is_aligned
