"""From lane numbers to coordinates, and from coordinates to the windows that they stand for."""

from dataclasses import dataclass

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


@triton.jit
def program_number(like: tl.tensor, backwards: tl.tensor) -> tl.tensor:
    """In the integer width of `like`. Going `backwards`, a launch starts on what the last one left in the cache."""
    return tl.where(backwards != 0, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0)).to(like.dtype)


@triton.jit
def program_lanes(like: tl.tensor, BLOCK: tl.constexpr, backwards: tl.tensor = 0) -> tl.tensor:
    return program_number(like, backwards) * BLOCK + tl.arange(0, BLOCK)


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
def taps_between(start: tl.tensor, low: tl.tensor, high: tl.tensor, RULE: tl.constexpr) -> tl.tuple:
    """The taps [first, end) of the window at `start` whose positions lie in [low, high)."""
    first = (tl.maximum(low - start, 0) + (RULE.dilation - 1)) // RULE.dilation
    end = (tl.maximum(high - start, 0) + (RULE.dilation - 1)) // RULE.dilation
    return first, tl.minimum(end, RULE.kernel)


@triton.jit
def window_of(pooled: tl.tensor, length: tl.tensor, bins: tl.tuple, RULE: tl.constexpr) -> tl.tuple:
    """(start, first, end): tap t of window `pooled` is at start + t * dilation, and is real for
    first <= t < end. `bins` is the pooled length as a divisor; only "adaptive" reads it."""
    first = tl.zeros_like(pooled)
    if RULE.kind == "whole":
        start = first
        end = first + length
    elif RULE.kind == "adaptive":
        start = divide(pooled * length, bins)
        end = divide((pooled + 1) * length + bins[0] - 1, bins) - start
    else:
        start = pooled * RULE.stride - RULE.before
        first, end = taps_between(start, 0, length, RULE)
    return start, first, end


@triton.jit
def mean_weight(
    pooled: tl.tensor, length: tl.tensor, bins: tl.tuple, RULE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """One over the number of taps that the average of window `pooled` counts on this axis."""
    start, first, end = window_of(pooled, length, bins, RULE)
    if RULE.kind == "window":
        first, end = taps_between(start, -RULE.counted[0], length + RULE.counted[1], RULE)
    return 1.0 / tl.maximum(end - first, 1).to(DTYPE)
