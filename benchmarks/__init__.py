"""Timings and soak runs. None of this runs in CI."""
