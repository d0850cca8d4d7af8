"""Benchmarks, grouped by what they measure. Run them from the repository root: `python -m benchmarks.speed.scan`."""
