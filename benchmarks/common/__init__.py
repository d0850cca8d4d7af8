"""Timing utilities, workloads and baselines that the benchmarks share."""
