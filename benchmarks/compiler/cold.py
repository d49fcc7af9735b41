"""Timed compiles, in this process or in a fresh one. Nothing here imports torch."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import layoutc as lc
from layoutc.layout import cache

HEADS = 16
_REPEATS = 3
Result = TypeVar("Result")


@contextmanager
def empty_caches() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, LAYOUTC_CACHE_DIR=folder):
        cache.clear_memory()
        yield Path(folder)


def timed_compile(pattern: lc.Pattern, tokens: int) -> tuple[float, lc.Layout]:
    """Seconds for a layout and the tables of its forward and backward kernels, with the caches as they are."""
    start = time.perf_counter()
    layout = lc.compile(pattern, tokens, heads=HEADS)
    layout.tables(64, 64)
    layout.tables(64, 32, transposed=True)
    return time.perf_counter() - start, layout


def cold_seconds(pattern: lc.Pattern, tokens: int) -> float:
    seconds = []
    for _ in range(_REPEATS):
        with empty_caches():
            seconds.append(timed_compile(pattern, tokens)[0])
    return statistics.median(seconds)


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
