"""The suites of scripts/benchmark.py. Each has a `run(args)` that returns rows."""
