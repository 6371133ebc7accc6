"""Benchmarks, the paper's table, and compiling for devices that are not present."""
