"""Triton kernels. Nothing here imports torch.

Every kernel takes its pointers first, then run-time sizes, then one frozen `SPEC` that holds all
that is known at compile time. Axes are listed in the output's memory order.
"""
