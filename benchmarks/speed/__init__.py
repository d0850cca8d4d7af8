"""Speed benchmarks, most of them against a baseline in the same run."""
