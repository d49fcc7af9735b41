"""Benchmarks, run from the repository root: `python -m benchmarks`, `benchmarks.cpu` and `benchmarks.compiler`."""
