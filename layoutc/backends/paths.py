"""Chooses between the Hopper and the portable kernels, for each of forward, dQ and dK/dV."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.crew_stages import crew_stages_for
from layoutc.backends.fused_launch import Launch
from layoutc.backends.settings import Kernel
from layoutc.backends.stages import Stage, stages_for
from layoutc.backends.target import Target


class Path(NamedTuple):
    new_launch: type[Launch]
    stages: list[Stage]


def path_for(kernel: Kernel, call: Call, target: Target, *tensors: Tensor) -> Path:
    if call.backend == "hopper":
        from layoutc.backends.crew_launch import CrewLaunch

        return Path(CrewLaunch, crew_stages_for(kernel, call, target))
    return Path(Launch, stages_for(kernel, call, target))
