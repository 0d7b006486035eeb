"""Timings and soak runs: `python -m benchmarks`. CI only checks that they run."""
