"""Unlike training scripts, some with a planted waste, for bench_speedups.py."""
