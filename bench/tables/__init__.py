"""Benchmarks of lookups in sharded tables, and of the sparse allreduce."""
