"""Axes as data: ordering, merging and counting them."""

from collections.abc import Sequence
from typing import Any

from tritonops.engines.indexing import Rule, Window
from tritonops.runtime.buffers import VECTOR_BYTES, Buffer, memory_order
from tritonops.runtime.launch import Divisor

SAME = Rule("same")
WHOLE = Rule("whole")


def per_axis[T](trailing: Sequence[T], leading: T, rank: int, channels_last: bool) -> list[T]:
    """Values for the trailing axes, extended to every axis and put in memory order."""
    values = [leading] * (rank - len(trailing)) + list(trailing)
    return [values[axis] for axis in memory_order(rank, channels_last)]


def merged(rules: Sequence[Rule], buffers: Sequence[Any]) -> tuple[list[Rule], list[Any]]:
    """Joins neighbouring axes that are both untouched, or both reduced whole, where strides allow.

    A buffer may be None.
    """
    rules, buffers = list(rules), list(buffers)
    for axis in reversed(range(len(rules) - 1)):
        alike = rules[axis] == rules[axis + 1] and rules[axis] in (SAME, WHOLE)
        if alike and all(buffer is None or buffer.can_merge(axis) for buffer in buffers):
            del rules[axis]
            buffers = [buffer and buffer.merge(axis) for buffer in buffers]
    return rules, buffers


def extents_of(counts: Sequence[int]) -> tuple[Divisor, ...]:
    """What `unravel` needs for a box of lanes."""
    return tuple(Divisor(count) for count in counts[1:])


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def slices_of(buffer: Buffer, programs: int, most: int) -> tuple[int, int]:
    """(elements per program, in all) to prefetch. Slices over `most` bytes would push each other out of the cache."""
    vector = VECTOR_BYTES // buffer.dtype.itemsize
    share = ceil_div(buffer.numel, programs * vector) * vector
    suits = buffer.is_dense and buffer.aligned and share * buffer.dtype.itemsize <= most
    return share * suits, buffer.numel // vector * vector


def extent_of(rule: Rule) -> int:
    return rule.dilation * (rule.kernel - 1) + 1


def adaptive_taps(length: int, bins: int) -> int:
    """A bound on the longest adaptive window."""
    return length // bins if length % bins == 0 else (length + 2 * bins - 2) // bins


def taps_of(rule: Rule, length: int, bins: int) -> int:
    return rule.kernel if rule.kind in ("window", "same") else adaptive_taps(length, bins)


def compiled_part(rule: Rule) -> Rule:
    """What is left of a pooling rule once its sizes are run-time values."""
    return Rule(rule.kind, dilation=rule.dilation)


def run_time_part(rule: Rule, bins: int) -> Window | Divisor | None:
    """What `window_of` reads."""
    if rule.kind == "window":
        return Window(rule.kernel, rule.stride, rule.before, rule.counted, Divisor(rule.stride))
    return Divisor(bins) if rule.kind == "adaptive" else None


def type_tag(*buffers: Buffer | None) -> str:
    """The element sizes that a launch moves, for its shape class."""
    return "bytes=" + ",".join(str(buffer.dtype.itemsize) for buffer in buffers if buffer is not None)
