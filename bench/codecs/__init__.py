"""Benchmarks of the speed and the accuracy of the codecs."""
