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
from layoutc.limits import MAX_TOKENS

_SLOW_SECONDS = 1.0
_STRIDES = lc.heads([lc.stride(every) for every in range(2, 2 + HEADS)])
_DILATED = [lc.window(last=128 * every) & lc.stride(every) for every in range(1, 19)]
_PATTERNS = {name: SUITE[name].pattern() for name in ("window", "longformer", "dilated", "bigbird", "phi3")} | {
    "head_strides": _STRIDES,
    "head_strides_causal": _STRIDES & lc.causal(),
    "head_strides_window": (_STRIDES | lc.window(last=256)) & lc.causal(),
    "dilated_union": lc.any(_DILATED),
    "dilated_heads": lc.heads(_DILATED[:HEADS]),
}
_TOO_LARGE = lc.stride(7) | lc.stride(11) | lc.stride(13)


def scaling(tokens: int) -> list[str]:
    """Prints its table and returns what failed, as every part does."""
    rows, failures = [], []
    for name in _PATTERNS:
        short_seconds, short_mib, _, _ = in_fresh_process(_cold_cost, name, tokens // 10)
        seconds, mib, peak_mib, imported_torch = in_fresh_process(_cold_cost, name, tokens)
        if imported_torch:
            failures.append(f"compiling {name} imported torch")
        rows.append(
            {
                "case": name,
                f"ms at {tokens // 10:,}": f"{short_seconds * 1e3:.1f}",
                f"ms at {tokens:,}": f"{seconds * 1e3:.1f}",
                "ratio": f"{seconds / short_seconds:.1f}x",
                "tables MiB": f"{mib:.1f}",
                "their ratio": f"{mib / short_mib:.1f}x",
                "peak RSS MiB": f"{peak_mib:.0f}",
            }
        )
    print(table(f"Cold compiles with tables, {HEADS} heads, a fresh process for each length", rows), flush=True)
    seconds, peak_mib, message = in_fresh_process(_refusal_cost)
    print(f"Three strides at {MAX_TOKENS:,} tokens, {seconds:.2f} s and {peak_mib:.0f} MiB: {message}", flush=True)
    return failures


def _cold_cost(name: str, tokens: int) -> tuple[float, float, float, bool]:
    """Seconds, MiB of stored tables, peak MiB, and whether torch was imported."""
    seconds = cold_seconds(_PATTERNS[name], tokens)
    with empty_caches():
        plans = lc.compile(_PATTERNS[name], tokens, heads=HEADS).contents.plans
    return (
        seconds,
        sum(part.table.nbytes for plan in plans for part in plan) / 2**20,
        _peak_mib(),
        "torch" in sys.modules,
    )


def _refusal_cost() -> tuple[float, float, str]:
    start, message = time.perf_counter(), "compiled"
    try:
        lc.compile(_TOO_LARGE, MAX_TOKENS, heads=HEADS)
    except ValueError as error:
        message = str(error).partition(", over")[0]
    return time.perf_counter() - start, _peak_mib(), message


def _peak_mib() -> float:
    # getrusage would report the parent's peak if that was higher: its figure survives exec.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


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
