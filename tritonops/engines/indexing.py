"""From lane numbers to coordinates, and from coordinates to the windows that they stand for."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl


@dataclass(frozen=True)
class Rule:
    """How one axis of the result relates to the same axis of the operand.

    Its kind is "same", or one of these:
    - pooling: "window", "whole", "adaptive", or "bins", which is adaptive pooling as a gather;
    - padding: "constant", "reflect", "replicate" or "circular";
    - scaling: "nearest" or "nearest-exact", either with ".T" for a downscale's transpose, or "repeat".

    The fields describe a "window", where `counted` is the padding that an average divides by.
    A "repeat" gives each `kernel` elements `stride` times.
    """

    kind: str
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    counted: tuple[int, int] = (0, 0)


class Window(NamedTuple):
    """A "window" rule's sizes as run-time values. Only the stencil compiles them in."""

    kernel: int
    stride: int
    before: int
    counted: tuple[int, int]
    by_stride: Any  # a divisor


@triton.jit
def program_number(like: tl.tensor, reverse_order: tl.tensor) -> tl.tensor:
    """In the integer width of `like`. In reverse, a launch starts on what the last one left in the cache."""
    return tl.where(reverse_order != 0, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0)).to(like.dtype)


@triton.jit
def program_lanes(like: tl.tensor, BLOCK: tl.constexpr, reverse_order: tl.tensor = 0) -> tl.tensor:
    return program_number(like, reverse_order) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def divide(index: tl.tensor, divisor: tl.tuple) -> tl.tensor:
    """index // divisor for index >= 0; the divisor is (value, multiplier, shift)."""
    if index.dtype == tl.int64:
        quotient = index // divisor[0]
    else:
        # Three instructions where a run-time division takes about twenty.
        high = tl.umulhi(index.to(tl.uint32) << 1, divisor[1].to(tl.uint32, bitcast=True))
        quotient = (high >> divisor[2].to(tl.uint32)).to(tl.int32)
    return quotient


@triton.jit
def unravel(index: tl.tensor, extents: tl.tuple) -> tl.tuple:
    """Coordinates of a flat index. `extents` holds a divisor for every axis but the first."""
    coords = ()
    for axis in tl.static_range(len(extents) - 1, -1, -1):
        outer = divide(index, extents[axis])
        coords = (index - outer * extents[axis][0],) + coords
        index = outer
    return (index,) + coords


@triton.jit
def offset_of(coords: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = coords[0] * strides[0]
    for axis in tl.static_range(1, len(coords)):
        offset += coords[axis] * strides[axis]
    return offset


@triton.jit
def _taps_between(start: tl.tensor, low: tl.tensor, high: tl.tensor, taps: tl.tensor, RULE: tl.constexpr) -> tl.tuple:
    """The taps [first, end) of the window at `start` whose positions lie in [low, high)."""
    first = (tl.maximum(low - start, 0) + (RULE.dilation - 1)) // RULE.dilation
    end = (tl.maximum(high - start, 0) + (RULE.dilation - 1)) // RULE.dilation
    return first, tl.minimum(end, taps)


@triton.jit
def window_of(pooled: tl.tensor, length: tl.tensor, window: tl.tuple, RULE: tl.constexpr) -> tl.tuple:
    """(start, first, end): tap t of window `pooled` is at start + t * dilation, and is real for first <= t < end.

    window: a Window or the Rule itself; for "adaptive", the pooled length as a divisor.
    """
    first = tl.zeros_like(pooled)
    if RULE.kind == "whole":
        start = first
        end = first + length
    elif RULE.kind == "adaptive":
        start = divide(pooled * length, window)
        end = divide((pooled + 1) * length + window[0] - 1, window) - start
    else:
        start = pooled * window.stride - window.before
        first, end = _taps_between(start, 0, length, window.kernel, RULE)
    return start, first, end


@triton.jit
def mean_weight(
    pooled: tl.tensor, length: tl.tensor, window: tl.tuple, RULE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """One over the number of taps that the average of window `pooled` counts on this axis."""
    start, first, end = window_of(pooled, length, window, RULE)
    if RULE.kind == "window":
        first, end = _taps_between(start, -window.counted[0], length + window.counted[1], window.kernel, RULE)
    return 1.0 / tl.maximum(end - first, 1).to(DTYPE)


@triton.jit
def along_first_axis(base: tl.tensor, offset: tl.tensor, INNER: tl.constexpr) -> tl.tensor:
    """`base + offset`, with threads along the tile's first axis and not along one that is no more contiguous.

    Triton breaks that tie one way up to 3.7 and the other way since. INNER is the true contiguity of the other
    axes. Nothing is claimed about alignment, so no access widens. The hint holds only on a sum that is made here.
    """
    return tl.max_contiguous(base + offset, (2, 1) if INNER is None else (2, 1, INNER))
