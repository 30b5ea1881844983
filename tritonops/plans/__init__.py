"""Plan builders: from shapes and strides to tiles, specs and launches. They touch no data.

Buffers arrive with their axes in the result's memory order, and with one Rule per axis.
"""
