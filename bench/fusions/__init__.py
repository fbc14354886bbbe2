"""Benchmarks of the allreduce fused with a norm or a GEMM."""
