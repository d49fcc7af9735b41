"""How time and memory grow with ten times the tokens, and what the disk cache saves. Nothing here imports torch."""

from __future__ import annotations

import hashlib
import sys
import time
from pathlib import Path

import layoutc as lc
from benchmarks.cases import SUITE
from benchmarks.compiler.cold import HEADS, cold_seconds, empty_caches, in_fresh_process, timed_compile
from benchmarks.table import table

_SLOW_SECONDS = 1.0


def scaling(tokens: int) -> list[str]:
    """Prints its table and returns what failed, as every part does."""
    rows, failures = [], []
    for name in ("window", "longformer", "dilated"):
        short_seconds, _, _ = in_fresh_process(_cold_cost, name, tokens // 10)
        seconds, peak_mib, imported_torch = in_fresh_process(_cold_cost, name, tokens)
        if imported_torch:
            failures.append(f"compiling {name} imported torch")
        rows.append(
            {
                "case": name,
                f"ms at {tokens // 10:,}": f"{short_seconds * 1e3:.1f}",
                f"ms at {tokens:,}": f"{seconds * 1e3:.1f}",
                "ratio": f"{seconds / short_seconds:.1f}x",
                "peak RSS MiB": f"{peak_mib:.0f}",
            }
        )
    print(table(f"Cold compiles with tables, {HEADS} heads, a fresh process for each length", rows), flush=True)
    return failures


def _cold_cost(name: str, tokens: int) -> tuple[float, float, bool]:
    seconds = cold_seconds(SUITE[name].pattern(), tokens)
    # getrusage would report the parent's peak if that was higher: its figure survives exec.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, int(status["VmHWM"].split()[0]) / 1024, "torch" in sys.modules


def disk(max_tokens: int) -> list[str]:
    """Doubles the length until a cold compile takes over a second, then loads that layout in another process."""
    tokens = min(8192, max_tokens)
    while True:
        with empty_caches() as folder:
            cold, _, compiled_digest = in_fresh_process(_compile_random, tokens)
            if cold > _SLOW_SECONDS or 2 * tokens > max_tokens:
                stored_bytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                hit, deriving, loaded_digest = in_fresh_process(_compile_random, tokens)
                break
        tokens *= 2
    row = {
        "tokens": f"{tokens:,}",
        "cold ms": f"{cold * 1e3:.1f}",
        "disk hit ms": f"{hit * 1e3:.1f}",
        "speed-up": f"{cold / hit:.1f}x",
        "ms to derive dK/dV's table": f"{deriving * 1e3:.1f}",
        "MiB on disk": f"{stored_bytes / 2**20:.1f}",
    }
    print(table("lc.compile of 8 random keys per query, a fresh process for each", [row]), flush=True)
    if cold <= _SLOW_SECONDS:
        print("note: no compile up to this length took a second; raise --tokens", flush=True)
    failures = [] if stored_bytes else ["the compile left nothing in the disk cache"]
    return failures + ([] if loaded_digest == compiled_digest else ["the loaded layout differs from the compiled one"])


def _compile_random(tokens: int) -> tuple[float, float, str]:
    """Seconds for the layout, then for the tables that are derived from it and not kept on disk; and a digest."""
    pattern = lc.random(8, seed=0)
    start = time.perf_counter()
    lc.compile(pattern, tokens, heads=HEADS)
    seconds = time.perf_counter() - start
    deriving, layout = timed_compile(pattern, tokens)
    # Blocks this small are mostly empty, so that different draws differ.
    return seconds, deriving, hashlib.sha256(layout.block_mask(max(tokens // 2048, 1))[0].tobytes()).hexdigest()
