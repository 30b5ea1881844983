"""Sweeps of kernel configs."""
