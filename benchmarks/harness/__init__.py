"""What the benchmarks need beyond the measuring that `layoutc bench` ships with."""
