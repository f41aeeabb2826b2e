"""Measures points in worker processes. Knows no workload by name."""
