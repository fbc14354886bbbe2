"""Benchmarks of existing programs on the "car" backend and on the DDP hook."""
