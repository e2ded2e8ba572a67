"""The decoder. It knows nothing of parallelism."""
