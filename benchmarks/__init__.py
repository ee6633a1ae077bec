"""Measurements against the peers. Run each as a module, such as `python -m benchmarks.layers`."""
