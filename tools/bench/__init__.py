"""Benchmarks. Every figure is a ratio of two measurements from one run, on the same cores."""
