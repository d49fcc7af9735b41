"""The start of a fresh process. Importing this leaves torch out, which must not load before the caches are chosen."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cases import Case
from layoutc.bench.results import OURS

UNLISTED, FLEX = f"{OURS} on an unlisted card", "Flex"
CONTENDERS = (OURS, UNLISTED, FLEX)
_CACHE_VARIABLES = ("LAYOUTC_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
# What either contender would import during its first call. Both start with all of it.
_LATE_IMPORTS = ("triton", "torch._inductor.compile_fx", "layoutc.ops.attention", "layoutc.backends.self_check")


@dataclass(frozen=True)
class FirstCall:
    seconds: float
    startup_seconds: float
    cached_files: int
    error: float
    failures: list[str]
    setup: str


def prepare(case: Case, contender: str, caches: Path, ready_by: float) -> Callable[[], FirstCall]:
    """Here the preparation is what is timed. The check comes after, when it can disturb no other process."""
    cached_files = sum(path.is_file() for path in caches.rglob("*"))
    os.environ.update({variable: str(caches / variable.lower()) for variable in _CACHE_VARIABLES})
    started = time.perf_counter()
    from benchmarks.first_call.trial import Trial

    for module in _LATE_IMPORTS:
        importlib.import_module(module)
    if contender == UNLISTED:
        vars(importlib.import_module("layoutc.backends.self_check")).update(VALIDATED=())
    trial = Trial(case, contender)
    startup_seconds = time.perf_counter() - started
    seconds = trial.first_call()

    def conclude() -> FirstCall:
        check = trial.check()
        return FirstCall(
            seconds, startup_seconds, cached_files, max(check.errors.values()), check.failures, trial.setup
        )

    return conclude
