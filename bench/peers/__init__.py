"""Wrappers that let the benchmarks call the kernels of other libraries."""
