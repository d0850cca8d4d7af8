"""The GPU checks that `gpu_check.py` runs."""
