"""Kernels that families share, each beside its plan.

Every kernel takes its pointers, its run-time sizes, `has_next`, and then one frozen `SPEC` that holds all
that is known at compile time. Axes are listed in the output's memory order.
"""
