"""Benchmarks and tuning sweeps over workloads files."""
