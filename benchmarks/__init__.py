"""Measurements of dualopt beside its peers. Run `python -m benchmarks`."""
