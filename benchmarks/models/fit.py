"""Fits a pattern on one text, and scores it on others beside dense attention and one window for all heads.

The scores come from `apply` and plain forward passes, and the cache's share from a real `Cache`, so none rests on the
fit's own accounts. Exits with 1 if the cache is over the budget.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import layoutc as lc
from benchmarks.arguments import at_least
from benchmarks.findings import Findings, default_device, default_dtype
from benchmarks.harness.timing import synchronize
from benchmarks.models.generate import CACHE_KEYWORD, dynamic_bytes
from layoutc import hf
from layoutc.bench.timing import device_name
from layoutc.cli.fit import cut_into_rows, read_text

_SINKS, _CUE = 4, 8


def losses(model: Any, row: torch.Tensor) -> torch.Tensor:
    """Of each token but the first."""
    return cross_entropy(model(row[None], use_cache=False).logits[0, :-1].float(), row[1:], reduction="none")


def scores(model: Any, rows: torch.Tensor, distance: int) -> tuple[float, float, float]:
    """Plain text; a passage that repeats, after its cue; and that passage with its cue."""
    tokens = rows.shape[1]
    passage = (tokens - distance) * 9 // 10
    repeating = torch.cat([rows[:, :-passage], rows[:, tokens - passage - distance : tokens - distance]], 1)
    repeats = torch.stack([losses(model, row)[-passage:] for row in repeating])
    plain = fmean(losses(model, row).mean().item() for row in rows)
    return plain, repeats[:, min(_CUE, passage // 2) :].mean().item(), repeats.mean().item()


def cache_share(model: Any, row: torch.Tensor, dense_bytes: int) -> float:
    cache = hf.Cache(model, len(row))
    model(row[None, :1], **{CACHE_KEYWORD: cache})
    return cache.nbytes / dense_bytes


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.fit", description=__doc__)
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("text", type=Path, help="the UTF-8 file to fit on")
    parser.add_argument("unseen", type=Path, nargs="+", help="the files to score on")
    parser.add_argument("--tokens", type=at_least(64), default=1024, help="of a row (default: %(default)s)")
    parser.add_argument("--budget", type=float, default=0.25, help="(default: %(default)s)")
    parser.add_argument("--rows", type=at_least(1), default=6, help="the most to fit on (default: %(default)s)")
    parser.add_argument("--scored", type=at_least(1), default=2, help="rows of each other file (default: %(default)s)")
    arguments = parser.parse_args(argv)
    tokens, device, findings = arguments.tokens, default_device(), Findings()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=default_dtype(device)).to(device)
    seen, *unseen = (
        cut_into_rows(tokenizer, read_text(path), tokens, most, str(path), fewest=1).to(device)
        for path, most in [(arguments.text, arguments.rows), *((path, arguments.scored) for path in arguments.unseen)]
    )

    started = time.perf_counter(), time.process_time()
    fitted = hf.fit(model, [seen], arguments.budget)
    synchronize(device)
    wall, busy = time.perf_counter() - started[0], time.process_time() - started[1]
    print(f"{device_name(device)}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"The fit on {len(seen)} rows took {wall:.0f} s, and {busy:.0f} s of CPU time", flush=True)

    keys, distance = max(round(arguments.budget * tokens) - _SINKS, 1), tokens * 800 // 1024
    window = lc.window(last=keys) | lc.columns(first=_SINKS)
    title = f"Loss in nats at {tokens:,} tokens. Recall is on a passage repeated from {distance} tokens before"
    with torch.no_grad():
        dense_bytes = dynamic_bytes(model(seen[:1], use_cache=True)[CACHE_KEYWORD])
        dense = [scores(model, rows, distance) for rows in unseen]
        for name, pattern in {"dense": None, f"last {keys} keys and {_SINKS} sinks": window, "fitted": fitted}.items():
            share = 1.0 if pattern is None else cache_share(hf.apply(model, pattern), seen[0], dense_bytes)
            if pattern is fitted and share > arguments.budget and arguments.budget < 1:
                findings.failures.append(f"the fitted cache takes {share:.4f} of the dense one")
            for path, rows, of_dense in zip(arguments.unseen, unseen, dense, strict=True):
                plain, recall, with_cue = of_dense if pattern is None else scores(model, rows, distance)
                row = {"attention": name, "text": path.name, "rows": str(len(rows)), "cache": f"{share:.3f}"}
                row |= {"loss": f"{plain:.3f}", "over dense": f"{plain - of_dense[0]:+.3f}"}
                findings.add(title, row | {"recall": f"{recall:.3f}", "with its cue": f"{with_cue:.3f}"})
    return findings.report()


if __name__ == "__main__":
    sys.exit(main())
