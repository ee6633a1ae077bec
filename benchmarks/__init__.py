"""Measurements against the peers. Start with `python -m benchmarks.jobs --help`."""
