"""Benchmarks of the plain allreduce, on GPUs and on the CPU."""
