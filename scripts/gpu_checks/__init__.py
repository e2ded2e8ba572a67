"""The checks of scripts/gpu_check.py. Each returns a row with `passed`, and what it measured."""
