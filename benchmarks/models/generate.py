"""Tokens a second and peak memory of `generate` after a long prompt, on a Llama with random weights.

A quarter of the KV heads stay dense, and the others keep a window with sinks. The dense model is transformers' own,
with SDPA and its default cache. Exits with 1 unless layoutc's cache gives the logits of a full one.
"""

from __future__ import annotations

import argparse
import inspect
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor

import layoutc as lc
from benchmarks.arguments import add_rounds, at_least
from benchmarks.findings import Findings, default_device, default_dtype
from benchmarks.harness.timing import synchronize
from layoutc import hf
from layoutc.bench.memory import peak_bytes
from layoutc.bench.timing import device_name

# Releases of transformers differ in this keyword.
CACHE_KEYWORD = (
    "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
)
DENSE, FULL_CACHE, OURS = "dense", "the pattern, full cache", "the pattern, layoutc.hf.Cache"
_SINKS, _CHECKED_STEPS = 4, 8


@dataclass(frozen=True)
class Shape:
    tokens: int
    new_tokens: int
    window: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocabulary: int


LLAMA_8B = Shape(32768, 128, 1024, layers=32, heads=32, kv_heads=8, head_dim=128, intermediate=14336, vocabulary=128256)
TOY = Shape(768, 8, 16, layers=2, heads=8, kv_heads=4, head_dim=8, intermediate=32, vocabulary=64)


@dataclass(frozen=True)
class Run:
    logits: Tensor
    prefill_seconds: float
    decoding_seconds: float
    peak_bytes: int
    cache_bytes: int


def build(shape: Shape, device: torch.device) -> Any:
    width = shape.heads * shape.head_dim
    config = transformers.LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=width,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=shape.tokens,
        initializer_range=width**-0.5,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=default_dtype(device)).eval()


def pattern_for(shape: Shape) -> lc.Pattern:
    streaming, dense = lc.window(last=shape.window) | lc.columns(first=_SINKS), shape.heads // 4
    return lc.heads([lc.full()] * dense + [streaming] * (shape.heads - dense))


def dynamic_bytes(cache: Any) -> int:
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def measure(model: Any, name: str, text: Tensor, shape: Shape, chunk: int | None, rounds: int) -> Run:
    prompt, device = text[:, : -shape.new_tokens], text.device
    spans: list[tuple[float, float]] = []
    sizes: list[int] = []

    def generate(steps: int, process: Any, **options: Any) -> Any:
        cache = hf.Cache(model, shape.tokens) if name == OURS else transformers.DynamicCache(config=model.config)
        options |= {CACHE_KEYWORD: cache, "attention_mask": torch.ones_like(prompt), "prefill_chunk_size": chunk}
        result = model.generate(prompt, max_new_tokens=steps, logits_processor=[process], **options)
        sizes.append(cache.nbytes if name == OURS else dynamic_bytes(cache))
        return result

    def follow_the_text(ids: Tensor, scores: Tensor) -> Tensor:
        """Or one rounding that changes a token would change every later logit."""
        return torch.zeros_like(scores).scatter_(1, text[:, ids.shape[1], None], 1.0)

    def now() -> float:
        synchronize(device)
        return time.perf_counter()

    def timed() -> None:
        marks = [now()]

        def mark_the_first(_: Tensor, scores: Tensor) -> Tensor:
            if len(marks) == 1:
                marks.append(now())
            return scores

        generate(shape.new_tokens, mark_the_first)
        spans.append((marks[1] - marks[0], now() - marks[1]))

    checked = {"output_logits": True, "return_dict_in_generate": True}
    logits = torch.stack(generate(_CHECKED_STEPS, follow_the_text, **checked).logits).cpu()
    peak = peak_bytes(timed, device) + sum(weight.nbytes for weight in model.parameters())
    if device.type == "cpu":
        # There a profiler counts the memory, and slows the run.
        spans.clear()
    while len(spans) < rounds:
        timed()
    prefill, decoding = map(median, zip(*spans, strict=True))
    return Run(logits, prefill, decoding, peak, sizes[-1])


def compare(runs: dict[str, Run], batch: int, shape: Shape, device: torch.device, findings: Findings) -> None:
    def distance(name: str) -> float:
        return ((runs[name].logits - runs[FULL_CACHE].logits).norm() / runs[FULL_CACHE].logits.norm()).item()

    title = (
        f"generate, {shape.new_tokens} new tokens up to {shape.tokens:,}: {shape.layers} layers, {shape.heads} heads "
        f"on {shape.kv_heads} of size {shape.head_dim}; a quarter dense, the others {shape.window:,} keys "
        f"and {_SINKS} sinks"
    )
    for name, run in runs.items():
        row = {"attention": name, "batch": str(batch), "prefill s": f"{run.prefill_seconds:.2f}"}
        row["decoded tokens/s"] = f"{batch * (shape.new_tokens - 1) / run.decoding_seconds:,.1f}"
        row["with the prefill"] = f"{batch * shape.new_tokens / (run.prefill_seconds + run.decoding_seconds):,.1f}"
        row |= {"peak MiB": f"{run.peak_bytes / 2**20:,.1f}", "cache MiB": f"{run.cache_bytes / 2**20:,.2f}"}
        row["of the dense cache"] = f"{run.cache_bytes / runs[DENSE].cache_bytes:.3f}"
        findings.add(title, row | {"logits differ by": f"{distance(name):.1e}"})
    # Rounding in 16 bits grows with the depth, so there the measure is what ignoring the pattern would cost.
    limit = 1e-4 if default_dtype(device) == torch.float32 else distance(DENSE) / 4
    findings.require(f"logits of a batch of {batch}", distance(OURS), limit)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.generate", description=__doc__)
    parser.add_argument("--toy", action="store_true", help="use a model that a CPU gets through")
    parser.add_argument("--batch", type=at_least(1), nargs="+", default=[1, 4], help="(default: 1 4)")
    parser.add_argument("--layers", type=at_least(1), help=f"(default: {LLAMA_8B.layers})")
    parser.add_argument("--chunk", type=at_least(1), help="prefill so many tokens at a time (default: all at once)")
    add_rounds(parser, 2)
    arguments = parser.parse_args(argv)
    shape, device, findings = TOY if arguments.toy else LLAMA_8B, default_device(), Findings()
    shape = replace(shape, layers=arguments.layers or shape.layers)
    print(f"{device_name(device)}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    model = build(shape, device)
    for batch in arguments.batch:
        text, runs = torch.randint(shape.vocabulary, (batch, shape.tokens), device=device), {}
        with findings.attempt(f"a batch of {batch}"):
            runs[DENSE] = measure(model, DENSE, text, shape, arguments.chunk, arguments.rounds)
            hf.apply(model, pattern_for(shape))
            try:
                for name in (FULL_CACHE, OURS):
                    runs[name] = measure(model, name, text, shape, arguments.chunk, arguments.rounds)
            finally:
                hf.remove(model)
            found = Findings()
            compare(runs, batch, shape, device, found)
            findings.take(OURS, found)
    return findings.report()


if __name__ == "__main__":
    sys.exit(main())
